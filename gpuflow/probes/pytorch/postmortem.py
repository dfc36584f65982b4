"""Saves what is known at an out-of-memory error, and at the crash that follows."""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from gpuflow.probes.core.endings import training_stack, write_crash
from gpuflow.probes.core.objects import field, is_a
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.reach import Reached, reach
from gpuflow.probes.core.roots import is_user_file
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.stacks import stack_of
from gpuflow.probes.origins.liveness import Standing, trains_at
from gpuflow.probes.pytorch import tensors
from gpuflow.probes.pytorch.allocator import AllocatorProbe
from gpuflow.probes.pytorch.identity import IdentityWriter
from gpuflow.probes.pytorch.model import ModelProbe, local_bytes, parameters_of
from gpuflow.probes.pytorch.tensors import TENSOR
from gpuflow.record.frames import is_own_file
from gpuflow.record.unpatched import os, perf_counter
from gpuflow.record.writer import Writer

MAX_VARIABLES, MOST_OBJECTS = 6, 20_000
OF_THE_WEIGHTS = 0.8  # A variable copies the weights if this share of its bytes has their shapes.
OOM_BURST, OOM_INTERVAL = 8, 1.0  # a job that searches for its batch size fails many times on purpose


class _Variable(NamedTuple):
    name: str
    frame: tuple[str, int, str]
    held: list[Any]
    in_use: bool
    from_before: bool  # True for a container that was made before the current loop.
    lasting: dict[int, str]  # the paths of the tensors that no step makes, by their ids


def describe(writer: Writer, frames: list[tuple[FrameType, int]], of_model: list[Any]) -> list[dict[str, Any]]:
    """Lists variables by size, without the model's own tensors. Shared memory counts for a variable still in use."""
    seen, shapes = set(map(_address, filter(_is_on_gpu, of_model))), set(map(tensors.shape_of, of_model))
    variables = [one for frame, line in frames if is_user_file(frame.f_code.co_filename) for one in _of(frame, line)]
    passed_on = [one for frame, _ in frames if not is_user_file(frame.f_code.co_filename) for one in _held(frame)]
    in_use, visible = set(map(_address, passed_on)), Counter[int]()
    for tensor in {id(one): one for variable in variables for one in variable.held}.values():
        visible[_address(tensor)] += tensors.size_of(tensor)
    found = []
    for variable in sorted(variables, key=lambda variable: not variable.in_use):
        own = {_address(tensor): tensor for tensor in variable.held if _address(tensor) not in seen}
        sizes = {address: TENSOR.untyped_storage(tensor).nbytes() for address, tensor in own.items()}
        if size := sum(sizes.values()):
            seen |= own.keys()
            like_weights = sum(sizes[address] for address, one in own.items() if tensors.shape_of(one) in shapes)
            is_container = len(own) > 1 and variable.from_before and in_use.isdisjoint(own)
            are_weights, largest = like_weights >= OF_THE_WEIGHTS * size, own[max(sizes, key=sizes.__getitem__)]
            found.append(
                {
                    "name": variable.name,
                    "bytes": size,
                    "tensors": len(own),
                    "site": writer.stack_id([variable.frame], vital=True),
                    "with_graph": any(TENSOR.grad_fn.__get__(tensor) is not None for tensor in own.values()),
                    "visible": sum(min(sizes[address], visible[address]) for address in own),
                    "unused": not variable.in_use and in_use.isdisjoint(own),
                    "copies_weights": is_container and are_weights,
                    "lasting": None if are_weights else variable.lasting.get(id(largest)),
                }
            )
    return sorted(found, key=lambda variable: -variable["bytes"])[:MAX_VARIABLES]


def _of(frame: FrameType, line: int) -> list[_Variable]:
    code, found = frame.f_code, []
    standing = Standing(code.co_filename, line)
    for name, value in list(frame.f_locals.items()):
        if not is_a(value, FunctionType, MethodType) and (reached := _on_gpu(name, value)):
            made, held = standing.binding_of(name), [one.value for one in reached]
            # What was passed in belongs to the caller, and a notebook's other cells cannot be read from here.
            in_use = made is None or name in code.co_varnames[: code.co_argcount] or standing.reads_again(name)
            is_older = made is not None and made < standing.ahead
            lasts = (one for one in reached if (is_older and standing.loops) or one.path.startswith("self."))
            lasting = {id(one.value): one.path for one in lasts if TENSOR.grad_fn.__get__(one.value) is None}
            place = code.co_filename, made or line, code.co_name
            found.append(_Variable(name, place, held, in_use, is_older and not _is_a_model(value), lasting))
    return found


def _is_a_model(value: Any) -> bool:
    """Only a plain container can be a loaded checkpoint. A teacher or an optimizer has the weights' shapes too."""
    return not is_a(value, dict, list, tuple)


def _held(frame: FrameType) -> list[Any]:
    """Returns the GPU tensors that a library's function holds in its local variables."""
    return [one for value in list(frame.f_locals.values()) for one in tensors.tensors_in(value) if _is_on_gpu(one)]


def _on_gpu(name: str, value: Any) -> list[Reached]:
    found = reach({name: value}, lambda one: is_a(one, torch.Tensor), MOST_OBJECTS, MOST_OBJECTS).found
    return [one for one in found if _is_on_gpu(one.value) and not one.path.startswith("sys.modules")]


