"""Cuts every loader short, to reach evaluation early and see each phase's memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from gpuflow import units
from gpuflow.advice.edits import edits_for
from gpuflow.analysis.diagnosis import Change, Knob
from gpuflow.analysis.memory.usage import DeviceMemory
from gpuflow.explain import fixes_for
from gpuflow.record.schema import Phase
from gpuflow.results import Finding, Memory
from gpuflow.trials.runner import Trials

SMALLEST_GROWTH = 64 * units.KIB  # a batch: a kept metric or two is less
FEWEST_BATCHES = 3  # for a median that the first batch's one-off buffers cannot set


class Rehearsal(Struct, kw_only=True):
    survives: bool | None  # None when evaluation was not reached
    summary: str
    steps: int
    evaluation_batches: int
    forecast_peak: int | None
    memory: Memory


def rehearse(trials: Trials, command: Sequence[str], batches: int, seconds: float) -> Rehearsal:
    trials.say(f"Rehearsing with {batches} batches an epoch")
    outcome = trials.run(command, {"batches": batches, "seconds": seconds, "peaks": True}, {})
    if not outcome.out_of_memory:
        outcome.require_steps(1)
    report, device = outcome.analysis.report, outcome.analysis.memory
    memory, evaluated = report.memory, report.evaluation.steps if report.evaluation else 0
    result = Rehearsal(
        survives=None, summary="", steps=report.steps, evaluation_batches=evaluated, forecast_peak=None, memory=memory
    )
    if outcome.out_of_memory:
        where = "evaluation" if memory.oom and memory.oom.evaluating else "training"
        result.survives, result.summary = False, f"The job runs out of memory in {where}."
    elif not evaluated:
        stop = (
            f" The file guard stopped the trial before it changed {outcome.stopped_at}." if outcome.stopped_at else ""
        )
        result.summary = (
            f"No evaluation was seen in {units.plural(report.steps, 'step')}. If it runs every N steps, lower N.{stop}"
        )
    elif device is None:
        result.survives, result.summary = (
            True,
            "Training and evaluation both ran. No GPU was used, so there are no peaks.",
        )
    else:
        _forecast(device, result)
    return result


def _forecast(device: DeviceMemory, result: Rehearsal) -> None:
    """A short evaluation may fit where the whole one would not, so project what each batch keeps."""
    memory, rows, evaluating = result.memory, device.rows, device.evaluating()
    result.survives, result.summary = (
        True,
        (
            f"Training and evaluation both fit, with a peak of {units.size(memory.peak_allocated)} of "
            f"{units.size(memory.total)}."
        ),
    )
    ends = rows.where(evaluating & (rows["phase"] == Phase.END))
    kept = np.diff(ends.filled("allocated"))[np.diff(ends["step"].astype(np.int64)) == 1]
    growth = float(np.median(kept)) if len(kept) >= FEWEST_BATCHES else 0.0
    feed = next((feed for feed in device.evidence.feeds if feed.record.evaluates), None)
    if growth < SMALLEST_GROWTH or feed is None:
        return
    with_grad = bool(device.evaluates_with_grad())
    keeps = f"Evaluation keeps {units.size(growth)} for each batch" + ", with gradients on" * with_grad
    if feed.info.length is None:
        result.survives, result.summary = None, f"{keeps}. Its loader has no length, so its peak cannot be forecast."
    else:
        seen = result.evaluation_batches / max(1, len(feed.record.epoch_starts))
        result.forecast_peak = int(
            float(rows.filled("peak")[evaluating].max()) + growth * max(0.0, feed.info.length - seen)
        )
        room = (memory.total or 0) - (memory.outside_allocator or 0) - (memory.other_processes or 0)
        result.survives = result.forecast_peak < room
        result.summary = (
            f"{keeps}. All {feed.info.length:,} batches would need {units.size(result.forecast_peak)} of "
            f"{units.size(memory.total)}, so the full run "
            f"{'fits' if result.survives else 'will run out of memory there'}."
        )
    if not result.survives:
        cause = "eval-with-grad" if with_grad else "leak"
        others = [finding for finding in memory.findings if finding.cause != cause]
        stack = [feed.record.created_at] if feed.record.created_at else []
        edits, _ = edits_for([Change(Knob.OFFLOAD_PREDICTIONS, True)] * (not with_grad), [feed.record.origin])
        finding = Finding(cause=cause, summary=result.summary, fixes=fixes_for(cause), stack=stack, edits=edits)
        if edits:
            finding.paste, finding.change_at = edits[0].paste, next(iter(edits[0].at), None)
        memory.findings = [finding, *others]
