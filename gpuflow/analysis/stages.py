"""Divides the run's wall time into stages, and carries a gain in the steps over to the whole job."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.facts.status import seconds_requeued
from gpuflow.analysis.steps.tracks import EVALUATION, INFERENCE, MAIN, Track
from gpuflow.analysis.steps.verdict import breakdown_of, verdict_of
from gpuflow.analysis.thresholds import START_DOUBT
from gpuflow.record import schema
from gpuflow.record.reader import Array
from gpuflow.results import CLASSES, HOST, JobTime, RunInfo, Stage


def stages_of(evidence: Evidence, info: RunInfo) -> list[Stage]:
    tracks = evidence.attempts
    last_step = max(float(track.end[-1]) for track in tracks)
    wall = max(info.seconds, last_step, 1e-9)
    saves = [_saves(track) for track in tracks]
    stages = list(_stepping_stages(tracks, [in_rows for in_rows, _ in saves], wall))
    saved_last = min(max(after for _, after in saves), wall - last_step)
    saving = sum(float(in_rows[track.steady].sum()) for track, (in_rows, _) in zip(tracks, saves)) + saved_last
    if saving:
        idle = breakdown_of(np.eye(len(CLASSES))[HOST])
        stages.append(
            Stage(name="checkpoints", seconds=saving, share=saving / wall, verdict="host-bound", breakdown=idle)
        )
    after = wall - last_step - saved_last
    if not evidence.run.span and (requeued := seconds_requeued(evidence.run)):
        stages.append(Stage(name="requeued", seconds=requeued, share=requeued / wall))
    before = max(0.0, wall - after - sum(stage.seconds for stage in stages))
    return [
        Stage(name="start-up", seconds=before, share=before / wall),
        *stages,
        Stage(name="after the last step", seconds=after, share=after / wall),
    ]


def _stepping_stages(tracks: list[Track], saves: list[Array], wall: float) -> Iterator[Stage]:
    for role in (INFERENCE, MAIN, EVALUATION):
        totals, steps = np.zeros(len(CLASSES)), 0
        for track, saved in zip(tracks, saves):
            if (rows := track.role == role).any():
                totals += track.totals(rows)
                totals[HOST] = max(0.0, totals[HOST] - saved[rows].sum())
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


def _saves(track: Track) -> tuple[Array, float]:
    """The seconds that each row lost to checkpoints, and those of the checkpoints after the last."""
    pauses = track.source.read(schema.PAUSES)
    pauses = pauses.where(pauses["kind"] == schema.Pause.SAVE)
    unfolded = len(pauses) and track.worst is None
    ends = track.source.read(schema.STEPS)["time"][: len(track.end)] if unfolded else track.end
    seconds = np.bincount(np.searchsorted(ends, pauses["time"]), pauses.filled("duration"), len(ends) + 1)
    return np.minimum(seconds[:-1], track.seconds[HOST]), float(seconds[-1])


def job_time(
    evidence: Evidence, info: RunInfo, speedup: float | None, spread: tuple[float, float] | None, once: float = 0.0
) -> JobTime | None:
    """Start-up, and what follows the last step, stay as they were."""
    if not (speedup and spread and info.state == "finished") or evidence.traces or evidence.run.span:
        return None
    steady = min(info.seconds, evidence.seconds_of_attempts)
    rest = info.seconds - steady + once
    seconds = rest + steady / speedup
    least, most = rest * (1 - START_DOUBT) + steady / spread[1], rest * (1 + START_DOUBT) + steady / spread[0]
    return JobTime(
        recorded_seconds=info.seconds,
        seconds=seconds,
        seconds_range=(least, most),
        speedup=info.seconds / (seconds or 1),
    )
