"""The hooks that stay on for every step: backward, the optimizer, GradScaler and CUDA graphs."""

from __future__ import annotations

import weakref
from sys import _getframe
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpuflow.probes.core.patches import Function
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch.detail import DetailSwitch
from gpuflow.record.schema import Phase


class TrainingProbe:
    def __init__(self, process: Process, detail: DetailSwitch) -> None:
        self.process, self._detail = process, detail
        self._training_graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._running: int | None = None  # the frame of the optimizer step that is being timed

    def install(self) -> None:
        for install in (self._hook_backward, self._hook_optimizers, self._hook_scaler, self._hook_graphs):
            install()

    @guarded("backward")
    def _hook_backward(self) -> None:
        process = self.process

        def timed(original: Function) -> Function:
            def backward(*args: Any, **kwargs: Any) -> Any:
                if is_compiling() or process.dormant or not (sink := process.sink).backward_begins():
                    return original(*args, **kwargs)
                hook = self._mark_end_of_own_work(args) if process.distributed and process.tracker.marks.open else None
                succeeded = False
                try:
                    result = original(*args, **kwargs)
                    succeeded = True
                    return result
                finally:
                    if hook:
                        hook.remove()
                    sink.backward_ends(succeeded)

            return backward

        def marked(original: Function) -> Function:
            def grad(*args: Any, **kwargs: Any) -> Any:
                """Its time is compute, but it is no sign of training: attacks and saliency maps use it too."""
                if is_dynamo_compiling() or not (marks := self.process.tracker.marks).here() or marks.in_backward:
                    return original(*args, **kwargs)
                marks.in_backward = True
                marks.enter(Phase.BACKWARD)
                try:
                    return original(*args, **kwargs)
                finally:
                    marks.in_backward = False
                    marks.leave(Phase.BACKWARD)

            return grad

        self.process.patches.wrap(torch.autograd, "backward", timed)
        self.process.patches.wrap(torch.autograd, "grad", marked)

    @guarded("backward")
    def _mark_end_of_own_work(self, args: tuple[Any, ...]) -> Any:
        """A callback queued at the start of backward runs before DDP's, which waits for the other ranks."""
        roots: Any = args[0] if args else None
        loss: Any = roots[0] if isinstance(roots, (list, tuple)) and roots else roots
        if type(loss) is not torch.Tensor or loss.grad_fn is None:
            return None
        marks = self.process.tracker.marks

        def queue(_: Any) -> None:
            torch.autograd.Variable._execution_engine.queue_callback(lambda: marks.enter(Phase.COLLECTIVE))

        return loss.register_hook(queue)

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
        def counted(original: Function) -> Function:
            def update(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if not is_dynamo_compiling():
                    self.process.sink.update_settled()
                return result

            return update

        self.process.patches.wrap(torch.amp.GradScaler, "update", counted)

    @guarded("CUDA graph")
    def _hook_graphs(self) -> None:
        def begins(original: Function) -> Function:
            def capture_begin(*args: Any, **kwargs: Any) -> Any:
                self._detail.suspend()
                self.process.sink.capture_begins()
                try:
                    return original(*args, **kwargs)
                except BaseException:
                    self.process.sink.capture_ends()
                    raise

            return capture_begin

        def ends(original: Function) -> Function:
            def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
                try:
                    return original(graph, *args, **kwargs)
                finally:
                    if self.process.sink.capture_ends():
                        self._training_graphs.add(graph)

            return capture_end

        def replays(original: Function) -> Function:
            def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
                result = original(graph, *args, **kwargs)
                trains = graph in self._training_graphs
                if not self.process.dormant and (trains or not self._detail.forwards.depth):  # else part of a forward
                    self.process.sink.replayed(trains)
                return result

            return replay

        for name, make in (("capture_begin", begins), ("capture_end", ends), ("replay", replays)):
            self.process.patches.wrap(torch.cuda.CUDAGraph, name, make)
