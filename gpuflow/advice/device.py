"""The words for a GPU that is slower than it could be, or that has nothing to do."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import device, idle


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


@words_for.register
def held_after_training(facts: idle.HeldAfterTraining, context: Context) -> Words:
    where = f", in {context.culprit}" if context.spot else ""
    held = units.plural(facts.gpus, "idle GPU")
    return Words(
        f"After its last step the job holds {held} for {units.duration(facts.seconds)}{where}.",
        evidence=[f"That is {units.percent(facts.share)} of the whole job."],
    )


@words_for.register
def gpus_take_turns(facts: idle.GpusTakeTurns, context: Context) -> Words:
    mean = sum(facts.shares.values()) / len(facts.shares)
    return Words(
        f"One process uses {len(facts.shares)} GPUs, and they wait for each other: each computes {mean:.0%} of the "
        "time on average.",
        evidence=[f"GPU {index} computes {share:.0%} of the time." for index, share in facts.shares.items()],
    )


@words_for.register
def unused_gpus(facts: idle.UnusedGpus, context: Context) -> Words:
    return Words(
        f"The job was given {facts.given} GPUs, and never used {facts.unused} of them.",
        evidence=[f"Nothing ran on GPU {', '.join(map(str, facts.indices))}."],
    )
