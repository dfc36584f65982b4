"""Sees the model's forward pass. The probe costs too much for every step, so it is on for some only."""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from gpuflow.probes.core.edges import EVALUATION_SIGN, INFERRED, RAN_WITHOUT_GRAD, TRAINING_MODE
from gpuflow.probes.core.objects import field
from gpuflow.probes.core.patches import Patches
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.spans import Spans
from gpuflow.probes.core.splicing import whole
from gpuflow.probes.core.wrapping import FAILED
from gpuflow.probes.pytorch.generation import GenerationProbe
from gpuflow.probes.pytorch.model import ModelProbe
from gpuflow.probes.pytorch.passes import PassProbe, RecomputeProbe
from gpuflow.record.schema import Phase
from gpuflow.record.unpatched import perf_counter

CALL_COST = 0.4e-6  # seconds that the probe adds to a nested module


class ForwardProbe:
    def __init__(self, process: SharedState, model: ModelProbe, spans: Spans, generation: GenerationProbe) -> None:
        self.process, self._model, self._generation = process, model, generation
        self.passes, self.recomputes = PassProbe(process, spans, model), RecomputeProbe(process, spans, model)
        # Called for every module while a step's arithmetic is counted.
        self.on_call: Callable[[Any, Any], None] | None = None
        self.on_model_ran: Callable[[Any, Any, Any], None] = lambda module, args, kwargs: None
        self.on_model_begins: list[Callable[[Any, bool], None]] = []  # Each is told whether this is the main model.
        self.patches = Patches()
        self.on = self.has_run = self._stays = self.wants_precision = False
        self.depth = 0
        self._recomputing: Callable[[], None] | None = None  # a function that ends the current recomputation
        self.copy: frozenset[int] = frozenset()  # the modules of any copy that the running model holds of itself

    @guarded("forward")
    def install(self) -> None:
        probe, process = self, self.process

        def calling(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not probe.on:
                return whole()
            if probe.depth:
                marks = process.tracker.marks
                marks.cost += CALL_COST
                if id(self) in probe.copy:
                    probe._model.a_copy_runs = True
                if probe.wants_precision:
                    probe._read_precision()
                if id(self) in probe.passes.awaited:
                    probe.passes.reaches_trainable(args)
                if probe.on_call:
                    probe.on_call(self, args)
                if marks.open and perf_counter() >= marks.closer_due and marks.here():
                    marks.closer()
                return whole()
            if not probe._begins(self, args, kwargs):
                return whole()
            output = FAILED
            try:
                return (output := whole())
            finally:
                if probe._leaves() and output is not FAILED:
                    probe._ended(self, args, kwargs)

        self.patches.splice("forward", calling)
        process.on_end.append(self.patches.restore)
        self._hook_modes()

    @guarded("evaluation")
    def _hook_modes(self) -> None:
        probe, process = self, self.process

        def setting(mode: Any) -> Any:
            # Module.train() calls itself for each module inside.
            if not is_dynamo_compiling() and _getframe(1).f_code is not _getframe().f_code:
                if mode is not True:
                    probe._sign_at(None)
                elif process.tracker.cutter.evaluation.expected:
                    process.edges.tell(TRAINING_MODE)
            return whole()

        def entering() -> Any:
            if not is_dynamo_compiling() and is_grad_enabled() and not probe.depth:
                probe._sign_at(_getframe(1))
            return whole()

        process.patches.splice("evaluation mode", setting)
        process.patches.splice("gradients off", entering)

    @guarded("evaluation")
    def _sign_at(self, caller: FrameType | None) -> None:
        """Notes a call that may begin an evaluation, such as eval() or no_grad()."""
        if caller and caller.f_code.co_name == "decorate_context":
            caller = caller.f_back or caller
        process, site = self.process, caller and (id(caller.f_code), caller.f_lasti)
        if site in process.tracker.cutter.evaluation.usual_sites:
            expected = process.edges.note(EVALUATION_SIGN, site)
        else:
            expected = not is_compiling() and process.edges.tell(EVALUATION_SIGN, site)
        if expected:
            self.switch(True)

    @guarded("model")
    def _read_precision(self) -> None:
        """Reads autocast from inside the model, since Accelerate turns it on only there."""
        self.wants_precision = False
        self._model.read_precision()

    def switch(self, on: bool) -> None:
        self.on = on
        if on or self._stays:
            self.patches.apply()
        else:
            self.patches.restore()

    def stay(self) -> None:
        """Keeps the patches in place for good, since compiled code checks that what it traced has not changed."""
        self._stays = True
        self.patches.apply()

    @guarded("forward")
    def _begins(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        tracker = self.process.tracker
        self.has_run = True
        tracker.read()
        if Phase.FETCH in tracker.cutter.began or tracker.capturing or self.process.dormant:
            return False
        if is_compiling() or torch._C._is_tracing():
            return False
        if tracker.in_backward:
            self._recomputing = self.recomputes.begins()
            self.depth = int(self._recomputing is not None)
            return bool(self.depth)
        if not self.process.fetches.may_be_training_thread():
            return False
        is_model = self._model.saw_forward(module, args, kwargs)
        self.copy = self._model.copy_in(module) if is_grad_enabled() else frozenset()
        for listener in self.on_model_begins if is_model else ():
            listener(module, self._model.is_main(module))
        self.depth = int(tracker.forward_begins(is_model, is_grad_enabled()))
        if is_model and not self._generation.is_under_way:
            self.passes.begins(module, args, kwargs)
        if self.on_call:
            self.on_call(module, args)
        if self._model.is_main(module) and is_grad_enabled():
            self._read_precision()
            self.wants_precision = True
        return bool(self.depth)

    def _leaves(self) -> bool:
        """Whether the outermost call that has ended was a forward pass."""
        recomputing, self._recomputing, self.depth = self._recomputing, None, 0
        if recomputing:
            recomputing()
        else:
            self.passes.ended()
            self.process.tracker.marks.leave(Phase.FORWARD)
        return not recomputing

    @guarded("forward")
    def _ended(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._model.is_main(module):
            self.on_model_ran(module, args, kwargs)
            if not (field(module, "training") is True and is_grad_enabled()):
                self.process.edges.tell(INFERRED)
        self.wants_precision = False
        if (
            self.process.tracker.cutter.evaluation.expected
            and not is_grad_enabled()
            and self._model.has_parameters(module)
        ):
            self.process.edges.tell(RAN_WITHOUT_GRAD)
