"""Threads that train beside the one that is timed. Only their steps are counted."""

from __future__ import annotations

from threading import get_ident

from gpuflow.record.writer import Writer

STEPS_ALONE = 8  # after which the timed thread may have stopped training


class Guests:
    def __init__(self) -> None:
        self.leads: dict[int, int | None] = {}  # by thread, the id of the optimizer that counts its steps
        self._most = self._steps = self._written = 0
        self._alone_since = (0, 0)  # the timed thread's step, and the guests' steps when it began

    def admit(self) -> None:
        self.leads.setdefault(get_ident(), None)
        self._most = max(self._most, len(self.leads))

    def updated(self, optimizer: object) -> None:
        thread = get_ident()
        if thread in self.leads and self.leads[thread] in (None, id(optimizer)):
            self.leads[thread] = id(optimizer)
            self._steps += 1

    def are_alone(self, timed_step: int) -> bool:
        if self._alone_since[0] != timed_step:
            self._alone_since = timed_step, self._steps
        return self._steps - self._alone_since[1] >= STEPS_ALONE

    def write(self, writer: Writer) -> None:
        if self._steps != self._written:
            self._written = self._steps
            writer.event("other_loops", threads=self._most, steps=self._steps)
