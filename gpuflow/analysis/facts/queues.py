"""Finds waits for batches that no probe can time: on a queue written in C, or on a source that is no DataLoader."""

from __future__ import annotations

import numpy as np

from gpuflow.analysis.facts.host_loss import HostLoss
from gpuflow.analysis.steps.tracks import MAIN, Track, TrackTables
from gpuflow.analysis.thresholds import NOTICEABLE
from gpuflow.record import schema
from gpuflow.record.reader import Array
from gpuflow.results import DATA, HOST

MOST_TRACKS = 8  # which bounds the work on a large run


def count_queue_waits_as_data(tracks: list[Track], totals: dict[Track, Array]) -> None:
    """Only in a loop that waits for no loader in the open. Beside one, a queue may hold anything."""
    idle = [track for track in tracks if totals[track][HOST] > NOTICEABLE * totals[track].sum()]
    for track in sorted(idle, key=lambda track: -totals[track][HOST])[:MOST_TRACKS]:
        fed = track.source.read(schema.STEPS)["loader"][: len(track.end)] != schema.NO_LOADER
        if not (track.role == MAIN).any() or fed[track.role == MAIN].any():
            continue
        loss = HostLoss(TrackTables(track))
        waited, unexplained = loss.waited_on_queues(), loss.without_pauses * ~fed
        if waited > 0 and unexplained.sum() > 0:
            track.queue_wait = moved = unexplained * np.float32(min(1.0, waited / unexplained.sum()))
            track.seconds[HOST] = np.maximum(track.seconds[HOST] - moved, 0)
            track.seconds[DATA] += moved
