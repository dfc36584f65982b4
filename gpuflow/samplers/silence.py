"""Notices from outside that a process has stopped stepping. One that is stopped, or holds the GIL, cannot say so."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil

from gpuflow.record import schema
from gpuflow.record.writer import Writer
from gpuflow.samplers.pyspy import stuck_at

GRACE = 2.0  # seconds, in which a process that can still write tells of the hang itself
LONGEST_TICK = 2.0  # after a longer one, this process was suspended too


@dataclass
class _Loop:
    thread: int
    steps_file: str
    size: int = 0
    quiet: float = 0.0  # seconds since its table of steps last grew
    told: float = 0.0
    longest: list[float] = field(default_factory=lambda: [0.0, 0.0])  # of the earlier quiet spells, the longest last


class SilenceWatch:
    def __init__(self, writer: Writer, reads_stacks: bool) -> None:
        self._writer, self._reads_stacks = writer, reads_stacks
        self._loops: dict[int, _Loop] = {}
        self._checked: float | None = None

    def follow(self, pid: int, thread: int, folder: Sequence[str]) -> None:
        self._loops[pid] = _Loop(thread, os.path.join(self._writer.root, *folder, schema.STEPS.file))

    def check(self, now: float) -> None:
        elapsed, self._checked = min(now - (self._checked or now), LONGEST_TICK), now
        for pid, loop in list(self._loops.items()):
            loop.quiet += elapsed
            with contextlib.suppress(OSError):
                if (size := os.path.getsize(loop.steps_file)) != loop.size:
                    loop.longest = sorted([*loop.longest, loop.quiet])[1:]
                    loop.size, loop.quiet, loop.told = size, 0.0, 0.0
            due = 2 * loop.told or max(schema.SHORTEST_HANG, schema.HANG_FACTOR * loop.longest[0]) + GRACE
            if loop.quiet >= due and loop.size >= schema.STEPS_BEFORE_A_HANG * schema.STEPS.width:
                loop.told = loop.quiet
                self._tell(pid, loop)

    def _tell(self, pid: int, loop: _Loop) -> None:
        try:
            status = psutil.Process(pid).status()
        except psutil.Error:
            status = psutil.STATUS_ZOMBIE
        if status == psutil.STATUS_ZOMBIE:
            del self._loops[pid]
            return
        stack, holds_gil = stuck_at(pid, loop.thread) if self._reads_stacks else ([], False)
        self._writer.event(
            "silence",
            pid=pid,
            seconds=loop.quiet,
            site=self._writer.stack_id(stack, vital=True),
            stopped=status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP),
            holds_gil=holds_gil,
        )
