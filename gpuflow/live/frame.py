"""One screen of `gpuflow top`. Each section has several lengths, and the most telling ones grow first."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len
from rich.text import Text

from gpuflow import units
from gpuflow.advice.narrative import died, ending, title
from gpuflow.analysis.facts.devices import largest, mean
from gpuflow.live.meters import Meter, Series, meters_of
from gpuflow.live.snapshots import Latest, Snapshot
from gpuflow.record.reader import Array, Window
from gpuflow.report import phrases
from gpuflow.report.document import as_text, wrap
from gpuflow.report.finding import Row, first_finding, rows_of
from gpuflow.report.full import rank_table
from gpuflow.report.summary import COLOURS, advice_lines, drawn
from gpuflow.results import Report
from gpuflow.units import printable

SECONDS_A_COLUMN, LONGEST_OF_AN_ENDED_RUN = 2.0, 3600.0
NARROWEST_TEXT = 20  # below it, lines are cut and not wrapped
MOST_LINES_OF_A_TEXT = 4
BESIDE_THE_CHARTS = 27  # columns, for a meter's two figures and the gaps
Lines = list[Text]
# The order in which sections get their next length.
_GROWTH = (
    "verdict", "alerts", "change", "meters", "shares", "title", "footer", "figures", "lines", "ranks",
    "verdict", "alerts", "meters", "change", "note", "change", "lines", "figures", "ranks",
    "change", "note", "lines", "meters", "meters",
)  # fmt: skip


class Glyphs(NamedTuple):
    levels: str
    rule: str
    dot: str


UNICODE, ASCII = Glyphs(" ▁▂▃▄▅▆▇█", "─", "·"), Glyphs(" ..::--=#", "-", "|")
_FILLS = dict(zip(COLOURS, "dt#hc"))  # so that the classes stay apart without colour


class Screen(NamedTuple):
    width: int
    height: int
    glyphs: Glyphs = UNICODE
    has_colour: bool = True
    footer: str = ""

    @property
    def text_width(self) -> int:
        return max(self.width, NARROWEST_TEXT)

    def wrapped(self, text: str, style: str = "", first: str = "") -> Lines:
        return [Text(line, style) for line in wrap(text, first, width=self.text_width)]

    def heading(self, text: str) -> Text:
        rule = self.glyphs.rule
        return Text.assemble((f"{rule} ", "dim"), (text, "bold"), (" " + rule * (self.width - len(text) - 3), "dim"))


def frame_of(latest: Latest, screen: Screen) -> Lines:
    snapshot = latest.snapshot
    if snapshot is None or snapshot.read is not None:
        progress = f" {snapshot.read:.0%} of it is read." if snapshot else ""
        lines = screen.wrapped(latest.problem or f"Reading the run.{progress}")[: screen.height]
    else:
        lines = _fitted(_sections(snapshot, latest.problem, screen), screen.height)
    for line in lines:
        line.truncate(screen.width, overflow="ellipsis" if screen.glyphs is UNICODE else "crop")
    return lines


def _fitted(sections: dict[str, Iterator[Lines]], height: int) -> Lines:
    shown: dict[str, Lines] = {name: [] for name in sections}
    for name in _GROWTH:
        longer = next(sections[name], shown[name])
        if sum(map(len, (shown | {name: longer}).values())) <= height:
            shown[name] = longer
    return [line for lines in shown.values() for line in lines]


def _sections(snapshot: Snapshot, problem: str | None, screen: Screen) -> dict[str, Iterator[Lines]]:
    """From top to bottom."""
    report = snapshot.report
    colour = COLOURS.get(report.verdict.removesuffix("-bound"), "")
    is_waiting = report.verdict == "inconclusive" and report.run.state == "running"
    name = (
        "hanging"
        if report.hang and report.run.state == "running"
        else "no verdict yet"
        if is_waiting
        else title(report)
    )
    verdict = f"{name.upper()}. {report.headline}"
    alerts = list(_alerts(report, problem))
    return {
        "title": iter([[_title(report, screen)]]),
        "verdict": _prose([("", verdict)], f"bold {colour}", screen),
        "shares": iter([_shares(report, screen)]),
        "figures": _figures(report, screen),
        "alerts": _prose(alerts, "bold red", screen),
        "meters": _meters(snapshot, screen),
        "change": _change(report, screen),
        "ranks": _ranks(report, screen),
        "lines": _lines(report, screen),
        "note": _prose([("Note", text) for text in report.warnings[:1]], "dim", screen),
        "footer": iter([[Text(printable(screen.footer), "dim")] * bool(screen.footer)]),
    }


def _prose(texts: list[tuple[str, str]], style: str, screen: Screen) -> Iterator[Lines]:
    """Each text has a label, which may be empty. It is cut to one line at first, and then wrapped."""
    labelled = [(label and f"{label:<9}", text) for label, text in texts]
    yield [Text(label + printable(text), style) for label, text in labelled]
    yield [line for label, text in labelled for line in screen.wrapped(text, style, label)[:MOST_LINES_OF_A_TEXT]]


def _title(report: Report, screen: Screen) -> Text:
    run, is_live = report.run, report.run.state == "running"
    seconds = max(run.seconds, time.time() - run.started) if is_live else run.seconds
    state = f" {'live' if is_live else ending(run)} {screen.glyphs.dot} {units.duration(seconds)}"
    command = Text(printable(phrases.command_line(run)), "dim")
    command.truncate(max(0, screen.width - len("gpuflow ") - len(state)), pad=True, overflow="crop")
    return Text.assemble(("gpuflow ", "bold"), command, (state, "green" if is_live else "red" if died(run) else ""))


def _alerts(report: Report, problem: str | None) -> Iterator[tuple[str, str]]:
    if problem:
        yield "Stale", f"{problem} This is its last known state."
    if report.hang:
        yield "Hang", report.hang.summary
    if report.run.error and died(report.run):
        yield "Error", report.run.error
    for finding in report.memory.findings[:2]:
        if finding is not first_finding(report):
            yield "Leak" if finding.cause == "leak" else "Memory", finding.summary


def _shares(report: Report, screen: Screen) -> Lines:
    if report.verdict == "inconclusive":
        return []
    shares = {name: share for name, share in report.breakdown.shares().items() if round(share, 2)}
    fills = dict.fromkeys(shares, screen.glyphs.levels[-1]) if screen.has_colour else _FILLS
    key = Text("  ").join(Text(f"{name} {share:.0%}", COLOURS[name]) for name, share in shares.items())
    room = max(0, screen.width - key.cell_len - 2)
    ends = np.round(room * np.cumsum([0, *shares.values()]) / sum(shares.values())).astype(int)
    bar = (Text(fills[name] * int(cells), COLOURS[name]) for name, cells in zip(shares, np.diff(ends)))
    return [Text.assemble(key, "  ", *bar)]


def _figures(report: Report, screen: Screen) -> Iterator[Lines]:
    parts = [Text.assemble((value, "bold"), " ", (name, "dim")) for name, value in phrases.key_figures(report).items()]
    lines: Lines = []
    for part in parts:
        if lines and lines[-1].cell_len + 3 + part.cell_len <= screen.width:
            lines[-1] = Text.assemble(lines[-1], (f" {screen.glyphs.dot} ", "dim"), part)
        else:
            lines.append(part)
    yield lines[:1]
    cost = report.cost
    money = (
        f"At {phrases.money(cost.price or 0)} an hour, a day like this loses {phrases.money(cost.lost_money_a_day)}."
        if cost and cost.lost_money_a_day
        else ""
    )
    yield lines + screen.wrapped(money, "dim")


def _meters(snapshot: Snapshot, screen: Screen) -> Iterator[Lines]:
    run = snapshot.report.run
    span = SECONDS_A_COLUMN * screen.width * 3 / 4 if run.state == "running" else LONGEST_OF_AN_ENDED_RUN
    meters = meters_of(snapshot, max(0.0, run.seconds - span))
    if not (meters := [meter for meter in meters if len(meter.busy[0]) or len(meter.used[0])]):
        return
    end = max(float(times[-1]) for meter in meters for times, _ in (meter.busy, meter.used) if len(times))
    window = max(0.0, end - span), end
    is_live, what = run.state == "running", "CPU load and RAM" if meters[0].name == "CPU" else "Utilisation and memory"
    what += f" over the last {units.duration(window[1] - window[0])}" + " (mean, peak)" * (not is_live)
    widest = max(cell_len(meter.name) for meter in meters)
    idlest_first = sorted(meters, key=lambda meter: mean(meter.busy[1]) or 0.0)
    for most, rows in ((2, 1), (len(meters), 1), (len(meters), 2), (len(meters), max(2, 6 // len(meters)))):
        lines = [screen.heading(what + f", of the {most} least busy" * (most < len(meters)))]
        for meter in meters:
            if any(meter is one for one in idlest_first[:most]):
                name = printable(meter.name).ljust(widest)
                lines += _meter(meter, (name, *_readings(meter, window[1] if is_live else None)), window, rows, screen)
        yield lines


def _readings(meter: Meter, now: float | None) -> tuple[str, str]:
    """As they are now, or over all the time if the job has ended."""
    (times, busy), used = meter.busy, meter.used[1]
    if now is not None:
        busy, used = busy[times >= now - SECONDS_A_COLUMN], used[-1:]
    return phrases.share(mean(busy)), phrases.size(largest(used)) + f"/{units.size(meter.size)}" * bool(meter.size)


def _meter(meter: Meter, labels: tuple[str, str, str], window: Window, rows: int, screen: Screen) -> Lines:
    room = max(0, screen.width - len(labels[0]) - BESIDE_THE_CHARTS)
    busy = _columns(meter.busy, window, room - room // 4)
    used = _columns(meter.used, window, room // 4) / (meter.size or meter.used[1].max(initial=1))
    lines = []
    for row in reversed(range(rows)):
        name, share, size = (" " * len(labels[0]), "", "") if row else labels
        left, right = (_chart_row(values, row, rows, screen.glyphs) for values in (busy, used))
        parts = f"{name} ", (left, "green"), (f"{share:>5}  ", "bold"), (right, "steel_blue"), f" {size}"
        lines.append(Text.assemble(*parts))
    return lines


def _columns(series: Series, window: Window, count: int) -> Array:
    """The mean of the series in each column. A column without a reading repeats the last one, or is NaN."""
    times, values = series
    cuts = np.searchsorted(times, np.linspace(*window, count + 1), "right")
    sums, counts = np.diff(np.r_[0, np.cumsum(values)][cuts]), np.diff(cuts)
    return np.asarray(np.where(counts > 0, sums / np.maximum(counts, 1), np.r_[np.nan, values][cuts[1:]]))


def _chart_row(shares: Array, row: int, rows: int, glyphs: Glyphs) -> str:
    """Row 0 is the lowest. It draws 0 as a thin line, so that an idle GPU does not look like a missing one."""
    top = len(glyphs.levels) - 1
    full = rows * top - 1  # one less leaves a gap between stacked charts
    levels = np.clip(np.round(np.nan_to_num(shares) * full) - row * top, 0 if row else 1, top)
    return "".join(glyphs.levels[int(level)] for level in np.where(np.isnan(shares), 0, levels))


def _change(report: Report, screen: Screen) -> Iterator[Lines]:
    def styled(lines: Iterable[tuple[str, str]]) -> Lines:
        return [screen.heading("What to change first"), *(Text(line, style) for line, style in lines)]

    if (finding := first_finding(report)) is None:
        if report.verdict != "inconclusive":
            yield styled([("gpuflow found no change that would gain 5%.", "")])
        return
    width, rows = screen.text_width, [row for row in rows_of(finding) if row.brief]
    cause, *rest = (row for row in rows if row.role in ("cause", "where", "paste", "fix"))
    # An edit that has notes is never shown without them, or without a pointer to them.
    warning = [Row("note", "Note", "Before you make this change, read its notes in `gpuflow report`.")] * bool(
        finding.notes
    )
    edit = [row for row in rest if row.role != "fix"] or rest[:1]
    yield styled(line for row in (*edit, *warning) for line in drawn(row, finding.cause, width))
    gain = [row for row in rows if row.role == "gain"]
    # The lines that lose time are listed below, but not the one that holds memory.
    where = [row for row in rows if row.role == "line" and finding in report.memory.findings]
    yield styled(line for row in (cause, *where, *edit, *warning, *gain) for line in drawn(row, finding.cause, width))
    yield styled(advice_lines(finding, screen.height if where else 0, width))
    yield styled(advice_lines(finding, screen.height, width))


def _ranks(report: Report, screen: Screen) -> Iterator[Lines]:
    if len(report.ranks) <= 1:
        return
    late, count = report.straggler_rank, f"{len(report.ranks):,} ranks"
    outcome = (
        "none holds the others up"
        if late is None
        else f"the others wait for rank {late}, which is {report.straggler_doing}"
    )
    heading = screen.heading(count if report.verdict == "inconclusive" or report.hang else f"{count}: {outcome}")
    yield [heading]
    header, *rows = as_text([rank_table(report, max(2, screen.height // 6))]).split("\n")
    yield [heading, Text(header, "dim"), *map(Text, rows)]


def _lines(report: Report, screen: Screen) -> Iterator[Lines]:
    rows = [
        Text.assemble(
            (f"{line.share:>4.0%} ", "bold"),
            (f"{line.kind:<9}", COLOURS.get(line.kind, "dim")),
            printable(phrases.frame_line(line.stack[0]) if line.stack else line.library_call or ""),
        )
        for line in report.lines
    ]
    for most in (1, 3, len(rows)) if rows else ():
        name = "Busiest lines" if report.lines[0].kind == "sampled" else "Lines that lose time"
        yield [screen.heading(name), *rows[:most]]
