"""Gives the job each signal exactly once, whether it was sent to the launcher alone or to its whole group."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from types import FrameType
from typing import NoReturn

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGBREAK")
WITNESS_PATIENCE = 0.1


class SignalRelay:
    """Ctrl-C and Slurm signal the job too, and passing those on would deliver them twice.

    A sender cannot be asked whom else it signalled, so an idle witness process shares our group. If the signal
    killed the witness, the job has it already.
    """

    def __init__(self, job: subprocess.Popen[bytes]) -> None:
        self._job = job
        self._witness: subprocess.Popen[bytes] | None = None
        for number in [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]:
            signal.signal(number, self._received)  # the job has started, so it has inherited any that were ignored
        self._start_witness()

    def close(self) -> None:
        """The handlers stay, so that a late signal cannot cut the report short."""
        if self._witness:
            self._witness.kill()
            self._witness.communicate()
            self._witness = None

    def _start_witness(self) -> None:
        if os.name == "posix":
            with contextlib.suppress(OSError):
                self._witness = subprocess.Popen(
                    ["/bin/sh", "-c", "ulimit -c 0; read line"],  # ends with its pipe, should we be killed
                    stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                )  # fmt: skip

    def _received(self, number: int, _: FrameType | None) -> None:
        if os.name != "posix" or self._job.returncode is not None:
            return  # a Windows console signals every process attached to it
        with contextlib.suppress(OSError):
            if not self._witness_died() or os.getpgid(self._job.pid) != os.getpgrp():
                os.kill(self._job.pid, number)

    def _witness_died(self) -> bool:
        witness = self._witness
        if witness is None:
            return False
        try:
            witness.wait(WITNESS_PATIENCE)
        except subprocess.TimeoutExpired:
            return False
        if witness is self._witness:
            self.close()
            self._start_witness()
        return True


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
