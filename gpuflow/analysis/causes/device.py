"""Why the GPU itself is slower than it could be."""

from __future__ import annotations

from collections.abc import Iterator

from gpuflow import units
from gpuflow.analysis.causes.registry import cause, gain_fields
from gpuflow.analysis.devices import BUSY, mean
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.model import COMPUTE, Finding

# Under full load a healthy GPU sits at its power cap, somewhat below its highest clock.
POWER_CAPPED, SLOWED = 0.7, 0.9


@cause
def throttled(evidence: Evidence) -> Iterator[Finding]:
    slowed = []
    for gpu in evidence.gpus.all:
        if gpu.tracks and gpu.info.max_clock and (reasons := gpu.slowdown_reasons()):
            clock = (mean(gpu.under_load()["clock"]) or gpu.info.max_clock) / gpu.info.max_clock
            if clock < (POWER_CAPPED if reasons == ["power cap"] else SLOWED):
                slowed.append((clock, reasons, gpu))
    if slowed:
        clock, reasons, gpu = min(slowed, key=lambda entry: entry[0])
        share = float(evidence.shares[COMPUTE]) * (1 - clock)
        yield Finding(
            cause="throttled",
            summary=(
                f"GPU {gpu.info.index} on {gpu.source.host} runs at {clock:.0%} of its clock: {', '.join(reasons)}."
            ),
            evidence=[
                f"{units.plural(len(slowed), 'GPU')} slowed down. Memory-bound kernels gain less than the clock does."
            ],
            fixes=["Check cooling and airflow, the power supply, and the limit in `nvidia-smi -q -d POWER`."],
            **gain_fields(
                evidence, COMPUTE, share, doubt=0.4, ceiling=evidence.speedup(share), rank=gpu.tracks[0].rank
            ),
        )


@cause
def gpu_shared(evidence: Evidence) -> Iterator[Finding]:
    """Holding memory costs no time. The other process must have been seen to compute."""
    for gpu in [gpu for gpu in evidence.gpus.all if gpu.tracks]:
        track = gpu.tracks[0]
        before = gpu.utilisation_before(track.first_start) or 0.0
        if before >= 2 * BUSY and gpu.has_company(*track.steady_span) and evidence.shares[COMPUTE] > 0.2:
            yield Finding(
                cause="gpu-shared",
                summary=f"Another process computes on GPU {gpu.info.index}, and its time counts as this job's compute.",
                evidence=[f"The GPU was {before:.0%} busy before this job used it, and another process stayed on it."],
                fixes=["Find it with nvidia-smi, or choose a free GPU with CUDA_VISIBLE_DEVICES."],
                ceiling=evidence.speedup(float(evidence.shares[COMPUTE]) * min(before, 0.6)),
                rank=track.rank if len(evidence.cohort) > 1 else None,
            )
            return
