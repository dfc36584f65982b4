"""Reads torch's CUDA allocator, and watches it for a leak. It never resets the job's peak counters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from gpuflow import units
from gpuflow.growth import Growth, GrowthWatch
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.roots import is_user_file
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.splicing import whole
from gpuflow.record import environment
from gpuflow.record.frames import RELAY, RawFrame
from gpuflow.record.schema import MEMORY, STEPS_THAT_ALLOCATE_STATE, Phase
from gpuflow.record.unpatched import perf_counter

INTERVAL = 0.25
TRACE_AFTER = 8 * units.MIB  # Allocations are traced after this much steady growth.
TRACE_READINGS, MAX_TRACES = 6, 4
WARN_AFTER = 0.1  # Warn once the growth has taken this share of the memory that was free when it began.
MAX_HOLDERS, HOLDER_FRAMES = 8, 3
TRACE_AGAIN_AT = 4  # Trace again once the growth is this many times larger.
_NO_CACHE = (
    "torch's caching allocator is not in use, so there are no figures for tensors' memory. If "
    "PYTORCH_NO_CUDA_MEMORY_CACHING is set, unset it: it makes every allocation and release wait for the GPU."
)


class AllocatorProbe:
    def __init__(self, process: SharedState) -> None:
        self.process = process
        self.on_read: Callable[[int], None] = lambda device: None
        self._watching_history = False
        self.probing = False  # True during a trial's own extra pass, whose errors are not the job's.
        self.reset()

    def reset(self) -> None:
        self.device: int | None = None
        self.due = 0.0
        self.held_at_step_end: int | None = None
        self._watch = GrowthWatch()
        self._allocations = 0
        self._always_trace = bool(self.process.settings.get(environment.MEMORY_TRACE))
        self._tracing = self._warned = False
        self._trace_left = self._traces = 0
        self._trace_above = float(TRACE_AFTER)
        self._top_holder: RawFrame | None = None

    def follow(self, device: int | None) -> None:
        """The device is None if the job uses a GPU without torch's caching allocator."""
        self.device = device
        if device is None:
            self.process.recorder.writer.event("notice", text=_NO_CACHE)

    @guarded("allocation stack")
    def cuda_started(self) -> None:
        if self._always_trace:
            self._start_trace()

    @guarded("memory")
    def read(self, phase: int) -> int | None:
        """Records the allocator as this phase ends, and returns the bytes in live tensors."""
        if self.device is None:
            return None
        tracker, stats = self.process.tracker, torch._C._cuda_memoryStats(self.device)
        allocated, count = stats["allocated_bytes"]["all"], stats["allocation"]["all"]["allocated"]
        allocations, self._allocations = max(0, count - self._allocations), count
        evaluating = tracker.cutter.in_evaluation
        reserved = stats["reserved_bytes"]["all"]["current"]
        self.process.recorder.writer.row(
            MEMORY, perf_counter(), tracker.step, allocated["current"], reserved, allocated["peak"], allocations, phase,
            evaluating,
        )  # fmt: skip
        self.on_read(self.device)
        return int(allocated["current"])

    @guarded("leak")
    def step_ended(self, now: float) -> None:
        self.due = now + INTERVAL * self.process.recorder.stride
        self.held_at_step_end = held = self.read(Phase.END)
        if held is None or self.process.tracker.step < STEPS_THAT_ALLOCATE_STATE:
            return
        self._watch.add(self.process.tracker.step, held)
        if self._trace_left:
            self._trace_left -= 1
            if not self._trace_left:
                self._finish_trace()
        if growth := self._watch.growth():
            self._respond(growth)

    def _respond(self, growth: Growth) -> None:
        if growth.grown >= self._trace_above and not self._trace_left and self._traces < MAX_TRACES:
            self._traces, self._trace_left, self._trace_above = (
                self._traces + 1,
                TRACE_READINGS,
                growth.grown * TRACE_AGAIN_AT,
            )
            self._start_trace()
        if self._warned or growth.grown < TRACE_AFTER:
            return
        free = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        room = max(0, free - torch.cuda.max_memory_allocated(self.device))
        if growth.grown >= WARN_AFTER * (room + growth.grown):
            self._warned = True
            self._write_holders()
            line = f" Allocated at {self._top_holder[0]}:{self._top_holder[1]}." if self._top_holder else ""
            text = (
                f"GPU memory grows by {units.size(growth.slope)} a step, and will run out in about "
                f"{room / growth.slope:,.0f} steps if that goes on.{line}"
            )
            self.process.recorder.tell_launcher("warning", text=text)

    @guarded("allocation stack")
    def _start_trace(self) -> None:
        """Records stacks for live blocks only, to bound the cost. A trace that the job started is left alone."""
        job_traces = getattr(torch._C, "_cuda_isHistoryEnabled", bool)() and not self._tracing
        if not job_traces and not self._tracing:
            self._yield_to_the_jobs_trace()
            torch.cuda.memory._record_memory_history("state", context="state", stacks="python", max_entries=1)
            self._tracing = True

    def _yield_to_the_jobs_trace(self) -> None:
        if self._watching_history:
            return
        self._watching_history = True

        probe = self

        def recording() -> Any:
            probe._tracing = False
            return whole()

        self.process.patches.splice("memory history", recording)

    @guarded("allocation stack")
    def _finish_trace(self) -> None:
        self._write_holders()
        if self._tracing and not self._always_trace:
            torch.cuda.memory._record_memory_history(None)
            self._tracing = False

    def _write_holders(self) -> None:
        if self.device is not None and (holders := self.holders(self.device)):
            self.process.recorder.writer.event("holders", holders=holders)

    @guarded("allocation stack")
    def finish(self) -> None:
        if self._tracing:
            self._always_trace = False
            self._finish_trace()

    @guarded("allocation stack")
    def holders(self, device: int) -> list[dict[str, Any]]:
        """Groups the live blocks that were made while tracing by the line that allocated them."""
        sizes: Counter[tuple[RawFrame, ...]] = Counter()
        blocks: Counter[tuple[RawFrame, ...]] = Counter()
        for segment in torch.cuda.memory_snapshot():
            for block in segment["blocks"] if segment["device"] == device else ():
                frames = [(frame["filename"], frame["line"], frame["name"]) for frame in block.get("frames", ())]
                frames = [frame for frame in frames if frame[2] != RELAY]
                if block["state"] == "active_allocated" and frames:
                    site = tuple([frame for frame in frames if is_user_file(frame[0])][:HOLDER_FRAMES] or frames[:1])
                    sizes[site] += block["size"]
                    blocks[site] += 1
        top = sizes.most_common(MAX_HOLDERS)
        if top:
            self._top_holder = top[0][0][0]
        writer = self.process.recorder.writer
        return [
            {"site": writer.stack_id(site, vital=True), "bytes": size, "blocks": blocks[site]} for site, size in top
        ]
