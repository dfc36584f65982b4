"""Why ranks wait for each other."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpuflow.analysis.causes.registry import Diagnoses, cause, diagnose, removing, trace_cause
from gpuflow.analysis.diagnosis import Change, Knob
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.thresholds import CLEARLY_NOTICEABLE, ESTIMATED_DOUBT, MEASURED_DOUBT, NOTICEABLE, OVERLAP_DOUBT
from gpuflow.results import COMMUNICATION, COMPUTE


class UnevenWork(NamedTuple):
    share: float
    elements: dict[int, float]  # a step, by rank


@cause
@trace_cause
def uneven_work(evidence: Evidence) -> Diagnoses:
    share = sum(track.total(track.uneven) for track in evidence.tracks) / float(evidence.totals.sum())
    if share >= CLEARLY_NOTICEABLE:
        sizes = {one.track.rank: float(one.steps.filled("elements")[one.track.steady].mean()) for one in evidence.focus}
        ceiling = evidence.speedup(share * (1 + OVERLAP_DOUBT))
        gain = replace(removing(evidence, COMPUTE, share, OVERLAP_DOUBT), ceiling=ceiling, limit="uneven")
        yield diagnose(evidence, "uneven-work", UnevenWork(share, sizes), COMPUTE, gain)


class GradientSync(NamedTuple):
    share: float
    waiting: float  # a step
    compute: float
    gradient_bytes: int | None
    backend: str | None
    all_ranks: bool  # otherwise it may be a wait for one that has no record


@cause
@trace_cause
def gradient_sync(evidence: Evidence) -> Diagnoses:
    share, model = float(evidence.shares[COMMUNICATION]), evidence.model
    if share / 2 >= NOTICEABLE:  # accumulating over two batches halves the exchanges
        facts = GradientSync(
            share=share,
            waiting=evidence.per_step(share),
            compute=evidence.per_step(evidence.shares[COMPUTE]),
            gradient_bytes=(model.gradient_bytes or None) if model and model.parallel in (None, "ddp") else None,
            backend=evidence.track.identity.backend,
            all_ranks=not evidence.missing_ranks and not any("clocks" in one.gaps for one in evidence.cohort),
        )
        gain = removing(evidence, COMMUNICATION, share / 2, ESTIMATED_DOUBT if evidence.traces else MEASURED_DOUBT)
        changes = [Change(Knob.ACCUMULATION, 2)] * facts.all_ranks
        gain = gain if facts.all_ranks else gain.only_ceiling
        yield diagnose(evidence, "gradient-sync", facts, COMMUNICATION, gain, changes=changes)
