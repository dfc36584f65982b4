"""Finds the waits that no probe times, and that only sampled stacks show."""

from __future__ import annotations

from gpuflow.analysis.facts import lines
from gpuflow.analysis.facts.exposure import seconds_in
from gpuflow.analysis.facts.waiting import waiting_in
from gpuflow.analysis.rows.raw import TrackTables
from gpuflow.analysis.rows.track import MAIN, Track
from gpuflow.analysis.thresholds import NOTICEABLE, SMALLEST_LINE, UNSURE_MATTERS
from gpuflow.record import events
from gpuflow.results import COMMUNICATION, DATA, HOST

MOST_TRACKS = 8  # which bounds the work on a large run


def count_sampled_waits(tracks: list[Track]) -> None:
    totals = {track: track.totals() for track in tracks if not track.source.last(events.Trace)}
    idle = [track for track in totals if totals[track][HOST] > NOTICEABLE * totals[track].sum()]
    for track in sorted(idle, key=lambda track: -totals[track][HOST])[:MOST_TRACKS]:
        if (track.role == MAIN).any():
            tables = TrackTables(track)
            _count_waits_for_batches(tables, float(totals[track].sum()))
            if track.identity.world_size > 1:
                _count_waits_for_ranks(tables)


def _count_waits_for_batches(tables: TrackTables, seconds: float) -> None:
    track = tables.track
    lost = (track.seconds[HOST] - track.saving) * track.steady
    waited = seconds_in(tables, lost, waiting_in(tables).for_a_batch)
    if waited.sum() > SMALLEST_LINE * seconds:
        track.untimed = waited
        track.move(waited, HOST, DATA)


def _count_waits_for_ranks(tables: TrackTables) -> None:
    """Gloo's run no kernel, so not even NVML shows them."""
    track = tables.track
    unsure = track.unsure_host()
    unsure *= unsure > UNSURE_MATTERS * track.leeway.usual_step
    if unsure.any():
        track.move(seconds_in(tables, unsure, lines.is_in_a_collective), HOST, COMMUNICATION)
