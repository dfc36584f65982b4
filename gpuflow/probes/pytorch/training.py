"""The hooks that stay on for every step: backward, the optimizer, GradScaler and CUDA graphs."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpuflow.probes.core.edges import (
    BACKWARD,
    BACKWARD_END,
    BACKWARD_FAILED,
    OTHER_WORK,
    REPLAYED,
    SCALER_DECIDED,
    UPDATE,
    UPDATE_END,
)
from gpuflow.probes.core.objects import ByIdentity, is_a
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.splicing import whole
from gpuflow.probes.core.wrapping import FAILED, End
from gpuflow.probes.pytorch.detail import DetailSwitch
from gpuflow.probes.pytorch.efficiency import EfficiencyProbe
from gpuflow.probes.pytorch.tensors import TENSOR, has_own_storage, unseen
from gpuflow.record.schema import Phase
from gpuflow.record.unpatched import get_ident

MOST_NODES = 200  # A short search is enough, since the last layer's weights are near the loss.
MOST_SEARCHES = 20


class WeightWatch:
    def __init__(self) -> None:
        self.watched: Callable[[], Any] = lambda: None
        self._version = self._searches = 0

    @guarded("update")
    def find(self, roots: Any) -> None:
        """Picks a weight that this backward pass reaches, to see later whether the job updates it."""
        self._searches += 1
        loss = roots[0] if type(roots) in (list, tuple) and roots else roots
        if self._searches > MOST_SEARCHES or not is_a(loss, torch.Tensor):
            return
        with unseen():
            nodes = [TENSOR.grad_fn.__get__(loss)]
            for node in nodes:
                if type(node) is torch._C._functions.AccumulateGrad and is_a(node.variable, torch.nn.Parameter):
                    self.watched, self._version = weakref.ref(node.variable), TENSOR._version.__get__(node.variable)
                    return
                if node is not None and len(nodes) < MOST_NODES:
                    nodes += [following for following, _ in node.next_functions]

    @guarded("update")
    def changed(self) -> bool:
        if (weight := self.watched()) is None:
            return False
        with unseen():
            before, self._version = self._version, TENSOR._version.__get__(weight)
        return bool(before != self._version)


class TrainingProbe:
    def __init__(self, process: SharedState, detail: DetailSwitch, efficiency: EfficiencyProbe) -> None:
        self.process, self._detail, self._efficiency = process, detail, efficiency
        self._training_graphs: ByIdentity[bool] = ByIdentity()
        self.weights = WeightWatch()
        # Called as an update begins, unless its edge is buffered.
        self.on_update: Callable[[Any], None] = lambda optimizer: None

    def install(self) -> None:
        for install in (self._hook_backward, self._hook_optimizers, self._hook_scaler, self._hook_graphs):
            install()

    @guarded("backward")
    def _hook_backward(self) -> None:
        probe, process, note = self, self.process, self.process.edges.note

        def backward(tensors: Any) -> Any:
            if is_compiling():
                return whole()
            hook, result = None, FAILED
            try:
                if note(BACKWARD):
                    hook = probe._look_at_graph(tensors)
                elif probe._efficiency.counts_this_pass:
                    probe._efficiency.inner_backward_begins(tensors)
                return (result := whole())
            finally:
                if hook:
                    hook.remove()
                note(BACKWARD_FAILED if result is FAILED else BACKWARD_END)

        def grad() -> Any:
            """Its time is compute, but it is no sign of training: attacks and saliency maps use it too."""
            if is_dynamo_compiling():
                return whole()
            note(OTHER_WORK)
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
    def _look_at_graph(self, roots: Any) -> Any:
        """Returns a hook to remove after the pass, if it has added one."""
        self._efficiency.backward_begins(roots)
        if not self.process.tracker.cutter.updates.hooked and self.weights.watched() is None:
            self.weights.find(roots)
        return self.process.distributed and self._mark_end_of_own_work(roots)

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
        probe, note = self, self.process.edges.note
        depths: dict[int, int] = {}  # how deeply optimizer steps are nested, on each thread

        def before(optimizer: Any, args: Any, kwargs: Any) -> None:
            if is_dynamo_compiling():
                return
            if (thread := get_ident()) in depths and _inside_another_step(_getframe(1)):
                depths[thread] += 1
                return
            depths[thread] = 1
            if note(UPDATE):
                probe.on_update(optimizer)

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            if is_dynamo_compiling():
                return
            if (depth := depths.pop(thread := get_ident(), 0)) > 1:
                depths[thread] = depth - 1
            elif depth:
                note(UPDATE_END, weakref.ref(optimizer))

        for handle in (register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after)):
            self.process.on_end.append(handle.remove)

    @guarded("GradScaler")
    def _hook_scaler(self) -> None:
        note = self.process.edges.note

        def updating() -> Any:
            result = FAILED
            try:
                return (result := whole())
            finally:
                if not is_dynamo_compiling() and result is not FAILED:
                    note(SCALER_DECIDED)

        self.process.patches.splice_once_imported("scaler", updating, "GradScaler")

    @guarded("CUDA graph")
    def _hook_graphs(self) -> None:
        process, detail, training_graphs = self.process, self._detail, self._training_graphs

        def beginning(*_: Any, **__: Any) -> End:
            detail.suspend()
            process.tracker.capture_begins()
            return lambda result: result is FAILED and process.tracker.capture_ends()

        def ending(graph: Any, *_: Any, **__: Any) -> End:
            return lambda result: training_graphs.note(graph, process.tracker.capture_ends())

        def replaying(self: Any) -> Any:
            try:
                return whole()
            finally:
                trains = training_graphs.get(id(self), False)
                if trains or not detail.forwards.depth:  # Otherwise the replay is part of a forward pass.
                    process.edges.tell(REPLAYED, trains)

        process.patches.wrap("capture start", beginning, "CUDA graph")
        process.patches.wrap("capture end", ending, "CUDA graph")
        process.patches.splice("graph replay", replaying)


def _inside_another_step(frame: FrameType) -> bool:
    """Wrappers such as ZeRO call an inner optimizer. A step that raised never ended, so look at the stack."""
    outer = frame.f_back
    while outer is not None and outer.f_code is not frame.f_code:
        outer = outer.f_back
    return outer is not None
