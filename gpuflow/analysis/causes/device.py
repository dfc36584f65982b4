"""Why the GPU itself is slower than it could be."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpuflow.analysis.causes.registry import Diagnoses, cause, removing
from gpuflow.analysis.diagnosis import Diagnosis, Gain
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.facts.devices import mean
from gpuflow.analysis.thresholds import (
    CLOCK_DOUBT,
    LOWERED_LIMIT,
    NEIGHBOUR_BUSY,
    NEIGHBOUR_MATTERS_AT,
    NEIGHBOUR_TAKES_AT_MOST,
    POWER_CAPPED,
    SLOWED,
)
from gpuflow.record import events
from gpuflow.results import COMPUTE


class Throttled(NamedTuple):
    gpu: int
    host: str
    clock: float  # of its highest
    reasons: list[str]
    gpus_slowed: int


def _slowed_by_its_cap_below(info: events.Device) -> float:
    """A small card is built to run at its cap. That is a fault only where the cap was lowered."""
    if not (info.power_limit and info.default_power_limit):
        return POWER_CAPPED
    return SLOWED if info.power_limit < LOWERED_LIMIT * info.default_power_limit else 0.0


@cause
def throttled(evidence: Evidence) -> Diagnoses:
    slowed = []
    for gpu in evidence.gpus.all:
        if gpu.tracks and gpu.info.max_clock and (reasons := gpu.slowdown_reasons()):
            clock = (mean(gpu.under_load()["clock"]) or gpu.info.max_clock) / gpu.info.max_clock
            if clock < (_slowed_by_its_cap_below(gpu.info) if reasons == ["power cap"] else SLOWED):
                slowed.append((clock, reasons, gpu))
    if slowed:
        clock, reasons, gpu = min(slowed, key=lambda entry: entry[0])
        share = float(evidence.shares[COMPUTE]) * (1 - clock)
        gain = replace(removing(evidence, COMPUTE, share, CLOCK_DOUBT), ceiling=evidence.speedup(share), limit="clock")
        facts = Throttled(gpu.info.index, gpu.source.host, clock, reasons, len(slowed))
        yield Diagnosis("throttled", facts, (COMPUTE,), gain, rank=gpu.tracks[0].rank)


class GpuShared(NamedTuple):
    gpu: int
    busy_before: float


@cause
def gpu_shared(evidence: Evidence) -> Diagnoses:
    """Holding memory costs no time. The other process must have been seen to compute."""
    compute = float(evidence.shares[COMPUTE])
    for gpu in [gpu for gpu in evidence.gpus.all if gpu.tracks]:
        track = gpu.tracks[0]
        before = gpu.utilisation_before(track) or 0.0
        if before >= NEIGHBOUR_BUSY and gpu.has_company(*track.steady_span) and compute > NEIGHBOUR_MATTERS_AT:
            gain = Gain(ceiling=evidence.speedup(compute * min(before, NEIGHBOUR_TAKES_AT_MOST)), limit="sharing")
            rank = track.rank if len(evidence.cohort) > 1 else None
            yield Diagnosis("gpu-shared", GpuShared(gpu.info.index, before), (COMPUTE,), gain, rank=rank)
            return
