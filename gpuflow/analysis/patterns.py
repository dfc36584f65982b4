"""How a run varies over time: oscillation, a change of bottleneck, and slowing down."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from gpuflow import units
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.model import CLASSES, COMPUTE, DATA, Pattern
from gpuflow.analysis.tracks import EVALUATION, MAIN
from gpuflow.analysis.verdict import classify, stretch_of
from gpuflow.record import schema
from gpuflow.record.reader import Array
from gpuflow.record.schema import Pause

PARTS, FEWEST_STEPS = 12, 48
REGULAR, COINCIDES = 0.7, 0.7
SLOWDOWN = 1.25


def find_patterns(evidence: Evidence) -> list[Pattern]:
    return [*_oscillation(evidence), *_trend(evidence)]


def _oscillation(evidence: Evidence) -> Iterator[Pattern]:
    track = evidence.track
    steady = np.flatnonzero(track.steady)
    total = track.seconds.sum(axis=0)[steady]
    stall = total - track.seconds[COMPUTE, steady]
    main = track.role[steady] == MAIN
    if main.sum() < 10:
        return
    usual_step, usual_stall = (
        float(np.median(values[main][:: max(1, len(values) // 20_000)])) for values in (total, stall)
    )
    dips = (stall > 3 * usual_stall + 0.5 * usual_step) | (~main & (stall > 0.5 * total))
    if dips.any():  # small hiccups between the real dips would hide their period
        dips &= ~main | (stall > 0.3 * float(np.quantile(stall[dips], 0.9)))
    starts = np.flatnonzero(dips & ~np.r_[False, dips[:-1]])
    if len(starts) < 3 or stall[dips].sum() < 0.05 * total.sum():
        if usual_stall > 0.3 and usual_stall > 0.25 * usual_step:
            summary = (
                f"Utilisation swings within every step of {units.duration(usual_step)}, "
                f"idle for {units.duration(usual_stall)}."
            )
            yield Pattern(
                kind="oscillation", summary=summary, period_steps=1, period_seconds=usual_step, lines_up_with=["step"]
            )
        return
    gaps = np.diff(np.cumsum(track.count[steady] * main)[starts])
    period = float(np.median(gaps))
    regular = period > 0 and np.mean(np.abs(gaps - period) <= 0.15 * period) >= REGULAR
    seconds = float(np.median(np.diff(track.end[steady][starts])))
    partners = list(_partners(evidence, steady[starts], period if regular else None))
    kind = int(np.argmax(np.where(np.arange(len(CLASSES)) == COMPUTE, -1, track.seconds[:, steady[dips]].sum(axis=1))))
    rhythm = (
        f"every {period:g} steps ({units.duration(seconds)})"
        if regular
        else f"{len(starts):,} times, with no fixed period"
    )
    yield Pattern(
        kind="oscillation",
        summary=(
            f"Utilisation drops {rhythm}, for {units.duration(float(stall[dips].sum()) / len(starts))} of "
            f"{CLASSES[kind]} time"
        )
        + (f". It lines up with: {', '.join(partners)}." if partners else "."),
        period_steps=period if regular else None,
        period_seconds=seconds if regular else None,
        lines_up_with=partners,
    )


def _partners(evidence: Evidence, dips: Array, period: float | None) -> Iterator[str]:
    tables, track = evidence.focus[0], evidence.track

    def coincides(rows: Array) -> bool:
        return bool(np.isin(dips, np.concatenate((rows - 1, rows, rows + 1))).mean() >= COINCIDES) and len(
            rows
        ) < 3 * len(dips)

    evaluating = track.role == EVALUATION
    if coincides(np.flatnonzero(evaluating & ~np.r_[False, evaluating[:-1]])):
        yield "evaluation"
    elif any(coincides(feed.record.epoch_starts) for feed in evidence.feeds):
        yield "epoch"
    pauses = tables.source.read(schema.PAUSES)
    for kind, name in (
        (Pause.SAVE, "checkpoint"),
        (Pause.GARBAGE, "garbage collection"),
        (Pause.COMPILE, "compilation"),
    ):
        long = (pauses["kind"] == kind) & (pauses.filled("duration") > 0.2 * float(np.median(track.own_stall[dips])))
        if coincides(np.unique(tables.rows_at(pauses["time"][long]))):
            yield name
    waits_for_data = track.seconds[DATA, dips].sum() > 0.5 * track.own_stall[dips].sum()
    for feed in evidence.feeds:
        batches = period and period * feed.record.fetches / max(1, evidence.steady_steps)
        if batches and waits_for_data and feed.info.num_workers > 1 and abs(batches - feed.info.num_workers) < 0.5:
            yield f"worker count ({feed.info.num_workers})"
    if evidence.straggler:
        yield f"rank {evidence.straggler.rank}"


def _trend(evidence: Evidence) -> Iterator[Pattern]:
    track = evidence.track
    rows = np.flatnonzero(track.role == MAIN)
    if len(rows) < FEWEST_STEPS:
        return
    edges = np.linspace(0, len(rows), PARTS + 1).astype(int)[:-1]
    parts = np.array([np.add.reduceat(seconds[rows], edges) for seconds in track.seconds], np.float64)
    steps, starts = (
        np.add.reduceat(track.count[rows].astype(np.int64), edges),
        track.start[rows[edges]] + track.time_shift,
    )

    runs = [list(group) for _, group in itertools.groupby(range(PARTS), classify(parts).__getitem__)]
    lasting = [
        stretch_of(parts[:, run].sum(axis=1), int(steps[run].sum()), float(starts[run[0]]))
        for run in runs
        if len(run) >= 3
    ]
    changes = (
        [
            (before, after)
            for before, after in itertools.pairwise(lasting)
            if max(
                abs(share - after.breakdown.shares().get(name, 0)) for name, share in before.breakdown.shares().items()
            )
            > 0.2
            and before.verdict != after.verdict
        ]
        if all(stretch.seconds for stretch in lasting)
        else []
    )
    if changes:
        told = "; ".join(f"from {a.verdict} to {b.verdict} at {units.duration(b.start)}" for a, b in changes)
        yield Pattern(kind="change", summary=f"The bottleneck changes {told}.", stretches=lasting)

    per_step = (parts / np.maximum(steps, 1)).reshape(len(CLASSES), 4, -1)
    quarters = np.median(per_step.sum(axis=0), axis=1)
    means = per_step.sum(axis=0).mean(axis=1)  # a median follows where a periodic stall happens to fall
    if (
        quarters[3] > SLOWDOWN * quarters[0] > 0
        and means[3] > SLOWDOWN * means[0]
        and (np.diff(quarters) > -0.05 * quarters[:3]).all()
        and quarters[2] > 1.1 * quarters[0]
    ):
        grown = CLASSES[int(np.argmax(np.median(per_step[:, 3], axis=1) - np.median(per_step[:, 0], axis=1)))]
        summary = (
            f"Steps slow down from {units.duration(quarters[0])} to {units.duration(quarters[3])}, "
            f"mostly in {grown} time."
        )
        yield Pattern(kind="slowdown", summary=summary)
