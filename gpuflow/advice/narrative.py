"""The report's sentences that belong to no finding: the headline, doubts, hints and warnings."""

from __future__ import annotations

import itertools
import signal
from collections.abc import Iterator
from typing import Any

from gpuflow import results, units
from gpuflow.advice.wasted_compute import TRY_THEM
from gpuflow.advice.words import place
from gpuflow.analysis.causes import costly_stages, gpus
from gpuflow.analysis.diagnosis import Diagnosis, Gain
from gpuflow.analysis.facts.hang import Stopped
from gpuflow.analysis.judgement import Caveats, Doubt
from gpuflow.analysis.rows.track import Gap
from gpuflow.analysis.table.table import UnexplainedTime
from gpuflow.analysis.thresholds import (
    FEWEST_STEPS,
    HEALTHY_STALL,
    LEAK_OUTLASTS,
    LONG_ENDING,
    LONG_START,
    LONG_START_SHARE,
    NEAR_TIE,
    SMALLEST_LINE,
    URGENT_LEAK,
)
from gpuflow.results import CLASSES, COMPUTE, Hang, ModelSize, Report, RunInfo

RANKS_LISTED = 8
WAITS_FOR = {
    "data": "for data",
    "transfer": "for copies",
    "host": "for Python code",
    "communication": "for gradient exchange",
}
DOING = {"data": "waiting for its loader", "transfer": "copying", "host": "running host code", "compute": "computing"}
_WHILE_COMPUTING = {
    "throttled": "It runs below its full clock.",
    "gpu-shared": "Part of that is another process's work.",
    "model-on-cpu": "This machine's GPU is not used.",
    "gil-contention": "Much of that is a wait for another thread.",
    "cpu-oversubscribed": "It does so with more threads than cores.",
    "slow-generation": "Much of that is generation.",
    "unbatched-inference": "It does so for one item at a time.",
    "uncached-generation": "Much of that is done again for each token.",
    "uneven-work": "The work is uneven, so some ranks wait for the others.",
}
# These costs are measured, while the gains of other changes to the model's computing are rules of thumb.
_WASTED = ("padding", "needless-recompute", "repeated-frozen-work", "dense-gradients")
NEEDLESS = (*_WASTED, "emulated-precision", "graph-breaks")
_OUTSIDE_THE_STEPS = {
    costly_stages.SlowStart: "Much of the job goes by before its first step.",
    gpus.HeldAfterTraining: "It then stands idle for long after the last step.",
    gpus.GpusTakeTurns: "They take turns, so each one is often idle.",
    gpus.UnusedGpus: "Not all of the job's GPUs are used.",
}
_STAGE_NAMES = {
    "checkpoints": "Saving checkpoints",
    "requeued": "Waiting in the queue",
    "after the last step": "What follows the last step",
}
_GAPS: dict[Gap, str] = {
    "missing rank": "some ranks have no record",
    "clocks": "the ranks' clocks could not be matched",
    "no NVML": "the driver gave no utilisation",
    "suspended": "a signal had stopped the job for a while",
    "neighbour": "another process computes on the GPU",
}
_NO_VERDICT = {
    "waiting": "Waiting for the first step.",
    "attached": "gpuflow attached to a running job, and has seen no torch model run in it. From outside, it cannot "
    "know the steps or what the GPU waits for without that. Start the job with `gpuflow run` for those.",
    "failed early": "The job failed before its first step ended.",
    "nothing seen": "torch was imported, but no optimizer step, DataLoader batch or forward pass was seen.",
    "no torch": "No steps were recorded: gpuflow saw no import of torch, and no call of Keras' fit, evaluate or "
    "predict. If a tool starts the job with a clean environment, have it pass on the GPUFLOW_* variables, as "
    "`pass_env` does in tox. Device, host and stack samples were still taken.",
    "no python": "No steps were recorded: gpuflow's probes got into no Python 3.10 or later. Install gpuflow in the "
    "environment that trains, and put `gpuflow run` inside any sudo or container.",
    "damaged": "The record is damaged: its steps are missing.",
    "no binding": "The record is damaged: its events.jsonl no longer says which GPU the job used.",
    "no input": "The wait for input could not be timed, so it cannot be told from compute.",
    "some ranks": "Only some of the ranks were read here, and they wait for the others. Select a wider range.",
}


