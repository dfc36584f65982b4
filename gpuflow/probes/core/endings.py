"""Records a crash, or a hang. The job's exception passes untouched."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from gpuflow.probes.core.safety import guarded, message_of
from gpuflow.probes.core.stacks import stack_of
from gpuflow.probes.core.steps import StepTracker
from gpuflow.record.frames import RawFrame, is_own_file
from gpuflow.record.masking import Masked, mask_text
from gpuflow.record.unpatched import get_ident, perf_counter
from gpuflow.record.writer import Writer

MESSAGE_END = 2000  # characters from each end: a worker's error is at the last, and any other at the first
LONGEST_MASKED = 100_000
SHORTEST_HANG, HANG_FACTOR = 10.0, 2  # the second is times the second longest step, as the longest may never recur
STEPS_BEFORE_A_HANG = 2  # until then, no step's length is known to compare with


def last_uncaught_error() -> BaseException | None:
    return getattr(sys, "last_value", None)


def training_stack(tracker: StepTracker) -> list[RawFrame]:
    return stack_of(sys._current_frames().get(tracker.thread or get_ident()))


@guarded("crash")
def write_crash(writer: Writer, error: BaseException, fields: dict[str, Any]) -> None:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    site = writer.stack_id([frame for frame in stack if not is_own_file(frame[0])], vital=True)
    message = _ends(mask_text(_ends(message_of(error), LONGEST_MASKED)), MESSAGE_END)
    writer.event("crash", type=type(error).__name__, message=Masked(message), site=site, **fields)


def _ends(text: str, length: int) -> str:
    return text if len(text) <= 2 * length else f"{text[:length]}\n...\n{text[-length:]}"


class HangWatch:
    def __init__(self, tracker: StepTracker) -> None:
        self._tracker, self._told = tracker, (-1, 0.0)  # the step, and how long it had lasted

    @guarded("hang")
    def check(self, distributed: bool) -> None:
        """Called from the writing thread, which still runs when the training thread is stuck."""
        tracker, first = self._tracker, self._told[0] != self._tracker.step
        waited = perf_counter() - tracker.cutter.step.start
        due = max(SHORTEST_HANG, HANG_FACTOR * tracker.longest_steps[0]) if first else 2 * self._told[1]
        if tracker.step < STEPS_BEFORE_A_HANG or waited < due:
            return
        self._told, writer = (tracker.step, waited), tracker.recorder.writer
        site = writer.stack_id(training_stack(tracker), vital=True)
        cutter = tracker.cutter
        writer.event("stall", step=cutter.training_steps, backwards=cutter.backwards_ended, seconds=waited, site=site)
        writer.flush()
        if first and distributed:
            tracker.recorder.tell_launcher("stall")
