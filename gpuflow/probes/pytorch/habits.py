"""Watches a few batches being made, for what would go wrong in a worker or in a cache."""

from __future__ import annotations

import ast
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch.utils.data import IterableDataset

from gpuflow.probes.core.definitions import definition_of
from gpuflow.probes.core.objects import is_a
from gpuflow.probes.core.reach import Reached
from gpuflow.probes.core.roots import is_user_file
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch import randomness
from gpuflow.probes.pytorch.datasets import changed, contents_of, lengths, outline
from gpuflow.probes.pytorch.tensors import unseen
from gpuflow.record.frames import is_own_file, module_of
from gpuflow.record.unpatched import perf_counter
from gpuflow.record.writer import Writer

FIRST_LOOKS = 2  # The first batches are all inspected. Each later look waits until the loader is OLDER times as old.
OLDER, SHARE_OF_TIME = 4, 0.002
MOST_GENERATORS = 16
CALLERS_READ = 3
_DIVIDES = re.compile(r"::|%|//|islice|range\(|shard|split|chunk")
_LIBRARIES_THAT_DIVIDE = re.compile(r"webdataset\.\w+\.split_by_worker|datasets\.iterable_dataset\.|litdata\.")

watching = threading.local()  # Its `.habits` is set while this thread makes a batch that is being inspected.


class HabitWatcher:
    """Watches one fetcher, from before its dataset is first iterated. It keeps none of the job's objects."""

    def __init__(self, writer: Writer, loader: int, dataset: Any, collate: Any) -> None:
        self._writer, self._loader, self._streams = writer, loader, is_a(dataset, IterableDataset)
        self.due = 0.0
        self._began, self._looks, self._cuda_calls = perf_counter(), 0, 0
        self._first = self._last = _states(dataset, collate)[0]  # the states of the dataset's random generators
        self._outline: dict[str, int] = {}
        self._lengths: dict[str, int] = {}
        self._shared: list[int] = []
        self._fields: dict[str, Any] = {}
        self._written: dict[str, Any] = {}
        self._drawn: dict[tuple[str | None, str], int | None] = {}

    @guarded("dataset")
    def asked_for_worker(self, caller: FrameType) -> None:
        """Notes a call of get_worker_info(). A dataset may call it only for a seed, without dividing its samples."""
        callers = list(_callers(caller))
        names = [f"{module_of(frame.f_code.co_filename)}.{frame.f_code.co_name}" for frame in callers]
        if names[0].startswith("torch.utils.data._utils") or is_own_file(caller.f_code.co_filename):
            return
        if self._streams and not self._fields.get("divides"):
            self._fields["divides"] = any(map(_LIBRARIES_THAT_DIVIDE.match, names)) or _own_code_divides(callers)
        self._fields["asks_for_worker"] = True

    @guarded("dataset")
    def batch_begins(self) -> None:
        watching.habits, self._cuda_calls = self, _cuda_calls()
        self._shared = list(map(randomness.state_of, randomness.shared_generators()))

    @guarded("dataset")
    def batch_ends(self, dataset: Any, collate: Any) -> None:
        watching.habits, started, fields = None, perf_counter(), self._fields
        fields["uses_cuda"] = fields.get("uses_cuda") or _cuda_calls() != self._cuda_calls
        draws = self._shared != list(map(randomness.state_of, randomness.shared_generators()))
        states, found = _states(dataset, collate)
        values, sizes = outline(found), lengths(found)
        # A stream may shuffle its files once, before it divides them. Every worker must then draw the same.
        if self._looks or not self._streams:
            moved = [key for key, state in states.items() if self._last.get(key, state) != state]
            self._drawn |= {key: hash(tuple(self._first[key])) if key in self._first else None for key in moved}
        if self._looks:  # the first batch may open files and fill in what was left for later
            fields["changes"] = list(dict.fromkeys(fields.get("changes", []) + changed(self._outline, values)))[:16]
        # A cache grows, or keeps its size. A stream's buffer may shrink, but each worker has a stream of its own.
        if not self._streams and (used_up := [path for path, n in sizes.items() if n < self._lengths.get(path, 0)]):
            fields["uses_up"] = used_up[0]
        self._last, self._outline, self._lengths, self._looks = states, values, sizes, self._looks + 1
        fields["draws"] = fields.get("draws") or draws or bool(self._drawn)
        fields["generators"] = [
            {"path": path, "how": how, "state": state} for (path, how), state in self._drawn.items()
        ][: MOST_GENERATORS + 1]
        if fields != self._written:
            self._written = dict(fields)
            self._writer.event("habits", loader=self._loader, began=self._began, **fields)
        if self._looks >= FIRST_LOOKS:
            now = perf_counter()
            self.due = now + max((OLDER - 1) * (now - self._began), (now - started) / SHARE_OF_TIME)


def _states(dataset: Any, collate: Any) -> tuple[dict[tuple[str | None, str], list[int]], list[Reached]]:
    """Returns the states of the dataset's generators, keyed by how to reseed them, and all that the dataset holds."""
    with unseen():
        found, states = contents_of(dataset, collate).found, dict[tuple[str | None, str], list[int]]()
        for path, how, generator in randomness.private_among(found):
            states.setdefault((path, how), []).append(randomness.state_of(generator))
        return states, found


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(CALLERS_READ):
        if frame is not None:
            yield frame
            frame = frame.f_back


def _own_code_divides(callers: list[FrameType]) -> bool:
    """Tells whether the code reads the worker's number and the count of workers, and cuts something into parts."""
    text = ""
    for code in (frame.f_code for frame in callers if is_user_file(frame.f_code.co_filename)):
        with suppress(ValueError, SyntaxError):
            text += ast.unparse(definition_of(code))
    return bool(re.search(r"\.id\b", text) and ".num_workers" in text and _DIVIDES.search(text))


def _cuda_calls() -> int:
    """Counts the allocations on any GPU and of pinned memory. Starting CUDA counts as one."""
    if not torch.cuda.is_initialized():
        return 0
    count = 1
    with suppress(RuntimeError, KeyError):  # other allocators keep no such count
        for device in filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
            count += torch._C._cuda_memoryStats(device)["allocation"]["all"]["allocated"]
    # Another loader's pinning would count.
    if not any("pin_memory" in thread.name for thread in threading.enumerate()):
        with suppress(AttributeError, RuntimeError, KeyError):  # older versions of torch keep no such count
            count += torch._C._cuda_hostMemoryStats()["active_requests"]["allocated"]
    return count
