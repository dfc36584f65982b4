"""The words for GPUs that are slowed or idle, or that wait for copies or for each other."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import gpus, ranks, transfer


@words_for.register
def throttled(facts: gpus.Throttled, context: Context) -> Words:
    return Words(
        f"GPU {facts.gpu} on {facts.host} runs at {facts.clock:.0%} of its clock: {', '.join(facts.reasons)}.",
        evidence=[
            f"{units.plural(facts.gpus_slowed, 'GPU')} slowed down. Memory-bound kernels gain less than the clock does."
        ],
    )


@words_for.register
def gpu_shared(facts: gpus.GpuShared, context: Context) -> Words:
    return Words(
        f"Another process computes on GPU {facts.gpu}, and its time counts as this job's compute.",
        evidence=[
            f"The GPU was {facts.busy_before:.0%} busy before this job used it, and another process stayed on it."
        ],
    )


@words_for.register
def held_after_training(facts: gpus.HeldAfterTraining, context: Context) -> Words:
    where = f", in {context.culprit}" if context.spot else ""
    held = units.plural(facts.gpus, "idle GPU")
    return Words(
        f"After its last step the job holds {held} for {units.duration(facts.seconds)}{where}.",
        evidence=[f"That is {units.percent(facts.share)} of the whole job."],
    )


@words_for.register
def gpus_take_turns(facts: gpus.GpusTakeTurns, context: Context) -> Words:
    mean = sum(facts.shares.values()) / len(facts.shares)
    return Words(
        f"One process uses {len(facts.shares)} GPUs, and they wait for each other: each computes {mean:.0%} of the "
        "time on average.",
        evidence=[f"GPU {index} computes {share:.0%} of the time." for index, share in facts.shares.items()],
    )


@words_for.register
def unused_gpus(facts: gpus.UnusedGpus, context: Context) -> Words:
    return Words(
        f"The job was given {facts.given} GPUs, and never used {facts.unused} of them.",
        evidence=[f"Nothing ran on GPU {', '.join(map(str, facts.indices))}."],
    )


def _volume(volume: transfer.Volume) -> list[str]:
    return [
        f"{units.size(volume.bytes)} a step in {units.number(volume.copies)} copies takes "
        f"{units.duration(volume.seconds)}, against {units.duration(volume.compute)} of compute."
    ]


def _rate(bytes_per_second: float) -> str:
    return f"{units.number(bytes_per_second / 1e9)} GB/s"


@words_for.register
def pageable_copy(facts: transfer.PageableCopy, context: Context) -> Words:
    speed = f", at {_rate(facts.rate)}," if facts.rate else ""
    return Words(
        f"Batches are copied from pageable memory{speed} while the GPU waits.",
        _volume(facts.volume),
        {"copy": f"the copy in {context.culprit}"} if context.spot else {},
    )


@words_for.register
def made_on_host(facts: transfer.MadeOnHost, context: Context) -> Words:
    return Words(
        f"{context.culprit} copies a tensor that is not the batch to the GPU, which waits for it.",
        evidence=[*_volume(facts.volume), "It does not come from a loader, so pin_memory=True would not reach it."],
    )


@words_for.register
def offloaded_weights(facts: transfer.OffloadedWeights, context: Context) -> Words:
    return Words(
        f"The model is offloaded to the CPU, so each step copies {units.size(facts.volume.bytes)} of weights to the "
        "GPU.",
        _volume(facts.volume),
    )


@words_for.register
def slow_link(facts: transfer.SlowLink, context: Context) -> Words:
    link, best = facts.link, facts.best
    state = f"runs at Gen{link[0]} x{link[1]}" if link and link != best else f"carries {_rate(facts.rate)}"
    return Words(
        f"Under load the PCIe link {state}, where Gen{best[0]} x{best[1]} should give {_rate(facts.healthy_rate)}.",
        evidence=_volume(facts.volume),
    )


@words_for.register
def pinned_copies(facts: transfer.PinnedCopies, context: Context) -> Words:
    if facts.outlast_compute:
        summary = "Copying a batch outlasts computing on it, although it is pinned already."
        return Words(summary, _volume(facts.volume))
    summary = "The GPU waits for each copy, because copies share a stream with the model."
    return Words(summary, _volume(facts.volume))


@words_for.register
def many_small_copies(facts: transfer.ManySmallCopies, context: Context) -> Words:
    return Words(
        f"Each step makes {facts.volume.copies:,.0f} small copies to the GPU, and pays the latency of each.",
        evidence=_volume(facts.volume),
    )


@words_for.register
def copy_to_host(facts: transfer.CopyToHost, context: Context) -> Words:
    return Words(
        f"{context.culprit} copies {units.size(facts.bytes)} a step back from the GPU.",
        evidence=[f"The GPU waits {units.duration(facts.seconds)} a step for it."],
    )


@words_for.register
def uneven_work(facts: ranks.UnevenWork, context: Context) -> Words:
    who = "In each step some rank has" if context.rank is None else f"Rank {context.rank} has"
    if facts.lone_evaluator is not None:
        return Words(
            f"Rank {facts.lone_evaluator} evaluates alone, and the others wait {units.percent(facts.share)} of the "
            "time."
        )
    sizes = [(rank, size) for rank, size in facts.elements.items() if size]
    return Words(
        f"{who} more to compute, and the others wait {units.percent(facts.share)} of the time.",
        evidence=[f"Rank {rank}'s batches have {units.quantity(size)} elements a step." for rank, size in sizes],
    )


@words_for.register
def gradient_sync(facts: ranks.GradientSync, context: Context) -> Words:
    summary = f"Exchanges between ranks take {units.percent(facts.share)} of the time."
    if not facts.all_ranks:
        return Words(summary, ["Without every rank's time, a slow link cannot be told from a wait for a slower rank."])
    if facts.repeats_exchanges:
        summary += f" Each update has {facts.exchanges} of them, and needs one."
    sizes = [f"The gradients are {units.size(facts.gradient_bytes)}, sent by {facts.backend}."]
    return Words(
        summary,
        evidence=[
            f"Even the last rank to arrive waits {units.duration(facts.waiting)} a step, "
            f"against {units.duration(facts.compute)} of compute.",
            *sizes * (facts.gradient_bytes is not None),
        ],
        predicts="The prediction is for one exchange in each update."
        if facts.repeats_exchanges
        else "The prediction is for half as many exchanges, or half as many bytes.",
    )
