"""Groups processes into jobs, and chooses the one that the report is about when a command ran several."""

from __future__ import annotations

from collections import defaultdict

from gpuflow.analysis.rows.track import Track
from gpuflow.analysis.rows.verdict import verdict_of
from gpuflow.record import events
from gpuflow.record.reader import Array

Cohort = list[Track]


def cohorts_of(tracks: list[Track]) -> list[Cohort]:
    """The processes of one distributed job. A restart, or a second job in one script, is another cohort."""
    cohorts: list[Cohort] = []
    turns: dict[tuple[int, int, int], int] = defaultdict(int)
    groups: dict[tuple[int, int, int], list[Track]] = defaultdict(list)
    for track in sorted(tracks, key=lambda track: track.first_start):
        size, attempt = track.identity.world_size, track.identity.attempt
        if size == 1:
            cohorts.append([track])
        else:
            turns[size, attempt, track.rank] += 1
            groups[size, attempt, turns[size, attempt, track.rank]].append(track)
    return cohorts + [sorted(group, key=lambda track: track.rank) for group in groups.values()]


def number_apart(cohorts: list[Cohort]) -> None:
    """Lone processes that run at once, as in a sweep, would all be rank 0."""
    alone = [cohort[0] for cohort in cohorts if cohort[0].identity.world_size == 1]
    for index, track in enumerate(alone):
        taken = {other.rank for other in alone[:index] if other.end[-1] > track.first_start}
        while track.rank in taken:
            track.rank += 1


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