def _is_on_gpu(value: Any) -> bool:
    return tensors.is_readable(value) and tensors.is_cuda(value)


def _address(tensor: Any) -> int:
    return int(TENSOR.untyped_storage(tensor).data_ptr())


class PostMortem:
    def __init__(
        self, process: SharedState, model: ModelProbe, allocator: AllocatorProbe, identity: IdentityWriter
    ) -> None:
        self.process, self._model, self._allocator, self._identity = process, model, allocator, identity
        self._ooms = 0
        self._last_oom = 0.0

    @guarded("out-of-memory")
    def install(self) -> None:
        if torch.backends.cuda.is_built():
            torch.cuda._lazy_call(self._attach)  # Attaching now would start CUDA, and break it for forked children.
            torch.cuda._lazy_call(self._allocator.cuda_started)

    @guarded("out-of-memory")
    def _attach(self) -> None:
        """Torch cannot detach an observer, so the observer itself checks whether recording has ended."""
        torch._C._cuda_attach_out_of_memory_observer(self._out_of_memory)

    @guarded("out-of-memory")
    def _out_of_memory(self, device: int, requested: int, limit: int, free: int) -> None:
        process, tracker = self.process, self.process.tracker
        if self._allocator.probing:
            return
        self._ooms += 1
        if process.dormant or (self._ooms > OOM_BURST and perf_counter() - self._last_oom < OOM_INTERVAL):
            return
        self._last_oom = perf_counter()
        tracker.stay_alert()
        process.start_recording()
        self._identity.describe_device(device)
        writer, cutter, loader = process.recorder.writer, tracker.cutter, tracker.cutter.last_loader
        self._model.read_precision()
        self._model.write(writer)
        stats = torch._C._cuda_memoryStats(device)
        stack = training_stack(tracker) if tracker.in_backward else stack_of(sys._getframe())
        trains = trains_at(stack)
        # A model may have been left in eval(), so its mode counts only where nothing shows that this line trains.
        trains = True if trains is None and loader and loader.fetches_per_step and torch.is_grad_enabled() else trains
        evaluating = (
            (self._model.in_eval_mode and not self._model.trains_in_eval_mode and not cutter.step.backward)
            or (cutter.in_evaluation and cutter.training_steps > 0)
            or (cutter.evaluation.expected and not (torch.is_grad_enabled() or cutter.step.backward))
        )
        settings = " ".join(os.environ.get(name, "") for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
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
            evaluating=evaluating and not (trains and torch.is_grad_enabled()),
            trains=trains,
            in_eval_mode=self._model.in_eval_mode,
            passes=cutter.backwards_ended,
            footprint=self._footprint(),
            expandable="expandable_segments:True" in settings if sys.platform == "linux" else None,
            held_at_step_end=self._allocator.held_at_step_end,
            batch=[str(list(shape)) for shape in loader.shapes] if loader else [],
            batch_elements=loader.elements if loader else None,
            largest_batch=[str(list(shape)) for shape in loader.largest[1]] if loader else [],
            largest_elements=(loader.largest[0] or None) if loader else None,
            holders=self._allocator.holders(device) or [],
        )
        writer.flush()

    def _footprint(self) -> dict[str, int]:
        with tensors.unseen():
            return {name: sum(map(local_bytes, held)) for name, held in self._model.footprint().items()}

    def crashed(self, error: BaseException) -> None:
        self.process.start_recording()
        write_crash(self.process.recorder.writer, error, (self._ooms and self._tensors_at(error)) or {})

    @guarded("out-of-memory")
    def _tensors_at(self, error: BaseException) -> dict[str, Any]:
        """Only now is it safe to read the frames' variables: doing so earlier could keep tensors alive."""
        frames = list(traceback.walk_tb(error.__traceback__))
        calls = [frame.f_locals for frame, _ in frames if frame.f_code.co_name == "_call_impl"]
        with tensors.unseen():
            for call in calls[:1]:
                self._model.note_running(call["self"])
            inputs = tensors.tensors_in((calls[0].get("args"), calls[0].get("kwargs"))) if calls else []
            of_model = [one for held in self._model.footprint().values() for one in held if tensors.is_readable(one)]
            return {
                "variables": describe(self.process.recorder.writer, frames, of_model),
                "inputs": tensors.describe(inputs),
                "input_elements": sum(map(tensors.TENSOR.numel, inputs)),
                "footprint": self._footprint(),
                "needless_graph": bool(calls) and _is_needless(calls[0]["self"], inputs, frames),
            }


def _is_needless(module: Any, inputs: list[Any], frames: list[tuple[FrameType, int]]) -> bool:
    """Tells whether a module keeps activations needlessly: nothing trains it, and its input needs no gradient."""
    held = (value for frame, _ in frames for value in list(frame.f_locals.values()))
    optimizers = (one for one in held if is_a(one, torch.optim.Optimizer))
    trained = {id(one) for optimizer in optimizers for one in tensors.leaves(field(optimizer, "param_groups"))}
    own, needs_grad = parameters_of(module), tensors.TENSOR.requires_grad.__get__
    is_untrained = bool(trained) and trained.isdisjoint(map(id, own)) and field(module, "training") is False
    return is_untrained and any(map(needs_grad, own)) and not any(map(needs_grad, inputs))
