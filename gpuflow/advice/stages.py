"""The words for stages other than training."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.narrative import WAITS_FOR
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import stages
from gpuflow.analysis.thresholds import RARER_EVALUATION

_LESS_WAITING = {
    "data": "Give its loader more workers, and keep them with persistent_workers=True.",
    "transfer": "Let its loader pin its batches, and keep the outputs on the GPU until the end.",
    "host": "Use a larger batch for it, and compute its metrics once at the end, and not for each batch.",
    "communication": "Gather the ranks' results once at the end, and not for each batch.",
}


@words_for.register
def slow_start(facts: stages.SlowStart, context: Context) -> Words:
    whole = f", and the whole job {units.duration(facts.whole)}" if facts.whole else ""
    fix = "Do this work once, save its result to a file, and load that in later runs."
    instead = "If it reads every sample to learn its label or length, take those from a list or an index file."
    return Words(
        f"{context.culprit} takes {units.duration(facts.seconds)} before the first step.",
        evidence=[
            f"Start-up takes {units.duration(facts.until_first_step)} in all{whole}.",
            "It is paid once in each run, so it matters less in a longer one.",
        ],
        fixes=[instead, fix] if facts.reads_samples else [fix],
    )


@words_for.register
def costly_stage(facts: stages.CostlyStage, context: Context) -> Words:
    name = "The work on batches before training" if facts.before_training else "Evaluation"
    state = f"mostly waits {WAITS_FOR[facts.stall]}" if facts.stall else "is busy"
    less = f"Evaluate less often, or on fewer samples. The gain is for {RARER_EVALUATION} times less."
    if facts.before_training:
        less = "If its result is the same in every run, save it to a file and load that."
    collecting = "If these passes collect experience to train on, they are needed. Give the model more at once then."
    if not facts.has_loader:
        less = f"{less} {collecting}"
    return Words(
        f"{name} takes {units.percent(facts.share)} of the steps' time, and in it the {context.device} {state}.",
        evidence=[f"It ran {units.plural(facts.times, 'time')}, for {units.duration(facts.seconds)} in all."],
        fixes=[less, *([_LESS_WAITING[facts.stall]] if facts.stall else [])],
        side_effects=["Early stopping and the choice of the best checkpoint see less."] * (not facts.before_training),
        is_general=facts.before_training,
    )