def was_stopped(run: RunInfo) -> bool:
    """Ctrl-C is how most recordings of a long job end, and is no failure."""
    return run.error == "KeyboardInterrupt" or (run.exit_status == -signal.SIGINT and not run.error)


def died(run: RunInfo) -> bool:
    return run.state == "failed" and not was_stopped(run)


def ending(run: RunInfo) -> str:
    if was_stopped(run):
        return "stopped by Ctrl-C"
    if run.state == "failed" and run.exit_status is not None and run.exit_status < 0:
        names = {number.value: number.name for number in signal.Signals}
        return f"killed by {names.get(-run.exit_status, f'signal {-run.exit_status}')}"
    if run.state == "failed" and run.exit_status:
        return f"failed with status {run.exit_status}"
    return "cut off, with no recorded end" if run.state == "interrupted" else run.state


def reason(doubt: Doubt, run: RunInfo) -> str:
    remedy = "Fix its error first." if died(run) else "Run for longer."
    match doubt.kind:
        case "no detail":
            return f"No step could be measured in detail, so compute cannot be told from other work. {remedy}"
        case "few steps":
            steps = f"Only {units.plural(doubt.steps, 'step')}" if doubt.steps else "No step"
            return f"{steps} came after warm-up, and a verdict needs {FEWEST_STEPS}. {remedy}"
        case "short range":
            ends = f"Only {units.plural(doubt.steps, 'step ends', 'steps end')}" if doubt.steps else "No step ends"
            return f"{ends} in this range, and a verdict needs {FEWEST_STEPS}. Select a wider one."
        case "no clock" if doubt.share:
            return (
                f"The loop waits {doubt.share:.0%} of the time for input. The back end computes on {doubt.device} "
                "in the background, where gpuflow cannot time it, so the rest cannot be divided."
            )
        case "no clock":
            return (
                f"The model runs on {doubt.device}, whose clock could not be read. "
                "Host times alone would blame the wrong thing."
            )
        case "own probes":
            return (
                f"The steps lasted only {units.duration(doubt.seconds)}, of which gpuflow's own measuring took "
                f"{doubt.share:.0%}. {remedy}"
            )
        case "probe off":
            return f"gpuflow's {doubt.probe} timer turned itself off, so that time cannot be told from Python code."
        case "sources disagree":
            return (
                f"The sources disagree: by gpuflow's timings the GPU is {doubt.share:.0%} busy, "
                "but its driver saw work for "
                f"{doubt.gap:.0%} less of the time. "
                "To settle it, record a torch.profiler trace, and give that to `gpuflow report`."
            )
        case "lost kernels":
            missing = f"{doubt.share:.0%} of the trace's launches have no kernel"
            return (
                f"{missing if doubt.share else 'Many events in the trace are damaged'}, so the GPU looks idler than it "
                "was. Record fewer steps, after any CUDA graphs have been captured."
            )
        case "unexplained":
            return (
                f"For {doubt.share:.0%} of the time the GPU idles although it may have work queued, and the trace does "
                "not show why. Another process may share the GPU, or the profiler may have lost records."
            )
        case "starting up":
            return (
                f"Slow CUDA calls, such as those that allocate memory and load kernels, take {doubt.share:.0%} of the "
                "trace. It may show start-up. Record several steps, after a few of warm-up."
            )
    return _NO_VERDICT[doubt.kind]


def _spills(report: Report) -> bool:
    return any(finding.cause == "spilled-to-host" for finding in report.memory.findings)


def memory_comes_first(report: Report) -> bool:
    """A memory problem that kills the job, or soon will, matters more than its speed."""
    only_infers = report.run.state == "finished" and all(stage.name != "training" for stage in report.stages)
    leaks = (
        one for one in report.memory.leaks if not (only_infers and (one.steps_left or 0) > LEAK_OUTLASTS * report.steps)
    )
    soon = any(
        leak.seconds_left is not None and leak.seconds_left < URGENT_LEAK and not leak.likely_a_buffer for leak in leaks
    )
    soon |= _spills(report)
    has_other_advice = report.findings or (_only_fills_a_buffer(report) and report.efficiency.findings)
    return bool(report.memory.findings) and (report.run.state == "failed" or soon or not has_other_advice)


