"""A track is one process's steps, each with its role in the run and its device time by class."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from gpuflow.analysis.steps import attribution
from gpuflow.analysis.steps.detail import Detail, measure
from gpuflow.analysis.thresholds import (
    LONGEST_WARMUP,
    PROBE_COST_PER_STEP,
    RARE_STALL,
    WARMUP_AT_MOST_ONE_IN,
    WARMUP_OUTLIER_ONE_IN,
    WARMUP_OVER_MEAN,
    WARMUP_OVER_SLOWEST,
    WARMUP_SAMPLE,
)
from gpuflow.record import events, schema
from gpuflow.record.reader import Array, Rows, Source
from gpuflow.record.schema import StepFlag, StepKind
from gpuflow.results import COMMUNICATION, DATA, HOST, TRANSFER

STARTUP, WARMUP, MAIN, EVALUATION = range(4)
USUAL_STEP_SAMPLE = 256


@dataclass(eq=False)
class Track:
    source: Source
    identity: events.Identity
    binding: events.Binding | None
    rank: int
    steps: int
    trains: bool
    skipped: int
    probe_seconds: float
    clocked: bool  # whether the device's clock was read
    # One entry for each row of the steps table.
    end: Array  # on the device's clock, in seconds since the run started
    role: Array
    count: Array  # steps in the row: more than 1 once detail has thinned, and 0 for a loader's shutdown
    detailed: Array
    seconds: Array  # 5 classes by rows. A wait for another rank has the class of what that rank was doing.
    own_stall: Array  # data, transfer and host time before any such wait is added
    waited: Array  # for other ranks
    first_start: float
    waited_for: float = 0.0  # seconds, averaged over the other ranks, that they waited for this one
    uneven: float = 0.0  # seconds that it waited while the last rank was computing
    nvml_gap: float | None = None  # NVML's busy share less ours, before any correction
    time_shift: float = 0.0  # added to this node's times to align them with rank 0's

    @property
    def steady(self) -> Array:
        return self.role >= MAIN

    @property
    def start(self) -> Array:
        return np.concatenate(([self.first_start], self.end[:-1]))

    def totals(self, rows: Array | None = None) -> Array:
        """Seconds by class, over the steady state unless rows are given."""
        keep = self.steady if rows is None else rows
        first = int(keep.argmax())
        if keep[first:].all():
            return np.asarray(self.seconds[:, first:].sum(axis=1), np.float64)
        return np.asarray([seconds[keep].sum() for seconds in self.seconds], np.float64)

    @functools.cached_property
    def steady_span(self) -> tuple[float, float]:
        first = int(self.steady.argmax())
        return float(self.end[first - 1] if first else self.first_start), float(self.end[-1])

    @functools.cached_property
    def rare_host_stalls(self) -> Array:
        """Rows whose host time no detailed step explains. In a distributed job that may be a wait for another rank."""
        usual = np.median(self.seconds[:, :: max(1, len(self.end) // USUAL_STEP_SAMPLE)].sum(axis=0))
        rows = np.flatnonzero(self.seconds[HOST] > RARE_STALL * usual)
        return np.asarray(rows[~self.detailed[rows] & (self.count[rows] == 1)])

    def count_as_wait(self, rows: Array, seconds: Array) -> None:
        self.seconds[HOST, rows] -= seconds
        self.seconds[COMMUNICATION, rows] += seconds
        self.own_stall[rows] -= seconds

    def rows_at(self, times: Array) -> Array:
        return np.asarray(np.minimum(np.searchsorted(self.end, times), len(self.end) - 1))


class TrackTables:
    """A track's raw tables again. Only a few tracks are looked at this closely."""

    def __init__(self, track: Track) -> None:
        self.track, self.source = track, track.source
        self.steps = self.source.read(schema.STEPS).where(slice(len(track.end)))  # a live run has grown since
        self.marks = self.source.read(schema.MARKS)
        self.lag = attribution.lags_of(self.source.read(schema.LAGS), self.steps)
        self.detail: Detail = measure(self.marks, self.steps, track.binding is not None)
        self.steady_detail = track.steady[self.detail.rows]
        own_share = np.minimum(track.own_stall / np.maximum(track.seconds[[DATA, TRANSFER, HOST]].sum(axis=0), 1e-9), 1)
        self.own_data, self.own_host = track.seconds[DATA] * own_share, track.seconds[HOST] * own_share
        self.own_data = np.minimum(self.own_data, self.steps.filled("data"))

    @functools.cached_property
    def stack_samples(self) -> list[tuple[Source, Array, Array, Array]]:
        """This process's samples, from py-spy and from itself: source, times, durations and stack ids."""
        header = self.source.last(events.Process)
        return samples_of([self.source], {header.pid} if header else set())

    @functools.cached_property
    def side_fetches(self) -> tuple[Array, Rows]:
        """With the row of each one's step. In a live run, a step may not have been written yet."""
        side, numbers = self.source.read(schema.SIDE_FETCHES), self.steps["step"]
        rows = np.minimum(np.searchsorted(numbers, side["step"]), len(numbers) - 1)
        written = numbers[rows] == side["step"]
        return rows[written], side.where(written)

    def rows_at(self, host_times: Array) -> Array:
        """Rows by the host's clock, on which stacks and pauses are stamped."""
        return np.asarray(np.minimum(np.searchsorted(self.steps["time"], host_times), len(self.steps) - 1))


