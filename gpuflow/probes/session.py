"""Puts the probes of one process together, and follows them through forks to the exit."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable
from multiprocessing.util import Finalize

import torch

from gpuflow.probes import delivery, identity, safety
from gpuflow.probes.allocator import AllocatorProbe
from gpuflow.probes.device_clock import DeviceClock, active_device
from gpuflow.probes.forwards import ForwardProbe
from gpuflow.probes.loaders import DESCRIBED_BATCHES, LoaderProbe
from gpuflow.probes.model import ModelProbe
from gpuflow.probes.patches import Patches
from gpuflow.probes.pauses import PauseProbe
from gpuflow.probes.postmortem import PostMortem
from gpuflow.probes.recorder import Recorder
from gpuflow.probes.safety import guarded
from gpuflow.probes.steps import StepTracker
from gpuflow.probes.training import TrainingProbe
from gpuflow.probes.trial import Trial
from gpuflow.probes.waits import WaitProbe
from gpuflow.probes.workers import Ticket, WorkerProbe
from gpuflow.record import environment, schema
from gpuflow.record.folders import host_name
from gpuflow.record.writer import wall_offset

current: Session | None = None
_inherited: list[object] = []  # a forked child must never destroy its parent's CUDA events


class Session:
    def __init__(self, settings: dict[str, str], import_seconds: float) -> None:
        self.settings, self._import_seconds = settings, import_seconds
        self.dormant = False  # in a worker, and after the end
        self.patches = Patches()
        self.on_end: list[Callable[[], None]] = []
        self.forwards, self.waits = ForwardProbe(self), WaitProbe(self)
        self.loaders, self.workers = LoaderProbe(self), WorkerProbe(self)
        self.postmortem = PostMortem(self)
        self.trial = Trial(self, settings[environment.TRIAL]) if environment.TRIAL in settings else None
        self._watching: set[str] = set()
        self._begin_process()

    def _begin_process(self) -> None:
        self.recorder = Recorder(
            self.settings, schema.PROCESSES, f"{host_name()}-{os.getpid()}-{time.time_ns() % 10**9}"
        )
        self.recorder.on_tick = self.postmortem.check_progress
        self.tracker = StepTracker(self.recorder, self)
        self.model, self.allocator = ModelProbe(), AllocatorProbe(self)
        self.tracker.marks.on_phase_end = self._phase_ended
        self.distributed = False
        self._described_device: int | None = None
        self._rank: dict[str, object] = {}
        self._describe_at = 0

    def install(self) -> None:
        safety.failed.clear()
        safety.listeners[:] = [lambda text: self.recorder.writer.event("notice", text=text)]
        self.patches.apply()
        delivery.install(self)
        for probe in (
            self.loaders,
            self.workers,
            TrainingProbe(self),
            self.forwards,
            PauseProbe(self),
            self.postmortem,
        ):
            probe.install()
        if self.trial:
            self.trial.install()
        self.resume_scouting()

    def start_recording(self) -> None:
        if not self.recorder.started:
            fields = {"host": host_name(), "pid": os.getpid(), "wall_offset": wall_offset(), "torch": torch.__version__}
            self.recorder.writer.event("process", **fields, import_seconds=self._import_seconds)
            self.recorder.start()
            self._describe_rank()
            Finalize(None, self.end, exitpriority=100)  # atexit does not run in a forked rank

    def first_activity(self) -> None:
        self.start_recording()
        self.recorder.tell_launcher("rank", thread=self.tracker.thread)

    def step_ended(self, now: float, detailed: bool) -> None:
        step = self.tracker.step
        if step >= self._describe_at:
            self._describe_at = step + 1 if step < 3 else 2 * step
            self._describe_rank()
            self.model.write(self.recorder.writer)
        if self.tracker.clock is None and (detailed or not step):
            self._find_device(now)
        if self.tracker.clock and (detailed or now >= self.allocator.due):
            self.allocator.step_ended(now)
        if self.trial:
            self.trial.step_ended(now)

    def allows_routine(self) -> bool:
        loader = self.tracker.last_loader
        described = loader is None or loader.fetched >= DESCRIBED_BATCHES[-1]
        return described and not (self.trial or self.dormant or safety.failed)

    def _phase_ended(self, phase: int) -> None:
        self.allocator.read(phase)

    def choose_probes(self, detailed: bool, was_detailed: bool) -> None:
        if detailed:
            if self.tracker.clock and not was_detailed:
                self.allocator.read(schema.Phase.END)  # so that the step's allocations can be counted
            self.forwards.patches.apply()
            self.waits.switch_on()
        else:
            self.waits.switch_off()
            if not self._scouting():
                self.forwards.patches.restore()

    def _scouting(self) -> bool:
        """Until a loader or a backward pass is seen, a forward pass is the only sign of a step."""
        return not self.dormant and self.tracker.strongest_kind == schema.StepKind.FORWARD

    def resume_scouting(self) -> None:
        if self._scouting():
            self.forwards.patches.apply()

    def suspend_detail(self) -> None:
        """Takes every switchable wrapper off until the next detailed step."""
        self.tracker.marks.open = False
        self.tracker.leave_routine()
        self.forwards.patches.restore()
        self.waits.switch_off()

    @guarded("rank")
    def _describe_rank(self) -> None:
        if self.distributed:
            return
        if (fields := identity.rank_fields()) != self._rank:
            self._rank = fields
            self.recorder.writer.event("identity", **fields)
        self.distributed = fields.get("world_size", 1) > 1
        if self.distributed:
            self.watch_once("collectives", self.waits.watch_collectives)

    @guarded("device clock")
    def _find_device(self, now: float) -> None:
        if (device := active_device()) is not None:
            self.describe_device(device)
            self.allocator.device = device
            self.tracker.use_device(DeviceClock(device), now)
            self.watch_once("cuda", self.waits.watch_cuda)

    def watch_once(self, name: str, watch: Callable[[], None]) -> None:
        if name not in self._watching:
            self._watching.add(name)
            watch()

    def describe_device(self, device: int) -> None:
        if self._described_device != device:
            self._described_device = device
            self.recorder.writer.event("binding", **identity.cuda_fields(device))

    def become_worker(self, ticket: Ticket) -> None:
        self.dormant, self.workers.ticket, self.trial = True, ticket, None
        self.suspend_detail()

    def forked(self) -> None:
        """The child is a worker, a helper or a rank. In no case is the parent's record its own."""
        self.suspend_detail()
        _inherited.append(self.tracker)
        ticket, self.workers.leaving = self.workers.leaving, None
        self.workers.forget_recorder()
        self.loaders.forget_states()
        self._begin_process()
        if ticket:
            self.become_worker(ticket)
        self.resume_scouting()

    def flush(self) -> None:
        self.tracker.collect()
        self.recorder.writer.flush()

    def end(self, error: BaseException | None = None) -> None:
        global current
        if self.dormant:
            return
        if error := error or self.postmortem.uncaught_error():
            self.postmortem.crashed(error)
        self.dormant, current = True, None
        self.suspend_detail()
        if self.recorder.started:
            self.tracker.collect()
            self.allocator.finish()
            self.model.write(self.recorder.writer)
            self.recorder.writer.event("exit")
        self.recorder.stop()
        self.patches.restore()
        for undo in self.on_end:
            undo()


def begin(settings: dict[str, str], import_seconds: float = 0.0) -> Session:
    global current
    current = Session(settings, import_seconds)
    current.install()
    return current


atexit.register(lambda: current.end() if current else None)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: current.forked() if current else None)