def _only_fills_a_buffer(report: Report) -> bool:
    return bool(report.memory.leaks) and all(leak.likely_a_buffer for leak in report.memory.leaks)


def died_of_memory(report: Report) -> bool:
    """If the job died for lack of memory, the report leads with that and not with the verdict on its speed."""
    causes = {finding.cause for finding in report.memory.findings[:1]}
    fatal = report.memory.oom is not None and report.memory.oom.fatal
    return report.run.state == "failed" and bool(
        fatal or causes - {"leak", "spilled-to-host", "stray-context", "eval-with-grad"}
    )


def title(report: Report) -> str:
    if not died_of_memory(report):
        return "failed" if died(report.run) and report.run.exit_status != -signal.SIGTERM else report.verdict
    return "failed" if report.memory.findings[0].cause == "unknown" and not report.memory.oom else "out of memory"


def worth_of(finding: results.Finding) -> float:
    """For ranking changes to a model's computing. A measured waste goes before a rule of thumb that is nearly level."""
    return (finding.predicted_speedup or 0) * (NEAR_TIE if finding.cause in NEEDLESS else 1)


def efficiency_comes_first(report: Report) -> bool:
    """A stall gives way to a change of the model's computing that gains more. A rule of thumb needs a busy GPU."""
    if not (faster := report.efficiency.findings):
        return False
    if report.verdict != "compute-bound" and not (faster[0].cause in NEEDLESS and faster[0].predicted_speedup):
        return False

    def stays_ahead(stall: results.Finding) -> bool:
        gain = Gain(stall.predicted_speedup, ceiling=stall.ceiling).worth
        is_a_fault = stall.cause in _WHILE_COMPUTING and stall.cause != "slow-generation"
        return (
            is_a_fault or not (stall.predicted_speedup or stall.ceiling) or gain >= (faster[0].predicted_speedup or 0)
        )

    return not any(stays_ahead(one) for one in report.findings if one.cause != "idle-gpu")


def can_be_tried(report: Report) -> bool:
    """Tells whether `gpuflow tune --numerics` can try any of the efficiency findings."""
    trains = any(stage.name == "training" for stage in report.stages) or not report.stages
    return trains and any(finding.cause not in NEEDLESS for finding in report.efficiency.findings)


def headline(report: Report, first: Diagnosis[Any] | None, caveats: Caveats) -> str:
    """What became of the job, and then its speed. It names the cause of the finding that the reader is shown first.

    `first` is the first about speed.
    """
    trouble = [*_ending(report)] if caveats.ends_in_view else []
    if memory_comes_first(report) and not (
        trouble and report.memory.findings[0].cause == "leak" and _ram_growth(report)
    ):
        trouble.append(_memory_trouble(report))
    trouble += _ram_growth(report) if report.run.state in ("failed", "interrupted") else []
    if report.verdict == "inconclusive" and report.run.state == "failed" and memory_comes_first(report):
        return " ".join(trouble)
    sentences = [*trouble, _speed(report, first)]
    if report.verdict == "compute-bound" and not (trouble or first or efficiency_comes_first(report)):
        clear = [] if report.memory.findings or died(report.run) else ["Nothing is holding it up."]
        sentences += [*itertools.islice(_reservations(report), 1)] or clear
    if caveats.cores_taken and report.verdict != "inconclusive":
        sentences.append(f"Other programs take {caveats.cores_taken:.1f} of the job's cores, and none is free.")
    return " ".join(sentences)


def _ending(report: Report) -> Iterator[str]:
    run = report.run
    if died_of_memory(report):
        return
    if died(run) and run.error:
        yield f"The job died of {run.error.partition(':')[0]}" + (
            f" in {place(run.error_at)}." if run.error_at else "."
        )
    elif died(run):
        yield f"The job {'was ' * ((run.exit_status or 0) < 0)}{ending(run)}."
    elif run.state == "interrupted":
        yield "The record has no end, so the job may have been killed."
    if report.hang:
        yield f"No step {'has' if run.state == 'running' else 'had'} ended for {units.duration(report.hang.seconds)}."


