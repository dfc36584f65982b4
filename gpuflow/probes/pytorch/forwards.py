"""Sees the model's forward pass. The probe costs too much for every step, so it is on for some only."""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from gpuflow.probes.core.objects import field
from gpuflow.probes.core.patches import Patches
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.routine import BACKWARD, UPDATE_END
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.splicing import whole
from gpuflow.probes.pytorch.model import ModelProbe

CALL_COST = 0.4e-6  # seconds that the probe adds to a nested module
_FAILED = object()


class ForwardProbe:
    def __init__(self, process: Process, model: ModelProbe) -> None:
        self.process, self._model = process, model
        self.on_model_ran: Callable[[Any, Any, Any], None] = lambda module, args, kwargs: None
        self.on_model_begins: list[Callable[[Any, bool], None]] = []  # with whether it is the main one
        self._patches = Patches()
        self.on = self._stays = self.wants_precision = False
        self.depth = 0
        self.copy: frozenset[int] = frozenset()  # inside the module that is being trained now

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
                if marks.open and perf_counter() >= marks.closer_due and marks.here():
                    marks.closer()
                return whole()
            if not probe._begins(self, args, kwargs):
                return whole()
            output = _FAILED
            try:
                return (output := whole())
            finally:
                probe.depth = 0
                process.sink.forward_ends()
                if output is not _FAILED:
                    probe._ended(self, args, kwargs)

        self._patches.splice("forward", calling)
        process.on_end.append(self._patches.restore)
        self._hook_modes()

    @guarded("evaluation")
    def _hook_modes(self) -> None:
        probe, process, routine = self, self.process, self.process.routine

        def setting(mode: Any) -> Any:
            if not (is_dynamo_compiling() or process.dormant):
                if mode is True:
                    process.sink.training_resumes()
                elif process.sink.inference_may_begin(None):
                    probe.switch(True)
            return whole()

        def entering() -> Any:
            # Not between a routine's backward pass and its update, where clipping turns gradients off.
            if not (is_dynamo_compiling() or BACKWARD < len(routine.times) <= UPDATE_END) and is_grad_enabled():
                probe._gradients_go_off(_getframe(1))
            return whole()

        process.patches.splice("evaluation mode", setting)
        process.patches.splice("gradients off", entering)

    @guarded("evaluation")
    def _gradients_go_off(self, caller: FrameType) -> None:
        if caller.f_code.co_name == "decorate_context":
            caller = caller.f_back or caller
        if self.depth or self.process.dormant or is_compiling():
            return
        if self.process.sink.inference_may_begin((id(caller.f_code), caller.f_lasti)):
            self.switch(True)

    @guarded("model")
    def _read_precision(self) -> None:
        """Inside the model, since Accelerate turns autocast on only there."""
        self.wants_precision = False
        self._model.read_precision()

    def switch(self, on: bool) -> None:
        self.on = on
        if on or self._stays:
            self._patches.apply()
        else:
            self._patches.restore()

    def stay(self) -> None:
        """Compiled code checks that each function which it traced still has the same code."""
        self._stays = True
        self._patches.apply()

    @guarded("forward")
    def _begins(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        tracker = self.process.tracker
        if tracker.in_fetch or tracker.marks.in_backward or tracker.capturing or self.process.dormant:
            return False
        if is_compiling() or torch._C._is_tracing():
            return False
        if not self.process.fetches.may_be_training_thread():
            return False
        is_model = self._model.saw_forward(module, args, kwargs)
        self.copy = self._model.copy_in(module) if is_grad_enabled() else frozenset()
        for listener in self.on_model_begins if is_model else ():
            listener(module, self._model.is_main(module))
        self.depth = int(self.process.sink.forward_begins(is_model))
        if self._model.is_main(module) and is_grad_enabled():
            self._read_precision()
            self.wants_precision = True
        return bool(self.depth)

    @guarded("forward")
    def _ended(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._model.is_main(module):
            self.on_model_ran(module, args, kwargs)
            if not (field(module, "training") is True and is_grad_enabled()):
                self.process.sink.inferred()
        self.wants_precision = False
        if self.process.tracker.expects_inference and not is_grad_enabled() and self._model.has_parameters(module):
            self.process.sink.evaluated()
