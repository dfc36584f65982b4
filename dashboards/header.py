"""The top of the page: the run, its warnings, the verdict and the first fix."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from gpuflow import units
from gpuflow.advice.words import short_location
from gpuflow.report import phrases
from gpuflow.report.finding import Row, badge_of, first_finding, rows_of
from gpuflow.results import CLASSES, Finding, Report

from .markup import Element, note, tag
from .plotting import CLASS_COLOURS
from .snapshots import Latest

MOST_WARNINGS = 3
_COLOURS = dict(zip(CLASSES, CLASS_COLOURS))


def run_line(report: Report) -> list[Element]:
    run = report.run
    command, state = phrases.command_line(run), "live" if run.state == "running" else phrases.ending(run)
    return [
        tag("code", "command", command, title=command),
        tag("span", f"state {run.state}", f"{state} · {units.duration(run.seconds)}"),
    ]


def header(latest: Latest) -> list[Element]:
    snapshot = latest.snapshot
    if snapshot is None:
        return [_waiting("Nothing to show", latest.problem) if latest.problem else _waiting("Reading the run…", None)]
    problem = [_alert("No more updates", f"{latest.problem} This is its last state.", "mild")] if latest.problem else []
    if snapshot.unread:
        read = len(snapshot.analysis.evidence.run.processes)
        text = f"This is {read:,} of {read + snapshot.unread:,} ranks. The verdict follows once all are read."
        return [*problem, _waiting("Partial view", text)]
    report = snapshot.report
    return [*problem, *_alerts(report), tag("div", "hero", _verdict(report), _first_fix(report))]


def _waiting(title: str, text: str | None) -> Element:
    return tag("section", "card waiting", tag("h1", "", title), note(text) if text else None)


def _alert(title: str, text: str, level: str = "severe") -> Element:
    return tag("div", f"alert {level}", tag("strong", "", title), tag("span", "", text), role="alert")


def _alerts(report: Report) -> Iterator[Element]:
    if hang := report.hang:
        yield _alert("Hang", hang.summary + (f" At {short_location(hang.stack[0])}." if hang.stack else ""))
    if report.run.error:
        yield _alert("The job failed", textwrap.shorten(report.run.error, 170, placeholder="…"))
    for finding in report.memory.findings[:MOST_WARNINGS]:
        yield _alert("Memory leak" if finding.cause == "leak" else "Memory", finding.summary)
    if warnings := report.warnings:
        more = f" The Report tab has {len(warnings) - 1} more." if len(warnings) > 1 else ""
        yield _alert("Note", warnings[0] + more, "mild")


def _verdict(report: Report) -> Element:
    waiting = report.verdict == "inconclusive" and report.run.state == "running"
    colour = _COLOURS.get(report.verdict.removesuffix("-bound"))
    dot = tag("i", "dot", style={"background": colour}) if colour else None
    straggler = report.straggler_rank
    shares = report.breakdown.shares() if colour else {}
    bar = (tag("i", "", style={"width": f"{s:.2%}", "background": _COLOURS[name]}) for name, s in shares.items())
    key = (
        tag("span", "", tag("i", "dot", style={"background": _COLOURS[name]}), f"{name} {units.percent(share)}")
        for name, share in shares.items()
    )
    return tag(
        "section",
        "card verdict",
        tag("div", "eyebrow", dot, "no verdict yet" if waiting else report.verdict, id="verdict"),
        tag("h1", "" if colour else "long", report.headline),
        None
        if straggler is None
        else note(f"The others wait for rank {straggler}, which is {report.straggler_doing}."),
        tag("div", "shares", *bar) if shares else None,
        tag("div", "key", *key) if shares else None,
        tag("div", "facts", *_facts(report)),
    )


def _facts(report: Report) -> Iterator[Element]:
    facts = {
        "step": report.step_ms and phrases.milliseconds(report.step_ms),
        "samples a second": report.samples_per_second and units.quantity(report.samples_per_second),
        "MFU": report.efficiency.mfu and units.percent(report.efficiency.mfu),
        "steps": report.steps and f"{report.steps:,}",
        "device": phrases.device_line(report),
    }
    for name, value in facts.items():
        if value:
            yield tag("div", "", tag("b", "", str(value), id=f"fact-{name.split()[0]}"), tag("span", "", name))


def _first_fix(report: Report) -> Element | None:
    finding = first_finding(report)
    if finding is None:
        if report.verdict == "inconclusive":
            return None
        return tag(
            "section",
            "card fix",
            tag("div", "eyebrow", "first fix"),
            tag("h2", "", "No change to the loop or its loaders would gain 5%."),
            *map(note, report.hints[:2]),
        )
    cause, *rows = (row for row in rows_of(finding) if row.brief)
    title = tag("div", "", tag("div", "eyebrow", f"first fix · {finding.cause}"), tag("h2", "", cause.text))
    return tag("section", "card fix", tag("div", "lead", title, _badge(finding)), *map(_row, rows))


def _badge(finding: Finding) -> Element | None:
    badge = badge_of(finding)
    return (
        tag("div", f"gain {badge.basis or 'ceiling'}", tag("b", "", badge.figure), tag("span", "", badge.caption))
        if badge
        else None
    )


def _row(row: Row) -> Element:
    if row.role == "paste":
        return tag(
            "div",
            "code paste",
            tag("span", "what", row.label),
            tag("code", "", row.text),
            tag("button", "copy", "Copy"),
        )
    is_code = row.role in ("line", "caller", "call")
    text = tag("code", "", row.text, title=row.text) if is_code else tag("span", "", row.text)
    return tag("div", "row", tag("span", "what", row.label), text)
