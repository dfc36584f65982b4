"""Samples stacks with py-spy, in short recordings, because it writes nothing until one ends."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from gpuflow.record import schema
from gpuflow.record.frames import RawFrame, is_at_work, loading_part
from gpuflow.record.writer import Writer

# Seconds, samples a second, and seconds of rest. The last entry repeats.
LOOP_SCHEDULE = ((3, 70, 0), (6, 20, 0), (20, 10, 0), (20, 10, 0), (20, 6, 0))
START_SCHEDULE = ((20, 15, 0), (20, 5, 0))  # from the import of torch to the first step
WORKER_SCHEDULE = ((3, 50, 0), (3, 25, 4), (4, 20, 25))
MAX_LOOPS = 8
FAILURES_TO_GIVE_UP = 2
EXIT_PATIENCE = 0.4

Sample = tuple[int, float, float, list[RawFrame]]  # thread, start, end, stack


def find_py_spy() -> str | None:
    """Beside this interpreter first: its environment may not be on the PATH."""
    folders = (sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ.get("PATH", ""))
    return shutil.which("py-spy", path=os.pathsep.join(folders))


@dataclass
class _Target:
    pid: int
    thread: int | None  # the training thread; None for a worker
    whole: bool = False  # a job without probes, where any thread may matter
    starting: bool = False


class _Recording:
    def __init__(self, program: str, target: _Target, seconds: int, rate: int, folder: str) -> None:
        self.target, self.path = target, os.path.join(folder, f"{target.pid}-{time.monotonic_ns()}.json")
        options = f"--pid {target.pid} --duration {seconds} --rate {rate} --format chrometrace --idle --nonblocking"
        with open(self.path + ".log", "wb") as log:
            self.process = subprocess.Popen(
                [program, "record", *options.split(), "--full-filenames", "--output", self.path],
                stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=log, start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )  # fmt: skip
        self.started = time.perf_counter()

    def interrupt(self) -> bool:
        """It saves on this signal, and on no other. Windows has its own, which needs a console."""
        try:
            self.process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGINT))
        except (OSError, SystemError):  # Python raises the second where there is no console
            return False
        return True

    def take(self) -> tuple[list[dict[str, Any]] | None, str]:
        """The trace, if there is one, and py-spy's complaint."""
        trace, complaint = None, ""
        with contextlib.suppress(OSError, ValueError), open(self.path, "rb") as file:
            trace = json.load(file)
        with contextlib.suppress(OSError), open(self.path + ".log", errors="replace") as log:
            complaint = log.readline().strip()
        for path in (self.path, self.path + ".log"):
            with contextlib.suppress(OSError):
                os.unlink(path)
        return trace, complaint


