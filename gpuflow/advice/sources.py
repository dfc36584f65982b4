"""The words for slow sources of batches other than a plain DataLoader."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.data import most_of_its_time
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import sources


def _waits(context: Context, share: float) -> list[str]:
    return [f"The {context.device} waits {units.percent(share)} of the time for it."]


@words_for.register
def slow_source(facts: sources.SlowSource, context: Context) -> Words:
    summary, evidence = f"{facts.type} cannot keep up{most_of_its_time(context)}", _waits(context, facts.lost_share)
    if facts.own_workers:
        pool = units.plural(facts.own_workers, "worker")
        return Words(
            f"The dataset's pool of {pool} cannot keep up{most_of_its_time(context)}",
            evidence=[*evidence, "gpuflow cannot time the batches inside that pool, so it predicts no gain."],
        )
    if facts.type == "ArrayData":
        return Words("Keras takes a while to cut each batch from the arrays.", evidence)
    return Words(summary, evidence)


@words_for.register
def slow_producer(facts: sources.SlowProducer, context: Context) -> Words:
    evidence = _waits(context, facts.lost_share)
    if facts.computes is None:
        summary = f"The loop waits in {context.culprit} for batches that something else puts on a queue."
        return Words(summary, evidence)
    return Words(f"The thread that makes the batches cannot keep up{most_of_its_time(context)}", evidence)


@words_for.register
def slow_iterator(facts: sources.SlowIterator, context: Context) -> Words:
    evidence = _waits(context, facts.lost_share)
    if not facts.in_python:
        return Words(f"The loop waits in {context.culprit} for an iterator that gpuflow cannot see into.", evidence)
    after = ", after the loader's workers," * facts.behind_a_loader
    return Words(f"Batches are made in the training process{after} too slowly{most_of_its_time(context)}", evidence)
