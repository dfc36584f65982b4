"""Times the making of each batch, in a worker or in the training process: samples, collate and transforms."""

from __future__ import annotations

from collections.abc import Iterator
from operator import sub
from time import perf_counter, process_time
from typing import Any

from torch.utils.data import Subset

from gpuflow.probes.patches import Function
from gpuflow.probes.recorder import CpuClock, Recorder
from gpuflow.probes.safety import guarded
from gpuflow.probes.transforms import TransformTimer
from gpuflow.record.schema import BATCHES, UNKNOWN

NO_INDEX = 0xFFFFFFFF
SLOW_SAMPLE = 100e-6  # below this, finer timing would cost more than a hundredth of the work
SLOW_BATCH = 2e-3
# A rare slow sample is the one that the user wants named, so a slow batch buys a close watch on those after it. A
# hiccup must not buy one for good: at this price the watch costs about half of the time that the slow batch took.
PRICE_OF_WATCHING, MOST_WATCHED = 100e-6, 20_000
TRANSFORM_INTERVAL = 10.0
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
        self._collate_started = self._routine_limit = 0.0
        self._transforms_due = 0.0 if time_transforms else perf_counter() + TRANSFORM_INTERVAL

    def collate(self, samples: Any) -> Any:
        self._collate_started = perf_counter()
        return self._collate(samples)

    def fetch(self, original: Function, fetcher: Any, indices: Any) -> Any:
        if not (self._closely or self._slow_batch):
            started = perf_counter()
            batch = original(fetcher, indices)
            now, load = perf_counter(), self._collate_started - started
            # Inline, for speed.
            if 0 < load < now - started < self._routine_limit and type(indices) is list and self._recorder.stride == 1:
                self._append(_pack(started, load, now - started - load, *_UNMEASURED, len(indices), self._loader, 0))
            else:
                self._write_briefly(started, indices, fetcher.auto_collation)
            return batch
        timing_transforms = self._prepare()
        if self._closely and self._by_index and type(indices) is list:
            indices = _StampedIndices(indices)
        started = perf_counter()
        try:
            batch = original(fetcher, indices)
        finally:
            if timing_transforms:
                self._transforms.stop()
        self._write_fully(started, indices, fetcher.auto_collation, bool(timing_transforms))
        return batch

    @guarded("batch")
    def _prepare(self) -> bool:
        self._clock = self._clock or CpuClock()
        self._clock.cpu()
        return perf_counter() >= self._transforms_due and self._transforms.start()

    @guarded("batch")
    def _write_briefly(self, started: float, indices: Any, batched: bool) -> None:
        self._write(started, perf_counter(), indices, batched, *_UNMEASURED)

    @guarded("batch")
    def _write_fully(self, started: float, indices: Any, batched: bool, timed_transforms: bool) -> None:
        now = perf_counter()
        assert self._clock
        cpu, queued, other_cpu = self._clock.cpu(), self._clock.queued(), UNKNOWN
        if self._in_worker:  # thread pools, and the thread that hands batches over
            before, self._process_cpu = self._process_cpu, process_time() - self._recorder.cpu_seconds
            other_cpu = max(0.0, self._process_cpu - before - cpu) if self._count else UNKNOWN
        slowest, index = (0.0, None) if batched else (self._collate_started - started, indices)
        if len(stamps := getattr(indices, "stamps", ())) > 1:
            costs = list(map(sub, stamps[1:], stamps))
            slowest = max(costs)
            index = indices[costs.index(slowest)]
        index = index if type(index) is int and 0 <= index < NO_INDEX else NO_INDEX
        samples = self._write(started, now, indices, batched, cpu, other_cpu, queued, slowest, index)
        if timed_transforms:
            self._recorder.writer.event(
                "transforms", loader=self._loader, samples=samples, seconds=self._transforms.take()
            )
            self._transforms_due = 0.0 if self._count < 3 else now + TRANSFORM_INTERVAL * self._recorder.stride

    def _write(self, started: float, now: float, indices: Any, batched: bool, *measured: float) -> int:
        samples = len(indices) if batched and hasattr(indices, "__len__") else 1
        load = max(0.0, self._collate_started - started)
        if self._count % self._recorder.stride == 0:
            self._append(_pack(started, load, now - started - load, *measured, samples, self._loader, not self._count))
        self._count += 1
        bought = int(load / PRICE_OF_WATCHING) if load > SLOW_SAMPLE * samples and self._count > 1 else 0
        self._closely = min(MOST_WATCHED, max(0, self._closely - 1) + bought)
        self._slow_batch = now - started > SLOW_BATCH
        self._routine_limit = min(SLOW_BATCH, SLOW_SAMPLE * samples) if batched else 0.0
        return samples


def time_batches(fetcher: Any, recorder: Recorder, loader: int, in_worker: bool, time_transforms: bool) -> None:
    timer = BatchTimer(fetcher, recorder, loader, in_worker, time_transforms)
    fetcher.collate_fn = timer.collate
    fetcher._gpuflow_timer = timer


def _reads_one_index_at_a_time(dataset: Any) -> bool:
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset = dataset.dataset
    return not hasattr(type(dataset), "__getitems__")
