"""Chooses what the report is about, when a command ran more than one loop."""

from __future__ import annotations

from gpuflow.analysis.steps.tracks import Track
from gpuflow.analysis.steps.verdict import verdict_of
from gpuflow.record import events
from gpuflow.record.reader import Array

Cohort = list[Track]


def main_cohort(cohorts: list[Cohort], totals: dict[Track, Array]) -> Cohort:
    """The longest loop. An actor or an evaluator that runs beside training is its helper, however long it lives."""
    training = [cohort[0] for cohort in cohorts if cohort[0].trains]
    candidates = [c for c in cohorts if c[0].trains or not any(_overlap(c[0], trainer) for trainer in training)]
    return max(candidates, key=lambda cohort: totals[cohort[0]].sum(), default=[])


def belongs(cohort: Cohort, main: Cohort, totals: dict[Track, Array]) -> bool:
    """Whether one verdict and one set of findings hold for both: a restart, or a repeat of the same job."""
    first, other = main[0], cohort[0]
    if cohort is main or first.identity.attempt != other.identity.attempt:
        return True
    if first.source.last(events.Trace):  # the cycles of one profiler, which the user gave together
        return True
    alike = first.trains == other.trains and _parameters(first) == _parameters(other)
    verdicts = {verdict_of(sum(totals[track] for track in members)) for members in (main, cohort)}  # type: ignore[arg-type]
    return alike and (len(verdicts) == 1 or not totals[other].any())


def _overlap(one: Track, other: Track) -> bool:
    return bool(one.first_start < other.end[-1] and other.first_start < one.end[-1])


def _parameters(track: Track) -> int | None:
    model = track.source.last(events.Model)
    return model.parameters if model else None
