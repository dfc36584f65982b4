"""Threads that train beside the one that is timed. Only their steps are counted."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from threading import get_ident

from gpuflow.record.writer import Writer

STEPS_ALONE = 8  # after which the timed thread may have stopped training


class Guest:
    """Of its optimizers the first one counts the steps, until it is gone or another one steps twice without it."""

    def __init__(self) -> None:
        self._lead: Callable[[], object] = lambda: None
        self._followers: set[int] = set()

    def steps_ended_by(self, optimizer: object) -> int:
        follows = (lead := self._lead()) is not None and lead is not optimizer
        if follows and id(optimizer) not in self._followers:
            self._followers.add(id(optimizer))
            return 0
        self._lead, self._followers = weakref.ref(optimizer), set()
        return 1 + follows  # a follower's last update was a step too


class Guests:
    def __init__(self) -> None:
        self.threads: dict[int, Guest] = {}
        # The thread whose backward pass or update is being timed, under the key 0. `setdefault` is atomic, and
        # unlike a lock it never makes the job wait.
        self.timed: dict[int, int] = {}
        self._most = self._steps = self._written = 0
        self._alone_since = (0, 0)  # the timed thread's step, and the guests' steps when it began

    def admit(self) -> None:
        self.threads.setdefault(get_ident(), Guest())
        self._most = max(self._most, len(self.threads))

    def updated(self, optimizer: object) -> None:
        if guest := self.threads.get(get_ident()):
            ended = guest.steps_ended_by(optimizer)  # apart, or another thread could add in between
            self._steps += ended

    def are_alone(self, timed_step: int) -> bool:
        if self._alone_since[0] != timed_step:
            self._alone_since = timed_step, self._steps
        return self._steps - self._alone_since[1] >= STEPS_ALONE

    def write(self, writer: Writer) -> None:
        if self._steps != self._written:
            self._written = self._steps
            writer.event("other_loops", threads=self._most, steps=self._written)
