"""Samples the host, and each rank and worker, through psutil."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict

import psutil

from gpuflow import units
from gpuflow.growth import GrowthWatch
from gpuflow.record import schema
from gpuflow.record.writer import Writer
from gpuflow.samplers.limits import Limits, shared_memory

PRIVATE_BUDGET = 0.001  # Reading private memory walks the page tables, so it gets only this share of one core.
# While RAM use sets new records, the budget is larger, since the job may die before every process has been read.
NEW_HEIGHT, PRIVATE_BUDGET_WHILE_GROWING = 64 * units.MIB, 0.02
CORES_BUDGET, EAGER_READINGS = 0.0005, 5  # finding the job's children reads every process of the machine
WARN_AFTER = 0.1  # Warn once the growth has taken this share of the RAM that was free when it began.
SMALLEST_LEAK = 256 * units.MIB


class HostSampler:
    def __init__(self, writer: Writer, limits: Limits) -> None:
        self._writer, self._limits = writer, limits
        self._processes: dict[int, psutil.Process] = {}
        self._private_due, self._private_cost, self._height = time.perf_counter() + 3, 0.0, 0
        self._private_read: dict[int, float] = defaultdict(float)
        self._cores_due, self._core_readings = 0.0, 0
        self._cpu_so_far: tuple[float, float, float] | None = None  # (time, CPU seconds of the cores, of the job)
        self._stopped: set[int] = set()
        self._watch = GrowthWatch()
        self._warned = False
        psutil.cpu_percent()

    def follow(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._processes.setdefault(pid, psutil.Process(pid))

    def sample(self, training: bool) -> str | None:
        """Returns a warning, once, when the job is on its way to filling the RAM."""
        now, available = time.perf_counter(), self._limits.ram_available()
        disk, shared = _disk_read(), shared_memory()
        values = (disk, shared and shared[1], self._limits.throttled_seconds(), self._limits.oom_kills())
        known = [schema.UNKNOWN if value is None else value for value in values]
        self._writer.row(schema.HOST, now, psutil.cpu_percent() / 100, available, *known)
        thorough = self._due_for_private(now, self._limits.ram() - available if training else 0)
        for pid, process in list(self._processes.items()):
            try:
                self._sample_process(process, now, pid in thorough)
            except (psutil.Error, OSError):
                del self._processes[pid]
                self._private_read.pop(pid, None)
        if training and now >= self._cores_due:
            self._sample_cores(now)
        return self._leak_warning(now, available) if training else None

    def _due_for_private(self, now: float, used: int) -> list[int]:
        """Picks the processes whose private memory is read now. Only that shows the pages a forked worker copied."""
        in_turn = sorted(self._processes, key=self._private_read.__getitem__)
        if used < self._height + NEW_HEIGHT:
            return in_turn[: now >= self._private_due]
        affordable = (now - max(self._private_read.values(), default=0.0)) * PRIVATE_BUDGET_WHILE_GROWING
        chosen = in_turn[: int(affordable / self._private_cost) if self._private_cost else 1]
        self._height = used if chosen else self._height
        return chosen

    def _sample_cores(self, now: float) -> None:
        """Records how busy the job's cores are, and how much of that load is the job and its child processes."""
        started, own = time.thread_time(), 0.0
        each, allowed = psutil.cpu_times(percpu=True), self._limits.cpus()
        busy = sum(
            times.user + times.system + getattr(times, "nice", 0.0)
            for number, times in enumerate(each)
            if number in allowed or not allowed
        )
        family: dict[int, psutil.Process] = {}
        for root in (psutil.Process(os.getpid()), *self._processes.values()):
            with contextlib.suppress(psutil.Error):
                if root.pid not in family:
                    family |= {member.pid: member for member in (root, *root.children(recursive=True))}
        for member in family.values():
            with contextlib.suppress(psutil.Error):
                own += sum(member.cpu_times()[:4])  # This includes the children that have ended.
        if (before := self._cpu_so_far) and busy >= before[1] and own >= before[2]:
            seconds = now - before[0]
            self._writer.row(schema.CORES, now, (busy - before[1]) / seconds, (own - before[2]) / seconds)
        self._cpu_so_far, self._core_readings = (now, busy, own), self._core_readings + 1
        self._cores_due = now + (time.thread_time() - started) / CORES_BUDGET * (self._core_readings > EAGER_READINGS)

    def _sample_process(self, process: psutil.Process, now: float, with_private: bool) -> None:
        with process.oneshot():
            if (status := process.status()) == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(process.pid)
            times, memory, threads = process.cpu_times(), process.memory_info(), process.num_threads()
        if status == psutil.STATUS_STOPPED and process.pid not in self._stopped:
            self._writer.event("suspended", pid=process.pid)
        (self._stopped.add if status == psutil.STATUS_STOPPED else self._stopped.discard)(process.pid)
        read = private = schema.UNKNOWN
        with contextlib.suppress(AttributeError, ValueError, OSError, psutil.AccessDenied):
            read = process.io_counters().read_bytes
        if with_private:
            started = time.thread_time()
            with contextlib.suppress(psutil.AccessDenied):
                private = process.memory_full_info().uss
            self._private_read[process.pid], self._private_cost = now, time.thread_time() - started
            self._private_due = now + self._private_cost / PRIVATE_BUDGET
        resident = memory.rss - getattr(memory, "shared", 0)
        self._writer.row(schema.USAGE, now, times.user + times.system, resident, private, read, threads, process.pid)
        self._writer.row(schema.MAPPED, now, memory.vms, process.pid)

    def _leak_warning(self, now: float, available: int) -> str | None:
        """Free RAM sees every kind of growth, such as pages that forked workers copy as they touch them."""
        self._watch.add(now, self._limits.ram() - available)
        growth = self._watch.growth()
        if self._warned or not growth or growth.grown < max(SMALLEST_LEAK, WARN_AFTER * (available + growth.grown)):
            return None
        self._warned = True
        return (
            f"RAM in use grows by {units.size(growth.slope * 60)} a minute, and will run out in about "
            f"{units.duration(available / growth.slope)} if that goes on."
        )


def _disk_read() -> int | None:
    try:
        counters = psutil.disk_io_counters(nowrap=False)
    except (OSError, NotImplementedError, ValueError):
        return None
    return counters.read_bytes if counters else None
