"""The words for a GPU that is slower than it could be."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import device


@words_for.register
def throttled(facts: device.Throttled, context: Context) -> Words:
    return Words(
        f"GPU {facts.gpu} on {facts.host} runs at {facts.clock:.0%} of its clock: {', '.join(facts.reasons)}.",
        evidence=[
            f"{units.plural(facts.gpus_slowed, 'GPU')} slowed down. Memory-bound kernels gain less than the clock does."
        ],
    )


@words_for.register
def gpu_shared(facts: device.GpuShared, context: Context) -> Words:
    return Words(
        f"Another process computes on GPU {facts.gpu}, and its time counts as this job's compute.",
        evidence=[
            f"The GPU was {facts.busy_before:.0%} busy before this job used it, and another process stayed on it."
        ],
    )
