"""Looks at batches and other nests of tensors, without keeping them or running the job's code."""

from __future__ import annotations

from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gpuflow.probes.core.objects import class_attribute, field, is_a

MAX_LEAVES = 5000
MAX_SHAPES, QUICK_SHAPES = 6, 4
MAX_NESTING = 4

# Inside this context, reading a tensor runs no code of its subclass or of a torch function mode.
unseen = torch._C.DisableTorchFunction
undispatched = torch._C._DisableTorchDispatch  # This does the same for dispatch modes, where reading calls an operator.
TENSOR = torch._C.TensorBase  # Calling its methods directly skips a subclass's overrides.
_PLAIN = (Tensor, torch.nn.Parameter)
_USUAL_DISPATCH = class_attribute(Tensor, "__torch_dispatch__")


def children(value: Any) -> Iterable[Any] | None:
    """Returns a container's items without running a subclass's code, or None for anything else."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    for container in (list, tuple, deque):
        if issubclass(kind, container):
            return container.__iter__(value)
    return children(field(value, "data")) if is_a(value, UserDict) else None


def leaves(value: Any, depth: int = MAX_NESTING) -> Iterator[Any]:
    inside = children(value) if depth else None
    if inside is None:
        yield value
    else:
        for child in inside:
            yield from leaves(child, depth - 1)


def is_plain_tensor(value: Any) -> bool:
    """Asking a subclass for its size would run its code."""
    return type(value) in _PLAIN and not value.is_nested and value.layout is torch.strided


def has_own_storage(value: Any) -> bool:
    """True for a tensor or a subclass that only adds Python methods. False for a wrapper or a lazy tensor."""
    if type(value) in _PLAIN:
        return True
    is_real = is_a(value, Tensor) and not is_a(value, torch.nn.parameter.UninitializedTensorMixin)
    return is_real and class_attribute(type(value), "__torch_dispatch__") is _USUAL_DISPATCH


def is_readable(value: Any) -> bool:
    """Tells whether this file's functions can safely read the value, inside `unseen`."""
    return has_own_storage(value) and not TENSOR.is_nested.__get__(value) and is_strided(value)


def is_strided(tensor: Any) -> bool:
    return TENSOR.layout.__get__(tensor) is torch.strided


def is_cuda(tensor: Any) -> bool:
    return bool(TENSOR.is_cuda.__get__(tensor))


def shape_of(tensor: Any) -> Any:
    return TENSOR.size(tensor)


def has_no_gaps(tensor: Any) -> bool:
    """Whether its elements fill one stretch of memory, in any order of its dimensions."""
    span = sum((size - 1) * stride for size, stride in zip(TENSOR.size(tensor), TENSOR.stride(tensor)))
    return bool(span < TENSOR.numel(tensor))


def size_of(tensor: Any) -> int:
    return int(TENSOR.numel(tensor) * TENSOR.element_size(tensor))


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in islice(leaves(value), MAX_LEAVES) if is_readable(leaf)]


def describe(tensors: list[Any]) -> list[str]:
    dtypes = (str(TENSOR.dtype.__get__(tensor)).removeprefix("torch.") for tensor in tensors[:MAX_SHAPES])
    return [f"{dtype}{list(shape_of(tensor))}" for dtype, tensor in zip(dtypes, tensors)]


def quick_shapes(batch: Any) -> list[Any]:
    """The shapes of the first few top-level tensors. Cheap enough for every batch."""
    kind, shapes = type(batch), []
    items = batch if kind is list else children(batch)
    if items is None:  # torch_geometric keeps a batch's tensors in a store
        items = children(field(field(batch, "_store"), "_mapping")) if kind is not Tensor else None
    for item in (batch,) if items is None else islice(items, QUICK_SHAPES):
        if type(item) is Tensor and not item.is_nested:
            shapes.append(item.shape)
        elif is_readable(item):
            shapes.append(shape_of(item))
    return shapes
