"""Decides what is shown of a finding, and in which order. The terminal, documents and the dashboard only draw it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Literal, NamedTuple

from gpuflow import units
from gpuflow.advice.narrative import efficiency_comes_first, memory_comes_first
from gpuflow.advice.remedies import idioms
from gpuflow.advice.statements import INSTRUCTIONS
from gpuflow.report import phrases
from gpuflow.results import Basis, Edit, Finding, Report

CALLERS_SHOWN = 3
# Remedies that the gain needs, and that the text to paste does not cover.
WITH_THE_EDITS = ("copy-without-blocking", "pad-to-the-longest", "use-vllm")
WITHOUT_EDITS = ("group-by-length", "batches-without-blocking")  # the same, in a finding that has no edits
Role = Literal[
    "cause", "line", "caller", "call", "where", "paste", "fix", "note", "gain", "job", "evidence", "side effect"
]
_BASES: dict[Basis, str] = {
    "measured": "measured in a trial",
    "replayed": "by replaying this run",
    "assumed": "estimated, and not measured",
}


class Row(NamedTuple):
    role: Role
    label: str
    text: str
    brief: bool = True  # whether the row is also shown in the short summary


class Badge(NamedTuple):
    """A badge shows a finding's gain as one figure with a caption."""

    figure: str
    caption: str
    basis: Basis | None


def first_finding(report: Report) -> Finding | None:
    speed = report.efficiency.findings if efficiency_comes_first(report) else report.findings
    return next(iter(report.memory.findings if memory_comes_first(report) else speed), None)


def rows_of(finding: Finding) -> list[Row]:
    rows = [Row("cause", "Cause", finding.summary)]
    rows += [Row("line", "Line", phrases.frame_line(frame)) for frame in finding.stack[:1]]
    callers = finding.stack[1 : 1 + CALLERS_SHOWN]
    rows += [Row("caller", "from", phrases.frame_line(frame), not depth) for depth, frame in enumerate(callers)]
    rows += [Row("call", "calls", finding.library_call)] if finding.library_call else []
    if inside := finding.library_line:  # this line says more than the call, so the summary drops the call
        rows[-1:] = [row._replace(brief=row.role != "call") for row in rows[-1:]]
        rows.append(Row("call", "in", phrases.library_line(inside)))
    rows += edit_rows(finding.edits)
    fixes = [fix for fix in finding.fixes if fix not in finding.notes]
    shown = [*WITH_THE_EDITS, *WITHOUT_EDITS * (not finding.edits)]
    if finding.next_bottleneck == "data":  # more workers are not enough, so also show how to fix the line
        shown += [remedy.name for remedy in idioms.REMEDIES]
    if finding.remedies[:1] == ["vectorise-the-loop"]:  # which cannot be done if the loop's turns depend on each other
        shown.append("launch-fewer-kernels")
    needed = (name in shown for name in chain(finding.remedies, repeat("")))
    rows += [Row("fix", "Fix", fix, next(needed) or not (number or finding.edits)) for number, fix in enumerate(fixes)]
    rows += [Row("note", "Note", note) for note in finding.notes]
    rows += [Row("gain", "Gain", gain)] if (gain := _gain(finding)) else []
    rows += [Row("job", "Job", phrases.job_time(finding.job))] if finding.job else []
    rows += [Row("side effect", "Side effect", text, False) for text in finding.side_effects]
    return rows + [Row("evidence", "Evidence", text, False) for text in finding.evidence]


def edit_rows(edits: Sequence[Edit]) -> Iterator[Row]:
    for edit in edits:
        usual = "Change", edit.where, "add" if edit.kind == "command" else "set" if edit.where else "to"
        first, place, last = INSTRUCTIONS.get(edit.where, usual)
        yield Row("where", first, ", at ".join(filter(None, [place, phrases.locations(edit.at)])))
        yield Row("paste", last, edit.paste)


def badge_of(finding: Finding) -> Badge | None:
    if finding.predicted_speedup and finding.gain_basis:
        figure = _ratio(finding.predicted_speedup, finding.gain_basis)
        return Badge(figure, f"{finding.gain_basis}{_range(finding)}", finding.gain_basis)
    return Badge(units.ratio(finding.ceiling), "at most", None) if finding.ceiling else None


def _ratio(speedup: float, basis: Basis | None) -> str:
    """A rule of thumb gets fewer digits, so that it does not look like a measurement."""
    return units.ratio(speedup, 1 if basis == "assumed" and round(speedup, 1) != 1 else 2)


def _range(finding: Finding) -> str:
    ends = [_ratio(end, finding.gain_basis) for end in finding.speedup_range or ()]
    return f" ({' to '.join(ends)})" if len(set(ends)) > 1 else ""


def _gain(finding: Finding) -> str | None:
    ceiling = (
        f"At most {_ratio(finding.ceiling, finding.gain_basis)}, {finding.ceiling_reason}." if finding.ceiling else ""
    )
    if not (finding.predicted_speedup and (basis := finding.gain_basis)):
        return f"There is no prediction. {ceiling}" if ceiling else None
    figure = f"{'Perhaps' if basis == 'assumed' else 'About'} {_ratio(finding.predicted_speedup, basis)}"
    then = f" It would then be {finding.next_bottleneck}-bound." if finding.next_bottleneck else ""
    return f"{figure} faster{_range(finding)}, {_BASES[basis]}.{then} {ceiling}".strip()
