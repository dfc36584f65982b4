"""The results of whatif, compare, fit and rehearse, as documents."""

from __future__ import annotations

from collections.abc import Iterator

from gpuflow import units
from gpuflow.analysis.compare import Comparison, Difference
from gpuflow.analysis.memory.sizing import Curve, Fit
from gpuflow.analysis.thresholds import WORTHWHILE
from gpuflow.analysis.whatif import WhatIf
from gpuflow.report.document import Block, Heading, Items, Paragraph, Table
from gpuflow.report.finding import edit_rows
from gpuflow.report.full import memory_blocks, row_blocks
from gpuflow.report.phrases import ABSENT, job_time, milliseconds, size
from gpuflow.trials.rehearse import Rehearsal

_TRAITS = {
    "repeats-draws": "the workers repeat the same random numbers, so there are fewer distinct augmentations",
    "copies-a-queue": "each worker empties its own copy of the dataset's queue, so samples may be repeated or lost",
    "with-replacement": "samples are drawn with replacement, so an epoch leaves some out",
    "draws-nothing": "loading draws no random numbers. Unless the augmentations run elsewhere, they are missing",
}


def what_if_blocks(answer: WhatIf) -> Iterator[Block]:
    changes = [f"{name}={value}" for name, value in answer.settings.items()]
    changes += [units.plural(answer.cores, "core")] * bool(answer.cores)
    changes += [f"a GPU {answer.gpu_speed:g} times as fast"] * (answer.gpu_speed != 1)
    yield Paragraph(f"With {', '.join(changes) or 'nothing changed'}:")
    facts = []
    if answer.predicted_speedup and answer.speedup_range:
        low, high = map(units.ratio, answer.speedup_range)
        helps = "" if answer.predicted_speedup >= WORTHWHILE else " It would not help."
        facts = [
            f"A step takes {milliseconds(answer.step_ms)}, against {milliseconds(answer.recorded_step_ms)} now.",
            f"That is {units.ratio(answer.predicted_speedup)} the speed ({low} to {high}).{helps}",
            f"The run is then {answer.next_bottleneck}-bound.",
            *([job_time(answer.job)] if answer.job else []),
        ]
        if answer.model_error is not None:
            facts.append(
                f"This comes from a replay, which matches the recorded time within {abs(answer.model_error):.1%}."
            )
        else:
            facts.append("This is assumed, and not replayed: the run has no DataLoader to replay.")
    yield Items([*facts, *filter(None, [answer.note])])


def _outcome(comparison: Comparison) -> str:
    if (speedup := comparison.speedup) is None:
        return (
            f"A and B do not do the same work, so their speeds cannot be compared. {' '.join(_other_work(comparison))}"
        )
    outcome = f"{units.ratio(speedup)} as fast as A" if speedup >= 1 else f"{1 / speedup - 1:.0%} slower than A"
    return f"B is {outcome}." if comparison.job.significant else "A and B differ by no more than their noise."


def _other_work(comparison: Comparison) -> Iterator[str]:
    yield from (f"In {run} alone, {_TRAITS[trait]}." for trait, run in comparison.only_in.items())
    if sizes := comparison.values_per_sample:
        yield f"The model's largest images have {sizes[0]:,.0f} values in A, and {sizes[1]:,.0f} in B."
    counts = {"samples": comparison.samples_per_epoch, "real tokens": comparison.tokens_per_epoch}
    for unit, pair in (counts if any(counts.values()) else {"batches": comparison.batches_per_epoch}).items():
        if pair and pair[0] != pair[1]:
            yield f"An epoch has {pair[0]:,.0f} {unit} in A, and {pair[1]:,.0f} in B."


