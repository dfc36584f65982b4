"""Why the training process keeps its device waiting: its own code, its pauses, or its other threads."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from gpuflow.analysis.causes.batch_size import growth_for
from gpuflow.analysis.causes.generation import generation_holds_up_the_host
from gpuflow.analysis.causes.registry import Diagnoses, cause, diagnose, removing
from gpuflow.analysis.causes.transfer import syncs_are_stray_copies
from gpuflow.analysis.diagnosis import Change, Diagnosis, Gain, Knob, Spot
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.facts import lines
from gpuflow.analysis.facts.idioms import MANY_OPERATIONS
from gpuflow.analysis.rows.attribution import MODEL_PHASES
from gpuflow.analysis.thresholds import (
    ANOMALY_SHARE,
    BUSY_THREADS,
    CLEARLY_NOTICEABLE,
    CROWDED,
    DIFFUSE_DOUBT,
    ESTIMATED_DOUBT,
    LEAST_LEFT,
    LOST_IN_THE_MODEL,
    MANY_SYNCS,
    MINOR_PART,
    MODEL_MATTERS,
    MOSTLY_IDLE,
    NOTICEABLE,
    ON_CPU_SHORTEST_STALL,
    POOL_AT_WORK,
    RARER_SAVES,
    SAVED_BY_VECTORISING,
    SITE_STANDS_OUT,
    THREADS_EXPLAIN,
    TOO_MANY_THREADS,
)
from gpuflow.record import events, schema
from gpuflow.record.schema import Pause, Phase
from gpuflow.results import COMPUTE, DATA, HOST

MAX_LINES = 3


def lost_to_the_gil(evidence: Evidence) -> float:
    """The share of the run in which the loop neither computed nor waited for anything but other Python threads."""
    tables, others = evidence.focus[0], evidence.threads.cores
    queued = float(tables.steps.filled("queued")[evidence.track.steady].sum()) / (evidence.seconds or 1.0)
    if (
        others < BUSY_THREADS
        or queued > CROWDED
        or evidence.computing_pool
        or evidence.track.source.last(events.OtherLoops)
    ):
        return 0.0
    host, compute = float(evidence.shares[HOST]), float(evidence.shares[COMPUTE])
    working = evidence.loop_cores + max(
        0.0, evidence.other_threads_cores - others
    )  # This adds autograd's and torch's threads.
    if evidence.on_gpu:  # A wait for the device may spin, and so use CPU time.
        idle = tables.detail.idle[tables.steady_detail].sum(axis=0)
        in_torch = idle[[*MODEL_PHASES, schema.Phase.SYNC]].sum()
        if in_torch < LOST_IN_THE_MODEL * (idle.sum() - idle[schema.Phase.FETCH]):
            return 0.0
        stalled, working = host, working - compute
    else:  # On a CPU, the model's wait for the GIL looks like compute.
        stalled = host + compute
    return min(stalled, others) if working < THREADS_EXPLAIN * stalled < others else 0.0


def crowded_by_torch(evidence: Evidence) -> bool:
    """Torch's pool has more threads than there are cores, and it is in use."""
    threads = (evidence.track.identity.threads or 1) * evidence.local_ranks
    pool_cores = evidence.other_threads_cores - evidence.threads.cores
    return threads > TOO_MANY_THREADS * max(evidence.cores, evidence.local_ranks) and pool_cores > POOL_AT_WORK


def explain_the_hosts_loss(evidence: Evidence) -> bool:
    pool_does = crowded_by_torch(evidence) and evidence.other_threads_cores > THREADS_EXPLAIN * evidence.shares[HOST]
    return bool(pool_does) or evidence.computing_pool is not None or lost_to_the_gil(evidence) >= NOTICEABLE


class PoolHoldsTheGil(NamedTuple):
    threads: int
    cores_used: float


@cause
def pool_holds_the_gil(evidence: Evidence) -> Diagnoses:
    """While a pool holds the GIL, the loop waits for it at every line, and seems slow itself."""
    if feed := evidence.computing_pool:
        record = feed.record
        lost = float(evidence.shares[DATA] + evidence.shares[HOST]) if evidence.on_gpu else 1 - evidence.loop_cores
        facts = PoolHoldsTheGil(record.origin.own_workers or 0, evidence.other_threads_cores)
        gain = Gain(ceiling=1 / max(1 - lost, LEAST_LEFT), limit="loader")
        found = Diagnosis("gil-contention", facts, (DATA, HOST), gain, lines.costliest(evidence.threads.in_users_code))
        found.changes.append(Change(Knob.WORKER_PROCESSES, True))
        yield replace(found, origins=[record.origin], loader=feed.info.id, loader_stack=lines.user_frames(record.site))


