"""Gives the job each signal exactly once, whether it was sent to the launcher alone or to the job as well."""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

import psutil

# These cannot be caught, are about this process itself, or must stop it with its terminal.
_OUR_OWN = "KILL STOP CHLD TSTP TTIN TTOU SEGV BUS FPE ILL ABRT TRAP SYS PIPE XFSZ"
_PASSED_ON = sorted(set(map(int, signal.valid_signals())) - {getattr(signal, f"SIG{n}", 0) for n in _OUR_OWN.split()})
SENDER_PATIENCE = 0.1  # seconds to wait for a sender to signal the witnesses after it has signalled us
SAME_SIGNAL = 1.0  # a signal that a witness got up to this many seconds before us is the same signal
WITNESS_PATIENCE = 2.0
MOST_RESTARTS = 20  # A shell that cannot run at all must not be started for ever.


class SignalRelay:
    """Ctrl-C, Slurm and `pkill -f train.py` signal the job too, and passing those on would deliver them twice.

    A sender cannot be asked whom else it signalled. So one idle process shares our group, and another bears the job's
    name and command line. If the signal reached one of these witnesses, the job has it already.
    """

    def __init__(self, job: subprocess.Popen[bytes]) -> None:
        self._job = job
        self._witnesses: list[_Witness] = []
        for number in _PASSED_ON:
            # The job has already started, so it still inherits any signals that were ignored.
            signal.signal(number, lambda *_: None)
        if os.name != "posix":
            return  # a Windows console signals every process attached to it
        # Python handlers run only when the main thread wakes, but the signal may go to another thread, so use a pipe.
        received, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(job.pid)
            self._witnesses.append(_Witness("sh", [], in_our_group=True))
            # "python" is added because a pattern with it matches both us and any Python that a script starts.
            self._witnesses.append(_Witness(process.name(), ["python", *process.cmdline()], in_our_group=False))
        threading.Thread(target=self._relay, args=(received,), name="gpuflow-signals", daemon=True).start()

    def close(self) -> None:
        """The handlers stay, so that a late signal cannot cut the report short."""
        for witness in self._witnesses:
            witness.close()

    def _relay(self, received: int) -> None:
        """Judges a burst of signals at a time, and passes on the kinds that no witness got.

        Signals cannot be matched one for one, since the kernel merges the repeats that wait for a busy process.
        """
        witnessed: set[int] = set()
        while (numbers := os.read(received, 256)) and self._job.returncode is None:
            since = time.monotonic() - SAME_SIGNAL
            time.sleep(SENDER_PATIENCE)
            with contextlib.suppress(OSError):
                # The witnesses' last answer also covered the repeats that came while we waited for it.
                earlier, witnessed = witnessed, self._witnessed(set(numbers), since)
                for number in numbers:
                    if number not in earlier | witnessed:
                        os.kill(self._job.pid, number)
            if witnessed:
                time.sleep(SENDER_PATIENCE)  # Our own copy of a repeat may be handled later than the witness's.
                if not select.select([received], [], [], 0)[0]:
                    witnessed = set()

    def _witnessed(self, numbers: set[int], since: float) -> set[int]:
        shares_group = os.getpgid(self._job.pid) == os.getpgrp()
        witnesses = [witness for witness in self._witnesses if shares_group or not witness.in_our_group]
        return {number for witness in witnesses for number in witness.had(numbers, since)}


class _Witness:
    """A shell that prints the number of each signal that it gets, and repeats each line that it reads after "="."""

    def __init__(self, name: str, words: Sequence[str], in_our_group: bool) -> None:
        self.in_our_group = in_our_group
        self._name, self._words = name, words
        self._last_seen: dict[int, float] = {}
        self._asked = self._answered = 0  # Questions are numbered, since a shell that is starting may miss one.
        self._news = threading.Condition()
        self._is_closed = False
        self._start()
        threading.Thread(target=self._listen, name="gpuflow-witness", daemon=True).start()

    def had(self, numbers: set[int], since: float) -> set[int]:
        """Returns which of these signals the witness got since that time, and forgets them."""
        with self._news, contextlib.suppress(OSError, ValueError):
            self._asked += 1
            self._send(str(self._asked))  # The shell runs its pending traps before it answers.
            self._news.wait_for(lambda: self._answered == self._asked, WITNESS_PATIENCE)
        return {number for number in numbers if self._last_seen.pop(number, -math.inf) >= since}

    def close(self) -> None:
        with self._news:
            self._is_closed = True
            self._process.kill()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-s", "--", *self._words], env={"NAME": self._name}, stdin=subprocess.PIPE, bufsize=0,
            stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=not self.in_our_group,
        )  # fmt: skip
        traps = "".join(f"trap 'echo {number}; woken=1' {number}; " for number in _PASSED_ON)
        # The shell exits when its pipe closes, in case we are killed. Its script comes through the pipe too, so that no
        # `pkill -f` pattern matches the script's text.
        loop = 'while :; do if read line; then echo "=$line"; elif [ "$woken" ]; then woken=; else exit; fi; done'
        with contextlib.suppress(BrokenPipeError):  # It has been killed already, which `_listen` deals with.
            self._send(f'{traps}printf %s "$NAME" >/proc/self/comm; {loop}')

    def _send(self, line: str) -> None:
        assert self._process.stdin
        self._process.stdin.write(f"{line}\n".encode())

    def _listen(self) -> None:
        """Replaces a shell that was killed, since without it every Ctrl-C would reach the job twice."""
        for restarts_left in reversed(range(MOST_RESTARTS + 1)):
            with self._process:
                for line in self._process.stdout or ():
                    self._hear(line)
            with self._news:
                # A signal that comes before the traps are set kills the shell.
                self._last_seen[-self._process.returncode] = time.monotonic()
                self._answered = self._asked
                self._news.notify()
                if self._is_closed or not restarts_left:
                    return
                try:
                    self._start()
                except OSError:  # The machine can start no more processes.
                    return

    def _hear(self, line: bytes) -> None:
        with self._news:
            if not line.startswith(b"="):
                self._last_seen[int(line)] = time.monotonic()
            elif line == b"=%d\n" % self._asked:
                self._answered = self._asked
                self._news.notify()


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