def _ram_growth(report: Report) -> list[str]:
    whose = {"host": "its training process", "workers": "a worker"}
    grown = [f"{whose[one.where]} by {units.size(one.grown)}" for one in report.memory.leaks if one.where in whose]
    return [f"RAM had grown: in {', and in '.join(grown)}."] if grown else []


def _reservations(report: Report) -> Iterator[str]:
    """Yields the reasons not to say that nothing holds up a compute-bound job."""
    for stage in sorted(report.stages, key=lambda stage: not stage.finding):
        least = {"start-up": (LONG_START, LONG_START_SHARE), "after the last step": (LONG_ENDING, HEALTHY_STALL)}
        seconds, share = least.get(stage.name, (0.0, HEALTHY_STALL))
        if stage.finding or (stage.verdict != "compute-bound" and stage.seconds >= seconds and stage.share >= share):
            name = _STAGE_NAMES.get(stage.name, stage.name.capitalize())
            yield f"{name} takes {stage.share:.0%} of the whole run."
    if report.unexplained and report.unexplained.share >= HEALTHY_STALL:
        yield f"But {report.unexplained.share:.0%} of the GPUs' time is unexplained."
    if len(cards := _cards_in_use(report)) > len(report.ranks):
        shares = [one.computing / (one.computing + one.waiting_for_others + one.stalled) for one in cards]
        if min(shares) < 1 - HEALTHY_STALL:
            yield f"The least busy of the {len(cards)} computes {min(shares):.0%} of the time."


def _cards_in_use(report: Report) -> list[results.CardTime]:
    return [one.time for one in report.devices if one.time and one.time.computing + one.time.waiting_for_others]


def unexplained_of(found: UnexplainedTime) -> results.Unexplained:
    return results.Unexplained(
        seconds=found.seconds, share=found.share, reasons=[_GAPS[gap] for gap in sorted(found.gaps)]
    )


def _memory_trouble(report: Report) -> str:
    oom, cause = report.memory.oom, report.memory.findings[0].cause
    if oom and oom.fatal:
        return f"The job ran out of GPU memory{' in evaluation' * oom.evaluating}."
    may_be_a_buffer = bool(report.memory.leaks) and all(leak.was_reserved for leak in report.memory.leaks)
    troubles = {
        "leak": "RAM in use is growing." if may_be_a_buffer else "Memory is leaking.",
        "spilled-to-host": "The job does not fit its GPU, which slows it greatly.",
        "stray-context": "Other ranks hold memory on one rank's GPU.",
        "eval-with-grad": "Evaluation takes more memory than it needs.",
        "unknown": "The job died, and the record does not show why.",
    }
    return troubles.get(cause, f"The job ran out of memory{f' in {stage}' if (stage := report.run.failed_in) else ''}.")


def _speed(report: Report, first: Diagnosis[Any] | None) -> str:
    if report.verdict == "inconclusive":
        return report.reason or ""
    shares, kind = report.breakdown.shares(), report.verdict.removesuffix("-bound")
    if kind != "compute":
        # A trace may be of inference, or of a model that is split between ranks.
        what = "for other ranks" if report.trace and kind == "communication" else WAITS_FOR[kind]
        if kind == "host" and not first and report.unexplained and _GAPS["suspended"] in report.unexplained.reasons:
            what = "for a process that a signal had stopped"
        verdict = f"The {'GPU' if report.gpu_used else 'model'} waits {shares[kind]:.0%} of the time {what}."
        if efficiency_comes_first(report):
            return f"{verdict} Needless work on the GPU costs more than that wait."
        if first is None or CLASSES.index(kind) in first.classes:
            return verdict
        return f"{verdict} gpuflow found no change for that. {_aside(first, shares)}"
    if first and first.cause == "uneven-work":
        return "Some rank is nearly always computing, but the work is uneven and the others wait for it."
    several = len(_cards_in_use(report)) > len(report.ranks)
    who = "At least one of the GPUs" if several else "The GPU" if report.gpu_used else "The CPU"
    busy = f"{who} computes {shares['compute']:.0%} of the time."
    if efficiency_comes_first(report):
        is_needless = report.efficiency.findings[0].cause in _WASTED
        return f"{busy} {'Part of that work is needless.' if is_needless else 'It could compute faster.'}"
    return f"{busy} {_aside(first, shares)}" if first else busy


