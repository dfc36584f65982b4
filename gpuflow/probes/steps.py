"""Cuts the training thread's time into steps, and keeps the cheap timestamps of every one."""

from __future__ import annotations

from threading import get_ident
from time import perf_counter
from typing import Any, Protocol

import torch

from gpuflow.probes.budget import Budget
from gpuflow.probes.device_clock import DeviceClock
from gpuflow.probes.marks import Marks
from gpuflow.probes.recorder import CpuClock, Recorder
from gpuflow.probes.safety import guarded
from gpuflow.record.schema import LAGS, NO_LOADER, Phase, StepFlag, StepKind
from gpuflow.record.step_writer import Costs, StepWriter, add_costs

LAG_INTERVAL = 1.5e-3  # an event at the end of every step, unless the device's steps are shorter than this
CPU_INTERVAL = 0.05
# While neither the steps nor the device's backlog vary, an event every CPU_INTERVAL tells as much.
WATCHED_AT_FIRST, WATCHED_AFTER_CHANGE = 400, 40


class LoaderState:
    """A loader, by creation site and settings, so that one rebuilt each epoch stays the same loader."""

    def __init__(self, identity: int, owner: object) -> None:
        self.id, self.owner = identity, owner
        self.fetches_per_step = 0  # 0 until an optimizer step has used its batches
        self.fetched = 0
        self.shapes: list[Any] = []
        self.elements = 0
        self.largest: tuple[int, list[Any]] = (0, [])
        self.background: int | None = None  # the thread that iterates it, unless that is the loop's
        self.description: dict[str, Any] = {}


class StepListener(Protocol):
    """The costlier probes, which act between steps."""

    def first_activity(self) -> None: ...
    def step_ended(self, now: float, detailed: bool) -> None: ...
    def allows_routine(self) -> bool: ...
    def choose_probes(self, detailed: bool, was_detailed: bool) -> None: ...


