"""Why ranks wait for each other."""

from __future__ import annotations

from collections.abc import Iterator

from gpuflow import units
from gpuflow.analysis.causes.registry import NOTICEABLE, cause, gain_fields
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.model import COMMUNICATION, COMPUTE, Finding


@cause
def uneven_work(evidence: Evidence) -> Iterator[Finding]:
    share = sum(track.uneven for track in evidence.tracks) / float(evidence.totals.sum())
    if share < 1.5 * NOTICEABLE:
        return
    sizes = {
        tables.track.rank: tables.steps.filled("elements")[tables.track.steady].mean() for tables in evidence.focus
    }
    who = f"Rank {evidence.rank} has" if evidence.straggler else "In each step some rank has"
    yield Finding(
        cause="uneven-work",
        summary=f"{who} more to compute, and the others wait {units.percent(share)} of the time.",
        evidence=[
            f"Rank {rank}'s batches have {units.quantity(size)} elements a step."
            for rank, size in sizes.items()
            if size
        ],
        fixes=[
            (
                "Balance batches by tokens or pixels, not by samples. If they are equal, "
                "check that rank's GPU for throttling."
            )
        ],
        side_effects=["Grouping by length makes batches less random."],
        **gain_fields(evidence, COMPUTE, share, doubt=0.25, ceiling=evidence.speedup(share * 1.25)),
    )


@cause
def gradient_sync(evidence: Evidence) -> Iterator[Finding]:
    share = float(evidence.shares[COMMUNICATION])
    if share < 2 * NOTICEABLE:  # some of it can never overlap, and only half can be removed
        return
    model, tables = evidence.model, evidence.focus[0]
    facts = [
        (
            f"Even the last rank to arrive waits {evidence.per_step(share)} a step, "
            f"against {evidence.per_step(evidence.shares[COMPUTE])} of compute."
        )
    ]
    fixes = ["Use a larger batch, or accumulate gradients with forward and backward both inside model.no_sync()."]
    if model:
        facts.append(f"The gradients are {units.size(model.gradient_bytes)}, sent by {tables.track.identity.backend}.")
        if model.find_unused_parameters:
            fixes.append("Turn off find_unused_parameters if every parameter is used.")
    facts.append("The prediction is for half as many exchanges, or half as many bytes.")
    yield Finding(
        cause="gradient-sync",
        summary=f"Exchanging gradients between ranks takes {units.percent(share)} of the time.",
        evidence=facts,
        fixes=[*fixes, "Halve the bytes with DDP's bf16_compress_hook. Check the transport with NCCL_DEBUG=INFO."],
        side_effects=["Accumulating raises the effective batch size."],
        **gain_fields(evidence, COMMUNICATION, share / 2),
    )
