"""Times the making of each batch, in a worker or in the training process: samples, collate and transforms."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from operator import sub
from time import perf_counter, process_time
from typing import Any

from torch.utils.data import Subset

from gpuflow.probes.core.patches import Function
from gpuflow.probes.core.recorder import CpuClock, Recorder
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch.samples import sample_name
from gpuflow.probes.pytorch.transforms import TransformTimer
from gpuflow.record.schema import BATCHES, NO_INDEX, UNKNOWN

SLOW_SAMPLE = 100e-6  # below this, finer timing would cost more than a hundredth of the work
SLOW_BATCH = 2e-3
# A rare slow sample is the one that the user wants named, so a slow batch buys a close watch on those after it. A
# hiccup must not buy one for good: at this price the watch costs about half of the time that the slow batch took.
PRICE_OF_WATCHING, MOST_WATCHED = 100e-6, 20_000
BATCHES_WITH_TRANSFORMS, TRANSFORM_INTERVAL = 3, 10.0  # an epoch's first batches, and then one in so many seconds
SAMPLES_NAMED = 10  # as many as a report lists
_UNMEASURED = (UNKNOWN, UNKNOWN, UNKNOWN, 0.0, NO_INDEX)
_pack = BATCHES.pack


class _StampedIndices(list[Any]):
    """Stamps the time as the fetcher moves from one index to the next, so the dataset needs no proxy."""

    stamps: list[float]

    def __iter__(self) -> Iterator[Any]:
        self.stamps = stamps = []
        for index in super().__iter__():
            stamps.append(perf_counter())
            yield index
        stamps.append(perf_counter())


class BatchTimer:
    """Stands in for one fetcher's `fetch` and `collate_fn`."""

    def __init__(self, fetcher: Any, recorder: Recorder, loader: int, in_worker: bool, time_transforms: bool) -> None:
        self._collate = fetcher.collate_fn
        self._recorder, self._loader, self._in_worker = recorder, loader, in_worker
        self._append = recorder.writer.appender(BATCHES)
        self._by_index = fetcher.auto_collation and _reads_one_index_at_a_time(fetcher.dataset)
        self._transforms = TransformTimer(fetcher.dataset)
        self._clock: CpuClock | None = None
        self._process_cpu = process_time() - recorder.cpu_seconds
        self._count = 0
        self._closely, self._slow_batch = 2, True  # batches still to be watched closely
        self._collate_started = 0.0
        self._slowest = [SLOW_SAMPLE] * SAMPLES_NAMED  # a heap
        self._transforms_due = 0.0 if time_transforms else perf_counter() + TRANSFORM_INTERVAL

    def collate(self, samples: Any) -> Any:
        self._collate_started = perf_counter()
        return self._collate(samples)

    def fetch(self, original: Function, fetcher: Any, indices: Any) -> Any:
        watched = bool(self._closely or self._slow_batch)
        timing_transforms = watched and self._prepare()
        if self._closely and self._by_index and type(indices) is list:
            indices = _StampedIndices(indices)
        started = perf_counter()
        try:
            batch = original(fetcher, indices)
        finally:
            if timing_transforms:
                self._transforms.stop()
        self._write(started, indices, fetcher, watched, timing_transforms)
        return batch

    @guarded("batch")
    def _prepare(self) -> bool:
        self._clock = self._clock or CpuClock()
        self._clock.cpu()
        return perf_counter() >= self._transforms_due and self._transforms.start()

    @guarded("batch")
    def _write(self, started: float, indices: Any, fetcher: Any, watched: bool, timed_transforms: bool) -> None:
        now, load = perf_counter(), max(0.0, self._collate_started - started)
        samples = len(indices) if fetcher.auto_collation and hasattr(indices, "__len__") else 1
        measured = self._measure(load, indices, fetcher) if watched else _UNMEASURED
        if self._count % self._recorder.stride == 0:
            self._append(_pack(started, load, now - started - load, *measured, samples, self._loader, not self._count))
        self._count += 1
        self._closely -= self._closely > 0
        if load > SLOW_SAMPLE * samples and self._count > 1:
            self._closely = min(MOST_WATCHED, self._closely + int(load / PRICE_OF_WATCHING))
        self._slow_batch = now - started > SLOW_BATCH
        if timed_transforms:
            seconds = self._transforms.take()
            self._recorder.writer.event("transforms", loader=self._loader, samples=samples, seconds=seconds)
            early = self._count < BATCHES_WITH_TRANSFORMS
            self._transforms_due = 0.0 if early else now + TRANSFORM_INTERVAL * self._recorder.stride

    def _measure(self, load: float, indices: Any, fetcher: Any) -> tuple[float, ...]:
        assert self._clock
        cpu, queued, other_cpu = self._clock.cpu(), self._clock.queued(), UNKNOWN
        if self._in_worker:  # thread pools, and the thread that hands batches over
            before, self._process_cpu = self._process_cpu, process_time() - self._recorder.cpu_seconds
            other_cpu = max(0.0, self._process_cpu - before - cpu) if self._count else UNKNOWN
        slowest, index = (0.0, None) if fetcher.auto_collation else (load, indices)
        if len(stamps := getattr(indices, "stamps", ())) > 1:
            costs = list(map(sub, stamps[1:], stamps))
            slowest = max(costs)
            index = indices[costs.index(slowest)]
        if not (type(index) is int and 0 <= index < NO_INDEX):
            index = NO_INDEX
        elif self._count and slowest > self._slowest[0] and self._recorder.stride == 1:
            heapq.heapreplace(self._slowest, slowest)
            if name := sample_name(fetcher.dataset, index):
                self._recorder.writer.event("sample", loader=self._loader, index=index, name=name)
        return cpu, other_cpu, queued, slowest, index


def time_batches(fetcher: Any, recorder: Recorder, loader: int, in_worker: bool, time_transforms: bool) -> None:
    timer = BatchTimer(fetcher, recorder, loader, in_worker, time_transforms)
    fetcher.collate_fn = timer.collate
    fetcher._gpuflow_timer = timer


def _reads_one_index_at_a_time(dataset: Any) -> bool:
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset = dataset.dataset
    return not hasattr(type(dataset), "__getitems__")
