"""Runs the user's command for a short while, with their files guarded."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from gpuflow.advice.advise import AdvisedRun, advise
from gpuflow.errors import GpuflowError
from gpuflow.launch.guard import guard, remove_scratch, stopped_program, stopped_write
from gpuflow.launch.monitor import Monitor
from gpuflow.launch.node import Node, Options
from gpuflow.probes.trial.write_guard import DIVERTED_FOLDER
from gpuflow.record.folders import create_run, merge_runs
from gpuflow.record.masking import mask_text
from gpuflow.units import printable

LOG_TAIL = 12
# How Python, shell tools, SQLite, HDF5 and LMDB say that a write was refused.
_REFUSED = re.compile(
    r"Permission ?denied|not permitted|read-?only (file ?system|database)|unable to open database|cross-device link",
    re.IGNORECASE,
)
SETTLE = 0.35  # so that workers and other ranks have written their last rows


@dataclass
class Outcome:
    analysis: AdvisedRun
    status: int | None  # None when gpuflow ended it
    stopped_at: str | None  # the write that the guard did not allow
    timed_out: bool
    log: str
    guard_refuses: str = ""  # if the output shows that something was refused

    @property
    def out_of_memory(self) -> bool:
        report = self.analysis.report
        died = bool(report.memory.oom and report.memory.oom.fatal) or bool(
            report.run.failed_in and report.memory.findings
        )
        return died or (bool(self.status) and "out of memory" in self.log.lower())

    def require_steps(self, fewest: int, changed: str = "") -> None:
        """`changed` tells what the trial did to the script, in case that broke it."""
        report = self.analysis.report
        if self.status and not self.stopped_at:
            cause = (
                f" gpuflow's file guard probably caused this: it refuses {self.guard_refuses}. "
                "Turn that step off for the trial, or have it write under the folder that TMPDIR names."
            ) * bool(self.guard_refuses)
            raise GpuflowError(
                f"The command failed in a trial, with status {self.status}.{cause or changed} "
                f"Its last output:\n{self.log}",
                1,
            )
        if report.steps >= fewest:
            return
        if self.stopped_at:
            raise GpuflowError(
                f"gpuflow's file guard stopped the trial after {report.steps} steps, before it changed "
                f"{self.stopped_at}. "
                "Turn that write off, or make it later, and try again.", 1,
            )  # fmt: skip
        why = "Raise --timeout." if self.timed_out else report.reason or ""
        raise GpuflowError(f"The trial ended after {report.steps} steps, and needs {fewest}. {why}", 1)


class Trials:
    """A series of trials. Their records last until the `with` block ends."""

    def __init__(
        self,
        say: Callable[[str], None],
        timeout: float,
        ask: Callable[[str], bool] = lambda _: False,
        allow_programs: bool = False,
    ) -> None:
        self.say, self._timeout, self._ask, self._allow_programs = say, timeout, ask, allow_programs
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Trials:
        for name in ("SIGTERM", "SIGHUP"):  # the trial has its own session, so only we can end it
            if hasattr(signal, name) and threading.current_thread() is threading.main_thread():
                number = getattr(signal, name)
                self._cleanup.callback(signal.signal, number, signal.signal(number, lambda n, _: sys.exit(128 + n)))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def guard_description(self, command: Sequence[str]) -> str:
        return guard(list(command), dict(os.environ), self._scratch(), self._allow_programs).description

    def run(
        self,
        command: Sequence[str],
        plan: dict[str, Any],
        overrides: dict[str, Any],
        stacks: str = "off",
        variables: Mapping[str, str] = {},
        timeout: float | None = None,
    ) -> Outcome:
        scratch = self._scratch()
        run = create_run(scratch / "run", command)
        node = Node(run, Options(mode="trial", stacks=stacks, overrides=overrides, trial=plan))
        guarded = guard(list(command), node.job_environment({**os.environ, **variables}), scratch, self._allow_programs)
        enough = threading.Event()
        with open(scratch / "log", "wb") as log:
            try:
                job = subprocess.Popen(
                    guarded.command,
                    env=guarded.env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise GpuflowError(f"Cannot start {command[0]}: {error.strerror}.") from None
        monitor = Monitor(node, job.pid, lambda text: None, lambda note: enough.set() if note == "enough" else None)
        deadline = time.monotonic() + min(self._timeout, timeout or self._timeout)
        try:
            while (
                job.poll() is None
                and time.monotonic() < deadline
                and not (stopped_write(scratch) or stopped_program(scratch))
            ):
                if enough.wait(0.1):
                    time.sleep(SETTLE)
                    break
        finally:
            status = job.poll()
            _kill_tree(job)
            monitor.finish(status)
        if program := stopped_program(scratch):
            self._get_leave_for(program)
            return self.run(command, plan, overrides, stacks, variables, timeout)
        output = _tail(scratch / "log")
        tail = "\n".join(output.splitlines()[-LOG_TAIL:])
        timed_out = status is None and time.monotonic() >= deadline
        # Other programs do not find a folder that was diverted.
        missed = (scratch / DIVERTED_FOLDER).exists() and re.search("No such file|nonexistent", output)
        refuses = guarded.refuses if missed or _REFUSED.search(output) else ""
        return Outcome(advise(run), status, stopped_write(scratch), timed_out, tail, refuses)

    def _get_leave_for(self, program: str) -> None:
        facts = (
            f"The script starts `{printable(mask_text(program))[:200]}`. On this machine gpuflow's file guard cannot "
            "keep another program from changing your files, so it stopped the trial first."
        )
        if not self._ask(f"{facts} Let trials start other programs?"):
            raise GpuflowError(f"{facts} If nothing that they change would be missed, pass --allow-programs.", 1)
        self._allow_programs = True

    def keep(self, trial: AdvisedRun, folder: Path | None = None) -> Path:
        """Stores a trial among the user's runs."""
        return merge_runs([trial.evidence.run.folder], folder)

    def _scratch(self) -> Path:
        scratch = Path(tempfile.mkdtemp(prefix="gf-"))  # short, as workers' sockets go under it
        self._cleanup.callback(remove_scratch, scratch)
        return scratch


def _kill_tree(job: subprocess.Popen[bytes]) -> None:
    """Killed outright, since signal handlers save checkpoints. torchrun's ranks are outside the job's group."""
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        family = psutil.Process(job.pid).children(recursive=True)
    job.kill()
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(job.pid, signal.SIGKILL)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    job.wait()


def _tail(file: Path) -> str:
    with open(file, "rb") as log:
        log.seek(max(0, file.stat().st_size - 8192))
        return log.read().decode(errors="replace")
