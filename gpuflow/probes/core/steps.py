"""Cuts the training thread's time into steps, and keeps the cheap timestamps of every one."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from time import perf_counter

from gpuflow.probes.core.backlog import CHANGE, BacklogWatch
from gpuflow.probes.core.budget import Budget
from gpuflow.probes.core.guests import Guests
from gpuflow.probes.core.interfaces import DeviceClock, Framework, LoaderState
from gpuflow.probes.core.marks import Marks
from gpuflow.probes.core.recorder import CpuClock, Recorder
from gpuflow.probes.core.routine import (
    BACKWARD,
    BACKWARD_END,
    FETCH,
    FETCH_END,
    OFF,
    UPDATE,
    UPDATE_END,
    Routine,
    pack_step,
)
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.signs import Signs
from gpuflow.probes.core.updates import Updates
from gpuflow.record.schema import NO_LOADER, STEPS, Phase, StepFlag, StepKind
from gpuflow.record.step_writer import Costs, StepWriter, add_costs

TICK = 0.2  # seconds between readings of the thread's CPU time, and between turns of the costlier probes
SPARE_FETCHES = 64  # beyond twice a loader's usual number, after which no update is taken to be coming
MOST_PASSES = 4096  # backward passes, after which no unhooked update is taken to be coming
_OPTIMIZER, _BACKWARD = StepKind.OPTIMIZER, StepKind.BACKWARD  # a global is quicker to find
_NO_LOADER = LoaderState(NO_LOADER)
ABANDONED = 10.0  # seconds, after which the timed thread's update must have raised an error
SET_UP_STEPS = 2  # whose detail pays for one-off work, and so says nothing of its cost


class StepTracker:
    """The `StepSink`. A step ends with its optimizer. Without one, it ends at the next fetch, backward or forward.

    The methods that run in every step only add up times, and call out, under a guard, when something is due.
    """

    def __init__(
        self,
        recorder: Recorder,
        framework: Framework,
        now: Callable[[], float] = perf_counter,
        routine: Routine | None = None,
    ) -> None:
        self.recorder, self._framework, self._now = recorder, framework, now
        self.marks = Marks(recorder.writer, now, framework.in_autograd)
        self.routine = routine or Routine()
        self.routine.times = OFF
        self.rows = StepWriter(recorder.writer)
        self.clock: DeviceClock | None = None
        self.thread: int | None = None
        self.step = self._other_steps = 0  # the second are those without training
        self._spare_backwards = self._passes = 0  # beyond one for each training step, and in this step
        self.strongest_kind, self.last_kind = StepKind.FORWARD, StepKind.OPTIMIZER
        self.evaluating: LoaderState | None = None
        self.last_loader: LoaderState | None = None
        self.capturing = self.in_fetch = self.detailed = False
        self.tells_every_step = False  # otherwise the framework hears of a step's end only when something is due
        self.step_start = now()
        self.longest_steps = [0.0, 0.0]  # the longest is last
        self.guests, self._trainer = Guests(), 0  # the thread of the last backward pass
        self.updates, self._signs, self.expects_inference = Updates(framework), Signs(), False
        self._budgets = (Budget(), Budget())
        self._backlog, self._quiet_until = BacklogWatch(recorder.writer, now), 0
        self._typical_duration = self._tick_due = self._carried_cost = 0.0
        self._due = self._changed_after = 0.0
        self._backward_started = self._update_started = 0.0
        self._updated_in_backward = self._captured_update = False
        self._cpu_clock: CpuClock | None = None
        self._by_loader: Costs = {}  # filled only in a step that uses several
        self._before_fetch: tuple[float, ...] = ()
        self._defer_step = recorder.writer.deferrer(STEPS, pack_step)
        self._clear()

    def _clear(self) -> None:
        self.data = self.backward = self.optimizer = self.sampler = self.pin = self.receive = 0.0
        self.elements = self.fetches = self.flags = self._inferences = 0
        self._updating = self.other_work = False  # the second is work that an update may follow without a backward
        self._fetch_at = self._longest_fetch = 0.0
        self._loader = NO_LOADER
        self._fed_by: dict[LoaderState, int] = {}

    @guarded("step")
    def adopt_thread(self) -> None:
        """The caller is the training thread."""
        if self.thread != get_ident():
            first = self.thread is None
            self.thread = self.marks.thread = self.recorder.training_thread = get_ident()
            self._cpu_clock, self.updates.lead = CpuClock(), lambda: None
            if first:
                self.step_start = self._now()
                self._framework.first_activity()

    def _is_guest(self) -> bool:
        """For a thread that trains. It takes the timed one's place, unless both are at work."""
        guests, thread = self.guests, get_ident()
        if self.thread != thread and self._framework.in_autograd():
            return bool(guests.threads)
        if (self.thread != thread and self._is_at_work()) or guests.timed.setdefault(0, thread) != thread:
            guests.admit()
            return True
        if guests.threads:
            guests.threads.pop(thread, None)
        return False

    def _is_at_work(self) -> bool:
        """Whether the timed thread is, as another one asks."""
        noted, waited = len(self.routine.times), self._now() - self.step_start
        if get_ident() not in self.guests.threads:
            in_routine = (FETCH if self.routine.loader else BACKWARD) < noted <= UPDATE_END
            in_step = in_routine or self.marks.in_backward or self.in_fetch or self._passes or self._fed_by
            return bool(self._trainer == self.thread and in_step)
        if not self.guests.are_alone(self.step) or waited <= CHANGE * self.longest_steps[1] or self.marks.in_backward:
            return True
        if waited < ABANDONED:
            return BACKWARD < noted <= UPDATE_END
        self.guests.timed.clear()
        return False

    def _let_go(self) -> None:
        """Outside a backward pass and an update, another thread may become the timed one."""
        if not (self._updating or self.marks.in_backward) and self.guests.timed.get(0) == get_ident():
            self.guests.timed.clear()

    def catch_up(self) -> None:
        """Ends the routine, and counts what it noted of this step as if each edge had been told."""
        times, self.routine.times = self.routine.times, OFF
        if times is OFF or len(times) == FETCH:
            return
        self._fetch_at, self.in_fetch = times[FETCH] - self.step_start, len(times) == FETCH_END
        if len(times) > FETCH_END and (loader := self.routine.loader):
            self._count_fetch(loader, times[FETCH_END] - times[FETCH], 1)
            self.elements += loader.elements
        if len(times) > BACKWARD:
            self._backward_started, self.marks.in_backward = times[BACKWARD], len(times) == BACKWARD_END
        if len(times) > BACKWARD_END:
            self.backward, self._passes = times[BACKWARD_END] - times[BACKWARD], 1
        if len(times) > UPDATE:
            self._update_started, self._updating = times[UPDATE] - self.backward - self.data, True

    @property
    def training_steps(self) -> int:
        return self.step - self._other_steps

    @property
    def in_evaluation(self) -> bool:
        return self.evaluating is not None or (self.expects_inference and self.last_kind == StepKind.FORWARD)

    @property
    def backwards_ended(self) -> int:
        noted = BACKWARD_END < len(self.routine.times) <= UPDATE_END
        return self.training_steps + self._spare_backwards + self._passes + noted

    def routine_ends(self, optimizer: object) -> None:
        """Its update has ended. If nothing is due, the step needs only its row."""
        routine, now = self.routine, self._now()
        if now >= self._due or self.step >= self._quiet_until or now - self.step_start > self._changed_after:
            self.update_ends(optimizer)
            return
        loader = routine.loader or _NO_LOADER
        delivery = self.sampler, self.pin, self.receive
        self._defer_step((self.step, self.step_start, routine.times, now, delivery, loader.id, loader.elements))
        self.sampler = self.pin = self.receive = 0.0
        self.step += 1
        self.step_start = now
        routine.times = [now, now] if loader is _NO_LOADER else []

    def fetch_begins(self, loader: LoaderState) -> float:
        if self.routine.times is not OFF:
            self.catch_up()
        if (self.evaluating or self._fed_by) and not self._updating:  # a closure may go through a whole loader
            self._end_step_without_update(loader)
        self.in_fetch = True
        if self._loader != NO_LOADER:
            self._before_fetch = self._fetch_costs()
        if self.marks.open:
            self.marks.enter(Phase.FETCH)
        now = self._now()
        if not self.data:
            self._fetch_at = now - self.step_start
        return now

    @guarded("step")
    def _end_step_without_update(self, loader: LoaderState) -> None:
        if self.evaluating not in (None, loader):
            self._end_step(StepKind.LOADER, 0 if self.fetches else StepFlag.NO_BATCH)
            self.evaluating = None
        elif self._passes and loader in self._fed_by and self.updates.happened_unhooked():
            self._updated()
        elif self._repeats_without_update(loader):
            trained = self.backward > 0
            loader.fetches_per_step, loader.unapplied = 0, loader.unapplied + self._fed_by[loader]
            self.evaluating, self.expects_inference = None if trained else loader, False
            self._end_step(StepKind.BACKWARD if trained else StepKind.LOADER)

    def _repeats_without_update(self, loader: LoaderState) -> bool:
        """Several fetches in a step are gradient accumulation, if this loader has fed an optimizer so before."""
        fetched = self._fed_by.get(loader)
        if not fetched:
            return False
        if not loader.fetches_per_step or fetched > 2 * loader.fetches_per_step + SPARE_FETCHES:
            return True
        return not self.backward and not self._framework.grad_enabled()

    def fetch_ends(self, loader: LoaderState, started: float, batches: int, exhausted: bool = False) -> None:
        if self.routine.times is not OFF:
            self.catch_up()
        self._count_fetch(loader, self._now() - started, batches)
        if self.marks.open:
            self.marks.leave(Phase.FETCH)
        if exhausted and self.evaluating is loader:
            self._end_step(StepKind.LOADER, StepFlag.NO_BATCH)
            self.evaluating = None

    def _count_fetch(self, loader: LoaderState, waited: float, batches: int) -> None:
        self.in_fetch = False
        self.data += waited
        self.fetches += batches
        if self._loader != NO_LOADER and (self._by_loader or self._loader != loader.id):
            self._charge_fetch(loader)
        if waited > self._longest_fetch:
            self._longest_fetch, self._loader = waited, loader.id
        if batches:
            self._fed_by[loader] = self._fed_by.get(loader, 0) + batches
            self.last_loader = loader

    def _fetch_costs(self) -> tuple[float, ...]:
        return self.data, self.sampler, self.pin, self.receive, self.fetches

    @guarded("step")
    def _charge_fetch(self, loader: LoaderState) -> None:
        if not self._by_loader:  # until now the step has used one loader
            self._by_loader[self._loader] = self._before_fetch
        spent = [now - before for now, before in zip(self._fetch_costs(), self._before_fetch)]
        add_costs(self._by_loader, loader.id, spent)

    def forward_begins(self, of_model: bool) -> bool:
        """A loss or a transform is not `of_model`. On a CPU its time is still compute, but it is no sign of a step."""
        if of_model:
            if self.thread is None:
                self.adopt_thread()
            self.flags |= StepFlag.GRAD_ON * self._framework.grad_enabled()
        if self.marks.open:
            self.marks.enter(Phase.FORWARD)
        return of_model or self.marks.open

    def forward_ends(self) -> None:
        self.marks.leave(Phase.FORWARD)

    def inferred(self) -> None:
        """The model has run, and no backward pass will follow."""
        self._work_ended(StepKind.FORWARD)

    def inference_may_begin(self, site: object) -> bool:
        """Whether forward passes now need watching, after a call such as `eval()` at this site."""
        if self.thread != get_ident() or self.evaluating:
            return False
        if not self._signs.is_rare(site, self.training_steps):
            self.expects_inference = False
        elif not (self.expects_inference or self._signs.is_fruitless(site)):
            self.catch_up()
            self.expects_inference = True
            return True
        return False

    def training_resumes(self) -> None:
        self.expects_inference = False

    def evaluated(self) -> None:
        """While `expects_inference`, a model has run without gradients."""
        if self._passes or self._updating or self.evaluating:
            return
        self._inferences += 1
        self._signs.bore_fruit()
        if held_out := [loader for loader in self._fed_by if not loader.fetches_per_step]:
            self.evaluating, self.expects_inference = held_out[-1], False
        elif not self._fed_by or self._inferences > 1:  # one pass over a training batch may be a teacher's
            self._end_step(StepKind.FORWARD)

    def backward_begins(self) -> bool:
        if self._is_guest():
            return False
        if self.routine.times is not OFF:
            self.catch_up()
        marks = self.marks
        if marks.in_backward or self.capturing:
            self._let_go()
            return False
        if self.thread != get_ident():
            self.adopt_thread()
        if self.expects_inference:
            self._signs.lapse()
        marks.in_backward, self.evaluating, self.expects_inference, self._trainer = True, None, False, get_ident()
        if marks.open:
            marks.enter(Phase.BACKWARD)
        self._backward_started = self._now()
        return True

    def backward_ends(self, succeeded: bool) -> None:
        if self.routine.times is not OFF:
            self.catch_up()
        self.backward += self._now() - self._backward_started
        self._passes += 1
        self.marks.in_backward = False
        if self.marks.open:
            self.marks.leave(Phase.BACKWARD)
        if succeeded and self._updated_in_backward:
            self._updated_in_backward = False
            self._updated()
        elif succeeded and not (self.updates.hooked or self.last_loader or self._updating):
            if self.updates.happened_unhooked():
                self._updated()
            elif not self.updates.accumulates_unhooked or self._passes > MOST_PASSES:
                self._work_ended(StepKind.BACKWARD)
        self._let_go()

    def update_begins(self) -> bool:
        if self._is_guest():
            return False
        if self.routine.times is not OFF:
            self.catch_up()
        if self.capturing or self.marks.in_backward:
            self._captured_update |= self.capturing
            self._updated_in_backward |= not self.capturing
            self._let_go()
            return False
        if self.thread != get_ident():
            self.adopt_thread()
        if self.marks.open:
            self.marks.enter(Phase.OPTIMIZER)
        # A closure's fetches and backward passes are not the optimizer's time.
        self._update_started, self._updating = self._now() - self.backward - self.data, True
        return True

    def update_ends(self, optimizer: object) -> None:
        if self.routine.times is not OFF:
            self.guests.timed.setdefault(0, get_ident())
            self.catch_up()
        self.optimizer += max(0.0, self._now() - self.backward - self.data - self._update_started)
        self._updating = False
        if self.marks.open:
            self.marks.leave(Phase.OPTIMIZER)
        if self.updates.ends_step(optimizer, self._passes, bool(self._fed_by), self.other_work):
            repeats = self._is_routine(optimizer)
            self.updates.followers.clear()
            self._updated()
            if repeats and self.step < self._quiet_until and self.rows.stride == 1:
                self._changed_after = CHANGE * self._typical_duration
                self.routine.times = [] if self.routine.loader else [self.step_start] * 2
        self._let_go()

    def _is_routine(self, optimizer: object) -> bool:
        """Whether the step that is ending had one optimizer, one backward pass, and one batch or no loader."""
        routine = self.routine
        routine.loader, routine.optimizer, routine.thread = next(iter(self._fed_by), None), id(optimizer), get_ident()
        fed = self.fetches == len(self._fed_by) == 1 or not (self.fetches or self.data)
        return (
            fed
            and self._passes == 1
            and not (self.updates.followers or self.in_fetch)
            and routine.thread == self.thread
        )

    def update_settled(self) -> None:
        """A gradient scaler has decided. On overflow it skips the optimizer, but the step's work was done."""
        if self.thread != get_ident():
            return
        if len(self.routine.times) > BACKWARD:
            self.catch_up()
        if self.backward and not self.optimizer:
            self._updated(StepFlag.SKIPPED)

    def capture_begins(self) -> None:
        self.catch_up()
        self.capturing, self._captured_update = True, False

    def capture_ends(self) -> bool:
        """Whether the captured graph holds an update."""
        self.capturing = False
        return self._captured_update

    def replayed(self, with_update: bool) -> None:
        if self.thread in (None, get_ident()):
            self.adopt_thread()
            if with_update:
                self.catch_up()
                self._updated()
            else:
                self.other_work = True
                self._work_ended(StepKind.FORWARD)

    def _updated(self, flags: int = 0) -> None:
        for loader, fetched in self._fed_by.items():
            loader.fetches_per_step, loader.unapplied = max(loader.fetches_per_step, fetched + loader.unapplied), 0
        self.evaluating = None
        self._end_step(_OPTIMIZER, flags)

    def _work_ended(self, kind: int) -> None:
        """A backward or forward pass ends a step only in a job with no better sign of one."""
        if kind <= self.strongest_kind and not (
            self.updates.hooked or self.last_loader or self.in_fetch or self._updating
        ):
            self._end_step(kind)

    def _end_step(self, kind: int, flags: int = 0) -> None:
        if self.capturing:
            return
        if self.marks.open:
            self.marks.end()
            flags |= StepFlag.DETAILED
        now = self._now()
        duration, cost = now - self.step_start, self._carried_cost
        if duration > CHANGE * self._typical_duration:
            self._backlog.watch_from(self.step)
            self._due = min(self._due, self._backlog.due(self.step))
        self._typical_duration, self._carried_cost = duration, 0.0
        cpu = queued = 0.0
        if due := now >= self._due or self.step >= self._quiet_until or kind != self.last_kind:
            cost += self.marks.cost * self.detailed
            if ticks := now >= self._tick_due or self.detailed:
                cpu, queued = self._tick(now)
        self.rows.write(
            (now, self.step, 1, duration, self.data, self.backward, self.optimizer, self.sampler, self.pin,
             self.receive, cpu, queued, cost, self.elements, self.fetches, self._fetch_at, self._loader, kind,
             flags | self.flags)
        )  # fmt: skip
        if self._by_loader:
            self._write_side_fetches()
        if due:
            self._finish_step(now, kind, ticks or kind != self.last_kind or self.tells_every_step)
        self.step += 1
        self._other_steps += kind > _BACKWARD
        self._spare_backwards, self._passes = self._spare_backwards + self._passes - (kind <= _BACKWARD), 0
        self.step_start = now
        self._clear()
        if due:
            self._plan_step(now, kind, cost)

    def _write_side_fetches(self) -> None:
        side, self._by_loader = self._by_loader, {}
        side.pop(self._loader, None)
        self.rows.write_side_fetches(self.step, side)

    @guarded("step")
    def _finish_step(self, now: float, kind: int, notable: bool) -> None:
        if not self.step:  # the first step's length says nothing of the others'
            self._typical_duration = 0.0
        self.longest_steps = sorted([*self.longest_steps, self._typical_duration])[1:]
        if kind == _OPTIMIZER and self.strongest_kind == _BACKWARD:
            self._budgets[True].open_again(self.training_steps)
            self._signs.restart(self.training_steps + 1)
        self.strongest_kind, self.last_kind = min(self.strongest_kind, kind), kind
        if self.clock and (notable or now >= self._backlog.due(self.step)):
            self._backlog.read(self.clock, self.step, self._typical_duration, self.rows.stride, self.detailed)
        if notable:
            self._framework.step_ended(now, self.detailed)

    @guarded("step")
    def _plan_step(self, now: float, kind: int, cost: float) -> None:
        """Decides whether the step that begins is detailed, and how many can pass before anything is due again."""
        was_detailed, training = self.detailed, kind <= StepKind.BACKWARD
        budget, number = self._budgets[training], self.training_steps if training else self.step - self.training_steps
        self.detailed = number >= budget.due and budget.wants(number, self.rows.stride)
        if was_detailed or self.detailed:
            self._framework.choose_probes(self.detailed, was_detailed)
        if was_detailed and self.step > SET_UP_STEPS:
            budget.spent(cost + self._now() - now, self._typical_duration)
        self._quiet_until = self.step + (0 if self.detailed or self.tells_every_step else budget.due - number - 1)
        self._due = min(self._tick_due, self._backlog.due(self.step))
        self._carried_cost = self._now() - now
        if self.detailed:
            self.marks.begin(self.step, now, self._typical_duration)

    def _tick(self, now: float) -> tuple[float, float]:
        self._tick_due, self.rows.stride = now + TICK, self.recorder.stride
        return (self._cpu_clock.cpu(), self._cpu_clock.queued()) if self._cpu_clock else (0.0, 0.0)

    def use_device(self, clock: DeviceClock) -> None:
        self.clock = self.marks.clock = clock
        self._backlog.read(clock, self.step, self._typical_duration, self.rows.stride, True)

    @guarded("device clock")
    def collect(self) -> None:
        self.rows.drain()
        if self.clock and get_ident() == self.thread:
            self.clock.collect()
