"""Reads Python stacks from inside the job: call sites, and the sampler that stands in for py-spy."""

from __future__ import annotations

import random
import sys
from types import FrameType

from gpuflow.probes.core.roots import is_user_file
from gpuflow.record.frames import RawFrame, is_at_work, is_own_file, loading_part
from gpuflow.record.schema import STACKS, THREAD_STACKS
from gpuflow.record.unpatched import os, time
from gpuflow.record.writer import Writer

MAX_DEPTH = 128
USER_FRAMES = 2  # in a call site: the line, and its caller
EAGER_SECONDS, EAGER_INTERVAL, INTERVAL = 10.0, 0.015, 0.06


def stack_of(frame: FrameType | None) -> list[RawFrame]:
    stack: list[RawFrame] = []
    while frame is not None and len(stack) < MAX_DEPTH:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack


def call_site() -> list[RawFrame]:
    """The caller's stack, up to the second frame of the user's own code."""
    stack: list[RawFrame] = []
    frame: FrameType | None = sys._getframe(1)
    user_frames = 0
    while frame is not None and user_frames < USER_FRAMES and len(stack) < MAX_DEPTH:
        file = frame.f_code.co_filename
        if not is_own_file(file):
            stack.append((file, frame.f_lineno or 0, frame.f_code.co_name))
            user_frames += is_user_file(file)
        frame = frame.f_back
    return stack


class InProcessSampler:
    """It needs the GIL, so it favours the places where the job lets go of it."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._pid = writer, os.getpid()
        self._random = random.Random()  # our own, so that the job's random numbers stay the same
        self._started = self._last = time.perf_counter()

    def pause(self) -> float:
        """Randomised, so that it cannot lock onto a periodic loop."""
        eager = self._last - self._started < EAGER_SECONDS
        return (EAGER_INTERVAL if eager else INTERVAL) * self._random.uniform(0.25, 1.75)

    def sample(self, training_thread: int | None) -> None:
        now = time.perf_counter()
        duration, self._last = now - self._last, now
        frames, sample = sys._current_frames(), (now - duration / 2, duration, self._pid)
        stacks = {thread: stack_of(frames[thread]) for thread in frames}
        frames.clear()  # it holds this frame too, and such a cycle would keep the job's tensors alive
        for thread, stack in stacks.items():
            kept = stack if thread == training_thread else loading_part(stack)
            if kept:
                self._writer.row(STACKS, *sample, self._writer.stack_id(kept))
            if training_thread not in (None, thread) and is_at_work(stack):
                self._writer.row(THREAD_STACKS, *sample, self._writer.stack_id(stack), thread)
