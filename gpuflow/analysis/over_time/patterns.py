"""How a run varies over time: oscillation, a change of bottleneck, and slowing down."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.rows.track import EVALUATION, MAIN
from gpuflow.analysis.rows.verdict import classify, stretch_of
from gpuflow.analysis.thresholds import (
    CHANGED_SHARE,
    COINCIDES,
    DATA_EXPLAINS_DIP,
    DEEP_DIP_QUANTILE,
    DIP_OVER_STALL,
    DIP_OVER_STEP,
    DIPS_MATTER,
    EVENTS_PER_DIP,
    FEWEST_DIPS,
    FEWEST_STEPS_FOR_DIPS,
    FEWEST_STEPS_FOR_TRENDS,
    HICCUP,
    IDLE_EVALUATION,
    LASTING_PARTS,
    PAUSE_EXPLAINS_DIP,
    PERIOD_SLACK,
    REGULAR,
    SLOWDOWN,
    SLOWDOWN_BY_THIRD_QUARTER,
    SLOWDOWN_SLACK,
    TREND_PARTS,
    VISIBLE_STALL,
    VISIBLE_STALL_SHARE,
)
from gpuflow.record import schema
from gpuflow.record.reader import Array
from gpuflow.record.schema import Pause
from gpuflow.results import CLASSES, COMPUTE, DATA, Stretch

USUAL_STEP_SAMPLE = 20_000


class Swing(NamedTuple):
    """The device idles in every step."""

    step: float
    stall: float


class Dips(NamedTuple):
    times: int
    seconds_each: float
    kind: str  # the class of the time lost
    period_steps: float | None
    period_seconds: float | None
    lines_up_with: list[tuple[str, int | None]]  # an event's name, with the number of workers or the rank


class Shift(NamedTuple):
    """The bottleneck changes."""

    changes: list[tuple[Stretch, Stretch]]
    stretches: list[Stretch]


class Slowdown(NamedTuple):
    first: float
    last: float
    kind: str


Rhythm = Swing | Dips | Shift | Slowdown


def find_patterns(evidence: Evidence) -> list[Rhythm]:
    return [*_oscillation(evidence), *_trend(evidence)]


def _oscillation(evidence: Evidence) -> Iterator[Rhythm]:
    track = evidence.track
    steady = np.flatnonzero(track.steady)
    total = track.seconds.sum(axis=0)[steady]
    stall = total - track.seconds[COMPUTE, steady]
    main = track.role[steady] == MAIN
    if main.sum() < FEWEST_STEPS_FOR_DIPS:
        return
    usual_step, usual_stall = (
        float(np.median(values[main][:: max(1, len(values) // USUAL_STEP_SAMPLE)])) for values in (total, stall)
    )
    dips = (stall > DIP_OVER_STALL * usual_stall + DIP_OVER_STEP * usual_step) | (
        ~main & (stall > IDLE_EVALUATION * total)
    )
    if dips.any():
        dips &= ~main | (stall > HICCUP * float(np.quantile(stall[dips], DEEP_DIP_QUANTILE)))
    starts = np.flatnonzero(dips & ~np.r_[False, dips[:-1]])
    if len(starts) < FEWEST_DIPS or stall[dips].sum() < DIPS_MATTER * total.sum():
        if usual_stall > VISIBLE_STALL and usual_stall > VISIBLE_STALL_SHARE * usual_step:
            yield Swing(usual_step, usual_stall)
        return
    gaps = np.diff(np.cumsum(track.count[steady] * main)[starts])
    period = float(np.median(gaps))
    regular = period > 0 and np.mean(np.abs(gaps - period) <= PERIOD_SLACK * period) >= REGULAR
    seconds = float(np.median(np.diff(track.end[steady][starts])))
    partners = list(_partners(evidence, steady[starts], period if regular else None))
    kind = int(np.argmax(np.where(np.arange(len(CLASSES)) == COMPUTE, -1, track.seconds[:, steady[dips]].sum(axis=1))))
    each = float(stall[dips].sum()) / len(starts)
    yield Dips(len(starts), each, CLASSES[kind], period if regular else None, seconds if regular else None, partners)


def _partners(evidence: Evidence, dips: Array, period: float | None) -> Iterator[tuple[str, int | None]]:
    tables, track = evidence.focus[0], evidence.track

    def coincides(rows: Array) -> bool:
        near = np.isin(dips, np.concatenate((rows - 1, rows, rows + 1)))
        return bool(near.mean() >= COINCIDES) and len(rows) < EVENTS_PER_DIP * len(dips)

    evaluating = track.role == EVALUATION
    if coincides(np.flatnonzero(evaluating & ~np.r_[False, evaluating[:-1]])):
        yield "evaluation", None
    elif any(coincides(feed.record.epoch_starts) for feed in evidence.feeds):
        yield "epoch", None
    pauses = tables.source.read(schema.PAUSES)
    for kind, name in (
        (Pause.SAVE, "checkpoint"),
        (Pause.GARBAGE, "garbage collection"),
        (Pause.COMPILE, "compilation"),
    ):
        long = (pauses["kind"] == kind) & (
            pauses.filled("duration") > PAUSE_EXPLAINS_DIP * float(np.median(track.own_stall[dips]))
        )
        if coincides(np.unique(tables.rows_at(pauses["time"][long]))):
            yield name, None
    waits_for_data = track.seconds[DATA, dips].sum() > DATA_EXPLAINS_DIP * track.own_stall[dips].sum()
    for feed in evidence.feeds:
        batches = period and period * feed.record.fetches / max(1, evidence.steady_steps)
        if batches and waits_for_data and round(batches) == feed.info.num_workers > 1:
            yield "workers", feed.info.num_workers
    if evidence.straggler:
        yield "rank", evidence.straggler.rank


def _trend(evidence: Evidence) -> Iterator[Rhythm]:
    track = evidence.overall_track
    rows = np.flatnonzero(track.role == MAIN)
    if len(rows) < FEWEST_STEPS_FOR_TRENDS:
        return
    edges = np.linspace(0, len(rows), TREND_PARTS + 1).astype(int)[:-1]
    parts = np.array([np.add.reduceat(seconds[rows], edges) for seconds in track.seconds], np.float64)
    steps, starts = (
        np.add.reduceat(track.count[rows].astype(np.int64), edges),
        track.start[rows[edges]] + track.time_shift,
    )

    runs = [list(group) for _, group in itertools.groupby(range(TREND_PARTS), classify(parts).__getitem__)]
    lasting = [
        stretch_of(parts[:, run].sum(axis=1), int(steps[run].sum()), float(starts[run[0]]))
        for run in runs
        if len(run) >= LASTING_PARTS
    ]
    changes = (
        [
            (before, after)
            for before, after in itertools.pairwise(lasting)
            if max(
                abs(share - after.breakdown.shares().get(name, 0)) for name, share in before.breakdown.shares().items()
            )
            > CHANGED_SHARE
            and before.verdict != after.verdict
        ]
        if all(stretch.seconds for stretch in lasting)
        else []
    )
    if changes:
        yield Shift(changes, lasting)

    per_step = (parts / np.maximum(steps, 1)).reshape(len(CLASSES), 4, -1)
    quarters = np.median(per_step.sum(axis=0), axis=1)
    means = per_step.sum(axis=0).mean(axis=1)  # a median follows where a periodic stall happens to fall
    if (
        quarters[3] > SLOWDOWN * quarters[0] > 0
        and means[3] > SLOWDOWN * means[0]
        and (np.diff(quarters) > -SLOWDOWN_SLACK * quarters[:3]).all()
        and quarters[2] > SLOWDOWN_BY_THIRD_QUARTER * quarters[0]
    ):
        grown = CLASSES[int(np.argmax(np.median(per_step[:, 3], axis=1) - np.median(per_step[:, 0], axis=1)))]
        yield Slowdown(float(quarters[0]), float(quarters[3]), grown)
