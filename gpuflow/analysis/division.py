"""How each rank's time divides into classes, and which ranks a report is about."""

from __future__ import annotations

import numpy as np

from gpuflow.analysis.facts.devices import Gpus, check_against_nvml
from gpuflow.analysis.facts.queues import count_queue_waits_as_data
from gpuflow.analysis.steps import lockstep, subject
from gpuflow.analysis.steps.tracks import Track, read_track
from gpuflow.analysis.thresholds import FEWEST_TRACED_STEPS
from gpuflow.record import events
from gpuflow.record.reader import Array, Run, Window
from gpuflow.results import CLASSES

BLOCKS_IN_ALL, BLOCKS_FOR_EACH_RANK = 128, 16  # which bound the work on a large run


def measure_tracks(run: Run) -> tuple[list[Track], Gpus]:
    """Each process's steps, checked against NVML, with the waits between ranks charged to their causes."""
    blocks = int(np.clip(BLOCKS_IN_ALL // max(1, len(run.processes)), 1, BLOCKS_FOR_EACH_RANK))
    tracks = [track for source in run.processes if (track := read_track(source, blocks))]
    gpus = Gpus(run, tracks)
    for gpu in gpus.all:
        for track in gpu.tracks:
            check_against_nvml(track, gpu, gpus.beside(track))
    count_queue_waits_as_data(tracks, {track: track.totals() for track in tracks})
    for cohort in lockstep.cohorts_of(tracks):
        lockstep.charge_waits(cohort)
    return tracks, gpus


class Division:
    def __init__(self, tracks: list[Track]) -> None:
        cohorts = lockstep.cohorts_of(tracks)
        self.track_totals = {track: track.totals() for track in tracks}
        self.cohort = subject.main_cohort(cohorts, self.track_totals)
        self.cohorts = [cohort for cohort in cohorts if subject.belongs(cohort, self.cohort, self.track_totals)]
        lockstep.number_apart(self.cohorts)
        chosen = {track for cohort in self.cohorts for track in cohort}
        self.tracks = [track for track in tracks if track in chosen]
        self.left_out = [track for track in tracks if track not in chosen]
        self.totals: Array = sum((self.track_totals[track] for track in self.tracks), np.zeros(len(CLASSES)))
        self.straggler = lockstep.find_straggler(self.cohort) if self.cohort else None
        if self.straggler and self.straggler.source.last(events.Trace) and self.straggler.steps < FEWEST_TRACED_STEPS:
            self.straggler = None

    def worst_first(self) -> list[Track]:
        """By the stalls of their own, with the rank that the others wait for ahead of all."""
        return sorted(
            self.cohort, key=lambda track: (track is not self.straggler, -track.own_stall[track.steady].sum())
        )

    def most_stalled(self, window: Window) -> list[Track]:
        """By their own stalls in this range. Of a thousand ranks, this takes a tenth of the time of `within`."""
        return sorted(self.cohort, key=lambda track: -track.own_stall[track.rows_in(window)].sum())

    def within(self, window: Window) -> Division:
        cuts = ((track, track.rows_in(window)) for track in self.tracks)
        return Division([track.cut(rows) for track, rows in cuts if track.steady[rows].any()])
