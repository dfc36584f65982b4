"""Asks when the device reached a point in the stream, without ever waiting for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

MAX_PENDING = 8192
ANCHOR_LIFE = 0.5  # seconds: elapsed times are float32, and the two clocks drift
ANCHOR_PATIENCE = 200e-6  # an idle stream answers within this, so a later answer is no exact zero
LATE_ANCHOR_PATIENCE = 5e-3  # a GPU that is shared gives each process a turn within this
FIRST_ANCHOR_TRIES, ANCHOR_RETRY = 5, 0.1

Receiver = Callable[[Any, float], None]
Anchor = tuple[Any, float]  # a finished event, and the host time at which it finished


def active_devices() -> list[int]:
    """The CUDA devices that hold this process's tensors, the fullest first. It starts no CUDA and makes no context."""
    if not torch.cuda.is_initialized():
        return []
    in_use = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
    held = {index: torch._C._cuda_memoryStats(index)["allocated_bytes"]["all"]["current"] for index in in_use}
    return sorted(filter(held.__getitem__, held), key=held.__getitem__, reverse=True)


class CudaClock:
    """Records pooled events on the training stream, and later reports the lag of each.

    The lag is how long after its recording an event finished. Its zero comes from an anchor: an event on an
    idle stream of our own, which finishes as soon as any event can.
    """

    def __init__(self, device: int) -> None:
        self.device = device
        self.stream = torch.cuda.current_stream(device)
        self._raw_stream = self.stream.cuda_stream
        self._idle_stream = torch.cuda.Stream(device, priority=-1)
        # The base class, to skip Python wrappers that cost as much as the calls.
        base = torch._C._CudaEventBase
        self._record, self._finished, self._elapsed = base.record, base.query, base.elapsed_time
        self._current_raw_stream = torch._C._cuda_getCurrentRawStream
        self.capturing: Callable[[], bool] = torch._C._cuda_isCurrentStreamCapturing
        self._pool: list[Any] = []
        self._pending: deque[tuple[Any, Anchor, float, Receiver, Any]] = deque()
        self._anchor: Anchor | None = None
        self._anchor_due = self._stream_since = 0.0

    def on_training_stream(self) -> bool:
        return bool(self._current_raw_stream(self.device) == self._raw_stream)

    def stamp(self, receiver: Receiver, subject: Any) -> float | None:
        """Returns the host time of the event. `receiver(subject, lag)` is called by a later `collect`."""
        if self._anchor is None or len(self._pending) >= MAX_PENDING or self.capturing():
            return None
        event = self._pool.pop() if self._pool else torch.cuda.Event(enable_timing=True)
        self._record(event, self.stream)
        now = perf_counter()
        self._pending.append((event, self._anchor, now, receiver, subject))
        return now

    def collect(self) -> None:
        """Call on the training thread only: a query from another thread breaks a graph capture."""
        if self.capturing():
            return
        pending = self._pending
        # A stream's events finish in order, so the newest answers for all.
        all_finished = len(pending) > 1 and pending[0][2] > self._stream_since and self._finished(pending[-1][0])
        while pending and (all_finished or self._finished(pending[0][0])):
            event, (anchor, anchor_time), recorded, receiver, subject = pending.popleft()
            receiver(subject, max(0.0, anchor_time + self._elapsed(anchor, event) / 1e3 - recorded))
            self._pool.append(event)

    def forget_pending(self) -> None:
        """After a time on another device: the record's rows must stay in the order of their steps."""
        self._pending.clear()

    def awaits_any_before(self, moment: float) -> bool:
        return bool(self._pending) and self._pending[0][2] < moment

    def begin_step(self, now: float) -> None:
        if not self.on_training_stream():
            self.stream = torch.cuda.current_stream(self.device)
            self._raw_stream, self._stream_since = self.stream.cuda_stream, perf_counter()
        if now >= self._anchor_due and not self.capturing():
            self._renew_anchor()

    def _renew_anchor(self) -> None:
        """An anchor counts only when it is seen to finish promptly. Until one does, the old one serves."""
        event = torch.cuda.Event(enable_timing=True)
        for _ in range(1 if self._anchor else FIRST_ANCHOR_TRIES):
            before = perf_counter()
            self._record(event, self._idle_stream)
            recorded = perf_counter()
            while not (finished := self._finished(event)) and perf_counter() - before < ANCHOR_PATIENCE:
                pass
            if finished and perf_counter() - before < ANCHOR_PATIENCE:
                self._anchor, self._anchor_due = (event, recorded), recorded + ANCHOR_LIFE
                return
        if self._anchor is None:
            # A GPU shared with another process may never answer promptly. A late anchor only understates lags.
            self._anchor = (event, recorded) if self._finishes_soon(event) else None
        self._anchor_due = recorded + (ANCHOR_RETRY if self._anchor else 0)

    def _finishes_soon(self, event: Any) -> bool:
        deadline = perf_counter() + LATE_ANCHOR_PATIENCE
        while perf_counter() < deadline:
            if self._finished(event):
                return True
        return False
