"""What all the probes of one process share."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from gpuflow.probes.core.fetches import BatchReader, Fetches
from gpuflow.probes.core.interfaces import Framework, StepSink
from gpuflow.probes.core.patches import Patches
from gpuflow.probes.core.recorder import Recorder
from gpuflow.probes.core.routine import Routine
from gpuflow.probes.core.steps import StepTracker
from gpuflow.record import schema
from gpuflow.record.folders import host_name

current: Process | None = None
_inherited: list[object] = []  # a forked child must never destroy its parent's CUDA events


class Process:
    """A fork replaces `recorder`, `tracker`, `sink` and `fetches`, so a probe looks them up at each use."""

    recorder: Recorder
    tracker: StepTracker
    sink: StepSink
    fetches: Fetches

    def __init__(self, settings: dict[str, str]) -> None:
        self.settings = settings
        self.dormant = False  # in a worker, and after the end
        self.distributed = False
        self.patches, self.routine = Patches(), Routine()
        self.on_start: list[Callable[[], None]] = []  # of the recording
        self.on_end: list[Callable[[], None]] = []

    def open_record(self, framework: Framework, read_batch: BatchReader) -> None:
        _inherited.extend(filter(None, [getattr(self, "tracker", None)]))
        name = f"{host_name()}-{os.getpid()}-{time.time_ns() % 10**9}"
        self.recorder = Recorder(self.settings, schema.PROCESSES, name)
        self.sink = self.tracker = StepTracker(self.recorder, framework, routine=self.routine)
        self.fetches = Fetches(self.tracker, self.patches, read_batch)
        self.distributed = False

    def start_recording(self) -> None:
        if not self.recorder.started:
            for start in self.on_start:
                start()
            self.recorder.start()
