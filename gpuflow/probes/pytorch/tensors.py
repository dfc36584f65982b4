"""Looks at batches and other nests of tensors, without keeping them or running the job's code."""

from __future__ import annotations

from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gpuflow.probes.core.objects import field, is_a

MAX_LEAVES = 5000
MAX_SHAPES, QUICK_SHAPES = 6, 4
MAX_NESTING = 4

# Inside this context, neither a tensor's subclass nor a torch function mode hears that the tensor is looked at.
unseen = torch._C.DisableTorchFunction


def children(value: Any) -> Iterable[Any] | None:
    """What it stores, whatever a subclass would make of that."""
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
    return type(value) in (Tensor, torch.nn.Parameter) and not value.is_nested and value.layout is torch.strided


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in islice(leaves(value), MAX_LEAVES) if is_plain_tensor(leaf)]


def size_of(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def describe(tensors: list[Any]) -> list[str]:
    return [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors[:MAX_SHAPES]]


def quick_shapes(batch: Any) -> list[Any]:
    """The shapes of the first few top-level tensors. Cheap enough for every batch."""
    kind, shapes = type(batch), []
    for item in (batch,) if kind is Tensor else islice(batch if kind is list else children(batch) or (), QUICK_SHAPES):
        if type(item) is Tensor and not item.is_nested:
            shapes.append(item.shape)
    return shapes
