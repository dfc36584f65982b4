"""Ranks that step together: aligns their clocks, and charges each wait to what the last rank was doing."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from gpuflow.analysis.steps.traced import exchange_seconds
from gpuflow.analysis.steps.tracks import MAIN, STARTUP, Track
from gpuflow.analysis.thresholds import (
    HEALTHY_STALL,
    STRAGGLER_BLAME,
    STRAGGLER_COST,
    STRAGGLER_LEAST_BLAME,
    STRAGGLER_OVER_FAIR_SHARE,
    STRAGGLER_STALLS,
)
from gpuflow.record import events
from gpuflow.record.reader import Array
from gpuflow.results import COMMUNICATION, COMPUTE, DATA, HOST

CLOCK_SAMPLE, UNEVEN_SAMPLE = 200, 500  # steps, which bound the work on a long run


def cohorts_of(tracks: list[Track]) -> list[list[Track]]:
    """The processes of one distributed job. A restart, or a second job in one script, is another cohort."""
    cohorts: list[list[Track]] = []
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


def number_apart(cohorts: list[list[Track]]) -> None:
    """Lone processes that run at once, as in a sweep, would all be rank 0."""
    alone = [cohort[0] for cohort in cohorts if cohort[0].identity.world_size == 1]
    for index, track in enumerate(alone):
        taken = {other.rank for other in alone[:index] if other.end[-1] > track.first_start}
        while track.rank in taken:
            track.rank += 1


def charge_waits(cohort: list[Track]) -> None:
    if len(cohort) <= 1:
        return
    length = min(len(track.end) for track in cohort)
    first = cohort[0]
    same = all(
        np.array_equal(track.role[:length] > MAIN, first.role[:length] > MAIN)
        and np.array_equal(track.count[:length], first.count[:length])
        for track in cohort[1:]
    )
    if same:
        _align_clocks(cohort, [track.end[:length] for track in cohort])
        _find_unmarked_waits(cohort, length)
        views = [track.seconds[:, :length] for track in cohort]
        measured = np.logical_and.reduce([track.detailed[:length] for track in cohort])
        for track, charged in zip(cohort, _charge(cohort, views, measured, first.steady[:length])):
            missing = len(track.end) - length
            track.waited, track.blame = (np.pad(part, (0, missing)) if missing else part for part in charged)
        if first.source.last(events.Trace):
            _charge_late_arrivals(cohort, length)
    elif not first.source.last(events.Trace):
        _charge_regrouped(cohort)


def _charge_late_arrivals(cohort: list[Track], length: int) -> None:
    """A trace shows each collective, to which another rank may come last. Stalls are then the reason, if any."""
    if not (exchanges := exchange_seconds([track.source for track in cohort], length)):
        return
    doing = np.sum([track.seconds[:COMMUNICATION, :length] for track in cohort], axis=0)
    doing[COMPUTE] *= doing[COMPUTE] > (1 - HEALTHY_STALL) * doing.sum(axis=0)
    doing /= np.maximum(doing.sum(axis=0), 1e-12)
    for track, exchange in zip(cohort, exchanges):
        waited = np.maximum(track.seconds[COMMUNICATION, :length] - exchange, 0)
        track.seconds[COMMUNICATION, :length] -= waited
        track.seconds[:COMMUNICATION, :length] += doing * waited
        track.waited[:length] += waited
        track.uneven += float((doing[COMPUTE] * waited)[track.steady[:length]].sum())


def _find_unmarked_waits(cohort: list[Track], length: int) -> None:
    """A rare pause in the step in which another rank waited as long for its loader is a wait for that rank."""
    longest = np.zeros(length, np.float32)
    for track in cohort:
        np.maximum(longest, track.seconds[DATA, :length], out=longest)
    for track in cohort:
        rows = track.rare_host_stalls[track.rare_host_stalls < length]
        track.count_as_wait(rows, np.minimum(track.seconds[HOST, rows], longest[rows] - track.seconds[DATA, rows]))


def _charge_regrouped(cohort: list[Track]) -> None:
    """One rank evaluates alone, or ranks have thinned differently: use only the step ends that all of them have."""
    ordinals = [_step_ordinals(track) for track in cohort]
    common = ordinals[0][ordinals[0] > 0]
    for ordinal in ordinals[1:]:
        common = np.intersect1d(common, ordinal)
    common = np.unique(common)
    if len(common) <= 1:
        return
    lasts = [np.searchsorted(ordinal, common) for ordinal in ordinals]
    _align_clocks(cohort, [track.end[last] for track, last in zip(cohort, lasts)])
    firsts = [np.concatenate(([0], last[:-1] + 1)) for last in lasts]
    sums = [
        np.add.reduceat(t.seconds[:, : last[-1] + 1], first, axis=1) for t, first, last in zip(cohort, firsts, lasts)
    ]
    before = [seconds.copy() for seconds in sums]
    measured = np.logical_and.reduce([track.detailed[last] for track, last in zip(cohort, lasts)])
    waits = _charge(cohort, sums, measured, cohort[0].steady[lasts[0]])
    for track, first, last, old, new, (waited, blame) in zip(cohort, firsts, lasts, before, sums, waits):
        rows, group = slice(last[-1] + 1), np.repeat(np.arange(len(first)), last - first + 1)
        portion = track.seconds[COMMUNICATION, rows] / np.maximum(old[COMMUNICATION], 1e-12)[group]
        track.seconds[:, rows] = np.maximum(track.seconds[:, rows] + (new - old)[:, group] * portion, 0)
        track.waited = np.pad(waited[group] * portion, (0, len(track.end) - len(group)))
        track.blame = np.bincount(last, blame, len(track.end)).astype(np.float32)


def _step_ordinals(track: Track) -> Array:
    """How many steps are done at the end of each row."""
    counted = np.where(track.role <= MAIN, track.count, 0).astype(np.int64)
    for last in np.flatnonzero(track.role == STARTUP)[-1:]:
        counted[:last], counted[last] = 0, 1
    return np.cumsum(counted)


def _align_clocks(cohort: list[Track], ends: list[Array]) -> None:
    """Ranks finish a step together, which shows how far apart their nodes' clocks are."""
    stride = max(1, len(ends[0]) // CLOCK_SAMPLE)
    shifts = {cohort[0].source.host: 0.0}
    for track, end in zip(cohort, ends):
        if track.source.host not in shifts:
            shifts[track.source.host] = float(np.median(ends[0][::stride] - end[::stride]))
        track.time_shift = shifts[track.source.host]


def _charge(cohort: list[Track], views: list[Array], measured: Array, steady: Array) -> list[tuple[Array, Array]]:
    """Moves waits to other classes in place, and returns each rank's wait for the others, and theirs for it."""
    ranks, length = len(views), views[0].shape[1]
    least_wait, last = views[0][COMMUNICATION].copy(), np.zeros(length, np.intp)
    for index, view in enumerate(views[1:], 1):
        last[view[COMMUNICATION] < least_wait] = index
        np.minimum(least_wait, view[COMMUNICATION], out=least_wait)
    # Only detailed steps show who arrived last. Elsewhere it is whoever lost most time of its own.
    stall, most_stall = np.zeros(length, np.float32), np.zeros(length, np.intp)
    for index, view in enumerate(views):
        own = view[:COMPUTE].sum(axis=0) + view[COMPUTE + 1]
        most_stall[own > stall] = index
        np.maximum(stall, own, out=stall)
    known = np.flatnonzero(measured & steady)
    uneven_share, uneven_blame = _uneven_work(views, known, least_wait, last)
    last = np.where(measured, last, most_stall)
    doing = np.zeros((COMMUNICATION, length), np.float32)
    for index, view in enumerate(views):
        rows = np.flatnonzero(last == index)
        doing[:, rows] = view[:COMMUNICATION, rows]
    floor = np.where(measured, least_wait, 0)

    waits, blame = [], np.zeros(length, np.float32)
    guessed_uneven = np.zeros(length, np.float32)
    for track, view in zip(cohort, views):
        excess = np.maximum(doing - view[:COMMUNICATION], 0)
        excess[COMPUTE] *= measured
        explained = excess.sum(axis=0)
        waited = np.minimum(view[COMMUNICATION] - floor, explained)
        excess *= waited / np.maximum(explained, 1e-12)
        uneven = (view[COMMUNICATION] - waited) * ~measured * np.float32(uneven_share)
        excess[COMPUTE] += uneven
        blame += waited
        guessed_uneven += uneven
        waited += uneven
        view[:COMMUNICATION] += excess
        view[COMMUNICATION] = np.maximum(view[COMMUNICATION] - waited, 0)
        track.uneven = float(excess[COMPUTE][steady].sum())
        waits.append(waited)
    return [
        (waited, (blame * (last == index) + guessed_uneven * np.float32(share)) / np.float32(ranks - 1))
        for index, (waited, share) in enumerate(zip(waits, uneven_blame))
    ]


def _uneven_work(views: list[Array], known: Array, least_wait: Array, last: Array) -> tuple[float, Array]:
    """In the detailed steps: the share of waits not due to stalls that uneven compute explains, and whose it is."""
    if not len(known):
        return 0.0, np.zeros(len(views))
    known = known[:: max(1, len(known) // UNEVEN_SAMPLE)]
    compute = np.array([view[COMPUTE, known] for view in views])
    extra = np.array([view[COMMUNICATION, known] for view in views]) - least_wait[known]
    uneven = np.minimum(extra, np.maximum(compute[last[known], np.arange(len(known))] - compute, 0)).sum(axis=0)
    total = max(float(uneven.sum()), 1e-12)
    share = total / (total + len(views) * float(least_wait[known].sum()) + 1e-9)
    return share, np.bincount(last[known], uneven, len(views)) / total


def find_straggler(cohort: list[Track]) -> Track | None:
    worst = max(cohort, key=lambda track: track.waited_for)
    # Jitter makes every rank the last now and then. Only what goes beyond that counts.
    excess = worst.waited_for - float(np.median([track.waited_for for track in cohort if track is not worst] or 0))
    totals = worst.totals()
    costly = excess > max(STRAGGLER_COST * totals.sum(), STRAGGLER_STALLS * (totals.sum() - totals[COMPUTE]))
    blame = min(STRAGGLER_BLAME, max(STRAGGLER_LEAST_BLAME, STRAGGLER_OVER_FAIR_SHARE / len(cohort)))
    return worst if costly and worst.waited_for >= blame * sum(track.waited_for for track in cohort) else None
