"""Looks at batches and other nests of tensors, without keeping them or running the job's code."""

from __future__ import annotations

from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

MAX_LEAVES = 5000
MAX_SHAPES, QUICK_SHAPES = 6, 4
MAX_NESTING = 4


def children(value: Any) -> Iterable[Any] | None:
    kind = type(value)
    if issubclass(kind, (list, tuple, deque)):
        return value  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        return dict.values(value)
    return value.data.values() if issubclass(kind, UserDict) else None


def leaves(value: Any, depth: int = MAX_NESTING) -> Iterator[Any]:
    inside = children(value) if depth else None
    if inside is None:
        yield value
    else:
        for child in inside:
            yield from leaves(child, depth - 1)


def is_plain_tensor(value: Any) -> bool:
    """Asking a subclass for its size would run its code."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested and value.layout is torch.strided


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in islice(leaves(value), MAX_LEAVES) if is_plain_tensor(leaf)]


def size_of(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def describe(tensors: list[Any]) -> list[str]:
    return [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors[:MAX_SHAPES]]


def quick_shapes(batch: Any) -> list[Any]:
    """The shapes of the first few top-level tensors. Cheap enough for every batch."""
    tensor = torch.Tensor
    if type(batch) is tensor:
        return [] if batch.is_nested else [batch.shape]
    return [
        item.shape
        for item in islice(children(batch) or (), QUICK_SHAPES)
        if type(item) is tensor and not item.is_nested
    ]
