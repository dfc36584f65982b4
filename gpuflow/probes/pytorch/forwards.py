"""Sees the model's forward pass. The wrapper costs too much for every step, so it is on for some only."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from gpuflow.probes.core.patches import Function, Patches
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch.model import ModelProbe

CALL_COST = 0.6e-6  # seconds that passing through the wrapper adds to a nested module


class ForwardProbe:
    def __init__(self, process: Process, model: ModelProbe) -> None:
        self.process, self._model = process, model
        self.on_model_ran: Callable[[Any, Any, Any], None] = lambda module, args, kwargs: None
        self.patches = Patches()
        self.depth = 0

    @guarded("forward")
    def install(self) -> None:
        def timed(original: Function) -> Function:
            def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling() or not self.patches.applied:
                    return original(module, *args, **kwargs)
                if self.depth:
                    marks = self.process.tracker.marks
                    marks.cost += CALL_COST
                    if perf_counter() >= marks.closer_due and marks.here():
                        marks.closer()
                    return original(module, *args, **kwargs)
                if not self._begins(module, args, kwargs):
                    return original(module, *args, **kwargs)
                try:
                    output = original(module, *args, **kwargs)
                finally:
                    self.depth = 0
                    self.process.sink.forward_ends()
                self._ended(module, args, kwargs)
                return output

            return call

        self.patches.wrap(torch.nn.Module, "__call__", timed)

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
        return bool(self.depth)

    @guarded("forward")
    def _ended(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._model.is_main(module):
            self.on_model_ran(module, args, kwargs)
            if not (module.training and torch.is_grad_enabled()):
                self.process.sink.inferred()
