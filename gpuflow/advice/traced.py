"""The words for an imported trace: its findings, and what it cannot show."""

from __future__ import annotations

from collections.abc import Iterator

from gpuflow import units
from gpuflow.advice.slow_loading import most_of_its_time
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import traced
from gpuflow.analysis.facts.traces import Traces
from gpuflow.analysis.rows.traced import CLASS_OF_USE
from gpuflow.analysis.thresholds import FEWEST_STEPS, NOTICEABLE, SITE_STANDS_OUT
from gpuflow.results import CLASSES, Report, Share

NAMED = 3
IDLE = {
    "loader": "waiting for the DataLoader",
    "launching": "Python is launching the next kernel",
    "code": "long stretches of other host work",
    "driver": "slow CUDA calls, such as cudaMalloc",
    "between_kernels": "gaps between kernels that were queued",
    "copy_call": "the host is preparing a copy",
    "host_collective": "a collective that runs on the CPU",
    "unexplained": "queued work does not start, for no known reason",
}


def idle_name(idle: Share) -> str:
    """Names a kind of idle time, prefixed by the class that it counts towards in the verdict."""
    return f"{CLASSES[CLASS_OF_USE[idle.name]]}: {IDLE[idle.name]}"


def host_work_name(work: Share) -> str:
    return work.name or "Python outside any operator"


@words_for.register
def waits_for_loader(facts: traced.WaitsForLoader, context: Context) -> Words:
    evidence = [f"The GPU waits {facts.share:.0%} of the time for it. A batch takes {units.duration(facts.seconds)}."]
    if not facts.in_process:
        unknown = "A trace does not show how many workers there are, or what they do. `gpuflow run` does."
        return Words("The loader's workers cannot keep up.", [*evidence, unknown])
    return Words(
        f"The loader has no workers and cannot keep up{most_of_its_time(context)}",
        evidence,
        predicts="The gain assumes a free core for each worker, which a trace does not show.",
    )


@words_for.register
def short_kernels(facts: traced.ShortKernels, context: Context) -> Words:
    each = f"A kernel takes {units.duration(facts.kernel_seconds)} on average"
    return Words(
        f"The GPU idles {facts.share:.0%} of the time in short gaps between kernels.",
        evidence=[
            *[f"A step launches {facts.kernels:,.0f} kernels."] * bool(facts.kernels),
            f"{each}, and the gap after it {units.duration(facts.gap_seconds)}.",
        ],
        predicts="The prediction is for twice the batch size, in samples a second.",
    )


@words_for.register
def long_gaps(facts: traced.LongGaps, context: Context) -> Words:
    top, where = facts.host_work[:NAMED], ""
    if context.spot and context.spot.stack:
        where = f", most of all in {context.culprit}"
    elif top and top[0].share > SITE_STANDS_OUT * facts.share:
        where = f", mostly in {host_work_name(top[0])}"
    return Words(
        f"The GPU idles {facts.share:.0%} of the time while the host does other work{where}.",
        [f"{host_work_name(work)} takes {work.share:.0%} of the time." for work in top],
    )


def warnings(report: Report, traces: Traces) -> Iterator[str]:
    for trace in traces.all[:NAMED]:
        if trace.cut_short:
            yield f"{trace.file} is cut short. Only the steps that are whole in it were used."
        if trace.skipped_events:
            yield f"{trace.file} is damaged: {units.plural(trace.skipped_events, 'event')} could not be read."
    if report.verdict == "host-bound":
        slows = "with Python stacks slows the host greatly" if traces.first.with_stack else "slows the host"
        yield f"torch.profiler {slows}, so the GPU waits less without it. Confirm with `gpuflow run`."
    if not traces.has_steps:
        yield "The trace marks no steps, so it is judged as a whole. Call prof.step() after each step."
    elif report.steps < FEWEST_STEPS:
        yield f"The trace has only {units.plural(report.steps, 'step')}, which may not be typical of the job."
    if traces.first.loads_in_process is None and traces.share("code") >= NOTICEABLE:
        yield "The trace marks no DataLoader, so any wait for batches counts as host time."
    if report.verdict != "inconclusive" and (share := traces.share("unexplained")) >= NOTICEABLE:
        yield f"For {share:.0%} of the time, queued work did not start, for no known reason. It counts as host time."
    if traces.first.gpus > 1:
        yield f"The process uses {traces.first.gpus} GPUs. Time counts as compute while any is busy."