def _aside(first: Diagnosis[Any], shares: dict[str, float]) -> str:
    if not first.classes:
        return _OUTSIDE_THE_STEPS[type(first.facts)]
    if first.classes[0] == COMPUTE:
        return _WHILE_COMPUTING[first.cause]
    kind = max((CLASSES[index] for index in first.classes), key=shares.__getitem__)
    return f"It waits {shares[kind]:.0%} of the time {WAITS_FOR[kind]}."


def model_answer(size: ModelSize) -> str:
    if size.compute_ms is None:
        return size.answer
    has = (
        "An unknown number of parameters"
        if size.parameters is None
        else f"{units.quantity(size.parameters)} parameters"
    )
    compute = units.duration(size.compute_ms / 1e3)
    if size.transfer_ms is None or size.launch_ms is None:
        return f"No GPU was used. {has}, {compute} of CPU compute a step."
    return (
        f"{'Yes, at this batch size' if size.too_small else 'No'}. {has}; a step has {compute} of compute, against "
        f"{units.duration(size.transfer_ms / 1e3)} of copying and {units.duration(size.launch_ms / 1e3)} of waiting "
        "for launches."
    )


def hang_of(stopped: Stopped) -> Hang:
    rank, where = stopped.rank, place(next(iter(stopped.stack), None))
    together = stopped.world_size > 1 and rank in stopped.waiting_ranks
    who, at = f"Rank {rank}" if stopped.world_size > 1 else "The job", f", in {where}" * bool(stopped.stack)
    if stopped.frozen == "stopped":
        detail = f"{who} has been stopped by a signal or a debugger{at}. `kill -CONT` lets a stopped process go on."
    elif stopped.frozen == "GIL":
        detail = f"{who} is stuck in a call that holds the GIL{at}."
    elif stopped.silent:
        detail = f"{who} is silent{at}: it has exited, was killed, or is stuck holding the GIL."
    elif together and stopped.unrecorded:
        detail = (
            f"Every recorded rank stopped at the same point; rank {rank} is in {where}. They may be waiting for the "
            f"{units.plural(stopped.unrecorded, 'rank')} of which there is no record."
        )
    elif together:
        detail = f"Every rank stopped at the same point; rank {rank} is in {where}."
    else:
        detail = (
            f"Rank {rank} did not arrive: it is in {where}." if stopped.world_size > 1 else f"The job is in {where}."
        )
    return Hang(
        summary=f"No step has ended for {units.duration(stopped.seconds)}, since step {stopped.step:,}. {detail}",
        seconds=stopped.seconds,
        rank=None if together else rank,
        stack=stopped.stack,
        waiting_ranks=stopped.waiting_ranks,
    )


def hints(report: Report, caveats: Caveats) -> Iterator[str]:
    if can_be_tried(report):
        yield TRY_THEM
    elif report.verdict == "compute-bound" and report.gpu_used and not (report.findings or _spills(report)):
        yield "Loader settings will gain nothing. More speed must come from the model, or from a faster GPU."
    if report.memory.caught_ooms:
        yield f"The script caught {units.plural(report.memory.caught_ooms, 'out-of-memory error')} and went on."
    if caveats.cudnn_searches_again:
        yield "cudnn.benchmark is on and batch shapes vary, so cuDNN searches again for each new shape."
    if caveats.many_skipped_steps:
        yield (
            f"GradScaler skipped {report.skipped_steps:,} of {report.steps:,} optimizer steps because "
            f"gradients overflowed."
        )


