"""Sums the table for each card that the job was given, whether or not it used it."""

from __future__ import annotations

import functools

import numpy as np

from gpuflow.analysis.facts.devices import Gpu, Gpus
from gpuflow.analysis.rows.track import Track
from gpuflow.analysis.table.table import Table
from gpuflow.analysis.thresholds import UNDER_LOAD
from gpuflow.record import events
from gpuflow.record.reader import Run
from gpuflow.results import COMPUTE, CardTime


class Cards:
    def __init__(self, run: Run, table: Table, gpus: Gpus) -> None:
        self._run, self._table, self._gpus = run.whole, table, gpus
        self.users: dict[Gpu, list[Track]] = {}
        self.spread: dict[Track, list[Gpu]] = {}  # the processes that use several cards
        for track in table.tracks:
            own = [*filter(None, [gpus.of(track.source)]), *gpus.beside(track)]
            for gpu in own:
                self.users.setdefault(gpu, []).append(track)
            if len(own) > 1:
                self.spread[track] = own

    @property
    def unwatched(self) -> int:
        """The further cards of a process, of which NVML says nothing."""
        count = 0
        for track in self._table.cohort if len(self._table.cohort) == 1 else ():
            used = {uuid for one in track.source.all(events.Binding) for uuid in (one.uuid, *one.others) if uuid}
            watched = sum(len(gpu.utilisation[0]) > 0 for gpu in self._gpus.beside(track))
            count += max(0, len(used) - 1 - watched) * (track.identity.world_size == 1)
        return count

    @functools.cached_property
    def unused(self) -> list[Gpu]:
        """Those that nothing ran on. Where others use the machine, only those that the job was told to use count."""
        found = []
        for host in dict.fromkeys(gpu.source.host for gpu in self.users):
            here = [gpu for gpu in self._gpus.all if gpu.source.host == host]
            if free := [gpu for gpu in here if gpu not in self.users and _was_left_alone(gpu)]:
                found += self._given(host, here, free)
        return found

    def _given(self, host: str, here: list[Gpu], free: list[Gpu]) -> list[Gpu]:
        processes = (source for source in self._run.processes if source.host == host)
        bindings = [binding for source in processes if (binding := source.last(events.Binding))]
        used = [gpu for gpu in here if gpu in self.users]
        if any(one.visible is None for one in bindings):
            return free if len(free) + len(used) == len(here) else []
        entries = {entry.strip() for one in bindings for entry in (one.visible or "").split(",")} - {""}
        uuids = tuple(entry for entry in entries if entry.startswith("GPU-"))
        named = [gpu for gpu in here if str(gpu.info.index) in entries or (gpu.info.uuid or "").startswith(uuids)]
        # CUDA may number the cards in another order than NVML. The numbers then name none for certain.
        return [gpu for gpu in named if gpu in free] if set(used) <= set(named) else []

    def computing(self, gpu: Gpu, track: Track) -> float:
        """The seconds of this process's steps in which this card ran its kernels."""
        totals = self._table.track_totals[track]
        own = float(totals[COMPUTE]) - track.total(track.uneven)
        # Events follow one stream, which also stands still while another card computes.
        busy = gpu.busy_between(*track.steady_span) if track in self.spread else None
        return own if busy is None else min(own, busy * float(totals.sum()))

    def time_of(self, gpu: Gpu, wall: float) -> CardTime | None:
        if gpu in self.unused:
            return CardTime(unused=wall)
        if not (tracks := self.users.get(gpu)):
            return None
        totals = np.sum([self._table.track_totals[track] for track in tracks], axis=0)
        computing, last_step = sum(self.computing(gpu, track) for track in tracks), max(one.end[-1] for one in tracks)
        waiting = totals[COMPUTE] - computing + sum(one.total(one.waited) - one.total(one.uneven) for one in tracks)
        after = max(0.0, wall - float(last_step))
        scale = min(1.0, (wall - after) / (float(totals.sum()) or 1.0))  # processes may use one card at once
        return CardTime(
            start_up=max(0.0, wall - after - scale * float(totals.sum())),
            computing=scale * computing,
            waiting_for_others=scale * float(waiting),
            stalled=scale * max(0.0, float(totals.sum() - computing - waiting)),
            after_the_last_step=after,
        )


def _was_left_alone(gpu: Gpu) -> bool:
    _, busy = gpu.utilisation
    return len(busy) > 0 and not len(gpu.processes) and float(busy.max()) < UNDER_LOAD
