"""Sees the model's forward pass. The wrapper costs too much for every step, so it is on for some only."""

from __future__ import annotations

from threading import get_ident, main_thread
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from gpuflow.probes.patches import Function, Patches
from gpuflow.probes.safety import guarded
from gpuflow.record.schema import Phase, StepFlag, StepKind

if TYPE_CHECKING:
    from gpuflow.probes.session import Session

CALL_COST = 0.6e-6  # seconds that passing through the wrapper adds to a nested module


class ForwardProbe:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.patches = Patches()
        self.depth = 0

    @guarded("forward")
    def install(self) -> None:
        def timed(original: Function) -> Function:
            def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling() or not self.patches.applied:
                    return original(module, *args, **kwargs)
                if self.depth:
                    marks = self.session.tracker.marks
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
                    self.session.tracker.marks.leave(Phase.FORWARD)
                self._ended(module, args, kwargs)
                return output

            return call

        self.patches.wrap(torch.nn.Module, "__call__", timed)

    @guarded("forward")
    def _begins(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        tracker = self.session.tracker
        if tracker.in_fetch or tracker.marks.in_backward or tracker.capturing or self.session.dormant:
            return False
        if is_compiling() or torch._C._is_tracing():
            return False
        if get_ident() != (tracker.thread or main_thread().ident) and (
            tracker.thread or not self.session.loaders.fetches_here()
        ):
            return False
        if not self.session.model.saw_forward(module, args, kwargs):
            # A loss or a transform. On a CPU its time is still compute, but it is no sign of a step.
            if not tracker.marks.open:
                return False
        else:
            tracker.adopt_thread()
            if torch.is_grad_enabled():
                tracker.flags |= StepFlag.GRAD_ON
        self.depth = 1
        if tracker.marks.open:
            tracker.marks.enter(Phase.FORWARD)
        return True

    @guarded("forward")
    def _ended(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        session = self.session
        if not session.model.is_main(module):
            return
        if session.trial:
            session.trial.forward_ended(module, args, kwargs)
        if not session.model.has_optimizer and not (module.training and torch.is_grad_enabled()):
            session.tracker.work_ended(StepKind.FORWARD)
