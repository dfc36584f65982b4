"""Times the making of each batch, in a worker or in the training process: samples, collate and transforms."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Iterator, Sequence
from operator import sub
from pathlib import PurePath
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from gpuflow.probes.core.objects import attributes, class_attribute, field, is_a
from gpuflow.probes.core.recorder import CpuClock, Recorder
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch import work
from gpuflow.probes.pytorch.habits import HabitWatcher
from gpuflow.probes.pytorch.loader_settings import length_of
from gpuflow.probes.pytorch.transforms import TransformTimer
from gpuflow.record.masking import mask_text
from gpuflow.record.schema import BATCHES, NO_INDEX, TOKENS, UNKNOWN
from gpuflow.record.unpatched import perf_counter, process_time

LISTS = (
    "samples", "imgs", "im_files", "image_files", "img_files", "image_paths", "img_paths", "file_paths", "filepaths",
    "filenames", "files", "paths", "images", "keys", "ids",
)  # fmt: skip
LONGEST_NAME = 300  # A longer string is probably the sample itself, such as a text.
SLOW_SAMPLE = 100e-6  # below this, finer timing would cost more than a hundredth of the work
SLOW_BATCH = 2e-3
# To name a rare slow sample, each sample is timed in the batches after a slow one. The slow batch's time, divided
# by this price, gives their number. One chance delay therefore costs at most about half as much again in timing.
PRICE_OF_WATCHING, MOST_WATCHED = 100e-6, 20_000
# Transforms are timed in every batch that is watched closely. Their totals are written for the job's first batches,
# and then at intervals of a tenth of the loader's age, kept within these bounds in seconds.
BATCHES_WITH_TRANSFORMS, TRANSFORM_INTERVALS = 3, (0.5, 10.0)
COUNTING_SHARE = 0.002  # Counting tokens may take this share of the time. With a mask, that covers most batches.
SAMPLES_NAMED = 10  # as many as a report lists


@guarded("sample name")
def sample_name(dataset: Any, index: int) -> str | None:
    fields, lookup = attributes(dataset), class_attribute(type(dataset), "__getitem__")
    if lookup is Subset.__getitem__:
        inner = _item(fields["indices"], index)
        return sample_name(fields["dataset"], inner) if type(inner) is int else None
    if lookup is ConcatDataset.__getitem__:
        part = bisect.bisect_right(ends := fields["cumulative_sizes"], index)
        return sample_name(fields["datasets"][part], index - (ends[part - 1] if part else 0))
    for attribute in LISTS:
        entry = _item(fields.get(attribute), index)
        entry = _item(entry, 0) if type(entry) in (tuple, list) else entry  # a file and its label
        if is_a(entry, str, PurePath) and type(entry).__module__.partition(".")[0] in ("builtins", "pathlib", "numpy"):
            return mask_text(name) if 0 < len(name := str(entry)) <= LONGEST_NAME else None
    return None


def _item(sequence: Any, index: int) -> Any:
    kind = type(sequence)
    if kind in (list, tuple, range):
        return sequence[index] if -len(sequence) <= index < len(sequence) else None
    if (kind.__module__, kind.__name__) == ("numpy", "ndarray") and sequence.ndim == 1 and 0 <= index < len(sequence):
        return sequence.item(index)
    return None


_UNMEASURED: tuple[float, ...] = (UNKNOWN, UNKNOWN, UNKNOWN, 0.0, NO_INDEX)
_pack = BATCHES.pack


class _StampedIndices(list[Any]):
    """Stamps the time as the fetcher moves from one index to the next, so the dataset needs no proxy."""

    stamps: Sequence[float] = ()

    def __iter__(self) -> Iterator[Any]:
        stamps: list[float] = []
        self.stamps = stamps
        for index in super().__iter__():
            stamps.append(perf_counter())
            yield index
        stamps.append(perf_counter())


_SIZED = (list, _StampedIndices, tuple, range)


class BatchTimer:
    """Times one fetcher's batches. After quick batches it notes only two durations, and otherwise it measures more."""

    def __init__(
        self, fetcher: Any, recorder: Recorder, loader: int, in_worker: bool, early: bool, habits: HabitWatcher | None
    ) -> None:
        self.watching, self.streams = True, "ended" in attributes(fetcher)
        self.due = self._tokens_due = 0.0  # From `due` on, even a quick batch must go through `made`.
        self._habits, self._looking = habits, False
        self.recorder, self.loader, self._in_worker = recorder, loader, in_worker
        self._append = recorder.writer.appender(BATCHES)
        self._collates = bool(fetcher.auto_collation)
        self._by_index = self._collates and _reads_one_index_at_a_time(fetcher.dataset)
        self._transforms = TransformTimer(fetcher.dataset)
        self._judges_transforms = habits is not None
        self._clock: CpuClock | None = None
        self._process_cpu = process_time() - recorder.cpu_seconds
        self._count = 0  # the number of batches that were not quick
        self.quick = 0.0  # A batch that takes fewer seconds than this needs only `defer`.
        self.defer = recorder.writer.deferrer(BATCHES, _pack_quick)
        self._closely = 2  # batches whose samples are still to be timed
        self._timing_transforms = False
        self._slowest = [SLOW_SAMPLE] * SAMPLES_NAMED  # a heap
        self._began = perf_counter() if early else -math.inf  # Later epochs get the longest interval.
        self._transforms_due = 0.0 if early else perf_counter() + TRANSFORM_INTERVALS[1]
        self._timed_samples, self._timed_wall, self._timed_queued = 0, 0.0, 0.0

    @property
    def has_run(self) -> bool:
        return self._clock is not None

    def watch(self, fetcher: Any, indices: Any) -> Any:
        self._prepare(fetcher)
        return _StampedIndices(indices) if self._closely and self._by_index and type(indices) is list else indices

    @guarded("batch")
    def _prepare(self, fetcher: Any) -> None:
        wanted = self._closely > 0 or perf_counter() >= self._transforms_due
        if self._habits and perf_counter() >= self._habits.due:
            self._looking = True
            self._habits.batch_begins()
        self._timing_transforms = wanted and self._transforms.start(fetcher.dataset, self._judges_transforms)
        self._clock = self._clock or CpuClock()
        self._clock.cpu()
        if not self._in_worker:  # between batches, the other threads work for the model
            self._process_cpu = process_time() - self.recorder.cpu_seconds

    def made(self, fetcher: Any, indices: Any, started: float, loaded: float, batch: Any) -> None:
        """`loaded` is when collating began, or 0 if it never did."""
        now, measured = perf_counter(), _UNMEASURED
        if self._timing_transforms:
            self._transforms.stop()
        samples = len(indices) if self._collates and type(indices) in _SIZED else self._samples_in(indices, batch) or 1
        if self.watching and loaded:
            measured = self._measure(fetcher, indices, samples, loaded - started, now - started) or measured
        if self._habits and self._looking:
            self._looking = False
            self._habits.batch_ends(fetcher.dataset, field(fetcher, "collate_fn"))
        if not loaded:
            return
        if now >= self._tokens_due:
            self._tokens_due = self._count_tokens(batch, samples, started) or math.inf
        if self._count % self.recorder.stride == 0:
            self._append(
                _pack(started, loaded - started, now - loaded, *measured, samples, self.loader, not self._count)
            )
        if loaded - started > SLOW_SAMPLE * samples and self._count:
            self._closely = min(MOST_WATCHED, self._closely + int((loaded - started) / PRICE_OF_WATCHING))
        self._count += 1
        next_look = self._habits.due if self._habits else math.inf
        self.watching = self._closely > 0 or now - started > SLOW_BATCH or now >= next_look
        self.due = min(self._tokens_due, next_look)
        unwatched = self._collates and not self.watching
        self.quick = min(SLOW_BATCH, SLOW_SAMPLE * samples) * unwatched

    @guarded("work")
    def _samples_in(self, indices: Any, batch: Any) -> int | None:
        """A batch sampler may yield anything. Without one, the dataset is given a list, or makes a batch by itself."""
        if self._collates:
            return length_of(indices)
        return len(indices) if type(indices) is list and not self.streams else work.samples_in(batch)

    @guarded("work")
    def _count_tokens(self, batch: Any, samples: int, made: float) -> float | None:
        """Returns the time at which to count again, or None if this loader has no tokens."""
        started = perf_counter()
        if (tokens := work.tokens_in(batch, samples)) is None:
            return None
        self.recorder.writer.row(TOKENS, made, samples, tokens.real, tokens.positions, tokens.named, self.loader)
        work.write_lengths(self.recorder.writer, tokens, made, self.loader)
        now = perf_counter()
        return now + (now - started) / COUNTING_SHARE * self.recorder.stride * (self._count >= BATCHES_WITH_TRANSFORMS)

    @guarded("batch")
    def _measure(self, fetcher: Any, indices: Any, samples: int, load: float, wall: float) -> tuple[float, ...]:
        assert self._clock
        cpu = self._clock.cpu()
        queued = self._clock.queued_part_of(max(0.0, wall - cpu))
        before, self._process_cpu = self._process_cpu, process_time() - self.recorder.cpu_seconds
        # This is the CPU time of thread pools and, in a worker, of the thread that hands batches over.
        other_cpu = max(0.0, self._process_cpu - before - cpu) if self._count else UNKNOWN
        self._closely -= self._closely > 0
        if self._timing_transforms:
            self._count_transforms(samples, wall, queued)
        slowest, index = (0.0, None) if self._collates else (load, indices)
        if type(indices) is _StampedIndices and len(stamps := indices.stamps) > 1:
            costs = list(map(sub, stamps[1:], stamps))
            slowest = max(costs)
            index = indices[costs.index(slowest)]
        if not (type(index) is int and 0 <= index < NO_INDEX):
            index = NO_INDEX
        elif self._count and slowest > self._slowest[0] and self.recorder.stride == 1:
            heapq.heapreplace(self._slowest, slowest)
            if name := sample_name(fetcher.dataset, index):
                self.recorder.writer.event("sample", loader=self.loader, index=index, name=name)
        return cpu, other_cpu, queued, slowest, index

    def _count_transforms(self, samples: int, wall: float, queued: float) -> None:
        self._timing_transforms = False
        if self._judges_transforms:
            self._judges_transforms = False
            if fields := self._transforms.unchanging():
                self.recorder.writer.event("unchanging", loader=self.loader, **fields)
        self._timed_samples += samples
        self._timed_wall += wall
        self._timed_queued += queued if queued > 0 else 0.0  # It is NaN where it is unknown.
        if (now := perf_counter()) < self._transforms_due:
            return
        self.recorder.writer.event(
            "transforms",
            loader=self.loader,
            samples=self._timed_samples,
            seconds=self._transforms.take(),
            queued_share=self._timed_queued / (self._timed_wall or 1.0),
        )
        self._timed_samples, self._timed_wall, self._timed_queued = 0, 0.0, 0.0
        if self._count + 1 >= BATCHES_WITH_TRANSFORMS:
            shortest, longest = TRANSFORM_INTERVALS
            self._transforms_due = now + min(longest, max(shortest, (now - self._began) / 10)) * self.recorder.stride


def _pack_quick(started: float, loaded: float, now: float, samples: int, loader: int) -> bytes:
    return _pack(started, loaded - started, now - loaded, *_UNMEASURED, samples, loader, False)


def _reads_one_index_at_a_time(dataset: Any) -> bool:
    """A dataset with `__getitems__` gets the list of indices itself, so that list must not be replaced."""
    while class_attribute(type(dataset), "__getitems__") is Subset.__getitems__:
        dataset = field(dataset, "dataset")
    return not (class_attribute(type(dataset), "__getitems__") or field(dataset, "__getitems__"))
