"""The words for threads that hold the loop up."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import threads


@words_for.register
def pool_holds_the_gil(facts: threads.PoolHoldsTheGil, context: Context) -> Words:
    return Words(
        f"The dataset's {units.plural(facts.threads, 'thread')} and the training loop take turns, "
        "since Python runs one thread at a time.",
        [f"Threads other than the loop's use {facts.cores_used:.1f} cores, and Python lets all threads use only one."],
    )


@words_for.register
def thread_holds_the_gil(facts: threads.ThreadHoldsTheGil, context: Context) -> Words:
    where = f" in {context.culprit}" if context.spot else ""
    return Words(
        f"Another thread runs Python{where}, and the loop must wait for its turn at the GIL after each "
        "tensor operation.",
        evidence=[
            f"That costs about {units.percent(facts.share)} of the run.",
            f"Other Python threads use {facts.cores_used:.1f} cores, and the loop's own uses {facts.loop_cores:.1f}.",
        ],
    )


@words_for.register
def torch_threads(facts: threads.TorchThreads, context: Context) -> Words:
    return Words(
        f"Torch splits each CPU operation between {facts.threads} threads, and this process has "
        f"{units.plural(facts.cores, 'core')} for them.",
        evidence=["An operation ends only when every one of its threads has had a core."],
        values={"threads": facts.wanted},
    )
