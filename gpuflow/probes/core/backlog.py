"""Chooses the steps whose end gets an event, and records how far the device is behind there."""

from __future__ import annotations

from collections.abc import Callable

from gpuflow.probes.core.interfaces import DeviceClock
from gpuflow.probes.core.safety import guarded
from gpuflow.record.schema import LAGS
from gpuflow.record.writer import Writer

# Each tick gets an event. While the steps or the backlog vary, so does each step that can afford one.
WATCHED_AT_FIRST, WATCHED_AFTER_CHANGE = 400, 40
CHANGE = 2  # times the last step's length
EVENT_SHARE = 0.001  # of the run's time, for those events
FAR_AHEAD = 1.5e-3  # a host that is this far ahead, and by over a step, would only wait: its events cost no wall time
COST_MEMORY = 4  # events
NEVER = float("inf")


class BacklogWatch:
    def __init__(self, writer: Writer, now: Callable[[], float]) -> None:
        self._now, self._append = now, writer.appender(LAGS)
        self._watched_until, self._ahead_until = WATCHED_AT_FIRST, 0
        self._step, self._duration = 0, 0.0  # as they were at the last event
        self._last_lag = self._event_cost = 0.0
        self._affordable_at = NEVER  # until there is a device

    def due(self, step: int) -> float:
        """When a step's end next wants an event."""
        return self._affordable_at if step < self._watched_until else NEVER

    def watch_from(self, step: int) -> None:
        self._watched_until = max(self._watched_until, step + WATCHED_AFTER_CHANGE)

    @guarded("device clock")
    def read(self, clock: DeviceClock, step: int, duration: float, stride: int, detailed: bool) -> None:
        now, self._step, self._duration = self._now(), step, duration
        clock.begin_step(now)
        clock.stamp(self._write, step)
        clock.collect()
        if not detailed:  # which collects the events of its marks too
            self._event_cost += (self._now() - now - self._event_cost) / COST_MEMORY
        if clock.awaits_any_before(now - FAR_AHEAD):
            self._ahead_until = step + WATCHED_AFTER_CHANGE
        shortest = 0.0 if step < self._ahead_until else self._event_cost / EVENT_SHARE
        self._affordable_at = now + max(shortest, duration * (stride - 1))

    def _write(self, step: int, lag: float) -> None:
        self._append(LAGS.pack(step, lag))
        if lag > max(FAR_AHEAD, CHANGE * self._duration):
            self._ahead_until = self._step + WATCHED_AFTER_CHANGE
        if abs(lag - self._last_lag) > self._duration / CHANGE:
            self.watch_from(self._step)
        self._last_lag = lag
