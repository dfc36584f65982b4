"""The latest analysis of a run. Requests never analyse: a thread does, and only while someone is looking."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuflow.advice.advise import AdvisedRun, advise
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.facts.status import run_info
from gpuflow.analysis.over_time.lanes import Lanes
from gpuflow.analysis.over_time.levels import Window
from gpuflow.analysis.over_time.timeline import Timeline
from gpuflow.errors import GpuflowError
from gpuflow.record import schema
from gpuflow.record.reader import Run
from gpuflow.results import Report

SHORTEST_PAUSE, PATIENT_PAUSE = 2.0, 15.0
DUTY, HEAVY_DUTY = 0.007, 0.1  # of a core. The second applies where the first would outlast anyone's patience.
LARGE_RUN, PREVIEW_SIZE, PREVIEW_RANKS = 48 << 20, 6 << 20, 8  # sizes are bytes of step rows
PREVIEW_HEAD_START = 3.0  # seconds for which the preview may have the processor to itself
FRESH_WAIT = 2.0


class Snapshot:
    def __init__(self, analysis: AdvisedRun, unread: int = 0) -> None:
        self.analysis, self.report = analysis, analysis.report
        self.unread = unread  # processes left out of a preview
        self.timeline = Timeline(analysis.evidence, self.report.run, self.report.hang is not None)
        self._lanes: Lanes | None = None

    def lanes(self, rank: int | None, window: Window) -> Lanes | None:
        """Of this rank, or of the one with most stalls. Only the latest is kept, since it holds whole tables."""
        evidence = self.analysis.evidence
        if not evidence.cohort:
            return None
        tracks = [track for track in evidence.tracks if track.rank == (evidence.track.rank if rank is None else rank)]
        if not tracks:
            return None
        track = max(
            tracks,
            key=lambda t: min(t.end[-1] + t.time_shift, window[1]) - max(t.first_start + t.time_shift, window[0]),
        )
        lanes = self._lanes
        if lanes is None or lanes.track is not track:
            tables = next((tables for tables in evidence.focus if tables.track is track), None)
            lanes = self._lanes = Lanes(track, tables)
        return lanes


@dataclass(frozen=True)
class Latest:
    version: int = 0
    snapshot: Snapshot | None = None
    problem: str | None = None  # why the snapshot could not be renewed

    @property
    def whole(self) -> Snapshot | None:
        return self.snapshot if self.snapshot and not self.snapshot.unread else None


class Follower:
    def __init__(self, folder: Path) -> None:
        self.folder, self.latest = folder, Latest()
        self.shown = threading.Event()  # a browser has been sent a figure
        self._changed = threading.Condition()
        self._watchers = self._rounds = 0
        self._due = 0.0
        self._sizes: list[int] | None = None
        threading.Thread(target=self._follow, name="gpuflow-follower", daemon=True).start()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._changed:
            self._watchers += 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._watchers -= 1

    def newer_than(self, version: int, timeout: float) -> Latest:
        with self._changed:
            self._changed.wait_for(lambda: self.latest.version > version, timeout)
            return self.latest

    def for_scraper(self, timeout: float) -> Latest:
        """A scraper does not stay, so its visit starts the analysis that is due and briefly waits for it."""
        self.shown.set()
        with self.watching(), self._changed:
            rounds = self._rounds
            if time.monotonic() >= self._due:
                self._changed.wait_for(lambda: self._rounds > rounds, FRESH_WAIT)
            self._changed.wait_for(lambda: self.latest.whole or self.latest.problem, timeout)
            return self.latest

    def _follow(self) -> None:
        while True:
            began = time.thread_time()
            self._renew()
            cost = time.thread_time() - began
            pause = max(SHORTEST_PAUSE, min(cost / DUTY, PATIENT_PAUSE), cost / HEAVY_DUTY)
            if not (self.latest.snapshot and self.latest.snapshot.report.verdict != "inconclusive"):
                pause = max(SHORTEST_PAUSE, cost / HEAVY_DUTY)  # the first verdict should not keep anyone waiting
            with self._changed:
                self._rounds, self._due = self._rounds + 1, time.monotonic() + pause
                self._changed.notify_all()
            time.sleep(pause)
            with self._changed:
                self._changed.wait_for(lambda: self._watchers)

    def _renew(self) -> None:
        try:
            with np.errstate(all="ignore"):  # a damaged record may hold any numbers
                self._analyse()
        except Exception as error:  # the page must keep what it has, and say why it has no more
            if not (self.folder / schema.MANIFEST).exists():
                problem = "The run's folder was deleted or moved."
            else:
                problem = str(error) if isinstance(error, GpuflowError) else f"The run cannot be read: {error!r}."
            if problem != self.latest.problem:
                self._publish(self.latest.snapshot, problem)

    def _analyse(self) -> None:
        sizes, known = _sizes(self.folder), self.latest.whole
        if known and known.report.run.state != "running" and sizes == self._sizes and not self.latest.problem:
            return
        if self.latest.snapshot is None and (preview := _preview(Run(self.folder))):
            self._publish(preview)
            self.shown.wait(PREVIEW_HEAD_START)
            del preview
        snapshot = Snapshot(advise(self.folder))
        (self.folder / schema.MANIFEST).stat()  # a run deleted meanwhile reads as an empty one
        self._sizes = sizes
        self._publish(snapshot)
        del known
        gc.collect()  # an analysis has cycles, and the collector does not know the size of their arrays

    def _publish(self, snapshot: Snapshot | None, problem: str | None = None) -> None:
        with self._changed:
            self.latest = Latest(self.latest.version + 1, snapshot, problem)
            self._changed.notify_all()


def _sizes(folder: Path) -> list[int]:
    """These change when a suspended job resumes, or another node joins."""
    files = [folder / schema.MANIFEST, *sorted(folder.glob(f"{schema.NODES}/*/{schema.HOST.file}"))]
    return [file.stat().st_size for file in [*files, *sorted(folder.glob(f"{schema.NODES}/*/{schema.EVENTS}"))]]


def _preview(run: Run) -> Snapshot | None:
    """A few ranks of a run that takes seconds to read in full."""
    files = [source.folder / schema.STEPS.file for source in run.processes]
    sizes = {source: file.stat().st_size for source, file in zip(run.processes, files) if file.exists()}
    if len(sizes) < 2 or (sum(sizes.values()) < LARGE_RUN and len(sizes) <= 16 * PREVIEW_RANKS):
        return None
    kept = list(sizes)[: int(np.clip(PREVIEW_SIZE // max(1, *sizes.values()), 1, PREVIEW_RANKS))]
    if len(kept) == len(sizes):
        return None
    hosts = {source.host for source in kept}
    run.processes, run.nodes = kept, [node for node in run.nodes if node.host in hosts]
    evidence = Evidence(run)  # and no more of the analysis, whose verdict a few ranks could not support
    report = Report(run=run_info(run), gpu_used=evidence.on_gpu if evidence.cohort else None)
    return Snapshot(AdvisedRun(figures=report, report=report, evidence=evidence), len(sizes) - len(kept))