class ThreadHoldsTheGil(NamedTuple):
    share: float
    cores_used: float
    loop_cores: float


@cause
def thread_holds_the_gil(evidence: Evidence) -> Diagnoses:
    if (share := lost_to_the_gil(evidence)) >= NOTICEABLE:
        kind = HOST if evidence.on_gpu else COMPUTE
        gain = removing(evidence, kind, share, ESTIMATED_DOUBT) if evidence.on_gpu else Gain()
        facts = ThreadHoldsTheGil(share, evidence.threads.cores, evidence.loop_cores)
        found = diagnose(evidence, "gil-contention", facts, kind, gain, lines.costliest(evidence.threads.busiest))
        yield replace(found, classes=(kind, HOST, DATA))


class TorchThreads(NamedTuple):
    threads: int
    cores: float  # for each rank
    wanted: int


@cause
def torch_threads(evidence: Evidence) -> Diagnoses:
    """How much of the pool's time is real work cannot be told, so there is only a ceiling."""
    if not crowded_by_torch(evidence):
        return
    in_process = sum(feed.lost_share for feed in evidence.feeds if not feed.info.num_workers)
    lost, cores = float(evidence.shares[HOST]) + in_process, evidence.cores / evidence.local_ranks
    if lost >= NOTICEABLE or not evidence.on_gpu:
        facts = TorchThreads(evidence.track.identity.threads or 0, cores, max(1, int(cores)))
        gain = Gain(ceiling=1 / max(1 - lost, LEAST_LEFT), limit="crowding") if evidence.on_gpu else Gain()
        spot = lines.costliest(evidence.host.code)
        found = diagnose(evidence, "cpu-oversubscribed", facts, HOST, gain, spot)
        yield replace(found, classes=(HOST, DATA) if evidence.on_gpu else (COMPUTE, HOST, DATA), change_at=None)


def _anomaly_on(evidence: Evidence) -> bool:
    return bool(evidence.model and evidence.model.anomaly_detection)


def _launches_block(evidence: Evidence) -> bool:
    return bool(evidence.track.binding and evidence.track.binding.launches_block)


def _explained_otherwise(evidence: Evidence) -> bool:
    """Tells whether a cause that slows every line is present, so that no single line is to blame."""
    return _anomaly_on(evidence) or _launches_block(evidence) or explain_the_hosts_loss(evidence)


def _unsynced(evidence: Evidence) -> float:
    """The part of the host's loss that is left once syncs no longer expose it."""
    return 1 - evidence.host.hidden_without_syncs() / (evidence.host.total or 1.0)


class SlowLine(NamedTuple):
    share: float
    seconds: float  # a step
    thread_busy: float | None
    in_model: bool  # The line is part of the model, so the step cannot go on without it.


class SlowCode(NamedTuple):
    """No line stands out."""

    share: float
    phase: str
    sampled: bool
    thread_busy: float


@cause
def slow_host_code(evidence: Evidence) -> Diagnoses:
    host = evidence.host
    if _explained_otherwise(evidence):
        return
    scale = _unsynced(evidence) if sum(host.sync_sites[0].values()) >= MANY_SYNCS else 1.0
    least = NOTICEABLE if evidence.on_gpu else ON_CPU_SHORTEST_STALL
    losses = evidence.host_losses
    each = float(evidence.shares[HOST]) / (sum(loss.total for loss in losses) or 1.0)  # the share that a second costs
    stacks = lines.combined(loss.code for loss in losses)
    if evidence.generation_shares.any():  # Generation has causes of its own, and cannot be done less often.
        stacks = {stack: weight for stack, weight in stacks.items() if not lines.generates(stack)}
    ranked = lines.culprits(stacks, {f for one in losses for f in one.loop_functions}, host.step_loops)
    # A line that the GPU would hide but for the syncs is not worth changing.
    named = [culprit for culprit in ranked[:MAX_LINES] if culprit.weight * each * scale >= least]
    for culprit in named:
        own = [sum(loss.code.get(stack, 0.0) for stack in culprit.stacks) for loss in losses]
        # Backward runs on autograd's thread, so the training thread's CPU time says nothing about it.
        busy = None if lines.inside_backward(culprit.heaviest) else _thread_busy(evidence)
        line = SlowLine(culprit.weight * each, evidence.per_step(culprit.weight * each), busy, _in_model(culprit))
        gain = removing(evidence, HOST, losses[own.index(max(own))].freed_by_removing(culprit) * each)
        found = diagnose(evidence, "slow-host-code", line, HOST, gain, culprit.spot)
        if len(losses) > 1 and min(own) < MINOR_PART * max(own):
            found.rank = losses[own.index(max(own))].tables.track.rank
        yield found
    share = evidence.host_share(sum(host.code_by_phase.values())) * scale
    if (
        not named and share / 2 >= least and not generation_holds_up_the_host(evidence)
    ):  # twice the batch halves the steps
        phase = Phase.NAMES[max(host.code_by_phase, key=host.code_by_phase.__getitem__)]
        code, factor = SlowCode(share, phase, bool(ranked), _thread_busy(evidence)), growth_for(evidence, share / least)
        gain, spot = removing(evidence, HOST, share / 2, DIFFUSE_DOUBT), ranked[0].spot if ranked else None
        yield diagnose(evidence, "slow-host-code", code, HOST, gain, spot, [Change(Knob.BATCH, factor)])


