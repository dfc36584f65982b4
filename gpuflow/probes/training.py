"""The hooks that stay on for every step: backward, the optimizer, GradScaler and CUDA graphs."""

from __future__ import annotations

import weakref
from sys import _getframe
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpuflow.probes.patches import Function
from gpuflow.probes.safety import guarded
from gpuflow.record.schema import Phase, StepFlag, StepKind

if TYPE_CHECKING:
    from gpuflow.probes.session import Session


class TrainingProbe:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._training_graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._captured_optimizer = False
        self._lead: weakref.ref[Any] | None = None
        self._stepped: set[int] = set()
        self._running: int | None = None
        self._started = self._backward_before = 0.0
        self._stepped_in_backward = False

    def install(self) -> None:
        for install in (self._hook_backward, self._hook_optimizers, self._hook_scaler, self._hook_graphs):
            install()

    @guarded("backward")
    def _hook_backward(self) -> None:
        def timed(original: Function) -> Function:
            def backward(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return original(*args, **kwargs)
                tracker = self.session.tracker
                marks = tracker.marks
                if tracker.routine and tracker.thread == get_ident() and not marks.in_backward:
                    marks.in_backward, started = True, perf_counter()
                    try:
                        result = original(*args, **kwargs)
                    finally:
                        tracker.backward += perf_counter() - started
                        tracker.backwards += 1
                        marks.in_backward = False
                    if self._stepped_in_backward:
                        self._backward_succeeded()
                    return result
                if (begun := self._backward_begins(args)) is None:
                    return original(*args, **kwargs)
                try:
                    result = original(*args, **kwargs)
                finally:
                    self._backward_ends(*begun)
                self._backward_succeeded()
                return result

            return backward

        def marked(original: Function) -> Function:
            def grad(*args: Any, **kwargs: Any) -> Any:
                """Its time is compute, but it is no sign of training: attacks and saliency maps use it too."""
                if is_dynamo_compiling() or not (marks := self.session.tracker.marks).here() or marks.in_backward:
                    return original(*args, **kwargs)
                marks.in_backward = True
                marks.enter(Phase.BACKWARD)
                try:
                    return original(*args, **kwargs)
                finally:
                    marks.in_backward = False
                    marks.leave(Phase.BACKWARD)

            return grad

        self.session.patches.wrap(torch.autograd, "backward", timed)
        self.session.patches.wrap(torch.autograd, "grad", marked)

    @guarded("backward")
    def _backward_begins(self, args: tuple[Any, ...]) -> tuple[float, Any] | None:
        tracker = self.session.tracker
        if tracker.marks.in_backward or tracker.capturing or self.session.dormant or is_compiling():
            return None
        if tracker.thread != get_ident():
            tracker.adopt_thread()
        tracker.marks.in_backward, tracker.evaluating = True, None
        hook = None
        if tracker.marks.open:
            tracker.marks.enter(Phase.BACKWARD)
            if self.session.distributed and args:
                hook = self._mark_end_of_own_work(args[0])
        return perf_counter(), hook

    def _mark_end_of_own_work(self, roots: Any) -> Any:
        """A callback queued at the start of backward runs before DDP's, which waits for the other ranks."""
        loss = roots[0] if isinstance(roots, (list, tuple)) and roots else roots
        if type(loss) is not torch.Tensor or loss.grad_fn is None:
            return None
        marks = self.session.tracker.marks

        def queue(_: Any) -> None:
            torch.autograd.Variable._execution_engine.queue_callback(lambda: marks.enter(Phase.COLLECTIVE))

        return loss.register_hook(queue)

    @guarded("backward")
    def _backward_ends(self, started: float, hook: Any) -> None:
        tracker = self.session.tracker
        tracker.backward += perf_counter() - started
        tracker.backwards += 1
        tracker.marks.in_backward = False
        if hook:
            hook.remove()
        if tracker.marks.open:
            tracker.marks.leave(Phase.BACKWARD)

    @guarded("backward")
    def _backward_succeeded(self) -> None:
        if self._stepped_in_backward:
            self._stepped_in_backward = False
            self.session.tracker.optimizer_stepped()
        elif not self.session.model.has_optimizer:
            self.session.tracker.work_ended(StepKind.BACKWARD)

    @guarded("optimizer")
    def _hook_optimizers(self) -> None:
        def before(optimizer: Any, args: Any, kwargs: Any) -> None:
            if is_dynamo_compiling():
                return
            tracker = self.session.tracker
            if tracker.routine and not (self._running or tracker.marks.in_backward) and tracker.thread == get_ident():
                self._running, self._started, self._backward_before = id(_getframe(1)), perf_counter(), tracker.backward
            else:
                self._optimizer_begins(_getframe(1))

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            if is_dynamo_compiling() or self._running != id(_getframe(1)):
                return
            tracker, lead = self.session.tracker, self._lead
            if tracker.routine and lead and lead() is optimizer and not self._stepped:
                self._running, now = None, perf_counter()
                tracker.optimizer = now - self._started - (tracker.backward - self._backward_before)
                tracker.routine_step_ended(now)
            else:
                self._optimizer_ends(optimizer)

        for handle in (register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after)):
            self.session.on_end.append(handle.remove)

    @guarded("optimizer")
    def _optimizer_begins(self, frame: FrameType) -> None:
        tracker = self.session.tracker
        if self.session.dormant or (self._running and self._inside_another_step(frame)):
            return
        if tracker.capturing or tracker.marks.in_backward:
            self._captured_optimizer |= tracker.capturing
            self._stepped_in_backward |= not tracker.capturing
            return
        if tracker.thread != get_ident():
            tracker.adopt_thread()
        if tracker.marks.open:
            tracker.marks.enter(Phase.OPTIMIZER)
        self._running, self._started, self._backward_before = id(frame), perf_counter(), tracker.backward

    def _inside_another_step(self, frame: FrameType) -> bool:
        """Wrappers such as ZeRO call an inner optimizer. A step that raised never ended, so look at the stack."""
        outer = frame.f_back
        while outer is not None and not (id(outer) == self._running and outer.f_code is frame.f_code):
            outer = outer.f_back
        return outer is not None

    @guarded("optimizer")
    def _optimizer_ends(self, optimizer: Any) -> None:
        tracker = self.session.tracker
        self._running = None
        tracker.optimizer += max(0.0, perf_counter() - self._started - (tracker.backward - self._backward_before))
        if tracker.marks.open:
            tracker.marks.leave(Phase.OPTIMIZER)
        # With several optimizers the first one counts the steps, until another one steps twice without it.
        lead = self._lead() if self._lead else None
        if lead is not optimizer:
            self.session.model.saw_optimizer(optimizer)
            if lead is not None and id(optimizer) not in self._stepped:
                self._stepped.add(id(optimizer))
                return
            self._lead = weakref.ref(optimizer)
        self._stepped.clear()
        tracker.optimizer_stepped()

    @guarded("GradScaler")
    def _hook_scaler(self) -> None:
        def counted(original: Function) -> Function:
            def update(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if not is_dynamo_compiling():
                    self._scaler_updated()
                return result

            return update

        self.session.patches.wrap(torch.amp.GradScaler, "update", counted)

    @guarded("GradScaler")
    def _scaler_updated(self) -> None:
        """On overflow the scaler skips the optimizer, but the step's work was done."""
        tracker = self.session.tracker
        if tracker.backward and not tracker.optimizer and tracker.thread == get_ident():
            tracker.optimizer_stepped(StepFlag.SKIPPED)

    @guarded("CUDA graph")
    def _hook_graphs(self) -> None:
        def begins(original: Function) -> Function:
            def capture_begin(*args: Any, **kwargs: Any) -> Any:
                self.session.suspend_detail()
                self.session.tracker.capturing, self._captured_optimizer = True, False
                try:
                    return original(*args, **kwargs)
                except BaseException:
                    self.session.tracker.capturing = False
                    raise

            return capture_begin

        def ends(original: Function) -> Function:
            def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
                try:
                    return original(graph, *args, **kwargs)
                finally:
                    self.session.tracker.capturing = False
                    if self._captured_optimizer:
                        self._training_graphs.add(graph)

            return capture_end

        def replays(original: Function) -> Function:
            def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
                result = original(graph, *args, **kwargs)
                self._replayed(graph)
                return result

            return replay

        for name, make in (("capture_begin", begins), ("capture_end", ends), ("replay", replays)):
            self.session.patches.wrap(torch.cuda.CUDAGraph, name, make)

    @guarded("CUDA graph")
    def _replayed(self, graph: Any) -> None:
        tracker = self.session.tracker
        if self.session.dormant or tracker.thread not in (None, get_ident()):
            return
        tracker.adopt_thread()
        if graph in self._training_graphs:
            tracker.optimizer_stepped()
        elif not self.session.forwards.depth and not self.session.model.has_optimizer:
            tracker.work_ended(StepKind.FORWARD)
