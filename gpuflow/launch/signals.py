"""Gives the job each signal exactly once, whether it was sent to the launcher alone or to the job as well."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

import psutil

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGBREAK")
_PASSED_ON = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
WITNESS_PATIENCE = 0.15  # seconds between two signals that are taken for one


class SignalRelay:
    """Ctrl-C, Slurm and `pkill -f train.py` signal the job too, and passing those on would deliver them twice.

    A sender cannot be asked whom else it signalled. So one idle process shares our group, and another bears the job's
    name and command line. If the signal reached one of these witnesses, the job has it already.
    """

    def __init__(self, job: subprocess.Popen[bytes]) -> None:
        self._job = job
        self._witnesses: list[_Witness] = []
        for number in _PASSED_ON:
            signal.signal(number, self._received)  # the job has started, so it has inherited any that were ignored
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(job.pid)
            # With "python", since whatever a script starts is one, as we are.
            name, words = process.name(), ["python", *process.cmdline()]
            if os.name == "posix":
                self._witnesses = [_Witness(name, words, in_our_group=False), _Witness("sh", [], in_our_group=True)]

    def close(self) -> None:
        """The handlers stay, so that a late signal cannot cut the report short."""
        for witness in self._witnesses:
            witness.close()

    def _received(self, number: int, _: FrameType | None) -> None:
        if os.name != "posix" or self._job.returncode is not None:
            return  # a Windows console signals every process attached to it
        with contextlib.suppress(OSError):
            shares_group, received = os.getpgid(self._job.pid) == os.getpgrp(), time.monotonic()
            witnesses = [witness for witness in self._witnesses if shares_group or not witness.in_our_group]
            while not any(witness.saw(number, received - WITNESS_PATIENCE) for witness in witnesses):
                if time.monotonic() > received + WITNESS_PATIENCE:
                    os.kill(self._job.pid, number)
                    return
                time.sleep(WITNESS_PATIENCE / 10)


class _Witness:
    """A shell that exits with the number of any signal that it gets, and is then started again."""

    def __init__(self, name: str, words: Sequence[str], in_our_group: bool) -> None:
        traps = "".join(f"trap 'exit {number}' {number};" for number in _PASSED_ON)
        # It ends with its pipe, should we be killed. The script comes through that too, so that no pattern matches it.
        self._script = f'{traps} printf %s "$NAME" >/proc/self/comm; read line\n'.encode()
        self._name, self._words, self.in_our_group = name, words, in_our_group
        self._seen: dict[int, float] = {}
        self._closed = False
        self._process = self._start()
        threading.Thread(target=self._watch, name="gpuflow-witness", daemon=True).start()

    def saw(self, number: int, since: float) -> bool:
        return self._seen.get(number, since - 1) >= since

    def close(self) -> None:
        self._closed = True
        if self._process:
            self._process.kill()

    def _start(self) -> subprocess.Popen[bytes] | None:
        with contextlib.suppress(OSError):
            process = subprocess.Popen(
                ["/bin/sh", "-s", "--", *self._words], env={"NAME": self._name}, stdin=subprocess.PIPE, bufsize=0,
                stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=not self.in_our_group,
            )  # fmt: skip
            assert process.stdin
            process.stdin.write(self._script)
            return process
        return None

    def _watch(self) -> None:
        while process := self._process:
            with process.stdin or contextlib.nullcontext():
                number = abs(process.wait())
            self._seen[number] = time.monotonic()
            self._process = self._start() if number in _PASSED_ON and not self._closed else None


def exit_as(status: int) -> NoReturn:
    """End as the job did: a shell tells an exit status from a death by signal."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core dump would replace the job's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        status = 128 - status
    sys.exit(status)
