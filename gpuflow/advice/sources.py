"""The words for slow sources of batches other than a plain DataLoader."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.data import most_of_its_time
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import sources

_THREADS = "If loading is Python code, which threads cannot share, set use_multiprocessing=True too."
_TF_DATA = [
    "Give each map() num_parallel_calls=tf.data.AUTOTUNE, and end the pipeline with .prefetch(tf.data.AUTOTUNE).",
    "Put .cache() after the work that is the same in every epoch, if its results fit in RAM.",
]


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
            fixes=["Try twice as many workers, if there are cores for them or they mostly wait.", _THREADS],
        )
    if facts.own_workers == 0:
        return Words(summary, evidence, ["Give the dataset workers.", _THREADS])
    if facts.takes_workers:
        workers = units.plural(context.workers, "worker") if context.workers else "more workers"
        return Words(summary, evidence, [f"Give the loader {workers}."])
    if facts.type == "ArrayData":
        return Words("Keras takes a while to cut each batch from the arrays.", evidence, ["Use a larger batch_size."])
    usual = ["Make batches faster, or ahead of time in other processes."]
    return Words(summary, evidence, list(_TF_DATA) if facts.type == "tf.data.Dataset" else usual)


@words_for.register
def slow_producer(facts: sources.SlowProducer, context: Context) -> Words:
    evidence = _waits(context, facts.lost_share)
    if facts.computes is None:
        summary = f"The loop waits in {context.culprit} for batches that something else puts on a queue."
        return Words(summary, evidence, ["Run more of the processes that make them, or make each batch cheaper."])
    as_loader = "Put that work in a Dataset, and read it through DataLoader(..., num_workers=N)."
    more = (
        "More threads will not help if that is Python code, which runs in one thread at a time."
        if facts.computes
        else "Or run several such threads. They mostly wait, so they can wait together."
    )
    return Words(
        f"The thread that makes the batches cannot keep up{most_of_its_time(context)}", evidence, [as_loader, more]
    )
