"""Builds the table, from a whole run or any excerpt of it, and chooses the ranks that a report is about."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuflow.analysis.facts.devices import Gpus
from gpuflow.analysis.facts.nodes import suspended_rows
from gpuflow.analysis.rows.reading import read_track
from gpuflow.analysis.rows.track import Gap, Track
from gpuflow.analysis.table import subject, waits
from gpuflow.analysis.table.meetings import Meetings
from gpuflow.analysis.table.nvml import check_against_nvml
from gpuflow.analysis.table.sampled import count_sampled_waits
from gpuflow.analysis.thresholds import FEWEST_TRACED_STEPS
from gpuflow.record import events
from gpuflow.record.reader import Array, Run, Window
from gpuflow.results import CLASSES, COMMUNICATION, HOST

BLOCKS_IN_ALL, BLOCKS_FOR_EACH_RANK = 128, 16  # which bound the work on a large run


def measure_tracks(run: Run) -> tuple[list[Track], Gpus]:
    """Each process is read alone. Its peers, the driver and its stacks then settle what its own record left open."""
    blocks = int(np.clip(BLOCKS_IN_ALL // max(1, len(run.processes)), 1, BLOCKS_FOR_EACH_RANK))
    tracks = [track for source in run.processes if (track := read_track(source, blocks))]
    gpus, cohorts = Gpus(run, tracks), subject.cohorts_of(tracks)
    jobs = [Meetings(cohort) for cohort in cohorts if len(cohort) > 1]
    for meetings in jobs:
        meetings.hold_until_the_last()
    for cohort in cohorts:
        check_against_nvml(cohort, gpus)
    for track in tracks:
        track.leeway.guessed_lag = track.leeway.guessed_wait = None  # they take room, and have served
        if len(rows := suspended_rows(track)):
            track.leave_unexplained(track.seconds[HOST] * np.isin(np.arange(len(track.end)), rows), "suspended")
    count_sampled_waits(tracks)
    for meetings in jobs:
        waits.charge_waits(meetings)
    return tracks, gpus


class Unexplained(NamedTuple):
    seconds: float  # of all GPUs together
    share: float
    gaps: frozenset[Gap]


class Table:
    def __init__(self, tracks: list[Track]) -> None:
        cohorts = subject.cohorts_of(tracks)
        self.track_totals = {track: track.totals() for track in tracks}
        self.cohort = subject.main_cohort(cohorts, self.track_totals)
        self.cohorts = [cohort for cohort in cohorts if subject.belongs(cohort, self.cohort, self.track_totals)]
        subject.number_apart(self.cohorts)
        chosen = {track for cohort in self.cohorts for track in cohort}
        self.tracks = [track for track in tracks if track in chosen]
        self.left_out = [track for track in tracks if track not in chosen]
        self.totals: Array = sum((self.track_totals[track] for track in self.tracks), np.zeros(len(CLASSES)))
        self.straggler = waits.find_straggler(self.cohort) if self.cohort else None
        if self.straggler and self.straggler.source.last(events.Trace) and self.straggler.steps < FEWEST_TRACED_STEPS:
            self.straggler = None

    def unexplained(self, missing_ranks: int, unwatched_gpus: int) -> Unexplained:
        """A GPU without a record has nothing but such cells. Where it is a rank's, any wait may have been for it."""
        gaps = {gap for track in self.tracks if track.total(track.unexplained) for gap in track.gaps}
        gaps |= {"missing rank"} if missing_ranks else {"no NVML"} if unwatched_gpus else set()
        absent = (missing_ranks + unwatched_gpus) * float(self.totals.sum()) / max(1, len(self.cohort))
        seconds = absent + sum(track.total(track.unexplained) for track in self.tracks)
        seconds += float(self.totals[COMMUNICATION]) if missing_ranks and "clocks" not in gaps else 0.0
        return Unexplained(seconds, min(1.0, seconds / (absent + float(self.totals.sum()) or 1.0)), frozenset(gaps))

    def worst_first(self) -> list[Track]:
        """By the stalls of their own, with the rank that the others wait for ahead of all."""
        return sorted(self.cohort, key=lambda track: (track is not self.straggler, -track.total(track.own_stall)))

    def most_stalled(self, window: Window) -> list[Track]:
        """By their own stalls in this range. Of a thousand ranks, this takes a tenth of the time of `within`."""
        return sorted(self.cohort, key=lambda track: -track.own_stall[track.rows_in(window)].sum())

    def within(self, window: Window) -> Table:
        cuts = ((track, track.rows_in(window)) for track in self.tracks)
        return Table([track.cut(rows) for track, rows in cuts if track.steady[rows].any()])