class StackSampler:
    """Follows every training loop, and one worker at a time."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._program = writer, find_py_spy()
        self.refusal: str | None = None if self._program else "py-spy is not installed"
        self._folder = tempfile.mkdtemp(prefix="stacks-", dir=writer.folder)
        self._loops: dict[int, _Target] = {}
        self._workers: list[_Target] = []
        # Slots are a loop's process id, or 0 for the workers' turn.
        self._running: dict[int, _Recording] = {}
        self._ending: list[_Recording] = []
        self._rounds: dict[int, int] = defaultdict(int)
        self._due: dict[int, float] = defaultdict(float)
        self._failures, self._succeeded = 0, False

    def follow_loop(self, pid: int, thread: int | None, starting: bool = False) -> None:
        if thread is not None:  # a real loop has appeared, so the processes that were guesses make way
            for guess in [target.pid for target in self._loops.values() if target.whole]:
                self.forget(guess)
        if len(self._loops) < MAX_LOOPS:
            self._loops[pid] = _Target(pid, thread, whole=thread is None, starting=starting)

    def forget(self, pid: int) -> None:
        for known in (self._loops, self._rounds, self._due):
            known.pop(pid, None)
        if recording := self._running.pop(pid, None):
            if not recording.interrupt():
                recording.process.kill()  # or it would sample beside the next
            self._ending.append(recording)

    def follow_worker(self, pid: int) -> None:
        self._workers = [_Target(pid, None), *(worker for worker in self._workers if _alive(worker.pid))]

    def poll(self, thinning: int = 1) -> None:
        now = time.perf_counter()
        for slot, recording in list(self._running.items()):
            if recording.process.poll() is not None:
                self._store(self._running.pop(slot))
        for recording in [ending for ending in self._ending if ending.process.poll() is not None]:
            self._ending.remove(recording)
            self._store(recording, stopping=True)
        if self.refusal or not self._program:
            return
        for slot in [*self._loops, 0]:
            if slot in self._running or now < self._due[slot] or (target := self._next_target(slot)) is None:
                continue
            schedule = START_SCHEDULE if target.starting else LOOP_SCHEDULE if slot else WORKER_SCHEDULE
            seconds, rate, rest = schedule[min(self._rounds[slot], len(schedule) - 1)]
            self._rounds[slot] += 1
            self._due[slot] = now + (seconds + rest) * (thinning - 1) + (seconds + rest if rest else 0)
            try:
                self._running[slot] = _Recording(self._program, target, seconds, rate, self._folder)
            except OSError as error:
                self.refusal = f"py-spy cannot run: {error.strerror}"

    def _next_target(self, slot: int) -> _Target | None:
        if slot:
            if not _alive(slot):
                del self._loops[slot]
            return self._loops.get(slot)
        living = [worker for worker in self._workers if _alive(worker.pid)]
        self._workers = living[1:] + living[:1]
        return living[0] if living else None

    def stop(self) -> None:
        for recording in self._running.values():
            recording.interrupt()
        deadline = time.perf_counter() + EXIT_PATIENCE
        for recording in [*self._ending, *self._running.values()]:
            try:
                recording.process.wait(max(0.0, deadline - time.perf_counter()))
            except subprocess.TimeoutExpired:
                recording.process.kill()
                recording.process.wait()
            self._store(recording, stopping=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _store(self, recording: _Recording, stopping: bool = False) -> None:
        (trace, complaint), target = recording.take(), recording.target
        if not trace:
            if not (self._succeeded or stopping) and _alive(target.pid):
                self._failures += 1
                self._rounds.clear()
                self._due.clear()
                if self._failures >= FAILURES_TO_GIVE_UP or "permission" in complaint.lower():
                    self.refusal = complaint or "py-spy returned no samples"
            return
        if not self._succeeded:
            self._succeeded = True
            self._writer.event("stack_source", source="py-spy")
        for thread, start, end, stack in _whole(list(stacks_in(trace))):
            wanted = thread == target.thread or (target.whole and not _is_background(stack))
            sample = recording.started + start, end - start, target.pid
            if kept := stack if wanted else loading_part(stack):
                self._writer.row(schema.STACKS, *sample, self._writer.stack_id(kept))
            if target.thread not in (None, thread) and is_at_work(stack):
                self._writer.row(schema.THREAD_STACKS, *sample, self._writer.stack_id(stack), thread)


def stacks_in(trace: list[dict[str, Any]]) -> Iterator[Sample]:
    """The trace opens and closes frames whenever a sample differs from the last."""
    open_frames: dict[int, list[RawFrame]] = defaultdict(list)
    since: dict[int, float] = {}
    for event in trace:
        thread, now = event["tid"], event["ts"] / 1e6
        frames = open_frames[thread]
        if frames and now > since[thread]:
            yield thread, since[thread], now, frames[::-1]
        since[thread] = now
        if event["ph"] == "B":
            function = event["name"].rpartition(".")[2]  # qualified from Python 3.11
            frames.append((event["args"]["filename"], max(0, event["args"].get("line") or 0), function))
        elif frames:
            frames.pop()


def _whole(samples: list[Sample]) -> list[Sample]:
    """The job is not paused, so a stack may change while it is read. It then lacks its thread's usual root."""
    seconds: dict[tuple[int, str], float] = defaultdict(float)  # not a count: a long wait on one line is one sample
    for thread, start, end, stack in samples:
        seconds[thread, stack[-1][2]] += end - start
    usual = dict(sorted(seconds, key=seconds.__getitem__))
    return [sample for sample in samples if sample[3][-1][2] == usual[sample[0]]]


def _is_background(stack: list[RawFrame]) -> bool:
    return stack[-1][2] == "_bootstrap"


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
