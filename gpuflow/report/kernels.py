"""The part of a report that only a trace has: idle time by cause, kernels and operators."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from gpuflow.advice.traced import host_work_name, idle_name
from gpuflow.report.document import Block, Heading, Paragraph, Table
from gpuflow.report.phrases import milliseconds
from gpuflow.results import Report, Share, Trace

NAME_WIDTH, SMALLEST = 52, 0.001
_NOISE = re.compile(r"^void |\(anonymous namespace\)::|\bat::(native::)?|\bc10::|\bstd::")


def trace_blocks(report: Report) -> Iterator[Block]:
    if not (trace := report.trace):
        return
    yield from idle_blocks(trace)
    if exposed := trace.exposed_communication:
        yield Heading("Communication")
        split = "Import the traces of all ranks to see how much of that is a wait for a slower rank."
        if (waiting := trace.waiting_for_ranks) is not None:
            split = (
                f"That is {waiting:.1%} of waiting for a slower rank, and {exposed - waiting:.1%} of exchanging data."
            )
        yield Paragraph(f"Collectives that no computing hides take {exposed:.1%} of the time. {split}")
    yield from kernel_blocks(trace)


def idle_blocks(trace: Trace) -> Iterator[Block]:
    """The shares add up to those of the verdict, so they hold the time for which other ranks wait too."""
    idle = sorted((replace(one, share=one.with_waits or 0.0) for one in trace.idle), key=lambda one: -one.share)
    yield from _table("Why the GPU idles", "class and cause", idle, idle_name)
    yield from _table("What the host does in the long gaps", "in", trace.host_work, host_work_name)


def kernel_blocks(trace: Trace) -> Iterator[Block]:
    yield from _table("Top kernels", "kernel", trace.kernels, lambda one: _NOISE.sub("", one.name))
    yield Paragraph(f"Going by their names, {trace.tensor_core_share:.0%} of the kernels' time is on tensor cores.")
    yield from _table("Top modules, in the forward pass", "module", trace.modules, lambda one: one.name)
    yield from _table("Top operators, by their time on the GPU", "operator", trace.operators, lambda one: one.name)


def _table(title: str, column: str, shares: list[Share], name_of: Callable[[Share], str]) -> Iterator[Block]:
    def row(one: Share) -> list[str]:
        return [f"{one.share:.1%}", milliseconds(one.ms), *[f"{one.kernels or 0:,}"] * counted, name_of(one)]

    counted = any(one.kernels for one in shares)
    if rows := [row(one) for one in shares if one.share >= SMALLEST]:
        yield Heading(title)
        yield Table(["share", "time", *["count"] * counted, column], rows, NAME_WIDTH)
