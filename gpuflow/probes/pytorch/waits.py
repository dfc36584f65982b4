"""Marks copies, syncs and collectives on detailed steps: the calls in which the host or the stream waits."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from gpuflow.probes.core.objects import class_attribute
from gpuflow.probes.core.patches import Patches
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.splicing import whole
from gpuflow.probes.core.standins import MethodSwitch, StandIn
from gpuflow.probes.core.wrapping import End
from gpuflow.probes.pytorch.device_clock import CudaClock
from gpuflow.probes.pytorch.tensors import (
    TENSOR,
    has_no_gaps,
    has_own_storage,
    is_cuda,
    is_strided,
    size_of,
    undispatched,
    unseen,
)
from gpuflow.record.schema import MarkFlag, Phase

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Wait = tuple[int, int, int]  # phase, flags, bytes
Classifier = Callable[[Any, Args, Kwargs], Wait | None]  # gets the object whose method is called

LARGE_COPY = 256 << 10
MAX_SUSPECT_COMPILES = 3
MOST_CLASS_CHANGES = 50  # Python 3.13 stops caching look-ups on a class that has been changed 1,000 times
_SYNC: Wait = (Phase.SYNC, 0, 0)
_READ: Wait = (Phase.SYNC, MarkFlag.READ, 0)
_WAITING = (Phase.COPY, Phase.COPY_BACK, Phase.SYNC, Phase.COPY_WAIT)
_scriptable: list[StandIn] = []  # TorchScript knows them by id, so they must never be freed


class WaitProbe:
    def __init__(self, process: SharedState) -> None:
        self.process = process
        self.clock: CudaClock | None = None
        self.on_upload: Callable[[Any], None] = lambda tensor: None
        self._watching_cuda = self._watching_collectives = self.compiled = self._just_installed = False
        self._methods, self._constructors, self._broadcast = Patches(), Patches(), Patches()
        self._on_tensors: list[MethodSwitch] = []
        self._on_groups: list[MethodSwitch] = []
        self._suspect_compiles = self._class_changes = 0
        self._side_stream_wait: int | None = None
        # Not None inside a compiled function, between its graphs. Older versions of torch do not say.
        self._compiler_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
        process.on_end.append(self._methods.restore)

    def switch_on(self) -> None:
        harmless = self._suspect_compiles < MAX_SUSPECT_COMPILES and self._class_changes < MOST_CLASS_CHANGES
        self._just_installed = bool(harmless and not self._methods.applied and (self._on_tensors or self._on_groups))
        if self._just_installed:
            self._class_changes += 1
            self._methods.apply()
        for switch in (*self._on_tensors, *self._on_groups):
            switch.on = True
        self._broadcast.apply()
        if not self.compiled:  # compiled code checks that each function of torch's is the one that it traced
            self._constructors.apply()

    def switch_off(self) -> None:
        self.leave_tensors_alone()
        self._just_installed = False
        for switch in self._on_groups:
            switch.on = False
        self._broadcast.restore()

    def leave_tensors_alone(self) -> None:
        for switch in self._on_tensors:
            switch.on = False
        self._constructors.restore()

    def compile_begins(self) -> None:
        """Hides the switches from the compiler. If it compiles again as soon as they return, they may be the cause."""
        self._suspect_compiles += self._just_installed and self.compiled
        self.compiled = True
        self._methods.restore()

    @guarded("copy")
    def watch_cuda(self, clock: CudaClock) -> None:
        self.clock = clock
        if self._watching_cuda:
            return
        self._watching_cuda, probe, process = True, self, self.process
        copies: dict[str, Classifier] = {"to": self._to, "cuda": self._cuda, "cpu": self._cpu, "copy_": self._copy}

        def syncing() -> Any:
            if is_dynamo_compiling() or not process.tracker.marks.open or not (end := probe._mark(_SYNC)):
                return whole()
            try:
                return whole()
            finally:
                end(None)

        def waiting(stream: Any) -> Any:
            if is_dynamo_compiling() or not process.tracker.marks.open or not (end := probe._stream_waits(stream)):
                return whole()
            try:
                return whole()
            finally:
                end(None)

        def switch_copy(owner: type, name: str) -> MethodSwitch | None:
            return self._switch(self._on_tensors, owner, name, self._may_copy, copies[name])

        def switch_read(owner: type, name: str) -> MethodSwitch | None:
            launches = name == "nonzero"
            return self._switch(
                self._on_tensors, owner, name, _is_on_gpu, lambda tensor, *_: _SYNC if launches else self._read(tensor)
            )

        process.patches.splice("syncs", syncing)
        process.patches.splice("stream waits", waiting)
        self._methods.replace("tensor copies", switch_copy)
        self._methods.replace("tensor reads", switch_read)
        self._constructors.replace("tensor constructors", functools.partial(self._stand_in, self._construct))

    @guarded("collective")
    def watch_collectives(self) -> None:
        if self._watching_collectives:
            return
        self._watching_collectives = True

        def switch(owner: type, name: str) -> MethodSwitch | None:
            return self._switch(self._on_groups, owner, name, lambda one: type(one) is owner, self._collective)

        self._methods.replace("collectives", switch)
        self._broadcast.replace("buffer broadcast", functools.partial(self._stand_in, self._collective))

    def _switch(
        self, group: list[MethodSwitch], owner: type, name: str, wants: Callable[[Any], bool], classify: Classifier
    ) -> MethodSwitch | None:
        if not hasattr(original := class_attribute(owner, name), "__get__"):  # the job has put something there
            return None
        group.append(MethodSwitch(original, wants, functools.partial(self._begins, classify)))
        return group[-1]

    def _stand_in(self, classify: Classifier, owner: Any, name: str) -> StandIn | None:
        if type(original := getattr(owner, name)) is not BuiltinFunctionType:
            return None
        _scriptable.append(stand_in := StandIn(original, functools.partial(self._begins, classify)))
        if operator := torch.jit._builtins._find_builtin(original):
            torch.jit._builtins._register_builtin(stand_in, operator)
        return stand_in

    def _may_copy(self, tensor: Any) -> bool:
        """Compiled code may hold a bound method across a graph break, and then checks what it is."""
        return has_own_storage(tensor) and not (self.compiled and self._compiler_callback())

    @guarded("copy")
    def _begins(self, classify: Classifier, called: Any, args: Args, kwargs: Kwargs) -> End | None:
        # While a model is traced nothing is copied, and even asking for a size would enter the graph.
        if not self.process.tracker.marks.here() or is_compiling() or torch._C._is_tracing():
            return None
        with unseen(), undispatched():
            wait = classify(getattr(called, "__self__", None), args, kwargs)
        end = wait and self._mark(wait)
        return functools.partial(self._collective_began, end) if classify == self._collective else end

    @guarded("collective")
    def _collective_began(self, end: End | None, work: Any) -> None:
        """An asynchronous collective runs on its own stream, where no event shows it. Later marks poll its handle."""
        marks = self.process.tracker.marks
        if runs_beside := self.clock is not None and type(work) is torch.distributed.Work:
            # The job's own handle, held weakly, since it keeps the collective's tensors alive.
            marks.new_exchange = functools.partial(_is_under_way, weakref.ref(work))
        if end:
            end(work)
        elif runs_beside and marks.open:
            marks.closer()

    def _mark(self, wait: Wait) -> End | None:
        """Begins a wait, and returns a function that ends it."""
        marks = self.process.tracker.marks
        if not marks.here() or marks.phase in _WAITING:
            return None
        marks.enter(*wait, wait[0] != Phase.COLLECTIVE)

        def end(result: Any) -> None:
            marks.leave(wait[0])
            if wait[0] == Phase.COPY:
                self.on_upload(result)

        return end

    def _to(self, tensor: Any, args: Args, kwargs: Kwargs) -> Wait | None:
        target = kwargs.get("device", args[0] if args else None)
        return self._move(tensor, _device_type(target), _non_blocking(args, kwargs))

    def _cuda(self, tensor: Any, args: Args, kwargs: Kwargs) -> Wait | None:
        return self._move(tensor, "cuda", _non_blocking(args, kwargs))

    def _cpu(self, tensor: Any, args: Args, kwargs: Kwargs) -> Wait | None:
        return self._move(tensor, "cpu", False)

    def _copy(self, tensor: Any, args: Args, kwargs: Kwargs) -> Wait | None:
        if not args or not has_own_storage(args[0]):
            return None
        return self._move(args[0], _device_type(tensor), _non_blocking(args, kwargs))

    def _construct(self, _: Any, args: Args, kwargs: Kwargs) -> Wait | None:
        if not args or _device_type(kwargs.get("device")) != "cuda":
            return None
        if has_own_storage(args[0]):
            return self._move(args[0], "cuda", False)
        return self._upload(MarkFlag.BLOCKING, args[0].nbytes if type(args[0]).__module__ == "numpy" else 0)

    def _move(self, source: Any, target: str | None, non_blocking: bool) -> Wait | None:
        if not is_strided(source):
            return None
        if target == "cuda" and TENSOR.is_cpu.__get__(source):
            is_pinned = TENSOR.is_pinned(source) and has_no_gaps(source)  # or torch first copies it to pageable memory
            flags = MarkFlag.PINNED * is_pinned | MarkFlag.BLOCKING * (not non_blocking)
            return self._upload(flags, size_of(source))
        if target == "cpu" and is_cuda(source):
            size = size_of(source)
            if size >= LARGE_COPY and not self._on_side_stream():
                return Phase.COPY_BACK, MarkFlag.BLOCKING * (not non_blocking), size
            return None if non_blocking else self._read(source)
        return None

    def _read(self, tensor: Any) -> Wait:
        clock = self.clock
        return _READ if clock and TENSOR.get_device(tensor) == clock.device and clock.on_training_stream() else _SYNC

    def _upload(self, flags: int, size: int) -> Wait:
        if self._on_side_stream():
            self._side_stream_wait = Phase.COPY_WAIT
            flags |= MarkFlag.SIDE_STREAM
        return Phase.COPY, flags, size

    def _collective(self, _: Any, args: Args, kwargs: Kwargs) -> Wait | None:
        if self._on_side_stream():  # As in FSDP. It costs only the time that the training stream later waits for it.
            self._side_stream_wait = Phase.COLLECTIVE
            return None
        return Phase.COLLECTIVE, 0, 0

    @guarded("copy")
    def _stream_waits(self, stream: Any) -> End | None:
        """The training stream waits for another one, and so for whatever was last sent to such a stream."""
        clock = self.clock
        if clock is None or self._side_stream_wait is None:
            return None
        waits = clock.on_training_stream() if stream is None else stream.stream_id == clock.stream.stream_id
        return self._mark((self._side_stream_wait, 0, 0)) if waits else None

    def _on_side_stream(self) -> bool:
        clock = self.clock
        return clock is not None and not clock.on_training_stream()


def _is_under_way(handle: Callable[[], Any]) -> bool:
    return (work := handle()) is not None and not work.is_completed()


def _is_on_gpu(tensor: Any) -> bool:
    with unseen():
        return has_own_storage(tensor) and is_cuda(tensor)


def _non_blocking(args: Args, kwargs: Kwargs) -> bool:
    """When passed by position, non_blocking is the first bool in each of these methods."""
    return kwargs.get("non_blocking", next((value for value in args if type(value) is bool), False)) is True


def _device_type(target: Any) -> str | None:
    if type(target) is str:
        return target.partition(":")[0]
    if has_own_storage(target):
        target = TENSOR.device.__get__(target)
    if type(target) is torch.device:
        return str(target.type)
    return "cuda" if type(target) is int else None
