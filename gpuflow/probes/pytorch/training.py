"""The hooks that stay on for every step: backward, the optimizer, GradScaler and CUDA graphs."""

from __future__ import annotations

from gpuflow.probes.pytorch.tensors import unseen
from sys import _getframe
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpuflow.probes.core.objects import ByIdentity
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.splicing import whole
from gpuflow.probes.pytorch.detail import DetailSwitch
from gpuflow.record.schema import Phase

_FAILED = object()


class TrainingProbe:
    def __init__(self, process: Process, detail: DetailSwitch) -> None:
        self.process, self._detail = process, detail
        self._training_graphs: ByIdentity[bool] = ByIdentity()
        self._running: int | None = None  # the frame of the optimizer step that is being timed

    def install(self) -> None:
        for install in (self._hook_backward, self._hook_optimizers, self._hook_scaler, self._hook_graphs):
            install()

    @guarded("backward")
    def _hook_backward(self) -> None:
        probe, process = self, self.process

        def backward(tensors: Any) -> Any:
            if is_compiling() or process.dormant or not (sink := process.sink).backward_begins():
                return whole()
            hook = probe._mark_end_of_own_work(tensors) if process.distributed and process.tracker.marks.open else None
            result = _FAILED
            try:
                return (result := whole())
            finally:
                if hook:
                    hook.remove()
                sink.backward_ends(result is not _FAILED)

        def grad() -> Any:
            """Its time is compute, but it is no sign of training: attacks and saliency maps use it too."""
            if is_dynamo_compiling() or not (marks := process.tracker.marks).here() or marks.in_backward:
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
        marks = self.process.tracker.marks

        def queue(_: Any) -> None:
            torch.autograd.Variable._execution_engine.queue_callback(lambda: marks.enter(Phase.COLLECTIVE))

        with unseen():
            return loss.register_hook(queue) if type(loss) is torch.Tensor and loss.grad_fn is not None else None

    @guarded("optimizer")
    def _hook_optimizers(self) -> None:
        process = self.process

        def before(optimizer: Any, args: Any, kwargs: Any) -> None:
            if is_dynamo_compiling() or process.dormant:
                return
            if not (self._running and self._inside_another_step(_getframe(1))) and process.sink.update_begins():
                self._running = id(_getframe(1))

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not is_dynamo_compiling() and self._running == id(_getframe(1)):
                self._running = None
                process.sink.update_ends(optimizer)

        for handle in (register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after)):
            self.process.on_end.append(handle.remove)

    def _inside_another_step(self, frame: FrameType) -> bool:
        """Wrappers such as ZeRO call an inner optimizer. A step that raised never ended, so look at the stack."""
        outer = frame.f_back
        while outer is not None and not (id(outer) == self._running and outer.f_code is frame.f_code):
            outer = outer.f_back
        return outer is not None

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

        process.patches.splice("scaler", updating)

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
