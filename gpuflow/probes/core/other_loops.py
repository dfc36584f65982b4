"""Threads that train beside the one that is timed. Each has a cutter of its own, whose steps are only counted."""

from __future__ import annotations

from gpuflow.probes.core.backlog import CHANGE
from gpuflow.probes.core.cutting import Cutter, Step
from gpuflow.probes.core.updates import Updates
from gpuflow.record.schema import Phase, StepKind
from gpuflow.record.unpatched import get_ident
from gpuflow.record.writer import Writer

STEPS_ALONE = 8  # after which the timed thread may have stopped training
ABANDONED = 10.0  # seconds, after which the timed thread's update must have raised an error


class OtherLoops:
    def __init__(self) -> None:
        self.cutters: dict[int, Cutter] = {}
        self.timed_thread_trains = False
        self._most = self._steps = self._written = 0
        self._alone_since = (0, 0)  # the timed thread's step, and these threads' steps when it began

    def caller_takes_over(self, timed: Cutter, waited: float, longest_step: float) -> bool:
        """It is about to train. A newcomer becomes the timed thread unless both are at work. Any other is kept out
        until the timed one has clearly stopped, or the two would change places in every step.
        """
        if (own := self.cutters.get(get_ident())) is None:
            return not (self.timed_thread_trains and (timed.began or timed.step.passes or timed.step.fed_by))
        if self._alone_since[0] != timed.steps:
            self._alone_since = timed.steps, self._steps
        has_stopped = self._steps - self._alone_since[1] >= STEPS_ALONE and waited > CHANGE * longest_step
        is_busy = Phase.BACKWARD in timed.began or (Phase.OPTIMIZER in timed.began and waited < ABANDONED)
        return has_stopped and not (is_busy or own.began)

    def admit_caller(self, now: float) -> None:
        if get_ident() in self.cutters:
            return
        updates = Updates(lambda optimizer: False, lambda: False)

        def count(step: Step, kind: int, at: float) -> float:
            self._steps += (kind == StepKind.OPTIMIZER) + updates.missed
            updates.missed = 0
            return at

        self.cutters[get_ident()] = Cutter(now, updates, count)
        self._most = max(self._most, len(self.cutters))

    def write(self, writer: Writer) -> None:
        if self._steps != self._written:
            self._written = self._steps
            writer.event("other_loops", threads=self._most, steps=self._written)
