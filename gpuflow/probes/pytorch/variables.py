"""The user's variables that hold GPU memory when the job dies of the lack of it."""

from __future__ import annotations

from collections import Counter
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from gpuflow.probes.core.objects import is_a
from gpuflow.probes.core.reach import reach
from gpuflow.probes.core.roots import is_user_file
from gpuflow.probes.origins.liveness import Standing
from gpuflow.probes.pytorch import tensors
from gpuflow.probes.pytorch.tensors import TENSOR
from gpuflow.record.writer import Writer

MAX_VARIABLES, MOST_OBJECTS = 6, 20_000
OF_THE_WEIGHTS = 0.8  # of a variable's bytes, in tensors that have the shapes of the model's


class _Variable(NamedTuple):
    name: str
    frame: tuple[str, int, str]
    held: list[Any]
    in_use: bool
    from_before: bool  # the loop that the job is in


def describe(writer: Writer, frames: list[tuple[FrameType, int]], of_model: list[Any]) -> list[dict[str, Any]]:
    """Largest first, without the model's own tensors. Memory that several hold counts for one that is still in use."""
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
            found.append(
                {
                    "name": variable.name,
                    "bytes": size,
                    "tensors": len(own),
                    "site": writer.stack_id([variable.frame], vital=True),
                    "with_graph": any(TENSOR.grad_fn.__get__(tensor) is not None for tensor in own.values()),
                    "visible": sum(min(sizes[address], visible[address]) for address in own),
                    "unused": not variable.in_use and in_use.isdisjoint(own),
                    "copies_weights": is_container and like_weights >= OF_THE_WEIGHTS * size,
                }
            )
    return sorted(found, key=lambda variable: -variable["bytes"])[:MAX_VARIABLES]


def _of(frame: FrameType, line: int) -> list[_Variable]:
    code, found = frame.f_code, []
    standing = Standing(code.co_filename, line)
    for name, value in list(frame.f_locals.items()):
        if not is_a(value, FunctionType, MethodType) and (held := _on_gpu(value)):
            made = standing.binding_of(name)
            # What was passed in belongs to the caller, and a notebook's other cells cannot be read from here.
            in_use = made is None or name in code.co_varnames[: code.co_argcount] or standing.reads_again(name)
            from_before = made is not None and made < standing.ahead and not _is_a_model(value)
            found.append(_Variable(name, (code.co_filename, made or line, code.co_name), held, in_use, from_before))
    return found


def _is_a_model(value: Any) -> bool:
    """A teacher or a moving average has the shapes of the weights too, and so has an optimizer's state."""
    return not is_a(value, dict, list, tuple)


def _held(frame: FrameType) -> list[Any]:
    """What a library's function was given."""
    return [one for value in list(frame.f_locals.values()) for one in tensors.tensors_in(value) if _is_on_gpu(one)]


def _on_gpu(value: Any) -> list[Any]:
    found = reach({"": value}, lambda one: is_a(one, torch.Tensor), MOST_OBJECTS, MOST_OBJECTS).found
    return [one.value for one in found if _is_on_gpu(one.value) and not one.path.startswith("sys.modules")]


def _is_on_gpu(value: Any) -> bool:
    return tensors.is_readable(value) and tensors.is_cuda(value)


def _address(tensor: Any) -> int:
    return int(TENSOR.untyped_storage(tensor).data_ptr())
