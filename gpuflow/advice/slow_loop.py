"""The words for a training process that keeps its device waiting, in its steps or around them."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.narrative import WAITS_FOR
from gpuflow.advice.words import Context, Words, name_of, words_for
from gpuflow.analysis.causes import costly_stages, host

_PAUSES: dict[host.PauseKind, str] = {
    "saving": "Saving checkpoints",
    "collecting by call": "Collecting garbage or emptying the cache",
    "collecting": "Collecting garbage or emptying the cache",
}


def _keeps_waiting(context: Context, share: float) -> str:
    return f"keeps the {context.device} waiting for {units.percent(share)} of the run"


def _thread(busy: float | None) -> list[str]:
    return [] if busy is None else [f"The training thread uses a core for {busy:.0%} of the run, and otherwise waits."]


@words_for.register
def slow_line(facts: host.SlowLine, context: Context) -> Words:
    who = f"On rank {context.rank}, " if context.rank is not None else ""
    return Words(
        f"{who}{context.culprit} {_keeps_waiting(context, facts.share)}.",
        evidence=[f"That is {units.duration(facts.seconds)} a step on average.", *_thread(facts.thread_busy)],
    )


@words_for.register
def slow_code(facts: host.SlowCode, context: Context) -> Words:
    spread = "No single line stands out." if facts.sampled else "No stacks were sampled, so the line is not known."
    return Words(
        f"Python code {_keeps_waiting(context, facts.share)} (mostly: {facts.phase}).",
        evidence=[spread, *_thread(facts.thread_busy)],
    )


@words_for.register
def loop_without_steps(facts: host.LoopWithoutSteps, context: Context) -> Words:
    return Words(
        f"The job spends {facts.share:.0%} of its time in and around {context.culprit}, and the GPU is "
        f"{facts.utilisation:.0%} busy.",
        evidence=["This is from samples of its stacks alone, since it has no steps to time."],
    )


@words_for.register
def kernel_launch(facts: host.KernelLaunch, context: Context) -> Words:
    return Words(
        "The GPU finishes each kernel before Python has launched the next.",
        evidence=[
            f"A step has about {facts.tensors:,.0f} tensor operations. The GPU waits {units.duration(facts.launching)} "
            f"for Python to launch them, and computes for {units.duration(facts.compute)}.",
        ],
        predicts="The prediction is for the larger batch, in samples a second."
        if context.case.diagnosis.changes
        else None,
    )


@words_for.register
def host_sync(facts: host.HostSync, context: Context) -> Words:
    sites = [
        f"It stops {units.plural(round(calls, 1), 'time')} a step in {name_of(spot)}." for calls, spot in facts.sites
    ]
    return Words(
        f"The host stops for the GPU {units.plural(round(facts.calls, 1), 'time')} a step, "
        "so it cannot prepare the next work meanwhile.",
        evidence=sites,
    )


@words_for.register
def paused(facts: host.Paused, context: Context) -> Words:
    what = _PAUSES[facts.kind]
    return Words(
        f"{what} {_keeps_waiting(context, facts.share)}" + (f", at {context.culprit}." if facts.at_one_line else "."),
        evidence=[f"It happened {units.plural(facts.times, 'time')}, for {units.duration(facts.seconds_each)} each."],
    )


@words_for.register
def anomaly_detection(facts: host.AnomalyDetection, context: Context) -> Words:
    return Words(
        "Autograd's anomaly detection is on: it records a traceback for every operation, and checks every gradient.",
        evidence=[f"The {context.device} waits for the host {units.percent(facts.share)} of the time."],
    )


@words_for.register
def blocking_launches(facts: host.BlockingLaunches, context: Context) -> Words:
    return Words(
        "CUDA_LAUNCH_BLOCKING is set, so Python waits for each kernel to end before it prepares the next.",
        evidence=[f"The GPU waits for the host {units.percent(facts.share)} of the time."],
    )


@words_for.register
def model_on_cpu(facts: host.ModelOnCpu, context: Context) -> Words:
    return Words(
        f"The model runs on the CPU, although this machine has a GPU ({facts.gpu or 'name unknown'}).",
        evidence=[f"Its {units.quantity(facts.parameters)} parameters take {units.duration(facts.seconds)} a step."],
    )


@words_for.register
def pool_holds_the_gil(facts: host.PoolHoldsTheGil, context: Context) -> Words:
    return Words(
        f"The dataset's {units.plural(facts.threads, 'thread')} and the training loop take turns, "
        "since Python runs one thread at a time.",
        [f"Threads other than the loop's use {facts.cores_used:.1f} cores, and Python lets all threads use only one."],
    )


@words_for.register
def thread_holds_the_gil(facts: host.ThreadHoldsTheGil, context: Context) -> Words:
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
def torch_threads(facts: host.TorchThreads, context: Context) -> Words:
    return Words(
        f"Torch splits each CPU operation between {facts.threads} threads, and this process has "
        f"{units.plural(facts.cores, 'core')} for them.",
        evidence=["An operation ends only when every one of its threads has had a core."],
        values={"threads": facts.wanted},
    )


@words_for.register
def slow_start(facts: costly_stages.SlowStart, context: Context) -> Words:
    whole = f", and the whole job {units.duration(facts.whole)}" if facts.whole else ""
    return Words(
        f"{context.culprit} takes {units.duration(facts.seconds)} before the first step.",
        evidence=[
            f"Start-up takes {units.duration(facts.until_first_step)} in all{whole}.",
            "It is paid once in each run, so it matters less in a longer one.",
        ],
    )


@words_for.register
def costly_stage(facts: costly_stages.CostlyStage, context: Context) -> Words:
    name = "The work on batches before training" if facts.before_training else "Evaluation"
    state = f"mostly waits {WAITS_FOR[facts.stall]}" if facts.stall else "is busy"
    return Words(
        f"{name} takes {units.percent(facts.share)} of the steps' time, and in it the {context.device} {state}.",
        evidence=[f"It ran {units.plural(facts.times, 'time')}, for {units.duration(facts.seconds)} in all."],
    )
