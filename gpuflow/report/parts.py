"""Tables whose rows add up to a whole, with what is left over named."""

from __future__ import annotations

from collections.abc import Iterator

from gpuflow.report import phrases
from gpuflow.report.document import Block, Heading, Paragraph, Table
from gpuflow.report.phrases import size
from gpuflow.results import Holder, Loader, Memory, Transform

MOST_TRANSFORMS, SMALLEST_REST = 16, 0.005


def loading_parts(loader: Loader) -> list[Transform]:
    listed = loader.transforms[:MOST_TRANSFORMS]
    share = sum(one.share for one in listed)
    if not 0 < share <= 1 - SMALLEST_REST:
        return listed
    rest = sum(one.ms_per_sample for one in listed) * (1 - share) / share
    return [*listed, Transform("the rest of loading, such as reading and decoding", rest, 1 - share)]


def card_blocks(memory: Memory) -> Iterator[Block]:
    if memory.allocated is None:
        return
    parts = {"live tensors": memory.allocated, "cache, which is all that empty_cache() could free": memory.cached}
    parts |= {"outside the allocator, such as the CUDA context": memory.outside_allocator}
    parts |= {"other processes": memory.other_processes}
    rows = [[size(amount), name] for name, amount in parts.items() if amount is not None]
    if memory.total:
        left = memory.total - sum(filter(None, parts.values()))
        free = "free" if None not in parts.values() else "free, or held where gpuflow cannot see"
        rows.append([size(left), free] if left >= 0 else [f"-{size(-left)}", "more than the GPU has room for"])
        rows.append([size(memory.total), "the whole GPU"])
    yield Heading("When it ran out" if memory.oom and memory.oom.fatal else "At the last reading", 3)
    yield Table(["size", "held by"], rows)


def holder_blocks(memory: Memory) -> Iterator[Block]:
    """One tensor may be both allocated at a line and held by a variable, so each view has a table of its own."""
    by_line = [holder for holder in memory.holders if holder.by_line]
    by_variable = [holder for holder in memory.holders if not holder.by_line]
    if by_line:
        yield Heading("Live tensors, by the line that allocated them", 3)
        rest = "other lines, and all that was allocated before gpuflow began to trace"
        yield _holders(by_line, memory.allocated_when_traced, "allocated at", rest)
    if by_variable:
        yield Heading("Live tensors, by the variable that held them", 3)
        yield _holders(by_variable, memory.allocated, "held by", "the model, its optimizer, activations and the rest")
    if by_line and by_variable:
        yield Paragraph("These two tables are two views of the same memory, so do not add them together.")


def _holders(holders: list[Holder], whole: int | None, column: str, rest: str) -> Table:
    rows = [
        [
            size(held.bytes),
            str(held.blocks),
            " ".join(filter(None, [held.variable, *map(phrases.location, held.stack[:1])])),
        ]
        for held in holders
    ]
    listed = sum(held.bytes for held in holders)
    whole = max(whole or 0, listed)
    return Table(
        ["size", "tensors", column],
        [*rows, *[[size(whole - listed), "", rest]] * (whole > listed), [size(whole), "", "all live tensors"]],
    )
