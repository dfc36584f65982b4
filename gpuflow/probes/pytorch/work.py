"""Counts the samples and the real tokens of a batch, while it is still on the CPU."""

from __future__ import annotations

import zlib
from collections import Counter, UserDict
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple

import torch

from gpuflow.probes.core.objects import field, is_a
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.wrapping import End
from gpuflow.probes.pytorch import tensors
from gpuflow.probes.pytorch.tensors import TENSOR, shape_of, undispatched, unseen
from gpuflow.record.schema import LENGTHS, NO_LOADER, NOT_FILLED, TOLD
from gpuflow.record.unpatched import get_ident, perf_counter
from gpuflow.record.writer import Writer

MOST_FIELDS = 16
MOST_LENGTHS = 1024  # A batch with more texts than this has no lengths recorded.
TOKENISINGS_COUNTED = 200  # This many calls are enough to estimate the share of padding.
FINGERPRINTED = 256  # values of each tensor
NO_LABEL = -100  # the default of torch's losses
TOKEN_DIMENSIONS = 2  # batch and sequence, in either order


class TokenTable(NamedTuple):
    """One padded table of tokens in a batch."""

    lengths: list[int]
    width: int
    filler: int


class Tokens(NamedTuple):
    real: int
    positions: int
    named: bool  # True for `input_ids`. Any other table of integers holds tokens only if the model embeds it.
    texts: list[TokenTable]


def _top_level(batch: Any) -> list[Any]:
    return [one for one in islice(tensors.leaves(batch, 2), MOST_FIELDS) if tensors.is_readable(one)]


def _fields(batch: Any) -> dict[str, Any]:
    batch = field(batch, "data") if is_a(batch, UserDict) else batch
    items = islice(dict.items(batch), MOST_FIELDS) if is_a(batch, dict) else ()
    return {name: value for name, value in items if type(name) is str and tensors.is_readable(value)}


def samples_in(batch: Any) -> int | None:
    """Counts a batch that no sampler made. Its first dimension may be time, so a label or a mask must confirm it."""
    with unseen():
        shapes = [shape for shape in map(shape_of, _top_level(batch)) if shape]
        has_labels = len(shapes) > 1 and min(map(len, shapes)) == 1 < max(map(len, shapes))
        has_mask = (mask := _fields(batch).get("attention_mask")) is not None and len(
            shape_of(mask)
        ) == TOKEN_DIMENSIONS
    return int(shapes[0][0]) if (has_labels or has_mask) and len({shape[0] for shape in shapes}) == 1 else None


def are_ids(tensor: Any) -> bool:
    return TENSOR.dtype.__get__(tensor) in (torch.int64, torch.int32) and len(shape_of(tensor)) == TOKEN_DIMENSIONS


def _is_a_table_on_the_cpu(tensor: Any) -> bool:
    return bool(len(shape_of(tensor)) == TOKEN_DIMENSIONS and TENSOR.is_cpu.__get__(tensor) and TENSOR.numel(tensor))


def tokens_in(batch: Any, samples: int) -> Tokens | None:
    with unseen(), undispatched():
        fields = {name: one for name, one in _fields(batch).items() if _is_a_table_on_the_cpu(one)}
        if masked := _masked(fields):
            return masked
        named, labels = fields.get("input_ids"), fields.get("labels")
        ids = named if named is not None else next(iter(_top_level(batch)), None)
        if ids is None or not (are_ids(ids) and _is_a_table_on_the_cpu(ids)):
            return None
        rows, (first, second) = TENSOR.tolist(ids), shape_of(ids)
        unlabelled = TENSOR.tolist(labels) if labels is not None and shape_of(labels) == shape_of(ids) else None
    layouts: list[Sequence[Sequence[int]]] = [rows] * (first == samples or second != samples or named is not None)
    layouts += [list(zip(*rows))] * (first != samples and named is None)
    texts = min(map(texts_in, layouts), key=lambda texts: sum(texts.lengths))
    if texts.filler != NOT_FILLED and texts.lengths in _lengths_in_masks(batch, ids):
        texts = texts._replace(filler=TOLD)
    elif unlabelled and texts.filler != NOT_FILLED:
        # Padding has no label. Nor has a prompt, so the labels only confirm what the filler shows.
        runs = [_run_of(NO_LABEL, reversed(row)) for row in unlabelled]
        if any(runs) and all(run + 1 >= texts.width - length for run, length in zip(runs, texts.lengths)):
            texts = TokenTable([max(n, texts.width - run) for run, n in zip(runs, texts.lengths)], texts.width, TOLD)
    return Tokens(sum(texts.lengths), first * second, named is not None, [texts])


