"""The words for stages other than training."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.narrative import WAITS_FOR
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import stages


@words_for.register
def slow_start(facts: stages.SlowStart, context: Context) -> Words:
    whole = f", and the whole job {units.duration(facts.whole)}" if facts.whole else ""
    return Words(
        f"{context.culprit} takes {units.duration(facts.seconds)} before the first step.",
        evidence=[
            f"Start-up takes {units.duration(facts.until_first_step)} in all{whole}.",
            "It is paid once in each run, so it matters less in a longer one.",
        ],
    )


@words_for.register
def costly_stage(facts: stages.CostlyStage, context: Context) -> Words:
    name = "The work on batches before training" if facts.before_training else "Evaluation"
    state = f"mostly waits {WAITS_FOR[facts.stall]}" if facts.stall else "is busy"
    return Words(
        f"{name} takes {units.percent(facts.share)} of the steps' time, and in it the {context.device} {state}.",
        evidence=[f"It ran {units.plural(facts.times, 'time')}, for {units.duration(facts.seconds)} in all."],
    )
