"""Sums one rank's rows into the stages of the run's wall time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuflow.analysis.rows.track import EVALUATION, INFERENCE, MAIN, Track
from gpuflow.analysis.rows.verdict import breakdown_of, verdict_of
from gpuflow.record import schema
from gpuflow.results import CLASSES, HOST, Stage


def stages_of(tracks: list[Track], seconds: float, requeued: float) -> list[Stage]:
    """`tracks` are the rank's, one for each time that it started."""
    last = max(tracks, key=lambda track: float(track.end[-1]))
    wall = max(seconds, float(last.end[-1]), 1e-9)
    stages = list(_stepping_stages(tracks, wall))
    saved_last = min(_saving_after(last), wall - float(last.end[-1]))
    if saving := sum(track.total(track.saving) for track in tracks) + saved_last:
        idle = breakdown_of(np.eye(len(CLASSES))[HOST])
        stages.append(
            Stage(name="checkpoints", seconds=saving, share=saving / wall, verdict="host-bound", breakdown=idle)
        )
    if requeued:
        stages.append(Stage(name="requeued", seconds=requeued, share=requeued / wall))
    after = wall - float(last.end[-1]) - saved_last
    before = max(0.0, wall - after - sum(stage.seconds for stage in stages))
    return [
        Stage(name="start-up", seconds=before, share=before / wall),
        *stages,
        Stage(name="after the last step", seconds=after, share=after / wall),
    ]


def _stepping_stages(tracks: list[Track], wall: float) -> Iterator[Stage]:
    for role in (INFERENCE, MAIN, EVALUATION):
        totals, steps = np.zeros(len(CLASSES)), 0
        for track in tracks:
            if (rows := track.role == role).any():
                totals += track.totals(rows) - track.generating_totals() * (role == MAIN)
                totals[HOST] = max(0.0, totals[HOST] - track.saving[rows].sum())
                steps += int(track.count[rows].sum())
        if steps:
            trains = role == MAIN and tracks[0].trains
            yield Stage(
                name="training" if trains else "evaluation" if role == EVALUATION else "inference",
                seconds=float(totals.sum()),
                share=float(totals.sum()) / wall,
                steps=steps,
                verdict=verdict_of(totals),
                breakdown=breakdown_of(totals),
            )
    if seconds := float((totals := np.sum([track.generation_totals() for track in tracks], axis=0)).sum()):
        verdict, breakdown = verdict_of(totals), breakdown_of(totals)
        yield Stage(name="generation", seconds=seconds, share=seconds / wall, verdict=verdict, breakdown=breakdown)


def _saving_after(track: Track) -> float:
    pauses, last_step = track.source.read(schema.PAUSES), track.source.last_row(schema.STEPS)["time"].max(initial=0)
    return float(pauses.filled("duration")[(pauses["kind"] == schema.Pause.SAVE) & (pauses["time"] > last_step)].sum())
