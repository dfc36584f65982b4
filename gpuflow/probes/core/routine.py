"""The times of a step that is, so far, just like the last one: a fetch, a backward pass and an update."""

from __future__ import annotations

from gpuflow.probes.core.interfaces import LoaderState
from gpuflow.record.schema import NO_LOADER, STEPS, StepKind

# How many times have been noted when each of these is due.
FETCH, FETCH_END, BACKWARD, BACKWARD_END, UPDATE, UPDATE_END = range(6)
OFF: list[float] = [0.0] * (UPDATE_END + 1)  # after which nothing is due
NOT_NOTED: list[float] = []  # never a routine's times


class Routine:
    """A framework leaves the caches cold, and then each bytecode costs up to 0.1 µs. So while steps repeat, a probe
    that finds its own edge due only appends the time, and tells the `StepSink` nothing.

    Anything else goes to the sink as usual. That first takes over the times noted so far, and ends the routine.
    """

    __slots__ = ("loader", "optimizer", "thread", "times")

    def __init__(self) -> None:
        self.times = OFF
        self.loader: LoaderState | None = None  # without one, a step's times begin with an empty fetch
        self.optimizer = self.thread = 0  # their ids


def pack_step(
    step: int, start: float, times: list[float], end: float, delivery: tuple[float, ...], loader: int, elements: int
) -> bytes:
    fetch, fetched, backward, backward_end, update = times
    return STEPS.pack(
        end, step, 1, end - start, fetched - fetch, backward_end - backward, end - update, *delivery, 0.0,
        0.0, 0.0, elements, loader != NO_LOADER, fetch - start, loader, StepKind.OPTIMIZER, 0,
    )  # fmt: skip
