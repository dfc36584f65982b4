"""Sees the model's forward pass. The probe costs too much for every step, so it is on for some only."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from gpuflow.probes.core.objects import field
from gpuflow.probes.core.patches import Patches
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.splicing import whole
from gpuflow.probes.pytorch.model import ModelProbe

CALL_COST = 0.4e-6  # seconds that the probe adds to a nested module
_FAILED = object()


class ForwardProbe:
    def __init__(self, process: Process, model: ModelProbe) -> None:
        self.process, self._model = process, model
        self.on_model_ran: Callable[[Any, Any, Any], None] = lambda module, args, kwargs: None
        self._patches = Patches()
        self.on = self._stays = self.wants_precision = False
        self.depth = 0

    @guarded("forward")
    def install(self) -> None:
        probe, process = self, self.process

        def calling(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not probe.on:
                return whole()
            if probe.depth:
                marks = process.tracker.marks
                marks.cost += CALL_COST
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
        probe, process = self, self.process

        def setting(mode: Any) -> Any:
            if not (is_dynamo_compiling() or process.dormant) and process.sink.mode_set(mode is True):
                probe.switch(True)
            return whole()

        process.patches.splice("evaluation mode", setting)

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
        self.depth = int(self.process.sink.forward_begins(self._model.saw_forward(module, args, kwargs)))
        if self._model.is_main(module) and torch.is_grad_enabled():
            self._read_precision()
            self.wants_precision = True
        return bool(self.depth)

    @guarded("forward")
    def _ended(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._model.is_main(module):
            self.on_model_ran(module, args, kwargs)
            if not (field(module, "training") is True and torch.is_grad_enabled()):
                self.process.sink.inferred()
        self.wants_precision = False
        evaluates = field(module, "training") is False and not torch.is_grad_enabled()
        if evaluates and self.process.tracker.expects_inference and self._model.has_parameters(module):
            self.process.sink.evaluated()