def samples_of(sources: list[Source], pids: set[int]) -> list[tuple[Source, Array, Array, Array]]:
    samples = []
    nodes = [node for node in sources[0].run.nodes if node.host == sources[0].host] if sources else []
    for source in [*sources, *nodes]:
        rows = source.read(schema.STACKS)
        rows = rows.where(np.isin(rows["pid"], list(pids)))
        if len(rows):
            samples.append((source, rows["time"], rows.filled("duration"), rows["stack"]))
    return samples


def read_track(source: Source, max_blocks: int) -> Track | None:
    steps = source.read(schema.STEPS)
    if not len(steps):
        return None
    binding, identity = source.last(events.Binding), source.last(events.Identity) or events.Identity(time=0)
    lags = source.read(schema.LAGS)
    lag = attribution.lags_of(lags, steps)
    detail = measure(source.read(schema.MARKS), steps, binding is not None)
    seconds = attribution.attribute(steps, lag, detail, binding is not None, identity.world_size > 1, max_blocks)
    flags = steps["flags"]
    count = np.where(flags & StepFlag.NO_BATCH, 0, steps["count"])
    role, counted = _roles(steps, count, seconds)
    detailed = np.zeros(len(steps), bool)
    detailed[detail.rows] = True
    return Track(
        source=source,
        identity=identity,
        binding=binding,
        rank=identity.rank,
        steps=counted,
        trains=bool(steps["kind"].min() <= StepKind.BACKWARD),
        skipped=int(count[(flags & StepFlag.SKIPPED) > 0].sum()),
        probe_seconds=float(steps.filled("probe")[role >= MAIN].sum() + PROBE_COST_PER_STEP * counted),
        clocked=len(lags) > 0,
        end=np.maximum.accumulate(steps["time"] + lag),
        role=role,
        count=count.astype(np.uint8) if count.max() <= np.iinfo(np.uint8).max else count,
        detailed=detailed,
        seconds=seconds,
        own_stall=seconds[DATA] + seconds[TRANSFER] + seconds[HOST],
        waited=np.broadcast_to(np.float32(0), seconds[COMMUNICATION].shape),
        first_start=float(steps["time"][0] - steps.filled("duration")[0]),
    )


def _roles(steps: Rows, count: Array, seconds: Array) -> tuple[Array, int]:
    """The role of each row, and the number of steps that the user would count."""
    kind = steps["kind"]
    main = _main_rows(kind, count, steps.filled("duration"))
    role = np.where(main, np.uint8(MAIN), np.uint8(EVALUATION))
    first = int(main.argmax())
    if kind[first] <= StepKind.BACKWARD:
        role[kind <= StepKind.BACKWARD] = MAIN
    role[: first + 1] = STARTUP
    sample = first + 1 + np.flatnonzero(main[first + 1 : first + 1 + WARMUP_SAMPLE])
    early, later = np.split(sample, [min(LONGEST_WARMUP, len(sample) // WARMUP_AT_MOST_ONE_IN)])
    if len(early):
        # A slow early step is warm-up only if the rest of the run has no like of it.
        slow = np.flatnonzero(seconds[:, early].sum(axis=0) > _warmup_threshold(seconds[:, later].sum(axis=0)))
        if len(slow):
            role[first + 1 : early[slow[-1]] + 1] = WARMUP
    return role, int(count[main].sum())


def _warmup_threshold(durations: Array) -> float:
    slow = np.sort(durations)[-1 - len(durations) // WARMUP_OUTLIER_ONE_IN]
    return float(max(WARMUP_OVER_MEAN * durations.mean(), WARMUP_OVER_SLOWEST * slow))


def _main_rows(kind: Array, count: Array, duration: Array) -> Array:
    optimizer, backward = kind == StepKind.OPTIMIZER, kind == StepKind.BACKWARD
    if optimizer.any():
        # Micro-batches before the first optimizer step were cut before it was known that one would come.
        after = slice(int(optimizer.argmax()), None)
        if (
            not backward[after].any()
            or duration[after][backward[after]].sum() < duration[after][optimizer[after]].sum()
        ):
            return np.asarray(optimizer)
    if backward.any():
        return np.asarray(optimizer | backward)
    loader = (kind == StepKind.LOADER) & (count > 0)
    return np.asarray(loader if loader.any() else np.ones(len(kind), bool))