class LoopWithoutSteps(NamedTuple):
    share: float  # of the samples of the job's stacks
    utilisation: float


def without_steps(stacks: lines.Weights, utilisation: float) -> Diagnoses:
    """Diagnoses a job that uses its GPU without a model or a loader, and so has no training loop."""
    found = lines.in_one_idiom(stacks, frozenset())
    if 0 < utilisation < MOSTLY_IDLE and (spot := lines.costliest(found, frozenset())) and spot.stack:
        facts = LoopWithoutSteps(sum(found.values()) / sum(stacks.values()), utilisation)
        yield Diagnosis("slow-host-code", facts, (HOST,), spot=spot, change_at=spot.stack[0])


def _in_model(culprit: lines.Culprit) -> bool:
    """A hook on gradients runs inside backward too. Unlike a custom function, it is no part of the model."""
    stack = culprit.heaviest
    if (phase := lines.phase_of(stack)) != Phase.BACKWARD:
        return phase != Phase.BETWEEN
    inside = lines.inside_backward(stack)
    of_the_model = any(frame.function in ("backward", "forward") for frame in inside)
    return of_the_model or not any(frame.is_users for frame in inside)


def _thread_busy(evidence: Evidence) -> float:
    steps, steady = evidence.host.tables.steps, evidence.host.tables.track.steady
    return min(1.0, float(steps.filled("cpu")[steady].sum() / max(float(steps.filled("duration")[steady].sum()), 1e-9)))


class KernelLaunch(NamedTuple):
    """The cost of launching kernels in one step."""

    tensors: float
    launching: float
    compute: float


@cause
def kernel_launch(evidence: Evidence) -> Diagnoses:
    host, compute = evidence.host, float(evidence.shares[COMPUTE])
    share = evidence.host_share(host.launch) * _unsynced(evidence)
    share = min(share, float(evidence.shares[HOST] - evidence.generation_shares[HOST]))
    if share >= NOTICEABLE and not (_explained_otherwise(evidence) or generation_holds_up_the_host(evidence)):
        facts = KernelLaunch(sum(host.operations.values()), evidence.per_step(share), evidence.per_step(compute))
        # A larger batch would lengthen a loop over its items, and leave the loop as it is otherwise.
        if found := lines.in_one_idiom(host.launch_stacks, host.step_loops):
            saved = share * SAVED_BY_VECTORISING * sum(found.values()) / sum(host.launch_stacks.values())
            gain, spot = removing(evidence, HOST, saved, ESTIMATED_DOUBT), lines.costliest(found, host.step_loops)
            if spot and spot.idiom in MANY_OPERATIONS:
                yield diagnose(evidence, "kernel-launch", facts, HOST, gain, spot)
                return
        factor = growth_for(evidence, (share + compute) / max(compute, LEAST_LEFT))
        gain = removing(evidence, HOST, min(share, (share + compute) * (1 - 1 / factor)), ESTIMATED_DOUBT)
        spot = lines.costliest(host.launch_stacks)
        yield diagnose(evidence, "kernel-launch", facts, HOST, gain, spot, [Change(Knob.BATCH, factor)])


class HostSync(NamedTuple):
    calls: float  # a step
    sites: list[tuple[float, Spot]]
    only_uploads: bool = False  # The loop reads nothing back, and waits only in copies to the GPU.