def comparison_blocks(comparison: Comparison) -> Iterator[Block]:
    def row(change: Difference) -> list[str]:
        difference = f"{change.after_ms - change.before_ms:+.2f} ± {change.noise_ms:.2f}"
        return [
            change.name,
            f"{change.before_ms:.2f}",
            f"{change.after_ms:.2f}",
            difference,
            "" if change.significant else "within noise",
        ]

    yield Paragraph(_outcome(comparison))
    if comparison.same_work and (seconds := comparison.epoch_seconds):
        yield Paragraph(
            "Both train on as much data in an epoch, which takes {} in A, and {} in B. "
            "gpuflow counts the samples, and does not check which ones they are.".format(*map(units.duration, seconds))
        )
    elif comparison.same_work is None and comparison.only_in:
        yield Paragraph(" ".join(["Check that they do the same work.", *_other_work(comparison)]))
    elif comparison.same_work is None:
        counted = comparison.samples_per_second or comparison.tokens_per_second
        unknown = "an epoch's samples" if counted else "their samples, so this is the time of a step, whatever it holds"
        yield Paragraph(f"Check that they do the same work. gpuflow could not count {unknown}.")
    unit = "tokens" if comparison.tokens_per_second else "samples"
    if work := comparison.tokens_per_step if comparison.timed_by == "tokens" else comparison.samples_per_step:
        yield Paragraph(
            f"A step has {work[0]:,.0f} {comparison.timed_by} in A and {work[1]:,.0f} in B. "
            "B's time is scaled to the size of A's step, so that they compare."
        )
    if rates := comparison.tokens_per_second or comparison.samples_per_second:
        yield Paragraph(
            f"With evaluation and checkpoints, A trains on {rates[0]:,.0f} {unit} a second, and B on {rates[1]:,.0f}."
        )
    runs = zip(
        "AB", (comparison.before, comparison.after), comparison.verdicts, map(units.duration, comparison.seconds)
    )
    yield Items([*("{}: {} ({}, {} in all)".format(*run) for run in runs), *comparison.settings])
    evaluates = comparison.evaluation.before_ms or comparison.evaluation.after_ms
    stages = [("By stage", [comparison.job, comparison.step, comparison.evaluation])] if evaluates else []
    for title, changes in (
        *stages,
        ("By class", [comparison.step, *comparison.classes]),
        ("By phase", comparison.phases),
    ):
        if changes:
            yield Heading(f"{title}, in ms a step", 3)
            yield Table(["", "A", "B", "change", ""], [row(change) for change in changes])


def _formula(curve: Curve, varies: str) -> str:
    if varies == "batch":
        return f"{size(curve.fixed)} fixed + {size(curve.per_unit)} for each sample"
    return f"{size(curve.fixed)} + {size(curve.per_unit)} x size" + f" + {size(curve.per_square)} x size^2" * bool(
        curve.per_square
    )


def fit_blocks(fit: Fit) -> Iterator[Block]:
    rows = [
        [
            str(point.batch or ABSENT),
            str(point.size or ABSENT),
            size(point.peak) if point.fits else "out of memory",
            size(point.inference_peak),
            f"{point.samples_per_second:,.0f}" if point.samples_per_second else ABSENT,
        ]
        for point in fit.points
    ]
    header = ["batch", "size", "peak", "inference peak", "samples a second"]
    known = [column for column in range(len(header)) if any(row[column] != ABSENT for row in rows)]
    yield Table([header[column] for column in known], [[row[column] for column in known] for row in rows])
    yield Heading("Memory model", 3)
    models = [("Training" if fit.inference else "Memory", fit.training), ("Inference", fit.inference)]
    facts = [f"{name}: {_formula(curve, fit.varies)}." for name, curve in models if curve]
    yield Items(
        facts + [f"At {fit.varies} {value}: {size(peak)}." for value, peak in fit.predictions.items()] + fit.notes
    )
    if fit.largest == 0:
        yield Heading(f"Nothing fits in {size(fit.gpu_memory)}: the fixed part is too large.", 3)
    elif fit.largest:
        proof = "confirmed by a trial" if fit.confirmed else "predicted, not tried"
        yield Heading(f"Largest safe {fit.varies} in {size(fit.gpu_memory)}: {fit.largest} ({proof})", 3)
        yield Items(list(_fit_advice(fit)))
        if fit.edits and (fit.accumulation_steps or 1) == 1:
            yield Paragraph("A larger batch changes training, and may need another learning rate. To use the largest:")
        yield from row_blocks(edit_rows(fit.edits))


def _fit_advice(fit: Fit) -> Iterator[str]:
    if fit.accumulation_steps == 1:
        yield f"Your batch of {fit.effective_batch} fits, with no accumulation."
    elif fit.accumulation_steps:
        yield (
            f"For an effective batch of {fit.effective_batch}, "
            f"use batch {fit.micro_batch} with {fit.accumulation_steps} "
            "accumulation steps. BatchNorm then still sees the smaller batch."
        )
    if fit.largest_for_inference:
        yield f"For inference alone, about {fit.largest_for_inference:,}."
    yield from (
        f"At size {side}, a batch of about {batch}." for side, batch in list(fit.largest_batch_by_size.items())[1:]
    )


def rehearsal_blocks(rehearsal: Rehearsal) -> Iterator[Block]:
    yield Paragraph(rehearsal.summary)
    yield Paragraph(
        f"It ran {units.plural(rehearsal.steps, 'step')} and "
        f"{units.plural(rehearsal.evaluation_batches, 'evaluation batch', 'evaluation batches')}."
    )
    yield from memory_blocks(rehearsal.memory)