class StepTracker:
    """A step ends with its optimizer. Without one, it ends at the next fetch, backward or forward.

    Torch leaves the caches cold, so each Python call here costs microseconds. In a `routine` step (not detailed, with
    at most one batch, from the last step's loader) the hooks therefore only fill in this object's fields, inline.
    """

    def __init__(self, recorder: Recorder, listener: StepListener) -> None:
        self.recorder, self.listener = recorder, listener
        self.marks = Marks(recorder.writer)
        self.rows = StepWriter(recorder.writer)
        self.clock: DeviceClock | None = None
        self.thread: int | None = None
        self.step = self.training_steps = self.backwards = 0
        self.strongest_kind = StepKind.FORWARD
        self.evaluating: LoaderState | None = None
        self.last_loader: LoaderState | None = None
        self.capturing = False
        self.in_fetch = False
        self.detailed = self.routine = False
        self.expected: LoaderState | None = None  # the loader whose next batch is routine
        self._routine_until, self._watched_until, self._ahead_until = 0, WATCHED_AT_FIRST, 0
        self._last_lag = 0.0
        self.step_start = perf_counter()
        self.longest_step = 0.0
        self.last_kind = StepKind.OPTIMIZER
        self._budgets = (Budget(), Budget())
        self._typical_duration = self._lag_due = self._cpu_due = self._carried_cost = 0.0
        self._cpu_clock: CpuClock | None = None
        self._by_loader: Costs = {}  # filled only in a step that uses several
        self._before_fetch: tuple[float, ...] = ()
        self._append_lag = recorder.writer.appender(LAGS)
        self._clear()

    def _clear(self) -> None:
        self.data = self.backward = self.optimizer = self.sampler = self.pin = self.receive = 0.0
        self.elements = self.fetches = self.flags = 0
        self._fetch_at = self._longest_fetch = 0.0
        self._loader = NO_LOADER
        self._fed_by: dict[LoaderState, int] = {}

    def leave_routine(self) -> None:
        self.routine, self.expected = False, None

    def adopt_thread(self) -> None:
        """The caller is the training thread."""
        if self.thread != get_ident():
            first = self.thread is None
            self.thread = self.marks.thread = self.recorder.training_thread = get_ident()
            self._cpu_clock = CpuClock()
            if first:
                self.step_start = perf_counter()
                self.listener.first_activity()

    def fetch_begins(self, loader: LoaderState) -> float:
        self.leave_routine()
        if self.evaluating not in (None, loader):
            self.end_step(StepKind.LOADER, 0 if self.fetches else StepFlag.NO_BATCH)
            self.evaluating = None
        elif self._repeats_without_optimizer(loader):
            trained = self.backward > 0
            loader.fetches_per_step = 0
            self.evaluating = None if trained else loader
            self.end_step(StepKind.BACKWARD if trained else StepKind.LOADER)
        self.in_fetch, self._before_fetch = True, self._fetch_costs()
        if self.marks.open:
            self.marks.enter(Phase.FETCH)
        now = perf_counter()
        if not self.data:
            self._fetch_at = now - self.step_start
        return now

    def _repeats_without_optimizer(self, loader: LoaderState) -> bool:
        """Several fetches in a step are gradient accumulation, if this loader has fed an optimizer so before."""
        fetched = self._fed_by.get(loader)
        if not fetched:
            return False
        if not loader.fetches_per_step or fetched > 2 * loader.fetches_per_step + 64:
            return True
        return not self.backward and not torch.is_grad_enabled()

    def fetch_ends(self, loader: LoaderState, started: float, batches: int, exhausted: bool = False) -> None:
        waited = perf_counter() - started
        self.in_fetch = False
        self.data += waited
        self.fetches += batches
        if self._by_loader or self._loader not in (NO_LOADER, loader.id):
            self._charge_fetch(loader)
        if waited > self._longest_fetch:
            self._longest_fetch, self._loader = waited, loader.id
        if self.marks.open:
            self.marks.leave(Phase.FETCH)
        if batches:
            self._fed_by[loader] = self._fed_by.get(loader, 0) + batches
            self.last_loader = loader
        elif exhausted and self.evaluating is loader:
            self.end_step(StepKind.LOADER, StepFlag.NO_BATCH)
            self.evaluating = None

    def _fetch_costs(self) -> tuple[float, ...]:
        return self.data, self.sampler, self.pin, self.receive, self.fetches

    def _charge_fetch(self, loader: LoaderState) -> None:
        if not self._by_loader:  # until now the step has used one loader
            self._by_loader[self._loader] = self._before_fetch
        spent = [now - before for now, before in zip(self._fetch_costs(), self._before_fetch)]
        add_costs(self._by_loader, loader.id, spent)

    def routine_fetch_ended(self, loader: LoaderState, started: float) -> None:
        self.data = self._longest_fetch = perf_counter() - started
        self.in_fetch = False
        self._fetch_at = started - self.step_start
        self._loader = loader.id
        self._fed_by = {loader: 1}
        self.fetches = 1

    def routine_step_ended(self, now: float) -> None:
        duration = now - self.step_start
        if now >= self._cpu_due or self.training_steps >= self._routine_until or duration > 2 * self._typical_duration:
            self.optimizer_stepped()
            return
        self.rows.write(
            now, self.step, 1, duration, self.data, self.backward, self.optimizer, self.sampler, self.pin,
            self.receive, 0.0, 0.0, self._carried_cost, self.elements, self.fetches, self._fetch_at, self._loader,
            StepKind.OPTIMIZER, self.flags,
        )  # fmt: skip
        self._carried_cost, self._typical_duration = 0.0, duration
        if self.step < self._watched_until and now >= self._lag_due and self.clock:
            self._read_device(self.clock, now)
            self._carried_cost = perf_counter() - now
        self.step += 1
        self.training_steps += 1
        self.step_start = now
        self.expected = self.last_loader
        self._clear()

    def optimizer_stepped(self, flags: int = 0) -> None:
        for loader, fetched in self._fed_by.items():
            # The first step of a loader is cut short, so its count says little. The margin above allows for that.
            loader.fetches_per_step = max(loader.fetches_per_step, fetched)
        self.evaluating = None
        self.end_step(StepKind.OPTIMIZER, flags)

    def work_ended(self, kind: int) -> None:
        """A backward or forward pass ends a step only in a job with no better sign of one."""
        if kind <= self.strongest_kind and self.last_loader is None and not self.in_fetch:
            self.end_step(kind)

    @guarded("step")
    def end_step(self, kind: int, flags: int = 0) -> None:
        self.leave_routine()
        if self.capturing:
            return
        detailed, marks = self.detailed, self.marks
        if marks.open:
            marks.end()
            flags |= StepFlag.DETAILED
        now = perf_counter()
        duration = now - self.step_start
        cpu = queued = 0.0
        if now >= self._cpu_due and self._cpu_clock:
            cpu, queued, self._cpu_due = self._cpu_clock.cpu(), self._cpu_clock.queued(), now + CPU_INTERVAL
            self.rows.stride = self.recorder.stride
        cost = self._carried_cost + (marks.cost if detailed else 0.0)
        self.rows.write(
            now, self.step, 1, duration, self.data, self.backward, self.optimizer, self.sampler, self.pin,
            self.receive, cpu, queued, cost, self.elements, self.fetches, self._fetch_at, self._loader, kind,
            flags | self.flags,
        )  # fmt: skip
        if self._by_loader:
            side, self._by_loader = self._by_loader, {}
            side.pop(self._loader, None)
            self.rows.write_side_fetches(self.step, side)
        training = kind <= StepKind.BACKWARD
        if self.step:
            self.longest_step = max(self.longest_step, duration)
            if duration > 2 * self._typical_duration:
                self._watched_until = max(self._watched_until, self.step + WATCHED_AFTER_CHANGE)
            self._typical_duration = duration
        if self.clock and (now >= self._lag_due or detailed):
            self._read_device(self.clock, now)
        self.strongest_kind, self.last_kind = min(self.strongest_kind, kind), kind
        self.listener.step_ended(now, detailed)
        self.step += 1
        self.training_steps += training
        self.step_start = now
        self._clear()
        budget = self._budgets[training]
        self.detailed = budget.wants(
            self.training_steps if training else self.step - self.training_steps, self.rows.stride
        )
        if detailed or self.detailed:
            self.listener.choose_probes(self.detailed, detailed)
        if detailed and self.step > 2:  # the first detailed steps pay for one-off set-up
            budget.spent(cost + perf_counter() - now, duration)
        if kind == StepKind.OPTIMIZER and not self.detailed and self.listener.allows_routine():
            self.routine, self.expected = True, self.last_loader
            if detailed or self._routine_until < self.training_steps:
                self._routine_until = budget.next_wanted(self.training_steps + 1, self.rows.stride) - 1
        self._carried_cost = perf_counter() - now
        if self.detailed:
            marks.begin(self.step, now, self._typical_duration)

    @guarded("device clock")
    def _read_device(self, clock: DeviceClock, now: float) -> None:
        clock.begin_step(now)
        clock.stamp(self._write_lag, self.step)
        clock.collect()
        # While the host runs ahead, its short steps say nothing of the device's, and an event costs no wall time.
        if clock.awaits_any_before(now - LAG_INTERVAL):
            self._ahead_until = self.step + WATCHED_AFTER_CHANGE
        shortest = 0.0 if self.step < self._ahead_until else LAG_INTERVAL
        self._lag_due = now + max(shortest, self._typical_duration * (self.rows.stride - 1))

    def _write_lag(self, step: int, lag: float) -> None:
        self._append_lag(LAGS.pack(step, lag))
        if abs(lag - self._last_lag) > self._typical_duration / 2:
            self._watched_until = max(self._watched_until, self.step + WATCHED_AFTER_CHANGE)
        self._last_lag = lag

    def use_device(self, clock: DeviceClock, now: float) -> None:
        self.clock = self.marks.clock = clock
        self._read_device(clock, now)

    @guarded("device clock")
    def collect(self) -> None:
        self.rows.drain()
        if self.clock and get_ident() == self.thread:
            self.clock.collect()
