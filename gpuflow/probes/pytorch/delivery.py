"""Times what the training process itself does for a batch: sampling, receiving and pinning."""

from __future__ import annotations

import multiprocessing.queues  # noqa: F401  # torch would import it only with its first worker
from typing import Any

from gpuflow.probes.core.edges import PINNED, RECEIVED, SAMPLED
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.splicing import last, leading, whole
from gpuflow.record.unpatched import get_ident, perf_counter, thread_time

# Receiving a tensor is an exchange with its worker, so it takes a few times our own CPU time. Any longer is a wait for
# a worker that is busy loading, which a smaller batch would not shorten.
EXCHANGE = 2.5


def install(process: SharedState) -> None:
    add = process.edges.add
    pinning_threads: set[int] = set()

    def sampling() -> Any:
        started = perf_counter()
        try:
            return whole()
        finally:
            add(SAMPLED, perf_counter() - started)

    def receiving() -> Any:
        leading()  # This waits for a message. Only the last statement, which unpickles it, is timed.
        started, cpu = perf_counter(), thread_time()
        try:
            return last()
        finally:
            add(RECEIVED, min(perf_counter() - started, EXCHANGE * (thread_time() - cpu)))

    def pinning() -> Any:
        if (thread := get_ident()) in pinning_threads:  # pin_memory() calls itself for each part of a batch.
            return whole()
        started = perf_counter()
        try:
            pinning_threads.add(thread)
            return whole()
        finally:
            pinning_threads.discard(thread)
            add(PINNED, perf_counter() - started)

    guarded("sampler")(process.patches.splice)("sampling", sampling)
    guarded("handover")(process.patches.splice)("receiving", receiving)
    guarded("pinning")(process.patches.splice)("pinning", pinning)
