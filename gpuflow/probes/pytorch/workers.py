"""Carries the probes into DataLoader workers, under fork, spawn and forkserver alike."""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from threading import current_thread, main_thread
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info

from gpuflow.probes.core.launcher import admit_tracer
from gpuflow.probes.core.objects import ByIdentity, namespace
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.recorder import Recorder, usable_cores
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.splicing import last, leading, whole
from gpuflow.probes.core.wrapping import FAILED, End
from gpuflow.probes.pytorch.fetchers import BatchTimer
from gpuflow.probes.pytorch.habits import HabitWatcher, watching
from gpuflow.record import environment, schema
from gpuflow.record.unpatched import os, perf_counter

TICKET = "_gpuflow_ticket"  # on a Process object, while it starts
EARLY_EPOCHS = 3  # after these, transforms are timed only now and then, and the dataset's habits are known
WATCHED_WORKERS = 2  # enough to see whether workers draw the same random numbers


class Ticket(NamedTuple):
    """Tells a worker what it serves. It travels on the Process object, and unpickling it starts the probes."""

    settings: dict[str, str]
    owner_folder: tuple[str, ...]
    owner_pid: int
    loader: int
    early_epoch: bool
    arrive: Callable[..., None]  # takes these fields, and must pickle by name

    def __reduce__(self) -> tuple[Any, ...]:
        return self.arrive, tuple(self)


class _Making(NamedTuple):
    recorder: Recorder
    loader: int
    in_worker: bool
    early: bool
    habits: HabitWatcher | None = None


class WorkerProbe:
    def __init__(self, process: SharedState, arrive: Callable[..., None]) -> None:
        self.process, self._arrive = process, arrive
        self.ticket: Ticket | None = None  # set only in a worker
        self.leaving: Ticket | None = None  # set in the training process while it starts a worker
        self.recorder: Recorder | None = None
        self._timers: ByIdentity[BatchTimer] = ByIdentity()
        self._dataset = 0
        self._fetchers_made: dict[int, int] = {}

    @property
    def any_timed(self) -> bool | None:
        """Whether a batch has been timed here. None if this process has no fetcher."""
        timers = list(self._timers.values())
        return any(timer.has_run for timer in timers) if timers else None

    def forget_recorder(self) -> None:
        self.ticket = self.recorder = None
        self._timers.clear()

    @guarded("worker")
    def install(self) -> None:
        timers, patches = self._timers, self.process.patches

        def starting(worker: Any) -> End:
            self._issue_ticket(worker)

            def end(_: object) -> None:
                self.leaving = None
                namespace(worker).pop(TICKET, None)

            return end

        def creating(kind: Any, dataset: Any, auto_collation: Any, collate_fn: Any, *_: Any, **__: Any) -> End:
            making = self._prepare(dataset, collate_fn)

            def end(fetcher: Any) -> None:
                watching.habits = None
                if making and fetcher is not FAILED:
                    timers.note(fetcher, BatchTimer(fetcher, *making))

            return end

        def asking() -> Any:
            if not is_dynamo_compiling() and (habits := getattr(watching, "habits", None)):
                habits.asked_for_worker(_getframe(1))
            return whole()

        def making(self: Any, possibly_batched_index: Any) -> Any:
            if (timer := timers.get(id(self))) is None:
                return whole()
            if timer.watching:
                possibly_batched_index = timer.watch(self, possibly_batched_index)
            started, loaded, batch = perf_counter(), 0.0, None
            try:
                leading()
                loaded = perf_counter()
                return (batch := last())  # The last statement collates.
            finally:
                now, indices = perf_counter(), possibly_batched_index
                if timer.streams and vars(self).get("ended"):  # The stream's last batch may be short.
                    indices = range(len(locals().get("data", ())))
                is_quick = now - started < timer.quick and now < timer.due
                if is_quick and loaded and type(indices) is list and timer.recorder.stride == 1:
                    timer.defer((started, loaded, now, len(indices), timer.loader))
                else:
                    timer.made(self, indices, started, loaded, batch)

        patches.wrap("worker start", starting, "worker")
        patches.wrap("fetcher creation", creating, "worker")
        patches.splice("making a batch", making)
        guarded("dataset")(patches.splice)("worker's number", asking)

    def _issue_ticket(self, worker: Any) -> None:
        process = self.process
        if state := getattr(process.fetches.starting, "loader", None):
            process.start_recording()
            early = self._is_early(state.id, state.description.get("num_workers", 1))
            ticket = Ticket(process.settings, process.recorder.writer.parts, os.getpid(), state.id, early, self._arrive)
            self.leaving = namespace(worker)[TICKET] = ticket

    def _is_early(self, loader: int, fetchers_per_epoch: int = 1) -> bool:
        self._fetchers_made[loader] = made = self._fetchers_made.get(loader, 0) + 1
        return made <= EARLY_EPOCHS * fetchers_per_epoch

    def _prepare(self, dataset: Any, collate: Any) -> _Making | None:
        """Runs before the fetcher is built, since building it already calls the dataset's `__iter__`."""
        ticket, process, number = self.ticket, self.process, 0
        if ticket and current_thread() is main_thread():
            if self.recorder is None:
                self.recorder, self._dataset = self._start_recording(ticket), id(dataset)
            if self._dataset != id(dataset):  # a dataset may run a loader of its own
                return None
            making = _Making(self.recorder, ticket.loader, True, ticket.early_epoch and self._is_early(-1))
            number = getattr(get_worker_info(), "id", 0)
        elif state := getattr(process.fetches.starting, "loader", None):
            making = _Making(process.recorder, state.id, False, self._is_early(state.id))
        else:
            return None
        if making.early and number < WATCHED_WORKERS:
            watching.habits = guarded("dataset")(HabitWatcher)(making.recorder.writer, making.loader, dataset, collate)
            return making._replace(habits=watching.habits)
        return making

    def _start_recording(self, ticket: Ticket) -> Recorder:
        from multiprocessing.util import Finalize

        number = getattr(get_worker_info(), "id", 0)
        # Named by position, so that workers which restart each epoch do not leave a folder each.
        recorder = Recorder(ticket.settings, *ticket.owner_folder, schema.WORKERS, f"{ticket.loader}-{number}")
        recorder.writer.event("worker", pid=os.getpid(), cores=usable_cores())
        admit_tracer(int(ticket.settings.get(environment.LAUNCHER, 0)))
        recorder.tell_launcher("worker", owner=ticket.owner_pid, loader=ticket.loader)
        recorder.start()
        Finalize(None, recorder.stop, exitpriority=100)  # atexit does not run in a forked worker
        return recorder
