"""Times what the training process itself does for a batch: sampling, receiving and pinning."""

from __future__ import annotations

import types
from multiprocessing.reduction import ForkingPickler
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch.utils.data import dataloader
from torch.utils.data._utils import pin_memory

from gpuflow.probes.patches import Function
from gpuflow.probes.safety import guarded

if TYPE_CHECKING:
    from gpuflow.probes.session import Session


def install(session: Session) -> None:
    def timed(column: str, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = perf_counter()
            result = original(*args, **kwargs)
            session.tracker.__dict__[column] += perf_counter() - started
            return result

        return call

    def timed_sampler(original: Function) -> Function:
        def _next_index(iterator: Any) -> Any:
            started = perf_counter()
            indices = original(iterator)
            session.tracker.sampler += perf_counter() - started
            return indices

        return _next_index

    wrap = session.patches.wrap
    guarded("sampler")(lambda: wrap(dataloader._BaseDataLoaderIter, "_next_index", timed_sampler))()
    guarded("handover")(lambda: wrap(ForkingPickler, "loads", lambda f: timed("receive", f), static=True))()
    guarded("pinning")(lambda: wrap(pin_memory, "pin_memory", lambda f: timed("pin", _self_contained(f))))()


def _self_contained(function: Function) -> Function:
    """A copy whose recursive calls reach itself, so that a batch pays for our wrapper once, not for every leaf."""
    scope = dict(function.__globals__)
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    scope[function.__name__] = copy
    return copy