def _lengths_in_masks(batch: Any, ids: Any) -> list[list[int]]:
    """A mask that has no name shows itself by its shape, and by holding only zeros and ones."""
    with unseen(), undispatched():
        alike = (one for one in _top_level(batch) if one is not ids and shape_of(one) == shape_of(ids))
        tables = [TENSOR.tolist(one) for one in alike if TENSOR.is_cpu.__get__(one)]
    return [[row.count(1) for row in rows] for rows in tables if all({*row} <= {0, 1} for row in rows)]


def write_lengths(writer: Writer, tokens: Tokens, made: float, loader: int) -> None:
    for number, (lengths, width, filler) in enumerate(tokens.texts):
        for length in lengths if len(lengths) <= MOST_LENGTHS and abs(filler) < 1 << 31 else ():
            writer.row(LENGTHS, made, length, width, filler, number, loader)


class TokeniserProbe:
    """Counts the texts that the loop itself tokenises, since no loader's batch shows their padding."""

    def __init__(self, process: SharedState) -> None:
        self._process, self._calls = process, 0

    def install(self) -> None:
        self._process.patches.wrap_once_imported("tokenising", self._begins, "work")

    def _begins(self, *_: Any, **__: Any) -> End | None:
        tracker = self._process.tracker
        is_in_the_loop = get_ident() == tracker.thread and tracker.step > 0 and not self._process.dormant
        return self._count if is_in_the_loop and self._calls < TOKENISINGS_COUNTED else None

    def _count(self, result: Any) -> None:
        self._calls += 1
        if tokens := tokens_in(result, 0):
            write_lengths(self._process.recorder.writer, tokens, perf_counter(), NO_LOADER)


def _masked(fields: dict[str, Any]) -> Tokens | None:
    """A batch may have several texts for each sample, each with its mask, such as `anchor_attention_mask`."""
    found = []
    for name, mask in fields.items():
        prefix, is_a_mask, rest = name.partition("attention_mask")
        given = (fields.get(prefix + kind) for kind in ("input_ids", "input_values"))
        if is_a_mask and not rest and any(one is not None and shape_of(one) == shape_of(mask) for one in given):
            found.append(TokenTable(TENSOR.tolist(torch.count_nonzero(mask, 1)), shape_of(mask)[1], TOLD))
    real, positions = sum(sum(one.lengths) for one in found), sum(len(one.lengths) * one.width for one in found)
    return Tokens(real, positions, "input_values" not in fields, found) if found else None


def _run_of(token: int, row: Iterable[int]) -> int:
    return len(list(takewhile(token.__eq__, row)))


def texts_in(rows: Sequence[Sequence[int]]) -> TokenTable:
    """Finds the texts' lengths from the repeated token that fills the end of the rows, or else their start."""
    width = len(rows[0])
    for side in (reversed, iter):
        edges = [(token := next(side(row)), _run_of(token, side(row))) for row in rows]
        runs: Counter[int] = Counter()
        longest: Counter[int] = Counter()
        for token, length in edges:
            runs[token], longest[token] = runs[token] + length, max(longest[token], length)
        # A mark that ends each text never repeats, and padding never fills a whole row.
        if fillers := [token for token in runs if 1 < longest[token] < width]:
            filler = max(fillers, key=runs.__getitem__)
            return TokenTable([width - length * (token == filler) for token, length in edges], width, filler)
    return TokenTable([width] * len(rows), width, NOT_FILLED)


def fingerprint(found: list[Any]) -> int | None:
    """Gives a checksum that shows whether two ranks hold the same batch, or None if each tensor is constant."""
    values: list[list[Any]] = []
    with unseen(), undispatched():
        for tensor in (one for one in found[:MOST_FIELDS] if TENSOR.is_cpu.__get__(one)):
            if TENSOR.is_contiguous(tensor) and not TENSOR.requires_grad.__get__(tensor):
                flat = TENSOR.view(tensor, -1)
                values.append(flat[:: max(1, len(flat) // FINGERPRINTED) | 1].tolist())
    return zlib.crc32(repr(values).encode()) if any(len(set(some)) > 1 for some in values) else None
