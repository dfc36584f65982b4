"""Saves what is known at an out-of-memory error, a crash or a hang. The job's exception passes untouched."""

from __future__ import annotations

import sys
import traceback
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from gpuflow.probes.core.process import Process
from gpuflow.probes.core.roots import is_user_file
from gpuflow.probes.core.safety import guarded, message_of
from gpuflow.probes.core.stacks import stack_of
from gpuflow.probes.pytorch import tensors
from gpuflow.probes.pytorch.allocator import AllocatorProbe
from gpuflow.probes.pytorch.identity import Identity
from gpuflow.probes.pytorch.model import ModelProbe
from gpuflow.record.frames import is_own_file
from gpuflow.record.masking import mask_text

OOM_BURST, OOM_INTERVAL = 8, 1.0  # a job that searches for its batch size fails many times on purpose
MAX_VARIABLES = 6
LONGEST_MESSAGE = 2000  # from its end, where a worker's error is
SHORTEST_HANG, HANG_FACTOR = 10.0, 5
STEPS_BEFORE_A_HANG = 2  # until then, no step's length is known to compare with


class PostMortem:
    def __init__(self, process: Process, model: ModelProbe, allocator: AllocatorProbe, identity: Identity) -> None:
        self.process, self._model, self._allocator, self._identity = process, model, allocator, identity
        self._ooms = 0
        self._last_oom = 0.0
        self._hang_due = (-1, 0.0)
        self._old_error = id(getattr(sys, "last_value", None))

    @guarded("out-of-memory")
    def install(self) -> None:
        if torch.backends.cuda.is_built():
            torch.cuda._lazy_call(self._attach)  # now would start CUDA, and forked children could not use it
            torch.cuda._lazy_call(self._allocator.cuda_started)

    @guarded("out-of-memory")
    def _attach(self) -> None:
        """An observer cannot be detached, so it outlives a session and has to check."""
        torch._C._cuda_attach_out_of_memory_observer(self._out_of_memory)

    @guarded("out-of-memory")
    def _out_of_memory(self, device: int, requested: int, limit: int, free: int) -> None:
        process, tracker = self.process, self.process.tracker
        self._ooms += 1
        if process.dormant or (self._ooms > OOM_BURST and perf_counter() - self._last_oom < OOM_INTERVAL):
            return
        self._last_oom = perf_counter()
        tracker.catch_up()
        process.start_recording()
        self._identity.describe_device(device)
        writer, loader = process.recorder.writer, tracker.last_loader
        self._model.write(writer)
        stats = torch._C._cuda_memoryStats(device)
        stack = self._training_stack() if tracker.marks.in_backward else stack_of(sys._getframe())
        writer.event(
            "oom",
            step=tracker.step,
            site=writer.stack_id([frame for frame in stack if not is_own_file(frame[0])]),
            requested=requested,
            limit=limit,
            total=torch.cuda.get_device_properties(device).total_memory,
            free=free,
            allocated=stats["allocated_bytes"]["all"]["current"],
            reserved=stats["reserved_bytes"]["all"]["current"],
            grad_enabled=torch.is_grad_enabled(),
            evaluating=(self._model.in_eval_mode and not self._model.trains_in_eval_mode and not tracker.backward)
            or (tracker.evaluating is not None and tracker.training_steps > 0),
            held_at_step_end=self._allocator.held_at_step_end,
            batch=[str(list(shape)) for shape in loader.shapes] if loader else [],
            batch_elements=loader.elements if loader else None,
            largest_batch=[str(list(shape)) for shape in loader.largest[1]] if loader else [],
            largest_elements=(loader.largest[0] or None) if loader else None,
            holders=self._allocator.holders(device) or [],
        )
        writer.flush()

    def _training_stack(self) -> list[Any]:
        return stack_of(sys._current_frames().get(self.process.tracker.thread or get_ident()))

    def uncaught_error(self) -> BaseException | None:
        error = getattr(sys, "last_value", None)
        return error if id(error) != self._old_error else None

    @guarded("crash")
    def crashed(self, error: BaseException) -> None:
        """Only now is it safe to read the frames' variables: doing so earlier could keep tensors alive."""
        self.process.start_recording()
        writer = self.process.recorder.writer
        frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in reversed(frames)]
        fields: dict[str, Any] = {}
        if self._ooms:
            calls = [frame.f_locals for frame, _ in frames if frame.f_code.co_name == "_call_impl"]
            inputs = tensors.tensors_in((calls[0].get("args"), calls[0].get("kwargs"))) if calls else []
            fields = {
                "variables": self._variables(frames),
                "inputs": tensors.describe(inputs),
                "input_elements": sum(tensor.numel() for tensor in inputs),
            }
        site = writer.stack_id([frame for frame in stack if not is_own_file(frame[0])])
        message = mask_text(message_of(error)[-10 * LONGEST_MESSAGE :])[-LONGEST_MESSAGE:]
        writer.event("crash", type=type(error).__name__, message=message, site=site, **fields)

    def _variables(self, frames: list[tuple[FrameType, int]]) -> list[dict[str, Any]]:
        """The user's variables that hold GPU tensors, largest first. A tensor counts for the outermost of them."""
        seen: set[int] = set()
        found: list[dict[str, Any]] = []
        for frame, line in frames:
            code = frame.f_code
            for name, value in list(frame.f_locals.items()) if is_user_file(code.co_filename) else ():
                held = [tensor for tensor in tensors.tensors_in(value) if tensor.is_cuda]
                sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in held}
                if size := sum(sizes[address] for address in sizes.keys() - seen):
                    seen |= sizes.keys()
                    site = self.process.recorder.writer.stack_id([(code.co_filename, line, code.co_name)])
                    graph = any(tensor.grad_fn is not None for tensor in held)
                    found.append({"name": name, "bytes": size, "tensors": len(held), "site": site, "with_graph": graph})
        return sorted(found, key=lambda variable: -variable["bytes"])[:MAX_VARIABLES]

    @guarded("hang")
    def check_progress(self) -> None:
        """Called from the writing thread, which still runs when the training thread is stuck."""
        tracker = self.process.tracker
        waited = perf_counter() - tracker.step_start
        if self._hang_due[0] != tracker.step:
            self._hang_due = tracker.step, max(SHORTEST_HANG, HANG_FACTOR * tracker.longest_step)
        if tracker.step < STEPS_BEFORE_A_HANG or waited < self._hang_due[1]:
            return
        first = self._hang_due[1] <= max(SHORTEST_HANG, HANG_FACTOR * tracker.longest_step)
        self._hang_due = tracker.step, 2 * waited
        writer = self.process.recorder.writer
        site = writer.stack_id(self._training_stack())
        writer.event("stall", step=tracker.training_steps, backwards=tracker.backwards_ended, seconds=waited, site=site)
        writer.flush()
        if first and self.process.distributed:
            self.process.recorder.tell_launcher("stall")
