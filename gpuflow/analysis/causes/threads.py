"""Threads of the training process that hold its loop up."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpuflow.analysis.causes.registry import Diagnoses, cause, diagnose, removing
from gpuflow.analysis.diagnosis import Change, Diagnosis, Gain, Knob
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.facts import lines
from gpuflow.analysis.rows.detail import MODEL_PHASES
from gpuflow.analysis.thresholds import (
    BUSY_THREADS,
    CROWDED,
    ESTIMATED_DOUBT,
    LEAST_LEFT,
    LOST_IN_THE_MODEL,
    NOTICEABLE,
    POOL_AT_WORK,
    THREADS_EXPLAIN,
    TOO_MANY_THREADS,
)
from gpuflow.record import events, schema
from gpuflow.results import COMPUTE, DATA, HOST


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
    )  # with autograd's and torch's threads
    if evidence.on_gpu:  # where a wait for the device may spin
        idle = tables.detail.idle[tables.steady_detail].sum(axis=0)
        in_torch = idle[[*MODEL_PHASES, schema.Phase.SYNC]].sum()
        if in_torch < LOST_IN_THE_MODEL * (idle.sum() - idle[schema.Phase.FETCH]):
            return 0.0
        stalled, working = host, working - compute
    else:  # where the model's own wait passes for compute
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
    """The loop then waits for the GIL at every line, and seems slow itself."""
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
