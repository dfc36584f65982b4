"""Saves what is known at an out-of-memory error, and at the crash that follows."""

from __future__ import annotations

import sys
import traceback
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from gpuflow.probes.core.endings import training_stack, write_crash
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.roots import is_user_file
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.stacks import stack_of
from gpuflow.probes.pytorch import tensors
from gpuflow.probes.pytorch.allocator import AllocatorProbe
from gpuflow.probes.pytorch.identity import Identity
from gpuflow.probes.pytorch.model import ModelProbe
from gpuflow.record.frames import is_own_file

OOM_BURST, OOM_INTERVAL = 8, 1.0  # a job that searches for its batch size fails many times on purpose
MAX_VARIABLES = 6


class PostMortem:
    def __init__(self, process: Process, model: ModelProbe, allocator: AllocatorProbe, identity: Identity) -> None:
        self.process, self._model, self._allocator, self._identity = process, model, allocator, identity
        self._ooms = 0
        self._last_oom = 0.0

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
        stack = training_stack(tracker) if tracker.marks.in_backward else stack_of(sys._getframe())
        writer.event(
            "oom",
            step=tracker.step,
            site=writer.stack_id([frame for frame in stack if not is_own_file(frame[0])], vital=True),
            requested=requested,
            limit=limit,
            total=torch.cuda.get_device_properties(device).total_memory,
            free=free,
            allocated=stats["allocated_bytes"]["all"]["current"],
            reserved=stats["reserved_bytes"]["all"]["current"],
            grad_enabled=torch.is_grad_enabled(),
            evaluating=(self._model.in_eval_mode and not self._model.trains_in_eval_mode and not tracker.backward)
            or (tracker.in_evaluation and tracker.training_steps > 0)
            or (tracker.expects_inference and not (torch.is_grad_enabled() or tracker.backward)),
            held_at_step_end=self._allocator.held_at_step_end,
            batch=[str(list(shape)) for shape in loader.shapes] if loader else [],
            batch_elements=loader.elements if loader else None,
            largest_batch=[str(list(shape)) for shape in loader.largest[1]] if loader else [],
            largest_elements=(loader.largest[0] or None) if loader else None,
            holders=self._allocator.holders(device) or [],
        )
        writer.flush()

    def crashed(self, error: BaseException) -> None:
        self.process.start_recording()
        write_crash(self.process.recorder.writer, error, (self._ooms and self._tensors_at(error)) or {})

    @guarded("out-of-memory")
    def _tensors_at(self, error: BaseException) -> dict[str, Any]:
        """Only now is it safe to read the frames' variables: doing so earlier could keep tensors alive."""
        frames = list(traceback.walk_tb(error.__traceback__))
        calls = [frame.f_locals for frame, _ in frames if frame.f_code.co_name == "_call_impl"]
        inputs = tensors.tensors_in((calls[0].get("args"), calls[0].get("kwargs"))) if calls else []
        return {
            "variables": self._variables(frames),
            "inputs": tensors.describe(inputs),
            "input_elements": sum(tensor.numel() for tensor in inputs),
        }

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
                    site = self.process.recorder.writer.stack_id([(code.co_filename, line, code.co_name)], vital=True)
                    graph = any(tensor.grad_fn is not None for tensor in held)
                    found.append({"name": name, "bytes": size, "tensors": len(held), "site": site, "with_graph": graph})
        return sorted(found, key=lambda variable: -variable["bytes"])[:MAX_VARIABLES]
