"""The hooks that stay on for every step: backward, the optimizer, GradScaler and CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpuflow.probes.core.objects import ByIdentity
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.routine import BACKWARD, NOT_NOTED, UPDATE, UPDATE_END
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.splicing import whole
from gpuflow.probes.pytorch.detail import DetailSwitch
from gpuflow.probes.pytorch.efficiency import EfficiencyProbe
from gpuflow.probes.pytorch.tensors import TENSOR, has_own_storage, unseen
from gpuflow.probes.pytorch.weights import WeightWatch
from gpuflow.record.schema import Phase

_FAILED = object()


class TrainingProbe:
    def __init__(self, process: Process, detail: DetailSwitch, efficiency: EfficiencyProbe) -> None:
        self.process, self._detail, self._efficiency = process, detail, efficiency
        self._training_graphs: ByIdentity[bool] = ByIdentity()
        self.weights = WeightWatch()
        self.on_update: Callable[[Any], None] = lambda optimizer: None  # as one begins, outside a routine

    def install(self) -> None:
        for install in (self._hook_backward, self._hook_optimizers, self._hook_scaler, self._hook_graphs):
            install()

    @guarded("backward")
    def _hook_backward(self) -> None:
        probe, process, routine = self, self.process, self.process.routine

        def backward(tensors: Any) -> Any:
            if is_dynamo_compiling():
                return whole()
            hook, result = None, _FAILED
            if len(times := routine.times) == BACKWARD and routine.thread == get_ident():
                times.append(perf_counter())
            elif not (process.dormant or is_compiling()) and process.sink.backward_begins():
                times, hook = NOT_NOTED, process.distributed and probe._mark_end_of_own_work(tensors)
                probe._efficiency.backward_begins(tensors)
                if not process.tracker.updates.hooked and probe.weights.watched() is None:
                    probe.weights.find(tensors)
            else:
                return whole()
            try:
                return (result := whole())
            finally:
                if hook:
                    hook.remove()
                if times is routine.times and result is not _FAILED:
                    times.append(perf_counter())
                else:
                    process.sink.backward_ends(result is not _FAILED)

        def grad() -> Any:
            """Its time is compute, but it is no sign of training: attacks and saliency maps use it too."""
            if is_dynamo_compiling():
                return whole()
            process.tracker.other_work = True
            if not (marks := process.tracker.marks).here() or marks.in_backward:
                return whole()
            marks.in_backward = True
            marks.enter(Phase.BACKWARD)
            try:
                return whole()
            finally:
                marks.in_backward = False
                marks.leave(Phase.BACKWARD)

        process.patches.splice("backward", backward)
        process.patches.splice("grad", grad)

    @guarded("backward")
    def _mark_end_of_own_work(self, roots: Any) -> Any:
        """A callback queued at the start of backward runs before DDP's, which waits for the other ranks."""
        loss = roots[0] if type(roots) in (list, tuple) and roots else roots
        if not (marks := self.process.tracker.marks).open:
            return None

        def queue(_: Any) -> None:
            torch.autograd.Variable._execution_engine.queue_callback(lambda: marks.enter(Phase.COLLECTIVE))

        with unseen():
            has_graph = has_own_storage(loss) and TENSOR.grad_fn.__get__(loss) is not None
            return torch.Tensor.register_hook(loss, queue) if has_graph else None

    @guarded("optimizer")
    def _hook_optimizers(self) -> None:
        probe, process, routine = self, self.process, self.process.routine
        depth = thread = 0  # of optimizer steps, counted from the one that is being timed on that thread

        def before(optimizer: Any, args: Any, kwargs: Any) -> None:
            nonlocal depth, thread
            if is_dynamo_compiling():
                return
            if len(routine.times) == UPDATE and routine.optimizer == id(optimizer):
                routine.times.append(perf_counter())
                depth, thread = 1, get_ident()
            elif (depth or process.tracker.guests.threads) and _inside_another_step(_getframe(1)):
                if thread == get_ident():
                    depth += bool(depth)
            elif not process.dormant and process.sink.update_begins():
                depth, thread = 1, get_ident()
                probe.on_update(optimizer)
            else:
                if thread == get_ident():
                    depth = 0
                process.tracker.guests.updated(optimizer)

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            nonlocal depth
            if is_dynamo_compiling() or not depth or thread != get_ident():
                return
            if not (depth := depth - 1):
                if len(routine.times) == UPDATE_END:
                    process.sink.routine_ends(optimizer)
                else:
                    process.sink.update_ends(optimizer)

        for handle in (register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after)):
            self.process.on_end.append(handle.remove)

    @guarded("GradScaler")
    def _hook_scaler(self) -> None:
        process = self.process

        def updating() -> Any:
            result = _FAILED
            try:
                return (result := whole())
            finally:
                if not is_dynamo_compiling() and result is not _FAILED:
                    process.sink.update_settled()

        process.patches.splice_once_imported("scaler", updating, "GradScaler")

    @guarded("CUDA graph")
    def _hook_graphs(self) -> None:
        process, detail, training_graphs = self.process, self._detail, self._training_graphs

        def beginning() -> Any:
            detail.suspend()
            process.sink.capture_begins()
            try:
                return whole()
            except BaseException:
                process.sink.capture_ends()
                raise

        def ending(self: Any) -> Any:
            try:
                return whole()
            finally:
                training_graphs.note(self, process.sink.capture_ends())

        def replaying(self: Any) -> Any:
            try:
                return whole()
            finally:
                trains = training_graphs.get(id(self), False)
                if not process.dormant and (trains or not detail.forwards.depth):  # else part of a forward
                    process.sink.replayed(trains)

        process.patches.splice("capture start", beginning)
        process.patches.splice("capture end", ending)
        process.patches.splice("graph replay", replaying)


def _inside_another_step(frame: FrameType) -> bool:
    """Wrappers such as ZeRO call an inner optimizer. A step that raised never ended, so look at the stack."""
    outer = frame.f_back
    while outer is not None and outer.f_code is not frame.f_code:
        outer = outer.f_back
    return outer is not None
