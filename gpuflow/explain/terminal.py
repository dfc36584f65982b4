"""An explanation as plain text."""

from __future__ import annotations

import textwrap

from gpuflow.explain.model import Explanation
from gpuflow.units import size

WIDTH = 80
_PARTIAL = "This explanation rests on what could be read."


def render(explanation: Explanation) -> str:
    heading = f"{explanation.title} ({place(explanation.line, explanation.rank)})"
    sections = [
        [_wrap(heading), _wrap(f"Cause: {explanation.cause}")],
        [_wrap(explanation.summary)],
        _figures(explanation),
        ["What to do, in order:", *(_wrap(fix, f"  {n}. ") for n, fix in enumerate(explanation.fixes, 1))],
        [f"`gpuflow help {explanation.cause}` explains this cause."] if explanation.cause else [],
        _all_errors(explanation),
        [_wrap(f"{explanation.read_problem} {_PARTIAL}")] if explanation.read_problem else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _figures(explanation: Explanation) -> list[str]:
    rows = [
        ("Requested", explanation.requested),
        ("Total", explanation.total),
        ("Free", explanation.free),
        ("Live tensors", explanation.allocated),
        ("Tensors and cache", explanation.reserved),
        ("Allowed", explanation.allowed),
        ("This process", explanation.own_process),
        *((f"Process {process.pid}", process.bytes) for process in explanation.other_processes),
    ]
    return [f"  {label:<20}{size(count):>10}" for label, count in rows if count is not None]


def _all_errors(explanation: Explanation) -> list[str]:
    if sum(error.count for error in explanation.errors) <= 1:
        return []
    lines = ["Errors in this log:"]
    for error in explanation.errors:
        notes = [error.cause]
        if error.numbers.requested is not None:
            notes.append(size(error.numbers.requested))
        if error.severity == "warning":
            notes.append("warning")
        if error.count > 1:
            notes.append(f"{error.count:,} times")
        lines.append(_wrap(f"{place(error.line, error.rank)}: {error.title} ({', '.join(notes)})", "  - "))
    if explanation.errors_not_listed:
        lines.append(f"  and {explanation.errors_not_listed:,} more")
    return lines


def place(line: int, rank: int | None) -> str:
    return f"line {line}" if rank is None else f"line {line}, rank {rank}"


def _wrap(text: str, marker: str = "") -> str:
    printable = "".join(character for character in text if character.isprintable())
    return textwrap.fill(
        printable, WIDTH, initial_indent=marker, subsequent_indent=" " * len(marker), break_on_hyphens=False
    )
