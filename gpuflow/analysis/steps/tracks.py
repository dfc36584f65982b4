"""A track is one process's steps, each with its role in the run and its device time by class."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from gpuflow.analysis.steps import attribution
from gpuflow.analysis.steps.detail import Detail, measure
from gpuflow.analysis.steps.traced import measured_seconds
from gpuflow.analysis.thresholds import (
    ENOUGH_DETAILED,
    FEWEST_STEPS,
    FIRST_DETAILED,
    LONG_RUN,
    LONGEST_WARMUP,
    PROBE_COST_PER_STEP,
    RARE_STALL,
    SET_UP_GAP,
    STAGE_MATTERS,
    WARMUP_AT_MOST_ONE_IN,
    WARMUP_OUTLIER_ONE_IN,
    WARMUP_OVER_MEAN,
    WARMUP_OVER_SLOWEST,
    WARMUP_SAMPLE,
)
from gpuflow.record import events, frames, schema
from gpuflow.record.excerpt import Part
from gpuflow.record.reader import Array, Rows, Source, Window
from gpuflow.record.schema import Phase, StepFlag, StepKind
from gpuflow.results import COMMUNICATION, DATA, HOST, TRANSFER

STARTUP, WARMUP, MAIN, EVALUATION, INFERENCE = range(5)  # the last is work on batches before training begins
USUAL_STEP_SAMPLE = 256
ROW_FIELDS = ("end", "role", "count", "detailed", "seconds", "own_stall", "waited", "blame", "queue_wait", "worst")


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
    blame: Array | None = None  # for each row, the other ranks' mean wait for this one
    uneven: float = 0.0  # seconds that it waited while the last rank was computing
    nvml_gap: float | None = None  # NVML's busy share less ours, before any correction
    time_shift: float = 0.0  # added to this node's times to align them with rank 0's
    queue_wait: Array | None = None  # the part of its data time that only stacks showed
    worst: Array | None = None  # where rows were folded: the longest step in each, and the longest stall of its own

    @functools.cached_property
    def waited_for(self) -> float:
        return 0.0 if self.blame is None else float(self.blame[self.steady].sum())

    def worst_steps(self) -> Array:
        """For each row, the seconds of its longest step and of its longest stall."""
        if self.worst is not None:
            return self.worst.copy()
        return np.asarray(np.array([self.seconds.sum(axis=0), self.own_stall]) / np.maximum(self.count, np.float32(1)))

    def cut(self, rows: slice) -> Track:
        """Some consecutive rows. They share their arrays with this track."""
        first, main = rows.start, self.count * (self.role == MAIN)
        arrays = {name: value[..., rows] for name in ROW_FIELDS if (value := getattr(self, name)) is not None}
        portion = float(arrays["seconds"].sum()) / (float(self.seconds.sum()) or 1.0)
        return replace(
            self,
            steps=int(main[rows].sum()) + (0 if first else self.steps - int(main.sum())),
            first_start=float(self.end[first - 1]) if first else self.first_start,
            probe_seconds=self.probe_seconds * portion,
            skipped=round(self.skipped * portion),
            uneven=self.uneven * portion,
            **arrays,
        )

    def rows_in(self, window: Window) -> slice:
        """Those that end in it."""
        first, last = self.end.searchsorted([moment - self.time_shift for moment in window], "right").tolist()
        return slice(first, last)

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
        if track.queue_wait is not None:
            self._add_queue_wait(track.queue_wait)
        self.marks = self.source.read(schema.MARKS)
        self.lag = attribution.lags_of(self.source.read(schema.LAGS), self.steps)
        self.detail: Detail = measure(self.marks, self.steps, track.binding is not None)
        self.steady_detail = track.steady[self.detail.rows]
        own_share = np.minimum(track.own_stall / np.maximum(track.seconds[[DATA, TRANSFER, HOST]].sum(axis=0), 1e-9), 1)
        self.own_data, self.own_host = track.seconds[DATA] * own_share, track.seconds[HOST] * own_share
        self.own_data = np.minimum(self.own_data, self.steps.filled("data"))

    def _add_queue_wait(self, seconds: Array) -> None:
        """As if the probes had timed it, for the loader that feeds the queue if there is one."""
        self.steps.correct("data", self.steps.filled("data") + seconds)
        loaders, named = {info.id: info for info in self.source.all(events.Loader)}, self.steps["loader"]
        if feeding := next((info for info in loaders.values() if info.background), None):
            self.steps.correct("loader", np.where(named == schema.NO_LOADER, np.uint16(feeding.id), named))

    @property
    def phase_seconds(self) -> Array:
        """A row for each of the detailed steps that stand for training as a whole."""
        main = self.track.role[self.detail.rows] == MAIN
        later = main & (self.steps["step"][self.detail.rows] >= FIRST_DETAILED)
        return np.asarray(
            self.detail.gap[later if self.track.steps >= LONG_RUN and later.sum() >= ENOUGH_DETAILED else main]
        )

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
    if not (isinstance(source, Part) and source.resumed):
        return _read(source, max_blocks)
    track = _read(wider := source.with_context(), max_blocks) if source.rows else None
    context = source.rows.start - wider.rows.start if track else 0
    return replace(track.cut(slice(context, None)), source=source) if track and len(track.end) > context else None


def _read(source: Source, max_blocks: int) -> Track | None:
    steps = source.read(schema.STEPS)
    if not len(steps) or (not source.resumed and _died_in_its_first_step(source, steps)):
        return None
    binding, identity = source.last(events.Binding), source.last(events.Identity) or events.Identity(time=0)
    lags = source.read(schema.LAGS)
    lag = attribution.lags_of(lags, steps)
    flags, trace = steps["flags"], source.last(events.Trace)
    count = np.where(flags & StepFlag.NO_BATCH, 0, steps["count"])
    detailed = np.full(len(steps), trace is not None)
    if trace:
        seconds, count = measured_seconds(source, len(steps)), count * (trace.steps_from is not None)
        role, counted = np.full(len(steps), MAIN, np.uint8), int(count.sum())
        role[_warm_up(np.arange(0 if source.resumed else min(len(steps), WARMUP_SAMPLE)), seconds)] = WARMUP
    else:
        detail = measure(source.read(schema.MARKS), steps, binding is not None)
        seconds = attribution.attribute(steps, lag, detail, binding is not None, identity.world_size > 1, max_blocks)
        if isinstance(source, Part) and source.resumed:
            role, counted = _later_roles(source, steps, count)
        else:
            role, counted = _roles(steps, count, seconds)
        detailed[detail.rows] = True
    return Track(
        source=source,
        identity=identity,
        binding=binding,
        rank=identity.rank,
        steps=counted,
        trains=bool(steps["kind"].min() <= StepKind.BACKWARD or (role.max() > MAIN and not (role == MAIN).any())),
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


def _died_in_its_first_step(source: Source, steps: Rows) -> bool:
    """Its rows are then a sanity check, or batches of a step that never ended."""
    crash, oom = source.last(events.Crash), source.last(events.OutOfMemory)
    if crash is None or (strongest := steps["kind"].min()) == StepKind.OPTIMIZER:
        return False
    phase = frames.phase_of([frame[:3] for frame in source.stacks.get(crash.site, ())])
    if strongest == StepKind.BACKWARD:
        return phase == Phase.OPTIMIZER
    meant_to_train = any(origin.role == "training" for origin in source.all(events.Origin))
    return (
        meant_to_train
        or phase in (Phase.BACKWARD, Phase.OPTIMIZER)
        or (len(steps) <= FEWEST_STEPS and not (oom and not oom.grad_enabled))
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
    if len(slow := _warm_up(first + 1 + np.flatnonzero(main[first + 1 : first + 1 + WARMUP_SAMPLE]), seconds)):
        role[first + 1 : slow[-1] + 1] = WARMUP
    earlier = _stage_before(steps, first)
    earlier = _without_set_up(earlier[len(_warm_up(earlier[:WARMUP_SAMPLE], seconds)) :], seconds)
    if (
        count[earlier].sum() >= FEWEST_STEPS
        and seconds[:, earlier].sum() >= STAGE_MATTERS * seconds[:, first + 1 :].sum()
    ):
        evaluates_later = np.isin(steps["loader"][earlier], steps["loader"][role == EVALUATION])
        role[earlier] = np.where(evaluates_later, EVALUATION, INFERENCE)
    return role, int(count[main].sum())


def _later_roles(source: Part, steps: Rows, count: Array) -> tuple[Array, int]:
    """For rows from the middle of a run, where what came before and after decides what they are."""
    trains = steps["kind"] <= StepKind.BACKWARD
    if trains[0] or (source.kinds_of_steps(before=True) <= StepKind.BACKWARD).any():
        role = np.where(trains, MAIN, EVALUATION)
    elif trains.any() or (source.kinds_of_steps(before=False) <= StepKind.BACKWARD).any():
        role = np.where(trains, MAIN, np.where(np.cumsum(trains) > 0, EVALUATION, INFERENCE))
    else:
        role = np.where(_main_rows(steps["kind"], count, steps.filled("duration")), MAIN, EVALUATION)
    return role.astype(np.uint8), int(count[role == MAIN].sum())


def _stage_before(steps: Rows, first_step: int) -> Array:
    """The rows without training before it, but for the first of all, and for the step's own batches fetched ahead."""
    rows = 1 + np.flatnonzero(steps["kind"][1:first_step] > StepKind.BACKWARD)
    fetched_ahead = (steps["kind"][rows] == StepKind.LOADER) & (steps["loader"][rows] == steps["loader"][first_step])
    others = np.flatnonzero(~fetched_ahead | (steps["flags"][rows] & StepFlag.NO_BATCH > 0))
    return rows[: others[-1] + 1 if len(others) else 0]


def _without_set_up(rows: Array, seconds: Array) -> Array:
    """Frameworks call a model to learn its shapes, and go on to import and build. Such a gap does not recur."""
    if not len(rows):
        return rows
    gaps = seconds[HOST, rows] > SET_UP_GAP * np.median(seconds[:, rows].sum(axis=0))
    return rows[~gaps] if gaps.sum() < FEWEST_STEPS else rows


def _warm_up(sample: Array, seconds: Array) -> Array:
    """The first of these rows, up to the last that is slow. It is so only if the rest have no like of it."""
    early, later = np.split(sample, [min(LONGEST_WARMUP, len(sample) // WARMUP_AT_MOST_ONE_IN)])
    if not len(early):
        return early
    slow = np.flatnonzero(seconds[:, early].sum(axis=0) > _warmup_threshold(seconds[:, later].sum(axis=0)))
    return early[: slow[-1] + 1 if len(slow) else 0]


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
