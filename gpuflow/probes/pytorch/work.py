"""Counts the samples and the real tokens of a batch, while it is still on the CPU."""

from __future__ import annotations

import zlib
from collections import Counter, UserDict
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple

import torch

from gpuflow.probes.core.objects import field, is_a
from gpuflow.probes.pytorch import tensors
from gpuflow.probes.pytorch.tensors import TENSOR, shape_of, undispatched, unseen

MOST_FIELDS = 16
FINGERPRINTED = 256  # values of each tensor
TOKEN_DIMENSIONS = 2  # batch and sequence, in either order


class Tokens(NamedTuple):
    real: int
    positions: int
    named: bool  # as `input_ids`. Any other table of integers holds tokens only if the model embeds it.


def _top_level(batch: Any) -> list[Any]:
    return [one for one in islice(tensors.leaves(batch, 2), MOST_FIELDS) if tensors.is_readable(one)]


def _named(batch: Any, name: str) -> Any:
    batch = field(batch, "data") if is_a(batch, UserDict) else batch
    value = dict.get(batch, name) if is_a(batch, dict) else None
    return value if tensors.is_readable(value) else None


def samples_in(batch: Any) -> int | None:
    """For a batch that no sampler put together. A first dimension may be time, so a label or a mask must confirm it."""
    with unseen():
        shapes = [shape for shape in map(shape_of, _top_level(batch)) if shape]
        has_labels = len(shapes) > 1 and min(map(len, shapes)) == 1 < max(map(len, shapes))
        has_mask = (mask := _named(batch, "attention_mask")) is not None and len(shape_of(mask)) == TOKEN_DIMENSIONS
    return int(shapes[0][0]) if (has_labels or has_mask) and len({shape[0] for shape in shapes}) == 1 else None


def are_ids(tensor: Any) -> bool:
    return TENSOR.dtype.__get__(tensor) in (torch.int64, torch.int32) and len(shape_of(tensor)) == TOKEN_DIMENSIONS


def tokens_in(batch: Any, samples: int) -> Tokens | None:
    with unseen(), undispatched():
        named, mask = _named(batch, "input_ids"), _named(batch, "attention_mask")
        ids = named if named is not None else next(iter(_top_level(batch)), None)
        if ids is None or not (are_ids(ids) and TENSOR.is_cpu.__get__(ids) and (positions := TENSOR.numel(ids))):
            return None
        if named is not None and mask is not None and shape_of(mask) == shape_of(ids) and TENSOR.is_cpu.__get__(mask):
            return Tokens(int(torch.count_nonzero(mask)), positions, True)
        rows, (first, second) = TENSOR.tolist(ids), shape_of(ids)
    layouts: list[Sequence[Sequence[int]]] = [rows] * (first == samples or second != samples or named is not None)
    layouts += [list(zip(*rows))] * (first != samples and named is None)
    return Tokens(positions - max(map(padding_in, layouts)), positions, named is not None)


def padding_in(rows: Sequence[Sequence[int]]) -> int:
    """The positions that one repeated token fills at the end of the rows or, failing that, at their start."""
    for side in (reversed, iter):
        runs: Counter[int] = Counter()
        longest: Counter[int] = Counter()
        for row in rows:
            token = next(side(row))
            length = len(list(takewhile(token.__eq__, side(row))))
            runs[token], longest[token] = runs[token] + length, max(longest[token], length)
        # A mark that ends each text never repeats, and padding never fills a whole row.
        if padding := max((runs[token] for token in runs if 1 < longest[token] < len(rows[0])), default=0):
            return padding
    return 0


def fingerprint(found: list[Any]) -> int | None:
    """A checksum of some values of these tensors, to tell whether two ranks hold the same batch. None if all agree."""
    values: list[list[Any]] = []
    with unseen(), undispatched():
        for tensor in (one for one in found[:MOST_FIELDS] if TENSOR.is_cpu.__get__(one)):
            if TENSOR.is_contiguous(tensor) and not TENSOR.requires_grad.__get__(tensor):
                flat = TENSOR.view(tensor, -1)
                values.append(flat[:: max(1, len(flat) // FINGERPRINTED) | 1].tolist())
    return zlib.crc32(repr(values).encode()) if any(len(set(some)) > 1 for some in values) else None