@cause
def host_sync(evidence: Evidence) -> Diagnoses:
    """Time inside .item() is no loss. What is lost is the host work that could have run ahead of the GPU."""
    share, calls = evidence.host_share(evidence.host.hidden_without_syncs()), evidence.host.sync_sites[0]
    if (
        share >= CLEARLY_NOTICEABLE
        and calls
        and not (_explained_otherwise(evidence) or syncs_are_stray_copies(evidence))
        and not generation_holds_up_the_host(evidence)
    ):
        functions = {(frame.file, frame.function) for stack in calls for frame in stack}
        sites = lines.culprits(calls, functions, evidence.host.step_loops)
        listed = [(site.weight, site.spot) for site in sites[:MAX_LINES]]
        facts = HostSync(sum(calls.values()), listed, only_uploads=not evidence.host.reads_back)
        yield diagnose(
            evidence, "host-sync", facts, HOST, removing(evidence, HOST, share, ESTIMATED_DOUBT), sites[0].spot
        )


PauseKind = Literal["saving", "collecting by call", "collecting"]


class Paused(NamedTuple):
    kind: PauseKind
    share: float
    times: int
    seconds_each: float
    at_one_line: bool

    @property
    def recurs(self) -> bool:
        return self.times > 1


def _pause(evidence: Evidence, name: str, kind: PauseKind, pauses: Sequence[int], *changes: Change) -> Diagnoses:
    losses = [evidence.host.pauses[pause] for pause in pauses]
    if (share := evidence.host_share(sum(loss.seconds for loss in losses))) >= NOTICEABLE:
        main = max(losses, key=lambda loss: loss.seconds)
        site = next(iter(lines.culprits(main.sites)), None)
        at_one_line = site is not None and site.weight > SITE_STANDS_OUT * main.seconds
        facts = Paused(kind, share, main.count, main.duration / main.count, at_one_line)
        yield diagnose(
            evidence, name, facts, HOST, removing(evidence, HOST, share), site.spot if site else None, changes
        )


@cause
def checkpoint(evidence: Evidence) -> Diagnoses:
    return _pause(evidence, "checkpoint", "saving", [Pause.SAVE], Change(Knob.SAVE_INTERVAL, RARER_SAVES))


@cause
def garbage_collection(evidence: Evidence) -> Diagnoses:
    pauses = Pause.GARBAGE, Pause.EMPTY_CACHE
    sites = lines.combined(evidence.host.pauses[pause].sites for pause in pauses)
    top = lines.first_user_frame(max(sites, key=sites.__getitem__)) if sites else None
    called = top and re.search(r"collect|empty_cache", top.source)
    return _pause(evidence, "garbage-collection", "collecting by call" if called else "collecting", pauses)


class AnomalyDetection(NamedTuple):
    share: float


@cause
def anomaly_detection(evidence: Evidence) -> Diagnoses:
    if _anomaly_on(evidence):
        share = evidence.host_share(evidence.host.total)
        stacks = lines.combined([evidence.host.code, evidence.host.launch_stacks])
        spot = lines.costliest(
            {stack: weight for stack, weight in stacks.items() if lines.phase_of(stack) != Phase.BETWEEN}
        )
        gain = removing(evidence, HOST, ANOMALY_SHARE * share, ESTIMATED_DOUBT) if evidence.on_gpu else Gain()
        off = [Change(Knob.DETECT_ANOMALY, False)]
        found = diagnose(
            evidence, "anomaly-detection", AnomalyDetection(share), HOST, gain, Spot(spot.stack) if spot else None, off
        )
        yield replace(found, change_at=None)  # the line that it slows is not the one that turns it on


class BlockingLaunches(NamedTuple):
    share: float


@cause
def blocking_launches(evidence: Evidence) -> Diagnoses:
    """The wait inside each launch cannot be told from the host's own work, so there is only a ceiling."""
    if _launches_block(evidence):
        gain = Gain(ceiling=evidence.ceiling(HOST), limit="host")
        yield diagnose(evidence, "blocking-launches", BlockingLaunches(float(evidence.shares[HOST])), HOST, gain)


class ModelOnCpu(NamedTuple):
    gpu: str | None
    parameters: int
    seconds: float  # a step


@cause
def model_on_cpu(evidence: Evidence) -> Diagnoses:
    gpus, model = [gpu for gpu in evidence.gpus.all if gpu.source.host == evidence.track.source.host], evidence.model
    if gpus and not evidence.on_gpu and model and model.device == "cpu" and evidence.shares[COMPUTE] >= MODEL_MATTERS:
        facts = ModelOnCpu(gpus[0].info.name, model.parameters, evidence.per_step(evidence.shares[COMPUTE]))
        gain = Gain(ceiling=evidence.ceiling(COMPUTE), limit="compute")
        yield diagnose(evidence, "model-on-cpu", facts, COMPUTE, gain, changes=[Change(Knob.USE_GPU, True)])
