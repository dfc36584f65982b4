"""Threads of the training process that hold its loop up."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpuflow.analysis.causes.data import Spawning, spawning_of
from gpuflow.analysis.causes.registry import Diagnoses, cause, diagnose, removing
from gpuflow.analysis.diagnosis import Change, Diagnosis, Gain, Knob
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.facts import lines
from gpuflow.analysis.thresholds import ESTIMATED_DOUBT, LEAST_LEFT, NOTICEABLE
from gpuflow.results import COMPUTE, DATA, HOST


class PoolHoldsTheGil(NamedTuple):
    threads: int
    cores_used: float
    spawning: Spawning | None


@cause
def pool_holds_the_gil(evidence: Evidence) -> Diagnoses:
    """The loop then waits for the GIL at every line, and seems slow itself."""
    if feed := evidence.computing_pool:
        record = feed.record
        lost = float(evidence.shares[DATA] + evidence.shares[HOST]) if evidence.on_gpu else 1 - evidence.loop_cores
        facts = PoolHoldsTheGil(record.origin.own_workers or 0, evidence.other_threads_cores, spawning_of(record))
        gain = Gain(ceiling=1 / max(1 - lost, LEAST_LEFT), limit="loader")
        found = Diagnosis("gil-contention", facts, (DATA, HOST), gain, lines.costliest(evidence.threads.in_users_code))
        needs_guard = facts.spawning and facts.spawning.needs_guard
        (found.later if needs_guard else found.changes).append(Change(Knob.WORKER_PROCESSES, True))
        yield replace(found, origins=[record.origin], loader=feed.info.id, loader_stack=lines.user_frames(record.site))


class ThreadHoldsTheGil(NamedTuple):
    share: float
    cores_used: float
    loop_cores: float


@cause
def thread_holds_the_gil(evidence: Evidence) -> Diagnoses:
    if (share := evidence.lost_to_the_gil) >= NOTICEABLE:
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
    if not evidence.crowded_by_torch:
        return
    in_process = sum(feed.lost_share for feed in evidence.feeds if not feed.info.num_workers)
    lost, cores = float(evidence.shares[HOST]) + in_process, evidence.cores / evidence.local_ranks
    if lost >= NOTICEABLE or not evidence.on_gpu:
        facts = TorchThreads(evidence.track.identity.threads or 0, cores, max(1, int(cores)))
        gain = Gain(ceiling=1 / max(1 - lost, LEAST_LEFT), limit="crowding") if evidence.on_gpu else Gain()
        spot = lines.costliest(evidence.host.code)
        found = diagnose(evidence, "cpu-oversubscribed", facts, HOST, gain, spot)
        yield replace(found, classes=(HOST, DATA) if evidence.on_gpu else (COMPUTE, HOST, DATA), change_at=None)
