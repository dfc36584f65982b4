"""Times what the training process itself does for a batch: sampling, receiving and pinning."""

from __future__ import annotations

import types
from multiprocessing.reduction import ForkingPickler
from time import perf_counter, thread_time
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import pin_memory

from gpuflow.probes.core.patches import Function
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.safety import guarded

# Receiving a tensor is an exchange with its worker, so it takes a few times our own CPU time. Any longer is a wait for
# a worker that is busy loading, which a smaller batch would not shorten.
EXCHANGE = 2.5


def install(process: Process) -> None:
    def timed_pinning(original: Function) -> Function:
        pin = _self_contained(original)

        def call(*args: Any, **kwargs: Any) -> Any:
            started = perf_counter()
            batch = pin(*args, **kwargs)
            process.tracker.pin += perf_counter() - started
            return batch

        return call

    def timed_receiving(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            started, cpu = perf_counter(), thread_time()
            message = original(*args, **kwargs)
            process.tracker.receive += min(perf_counter() - started, EXCHANGE * (thread_time() - cpu))
            return message

        return call

    def timed_sampler(original: Function) -> Function:
        def _next_index(iterator: Any) -> Any:
            started = perf_counter()
            indices = original(iterator)
            process.tracker.sampler += perf_counter() - started
            return indices

        return _next_index

    wrap = process.patches.wrap
    guarded("sampler")(lambda: wrap(dataloader._BaseDataLoaderIter, "_next_index", timed_sampler))()
    guarded("handover")(lambda: wrap(ForkingPickler, "loads", timed_receiving, static=True))()
    guarded("pinning")(lambda: wrap(pin_memory, "pin_memory", timed_pinning))()


def _self_contained(function: Function) -> Function:
    """A copy whose recursive calls reach itself, so that a batch pays for our wrapper once, not for every leaf."""
    scope = dict(function.__globals__)
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    scope[function.__name__] = copy
    return copy
