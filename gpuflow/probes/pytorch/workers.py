"""Carries the probes into DataLoader workers, under fork, spawn and forkserver alike."""

from __future__ import annotations

import os
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from threading import current_thread, main_thread
from typing import Any, NamedTuple

from torch.utils.data import dataloader, get_worker_info
from torch.utils.data._utils import fetch

from gpuflow.probes.core.launcher import admit_tracer
from gpuflow.probes.core.patches import Function
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.recorder import Recorder, usable_cores
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch.fetchers import time_batches
from gpuflow.record import environment, schema

EPOCHS_WITH_TRANSFORMS = 3  # after these, transforms are timed only now and then


class Ticket(NamedTuple):
    """Tells a worker whose it is. It travels on the Process object, and unpickling it starts the probes."""

    settings: dict[str, str]
    owner_folder: tuple[str, ...]
    owner_pid: int
    loader: int
    early_epoch: bool
    arrive: Callable[..., None]  # takes these fields, and must pickle by name

    def __reduce__(self) -> tuple[Any, ...]:
        return self.arrive, tuple(self)


class WorkerProbe:
    def __init__(self, process: Process, arrive: Callable[..., None]) -> None:
        self.process, self._arrive = process, arrive
        self.ticket: Ticket | None = None  # in a worker, its own
        self.leaving: Ticket | None = None  # in the training process, that of the worker being started
        self._recorder: Recorder | None = None
        self._dataset = 0
        self._fetchers_made: dict[int, int] = {}

    def forget_recorder(self) -> None:
        self.ticket = self._recorder = None

    @guarded("worker")
    def install(self) -> None:
        def ticketed(original: Function) -> Function:
            def start(worker: Any) -> Any:
                self._issue_ticket(worker)
                try:
                    return original(worker)
                finally:
                    self.leaving = None
                    worker.__dict__.pop("_gpuflow_ticket", None)

            return start

        def noted(original: Function) -> Function:
            def create_fetcher(*args: Any, **kwargs: Any) -> Any:
                fetcher = original(*args, **kwargs)
                self._time(fetcher)
                return fetcher

            return create_fetcher

        def timed(original: Function) -> Function:
            def fetch_batch(fetcher: Any, indices: Any) -> Any:
                timer = fetcher.__dict__.get("_gpuflow_timer")
                return timer.fetch(original, fetcher, indices) if timer else original(fetcher, indices)

            return fetch_batch

        patches = self.process.patches
        patches.wrap(BaseProcess, "start", ticketed)
        patches.wrap(dataloader._DatasetKind, "create_fetcher", noted, static=True)
        for kind in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            patches.wrap(kind, "fetch", timed)

    @guarded("worker")
    def _issue_ticket(self, worker: Any) -> None:
        process = self.process
        if state := getattr(process.fetches.starting, "loader", None):
            process.start_recording()
            early = self._is_early(state.id, state.description.get("num_workers", 1))
            ticket = Ticket(process.settings, process.recorder.writer.parts, os.getpid(), state.id, early, self._arrive)
            self.leaving = worker._gpuflow_ticket = ticket

    def _is_early(self, loader: int, fetchers_per_epoch: int = 1) -> bool:
        self._fetchers_made[loader] = made = self._fetchers_made.get(loader, 0) + 1
        return made <= EPOCHS_WITH_TRANSFORMS * fetchers_per_epoch

    @guarded("worker")
    def _time(self, fetcher: Any) -> None:
        ticket, process = self.ticket, self.process
        if ticket and current_thread() is main_thread():
            if self._recorder is None:
                self._recorder = self._start_recording(ticket)
                self._dataset = id(fetcher.dataset)
            if self._dataset == id(fetcher.dataset):  # a dataset may run a loader of its own
                time_batches(fetcher, self._recorder, ticket.loader, True, ticket.early_epoch and self._is_early(-1))
        elif state := getattr(process.fetches.starting, "loader", None):
            time_batches(fetcher, process.recorder, state.id, False, self._is_early(state.id))

    def _start_recording(self, ticket: Ticket) -> Recorder:
        from multiprocessing.util import Finalize

        number = getattr(get_worker_info(), "id", 0)
        # Named by position, so that workers which restart each epoch do not leave a folder each.
        recorder = Recorder(ticket.settings, *ticket.owner_folder, schema.WORKERS, f"{ticket.loader}-{number}")
        recorder.writer.event("worker", pid=os.getpid(), cores=usable_cores())
        admit_tracer(int(ticket.settings.get(environment.LAUNCHER, 0)))
        recorder.tell_launcher("worker", owner=ticket.owner_pid)
        recorder.start()
        Finalize(None, recorder.stop, exitpriority=100)  # atexit does not run in a forked worker
        return recorder
