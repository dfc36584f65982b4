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
        fixes=[
            "Balance batches by tokens or pixels, not by samples. If they are equal, "
            "check that rank's GPU for throttling."
        ],
        side_effects=["Grouping by length makes batches less random."],
    )


@words_for.register
def gradient_sync(facts: ranks.GradientSync, context: Context) -> Words:
    sizes = [f"The gradients are {units.size(facts.gradient_bytes)}, sent by {facts.backend}."]
    return Words(
        f"Exchanging gradients between ranks takes {units.percent(facts.share)} of the time.",
        evidence=[
            f"Even the last rank to arrive waits {units.duration(facts.waiting)} a step, "
            f"against {units.duration(facts.compute)} of compute.",
            *sizes * (facts.gradient_bytes is not None),
            "The prediction is for half as many exchanges, or half as many bytes.",
        ],
        fixes=[
            "Use a larger batch, or accumulate gradients with forward and backward both inside model.no_sync().",
            *["Turn off find_unused_parameters if every parameter is used."] * facts.finds_unused_parameters,
            "Halve the bytes with DDP's bf16_compress_hook. Check the transport with NCCL_DEBUG=INFO.",
        ],
        side_effects=["Accumulating raises the effective batch size."],
    )
