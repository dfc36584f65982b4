"""Asks when the device reached a point in the stream, without ever waiting for it."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from gpuflow.probes.core.device_time import ANCHOR_LIFE, STALE, DeviceTime, Stamp
from gpuflow.record.unpatched import perf_counter

MAX_PENDING = 8192
ANCHOR_PATIENCE = 200e-6  # An idle stream answers within this time. A slower answer cannot serve as an anchor.
STAMP_PATIENCE = 30e-6  # Without an anchor, each event is polled for as long as an idle stream takes to answer.
FIRST_ANCHOR_TRIES, ANCHOR_RETRY = 5, 0.1
NON_BLOCKING, HIGH_PRIORITY = 1, -1  # CUDA's values for a stream's flags and priority

Receiver = Callable[[Any, float], None]


def active_devices() -> list[int]:
    """The CUDA devices that hold this process's tensors, the fullest first. It starts no CUDA and makes no context."""
    if not torch.cuda.is_initialized():
        return []
    in_use = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
    held = {index: held_on(index) for index in in_use}
    return sorted(filter(held.__getitem__, held), key=held.__getitem__, reverse=True)


def held_on(device: int) -> int:
    try:
        return int(torch._C._cuda_memoryStats(device)["allocated_bytes"]["all"]["current"])
    except RuntimeError:  # the job's own allocator keeps no statistics
        return 0


@functools.cache
def _own_stream(device: int) -> Any:
    """Asks CUDA for one stream. The first stream from torch makes a whole pool, which takes 70 MiB of an H100."""
    create = getattr(ctypes.CDLL(None), "cudaStreamCreateWithPriority", None) if sys.platform == "linux" else None
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        if create and create(ctypes.byref(handle), NON_BLOCKING, HIGH_PRIORITY) == 0:
            return torch.cuda.ExternalStream(handle.value or 0, device)
    return torch.cuda.Stream(device, priority=HIGH_PRIORITY)


class CudaClock:
    """Records pooled events on the training stream, and later reports the lag of each.

    The lag is how long after its recording an event finished. Its zero comes from an anchor: an event on an
    idle stream of our own, which finishes as soon as any event can.
    """

    def __init__(self, device: int) -> None:
        self.device = device
        self.stream = torch.cuda.current_stream(device)
        self._raw_stream = self.stream.cuda_stream
        self._idle_stream = _own_stream(device)
        # The base class, to skip Python wrappers that cost as much as the calls.
        base = torch._C._CudaEventBase
        self._record, self._finished, self._elapsed = base.record, base.query, base.elapsed_time
        self._current_raw_stream = torch._C._cuda_getCurrentRawStream
        self.capturing: Callable[[], bool] = torch._C._cuda_isCurrentStreamCapturing
        self._pool: list[Any] = []
        self._pending: deque[tuple[Stamp, Stamp | None, Receiver, Any]] = deque()
        self._anchor: Stamp | None = None
        self._time = DeviceTime()
        self._anchor_due = self._stream_since = 0.0

    def on_training_stream(self) -> bool:
        return bool(self._current_raw_stream(self.device) == self._raw_stream)

    def stamp(self, receiver: Receiver, subject: Any) -> float | None:
        """Returns the host time of the event. `receiver(subject, lag)` is called by a later `collect`."""
        if len(self._pending) >= MAX_PENDING or self.capturing():
            return None
        anchor, event = self._anchor, self._pool.pop() if self._pool else torch.cuda.Event(enable_timing=True)
        anchored = anchor is not None and perf_counter() - anchor.recorded < STALE
        stamp = self._send(event, self.stream, 0.0 if anchored else STAMP_PATIENCE)
        self._pending.append((stamp, anchor, receiver, subject))
        return stamp.recorded

    def _send(self, event: Any, stream: Any, patience: float) -> Stamp:
        """On Windows and WSL2 the driver holds an event back until the next call, so one query always follows."""
        self._record(event, stream)
        finished = self._finished(event)
        stamp = Stamp(event, perf_counter())
        while patience and not finished and perf_counter() - stamp.recorded < patience:
            finished = self._finished(event)
        if finished:
            stamp.latest = perf_counter()
        return stamp

    def collect(self) -> None:
        """Call on the training thread only: a query from another thread breaks a graph capture."""
        if self.capturing():
            return
        pending, time = self._pending, self._time
        # A stream's events finish in order, so if the newest has finished, all have.
        all_finished = (
            len(pending) > 1 and pending[0][0].recorded > self._stream_since and self._is_done(pending[-1][0])
        )
        while pending and (all_finished or self._is_done(pending[0][0])):
            stamp, anchor, receiver, subject = pending.popleft()
            stamp.latest = min(stamp.latest, perf_counter())
            time.use(anchor)
            lag, spare = time.place(stamp, 0.0 if time.base is None else self._elapsed(time.base, stamp.event) / 1e3)
            receiver(subject, lag)
            if spare is not None:
                self._pool.append(spare)

    def _is_done(self, stamp: Stamp) -> bool:
        asked = perf_counter()
        if stamp.latest < asked or self._finished(stamp.event):
            return True
        stamp.earliest = asked
        return False

    def forget_pending(self) -> None:
        """Drops old events when the job returns from another device, since rows must stay in the order of steps."""
        self._pending.clear()

    def awaits_any_before(self, moment: float) -> bool:
        return bool(self._pending) and self._pending[0][0].recorded < moment

    def begin_step(self, now: float) -> None:
        if not self.on_training_stream():
            self.stream = torch.cuda.current_stream(self.device)
            self._raw_stream, self._stream_since = self.stream.cuda_stream, perf_counter()
        if now >= self._anchor_due and not self.capturing():
            self._renew_anchor()

    def _renew_anchor(self) -> None:
        """An anchor counts only when it is seen to finish promptly."""
        event = torch.cuda.Event(enable_timing=True)
        for _ in range(1 if self._anchor_due else FIRST_ANCHOR_TRIES):
            before = perf_counter()
            stamp = self._send(event, self._idle_stream, ANCHOR_PATIENCE)
            if stamp.latest - before < ANCHOR_PATIENCE:
                self._anchor, self._anchor_due = stamp, stamp.recorded + ANCHOR_LIFE
                return
        self._anchor_due = perf_counter() + ANCHOR_RETRY
