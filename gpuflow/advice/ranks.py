"""The words for ranks that wait for each other."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import ranks


@words_for.register
def uneven_work(facts: ranks.UnevenWork, context: Context) -> Words:
    who = "In each step some rank has" if context.rank is None else f"Rank {context.rank} has"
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
            f"They are exchanged {facts.exchanges} times for each update. The prediction is for once."
            if facts.repeats_exchanges
            else "The prediction is for half as many exchanges, or half as many bytes.",
        ],
    )
