"""The words for slow copies."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import transfer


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
