"""Records the CPU time of the job's Python threads beside the loop's. Only Linux tells it safely."""

from __future__ import annotations

import contextlib
import sys
import threading

from gpuflow.probes.core.objects import field
from gpuflow.probes.core.safety import guarded
from gpuflow.record.schema import THREAD_CPU
from gpuflow.record.unpatched import time
from gpuflow.record.writer import Writer

INTERVAL = 0.5
NOTABLE = 0.01  # seconds of CPU time


class ThreadClocks:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._due = writer, 0.0
        self._written: dict[int, float] = {}

    @guarded("thread")
    def read(self, training_thread: int | None, stride: int) -> None:
        if sys.platform != "linux" or training_thread is None or (now := time.perf_counter()) < self._due:
            return
        self._due, before, self._written = now + INTERVAL * stride, self._written, {}
        for thread in threading.enumerate():
            number, identity = field(thread, "_native_id"), field(thread, "_ident")
            if not number or identity == training_thread:
                continue
            with contextlib.suppress(OSError):  # it has ended
                # The kernel's name for a thread's clock. pthread_getcpuclockid can crash on a thread that has ended.
                used = time.clock_gettime(~number << 3 | 6)
                self._written[number] = written = before.get(number, 0.0)
                if used - written >= NOTABLE:
                    self._written[number] = used
                    self._writer.row(THREAD_CPU, now, used - written, identity)