def warnings(report: Report, caveats: Caveats) -> Iterator[str]:
    """What the reader should know before trusting the figures, and what spoils the job's own training."""
    if caveats.unsharded_workers:
        yield "The dataset never calls get_worker_info(), so each of its workers yields the same stream of samples."
    if generator := caveats.repeated_draws:
        yield (
            f"The workers repeat the same random numbers, since each gets a copy of the generator in {generator}. "
            "Reseed it in a worker_init_fn, or the augmentations repeat."
        )
    if queue := caveats.copied_queue:
        yield f"Each worker empties its own copy of {queue}, so an epoch may repeat some samples and lose others."
    if sampled := caveats.sampled:
        steps = f"the steps {units.between(*sampled.stretch)}" if sampled.stretch else "the steps"
        ranks = f" on {sampled.ranks} of {sampled.of_ranks:,} ranks" * (sampled.ranks < sampled.of_ranks)
        yield (
            f"This is a large run, so the figures for this range come from {steps}{ranks}."
            if sampled.figures_too
            else f"This is a large run. The verdict and the shares cover all steps, but causes, gains and loaders come "
            f"from {steps}{ranks}. `gpuflow report` reads everything."
        )
    for lost in caveats.lost_steps[:RANKS_LISTED]:
        known = (
            "The figures for steps cover only those."
            if lost.kept
            else "Memory, devices and sampled lines are still known."
        )
        holds = f"{lost.kept:,} of at least {lost.written:,} steps and evaluation batches"
        yield f"{lost.file} is damaged: it holds {holds}. {known}"
    if loops := caveats.other_loops:
        yield (
            f"{units.plural(loops.threads + 1, 'thread')} train at once. All of their steps are counted, but the times "
            "are those of one thread, and the others' Python may slow it."
        )
    if (unknown := report.unexplained) and unknown.share >= SMALLEST_LINE:
        yield (
            f"{unknown.share:.0%} of the GPUs' time ({units.duration(unknown.seconds)}) is unexplained, because "
            f"{' and '.join(unknown.reasons)}. None of it counts as compute."
        )
    if caveats.asynchronous and report.verdict != "inconclusive":
        yield "The back end computes in the background, so part of the wait for data may overlap its work."
    if caveats.nvml_problem:
        yield (
            f"The driver's NVML library is not available ({caveats.nvml_problem}), "
            "so there are no utilisation, power or clock samples."
        )
    if caveats.idle_unconfirmed:
        yield (
            "The driver's own utilisation could not confirm the idle time. "
            "GPU work that ends in a sync that gpuflow cannot see would look the same."
        )
    if caveats.nvml_gap < 0 and report.verdict != "inconclusive":
        yield (
            f"The driver saw the GPU busy for {-caveats.nvml_gap:.0%} less of the time than gpuflow did, "
            "so compute may "
            "be that much too high. The rest is gaps between kernels, or copies inside the GPU."
        )
    if caveats.nvml_gap > 0 and caveats.world_size > 1 and report.gpu_used:
        yield (
            f"For {caveats.nvml_gap:.0%} of the time, only the driver saw that the GPU was busy. Some of that may be "
            "collectives that count here as compute. A torch.profiler trace tells them apart: see `gpuflow import`."
        )
    if report.verdict == "host-bound" and report.run.stack_source == "off" and not report.loaders:
        yield "The job has no DataLoader and no stacks were sampled, so any wait for batches counts as Python code."
    if report.gpu_used is False and report.verdict == "host-bound":
        yield "With no GPU, tensor work outside a module's forward, backward and the optimizer counts as Python code."
    if others := caveats.left_out_steps:
        yield (
            f"{units.plural(len(others), 'other process', 'other processes')} also ran a model or a loader, for up to "
            f"{units.plural(max(others), 'step')}. The report is on the main loop alone. "
            "Run each under its own `gpuflow run` to see the rest."
        )
    if caveats.merged_steps:
        yield "The record reached its size cap, so later steps are merged. Totals are still exact."
    if caveats.unused_overrides:
        yield (
            f"--set {', '.join(caveats.unused_overrides)} applied to no loader. An iterable dataset keeps its workers, "
            "and a batch sampler its size."
        )
    if missing := caveats.missing_ranks:
        listed = ", ".join(map(str, missing[:RANKS_LISTED])) + ", ..." * (len(missing) > RANKS_LISTED)
        yield (
            f"No record of {units.plural(len(missing), 'rank')} of {caveats.world_size} ({listed}). "
            "A wait for them shows as communication."
        )
    yield from caveats.notices
    if caveats.unfinished_record:
        yield (
            "The job's record has no end, so its last steps may be missing. Its workers may have been killed, as Ray's "
            "always are, or the disk may have been full."
        )
