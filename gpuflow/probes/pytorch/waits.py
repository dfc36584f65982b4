"""Marks copies, syncs and collectives on detailed steps: the calls in which the host or the stream waits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from gpuflow.probes.core.patches import Function, Patches
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch.device_clock import CudaClock
from gpuflow.probes.pytorch.tensors import size_of
from gpuflow.record.schema import MarkFlag, Phase

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Wait = tuple[int, int, int]  # phase, flags, bytes
Classifier = Callable[[Args, Kwargs], Wait | None]

LARGE_COPY = 256 << 10
MAX_SUSPECT_COMPILES = 3
_SYNC: Wait = (Phase.SYNC, 0, 0)
_WAITING = (Phase.COPY, Phase.COPY_BACK, Phase.SYNC, Phase.COPY_WAIT)
_READS = ("item", "tolist", "nonzero", "__bool__", "__float__", "__int__")
_COLLECTIVES = (
    "allreduce", "allreduce_coalesced", "broadcast", "barrier", "reduce", "gather", "scatter", "send", "recv",
    "allgather", "_allgather_base", "all_gather_single", "allgather_into_tensor_coalesced", "reduce_scatter",
    "_reduce_scatter_base", "reduce_scatter_single", "alltoall", "alltoall_base", "all_to_all_single",
)  # fmt: skip


class WaitProbe:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.clock: CudaClock | None = None
        self._watching_cuda = self._watching_collectives = False
        self._methods, self._functions, self._streams = Patches(), Patches(), Patches()
        self._compiles_while_on = 0
        self._compiled = False
        self._side_stream_wait: int | None = None
        self._plain = (torch.Tensor, torch.nn.Parameter)

    def switch_on(self) -> None:
        self._streams.apply()
        if self._compiles_while_on < MAX_SUSPECT_COMPILES:
            self._methods.apply()
        if not self._compiled:  # compiled code checks that each function of torch's is the one that it traced
            self._functions.apply()

    def switch_off(self) -> None:
        self.leave_tensors_alone()
        self._streams.restore()

    def leave_tensors_alone(self) -> None:
        self._methods.restore()
        self._functions.restore()

    def compiling(self) -> None:
        """Code that calls `torch.Tensor.to(x)` unbound checks the method too, so our wrapper may be the reason."""
        self._compiled = True
        self._compiles_while_on += self._methods.applied

    @guarded("copy")
    def watch_cuda(self, clock: CudaClock) -> None:
        from torch.utils._device import _device_constructors

        self.clock = clock
        if self._watching_cuda:
            return
        self._watching_cuda = True
        methods: dict[str, Classifier] = {"to": self._to, "cuda": self._cuda, "cpu": self._cpu, "copy_": self._copy}
        for name, classify in {**methods, **dict.fromkeys(_READS, self._read)}.items():
            wrapper = self._wrap(self._methods, torch.Tensor, name, classify)
            if name in methods:
                torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(wrapper)
        _device_constructors()  # cached: it must list the originals
        for name in ("tensor", "as_tensor"):
            self._wrap(self._functions, torch, name, self._construct)
        self._wrap(self._functions, torch.cuda, "synchronize", lambda args, kwargs: _SYNC)
        for owner in (torch.cuda.Stream, torch.cuda.Event):
            self._wrap(self._streams, owner, "synchronize", lambda args, kwargs: _SYNC)
        self._wrap(self._streams, torch.cuda.Event, "wait", self._stream_waits)

    @guarded("collective")
    def watch_collectives(self) -> None:
        if self._watching_collectives:
            return
        self._watching_collectives, distributed = True, torch.distributed
        targets = [(distributed.ProcessGroup, name) for name in _COLLECTIVES]
        for owner, name in (*targets, (distributed.Work, "wait"), (distributed, "_broadcast_coalesced")):
            if hasattr(owner, name):
                self._wrap(self._streams, owner, name, self._collective)

    def _wrap(self, patches: Patches, owner: Any, name: str, classify: Classifier) -> Function:
        begins = functools.partial(self._begins, classify, patches is not self._streams)

        def marked(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling() or (phase := begins(args, kwargs)) is None:
                    return original(*args, **kwargs)
                try:
                    return original(*args, **kwargs)
                finally:
                    self.process.tracker.marks.leave(phase)

            return call

        return patches.wrap(owner, name, marked)

    @guarded("copy")
    def _begins(self, classify: Classifier, on_tensors: bool, args: Args, kwargs: Kwargs) -> int | None:
        if on_tensors and torch._C._has_torch_function(args):
            # __torch_function__ is handed whatever is on the class now, and tables of overrides know the original.
            self.leave_tensors_alone()
            return None
        marks = self.process.tracker.marks
        if not marks.here() or marks.phase in _WAITING or (wait := classify(args, kwargs)) is None:
            return None
        marks.enter(*wait, wait[0] != Phase.COLLECTIVE)
        return wait[0]

    def _to(self, args: Args, kwargs: Kwargs) -> Wait | None:
        target = kwargs.get("device", args[1] if len(args) > 1 else None)
        flags = [value for value in args[2:] if isinstance(value, bool)]
        return self._move(args[0], _device_type(target), kwargs.get("non_blocking", flags and flags[0]))

    def _cuda(self, args: Args, kwargs: Kwargs) -> Wait | None:
        return self._move(args[0], "cuda", kwargs.get("non_blocking", any(args[2:3])))

    def _cpu(self, args: Args, kwargs: Kwargs) -> Wait | None:
        return self._move(args[0], "cpu", False)

    def _copy(self, args: Args, kwargs: Kwargs) -> Wait | None:
        if not args[1:] or type(args[1]) not in self._plain:
            return None
        return self._move(args[1], args[0].device.type, kwargs.get("non_blocking", any(args[2:3])))

    def _construct(self, args: Args, kwargs: Kwargs) -> Wait | None:
        if not args or _device_type(kwargs.get("device")) != "cuda":
            return None
        if type(args[0]) in self._plain:
            return self._move(args[0], "cuda", False)
        return self._upload(MarkFlag.BLOCKING, int(getattr(args[0], "nbytes", 0)))

    def _move(self, source: Any, target: str | None, non_blocking: Any) -> Wait | None:
        if target == "cuda" and source.is_cpu and source.layout is torch.strided:
            flags = MarkFlag.PINNED * source.is_pinned() | MarkFlag.BLOCKING * (not non_blocking)
            return self._upload(flags, size_of(source))
        if target == "cpu" and source.is_cuda:
            size = size_of(source)
            if size >= LARGE_COPY and not self._on_side_stream():
                return Phase.COPY_BACK, MarkFlag.BLOCKING * (not non_blocking), size
            return None if non_blocking else _SYNC
        return None

    def _upload(self, flags: int, size: int) -> Wait:
        if self._on_side_stream():
            self._side_stream_wait = Phase.COPY_WAIT
            flags |= MarkFlag.SIDE_STREAM
        return Phase.COPY, flags, size

    def _read(self, args: Args, kwargs: Kwargs) -> Wait | None:
        return _SYNC if args[0].is_cuda else None

    def _collective(self, args: Args, kwargs: Kwargs) -> Wait | None:
        if self._on_side_stream():  # as in FSDP: it costs only what the training stream later waits for
            self._side_stream_wait = Phase.COLLECTIVE
            return None
        return Phase.COLLECTIVE, 0, 0

    def _stream_waits(self, args: Args, kwargs: Kwargs) -> Wait | None:
        """The training stream waits for another one, and so for whatever was last sent to such a stream."""
        clock = self.clock
        stream = kwargs.get("stream", args[1] if len(args) > 1 else None)
        if clock is None or self._side_stream_wait is None:
            return None
        waits = clock.on_training_stream() if stream is None else stream.stream_id == clock.stream.stream_id
        return (self._side_stream_wait, 0, 0) if waits else None

    def _on_side_stream(self) -> bool:
        clock = self.clock
        return clock is not None and not clock.on_training_stream()


def _device_type(target: Any) -> str | None:
    if isinstance(target, str):
        return target.partition(":")[0]
    if isinstance(target, torch.Tensor):
        target = target.device
    if isinstance(target, torch.device):
        return str(target.type)
    return "cuda" if type(target) is int else None
