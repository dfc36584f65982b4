"""Carries a gain in the steps over to the whole job."""

from __future__ import annotations

from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.thresholds import START_DOUBT
from gpuflow.results import JobTime, RunInfo


def job_time(
    evidence: Evidence, info: RunInfo, speedup: float | None, spread: tuple[float, float] | None, once: float = 0.0
) -> JobTime | None:
    """Start-up, and what follows the last step, stay as they were."""
    if (
        not (speedup and spread and info.state == "finished")
        or evidence.traces
        or evidence.outside
        or evidence.run.span
    ):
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
