"""The top of the page: the run, its warnings, the verdict and the first fix."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator

from gpuflow import units
from gpuflow.analysis.model import CLASSES, Finding, Frame, Report
from gpuflow.report import phrases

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
        yield _alert("Hang", hang.summary + (f" At {_place(hang.stack[0])}." if hang.stack else ""))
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
        "steps": report.steps and f"{report.steps:,}",
        "device": phrases.device_line(report),
    }
    for name, value in facts.items():
        if value:
            yield tag("div", "", tag("b", "", str(value), id=f"fact-{name.split()[0]}"), tag("span", "", name))


def _first_fix(report: Report) -> Element | None:
    finding = phrases.first_finding(report)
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
    return tag(
        "section",
        "card fix",
        tag(
            "div",
            "lead",
            tag("div", "", tag("div", "eyebrow", f"first fix · {finding.cause}"), tag("h2", "", finding.summary)),
            _gain(finding),
        ),
        *(_code("Cause", frame, frame.source or frame.function) for frame in finding.stack[:1]),
        _code("Paste", finding.change_at, finding.paste, copy=True) if finding.paste else None,
        *(_code("And", site, finding.paste, copy=True) for site in finding.also_change_at if finding.paste),
        *map(note, [] if finding.paste else finding.fixes[:1]),
    )


def _gain(finding: Finding) -> Element | None:
    if finding.predicted_speedup is None:
        ceiling = units.ratio(finding.ceiling)
        return tag("div", "gain", tag("b", "", ceiling), tag("span", "", "at most")) if finding.ceiling else None
    spread = " to ".join(map(units.ratio, finding.speedup_range or ()))
    return tag(
        "div",
        "gain",
        tag("b", "", units.ratio(finding.predicted_speedup)),
        tag("span", "", f"predicted: {spread}" if spread else "predicted"),
        title=phrases.gain(finding),
    )


def _code(title: str, frame: Frame | None, text: str, copy: bool = False) -> Element:
    return tag(
        "div",
        "code paste" if copy else "code",
        tag("span", "what", title),
        tag("span", "place", _place(frame), title=phrases.location(frame)) if frame else None,
        tag("code", "", text),
        tag("button", "copy", "Copy") if copy else None,
    )


def _place(frame: Frame) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line}"
