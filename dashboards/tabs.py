"""Each tab's cards, and what fills them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpuflow import explain, units
from gpuflow.advice.data import sample_list
from gpuflow.advice.questions import compare, what_if
from gpuflow.analysis.lost_time import lost_stacks, sampled_stacks
from gpuflow.analysis.thresholds import CLOSE_ENOUGH
from gpuflow.analysis.whatif import main_feed
from gpuflow.errors import GpuflowError
from gpuflow.report import phrases
from gpuflow.report.document import Block, Heading, Items, Table
from gpuflow.report.full import MAX_ROWS, memory_blocks, report_blocks
from gpuflow.results import Loader, Settings

from . import memory_figures, summary_figures
from .choices import Choices
from .flame_figure import flame_figure
from .markup import Element, empty, from_blocks, note, tag
from .plotting import Figure
from .snapshots import Snapshot
from .timeline_figure import range_figure, timeline_figure

WORKER_COUNTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


@dataclass(frozen=True)
class Card:
    name: str
    title: str = ""
    has_figure: bool = True
    half: bool = False


@dataclass
class Content:
    figure: Figure | None = None
    text: Element | None = None


Contents = dict[str, Content]  # a card that is left out is hidden


@dataclass(frozen=True)
class Tab:
    name: str
    title: str
    fill: Callable[[Snapshot, Choices], Contents]
    cards: tuple[Card, ...]
    needs_all_ranks: bool = True

    def contents(self, snapshot: Snapshot | None, choices: Choices) -> Contents:
        try:
            if snapshot is None or (snapshot.unread and self.needs_all_ranks):
                raise GpuflowError("This appears once the run has been read.")
            return self.fill(snapshot, choices)
        except GpuflowError as error:
            return {self.cards[0].name: Content(text=empty(str(error)))}


def _or_else(figure: Figure | None, caption: str, missing: str) -> Content:
    return Content(figure, (note(caption) if caption else None) if figure else empty(missing))


def _timeline(snapshot: Snapshot, choices: Choices) -> Contents:
    window, rank = choices.window or snapshot.timeline.extent, choices.number("rank", 0, 1 << 20)
    lanes = snapshot.lanes(None if rank is None else int(rank), window)
    figure = timeline_figure(snapshot.timeline, snapshot.report, window, lanes)
    caption = f"No steps of rank {rank:.0f} have been read." if rank is not None and lanes is None else ""
    return {"timeline": _or_else(figure, caption, "Nothing has been sampled yet.")}


def _lost_time(snapshot: Snapshot, choices: Choices) -> Contents:
    evidence, timeline, window = snapshot.analysis.evidence, snapshot.timeline, choices.window
    if evidence.cohort:
        flame = flame_figure("lost time", lost_stacks(evidence, window))
        device = "GPU" if evidence.on_gpu else "model"
        caption = f"Time in which rank {evidence.track.rank}'s {device} waited, by the code that held it up."
    else:
        flame = flame_figure("all samples", {"sampled": sampled_stacks(evidence, window)})
        caption = "No steps were seen, so this is all sampled time, lost or not."
    missing = "No lost time is traced to a line in this range." if evidence.cohort else "No stacks were sampled here."
    contents = {"flame": _or_else(flame, f"{caption} Click a box to open it.", missing)}
    if strip := range_figure(timeline, snapshot.report, window or timeline.extent):
        contents["range"] = Content(strip)
    return contents


def _ranks(snapshot: Snapshot, choices: Choices) -> Contents:
    timeline, report = snapshot.timeline, snapshot.report
    figure = summary_figures.stall_figure(timeline, choices.window or timeline.extent)
    caption = "What each rank lost by itself, without its waits for the others. A cell shows its worst step."
    contents = {"stalls": _or_else(figure, caption, "There are no steady steps in this range.")}
    if report.ranks:
        worst = sorted(report.ranks, key=lambda rank: -(rank.others_wait_for_it or 0))[:MAX_ROWS]
        rows = [
            [str(rank.rank), f"{rank.host} {rank.device}", f"{rank.steps:,}", phrases.milliseconds(rank.step_ms),
             phrases.share(rank.waits_for_others), phrases.share(rank.others_wait_for_it)]
            for rank in worst
        ]  # fmt: skip
        header = ["rank", "device", "steps", "each", "waits for others", "is waited for"]
        contents["rank-table"] = Content(text=from_blocks([Table(header, rows)]))
    return contents


def _loaders(snapshot: Snapshot, choices: Choices) -> Contents:
    if not snapshot.report.loaders:
        raise GpuflowError("No loader has been seen.")
    return {"loaders": Content(text=tag("div", "", *map(_loader, snapshot.report.loaders)))}


def _loader(loader: Loader) -> Element:
    name = loader.type + (f" of {loader.dataset}" if loader.dataset else "")
    where = f"{phrases.location(loader.created_at)}: " if loader.created_at else ""
    settings = ", ".join(f"{key}={value}" for key, value in loader.settings.items() if value is not None)
    times = {"the loop waits": loader.wait_ms, "load": loader.load_ms, "collate": loader.collate_ms}
    times |= {"sampler": loader.sampler_ms, "receive": loader.receive_ms, "pin": loader.pin_ms}
    facts = {"of the run lost": phrases.share(loader.lost_share)}
    facts |= {f"{stage}, a batch": phrases.milliseconds(ms) for stage, ms in times.items() if ms is not None}
    rows = [
        tag(
            "tr", "",
            tag("td", "", item.name),
            tag("td", "", phrases.milliseconds(item.ms_per_sample)),
            tag("td", "", phrases.share(item.share)),
            tag("td", "meter", tag("i", "", style={"width": f"{min(item.share, 1):.1%}"})),
        )
        for item in loader.transforms[: 2 * MAX_ROWS]
    ]  # fmt: skip
    head = tag("tr", "", *(tag("th", "", text) for text in ("transform", "a sample", "of loading", "")))
    slowest = sample_list(loader.slowest_samples)
    return tag(
        "div",
        "loader document",
        tag("h3", "", f"{name} ({loader.role})"),
        note(where + settings),
        tag("div", "facts", *(tag("div", "", tag("b", "", v), tag("span", "", k)) for k, v in facts.items())),
        tag("table", "", tag("thead", "", head), tag("tbody", "", *rows))
        if rows
        else note("No transforms were timed. gpuflow finds them in a dataset's attributes, such as a Compose."),
        note(f"Slowest samples: {slowest}.") if slowest else None,
    )


def _what_if(snapshot: Snapshot, choices: Choices) -> Contents:
    analysis, evidence = snapshot.analysis, snapshot.analysis.evidence
    if snapshot.report.verdict == "inconclusive":
        raise GpuflowError(f"There is nothing to replay without a verdict. {snapshot.report.reason}")
    feed = main_feed(evidence)
    if feed is None:
        raise GpuflowError("This run has no DataLoader that can be replayed.")
    settings: Settings = {
        name: value for name in ("pin_memory", "persistent_workers") if (value := choices.switch(name)) is not None
    }
    if prefetch := choices.number("prefetch_factor", 1, 1024):
        settings["prefetch_factor"] = int(prefetch)
    cores, speed = choices.number("cores", 0.1, 1e5), choices.number("gpu_speed", 0.01, 1000) or 1.0
    recorded = feed.info.num_workers
    most = max(8, 2 * recorded, 2 * (cores or evidence.cores) / evidence.local_ranks)
    answers = {}
    for workers in sorted({recorded, *(count for count in WORKER_COUNTS if count <= most)}):
        answer = answers[workers] = what_if(analysis, settings | {"num_workers": workers}, cores, speed)
        if answer.predicted_speedup is None:
            raise GpuflowError(answer.note or "This run cannot be replayed.")
    top = max(answer.predicted_speedup or 0 for answer in answers.values())
    enough, best = next(pair for pair in answers.items() if (pair[1].predicted_speedup or 0) >= CLOSE_ENOUGH * top)
    sentences = [
        f"With {units.plural(best.cores, 'core')}, num_workers={enough} is enough: "
        f"{units.ratio(best.predicted_speedup)} this run's speed, and then {best.next_bottleneck}-bound.",
        f"This is replayed, by a model that reproduces the run within {abs(best.model_error or 0):.1%}.",
        *dict.fromkeys(answer.note for answer in answers.values() if answer.note),
    ]
    figure = summary_figures.workers_figure(snapshot.report, answers, recorded)
    return {"workers": Content(figure, note(" ".join(sentences)))}


def _memory(snapshot: Snapshot, choices: Choices) -> Contents:
    analysis, report, window = snapshot.analysis, snapshot.report, choices.window
    figure = memory_figures.device_memory_figure(analysis, snapshot.timeline.whole, window)
    caption = f"Rank {report.memory.rank}, whose GPU has {units.size(report.memory.total)}."
    missing = "This run used no GPU." if report.gpu_used is False else "No GPU memory has been read."
    contents = {"device-memory": _or_else(figure, caption, missing)}
    if host := memory_figures.host_memory_figure(snapshot.timeline, report, window):
        contents["host-memory"] = Content(host, note("In use by all of the machine's processes."))
    if fit := memory_figures.stored_fit(analysis.evidence.run.folder):
        contents["batch"] = Content(memory_figures.batch_figure(fit, False), note("From the trials of gpuflow fit."))
    elif ((oom := report.memory.oom) and oom.fatal) or any(leak.where == "device" for leak in report.memory.leaks):
        reason = "A run that leaks or runs out of memory gives no estimate. gpuflow fit measures it."
        contents["batch"] = Content(text=empty(reason))
    elif fit := memory_figures.estimated_fit(report):
        caption = "An estimate from this run's one batch size. gpuflow fit measures it."
        contents["batch"] = Content(memory_figures.batch_figure(fit, True), note(caption))
    if blocks := list(memory_blocks(report.memory)):
        contents["holders"] = Content(text=from_blocks(blocks))
    return contents


def _compare(snapshot: Snapshot, choices: Choices) -> Contents:
    from gpuflow.report.answers import comparison_blocks  # it loads the trials, which no other tab needs

    folders = choices.others.folders() if choices.others else {}
    if not folders or not choices.others:
        raise GpuflowError("There is no other run beside this one. Name one with gpuflow dashboard --compare RUN.")
    if choices.text("other") not in folders:
        raise GpuflowError("Choose a run to compare with.")
    comparison = compare(choices.others.analysis(folders[choices.text("other")]), snapshot.analysis)
    return {
        "comparison": Content(summary_figures.comparison_figure(comparison)),
        "changes": Content(text=from_blocks(comparison_blocks(comparison))),
    }


def _explain(snapshot: Snapshot, choices: Choices) -> Contents:
    if not choices.text("log").strip():
        return {}
    found = explain.explain_text(choices.text("log"))
    sizes = {"requested": found.requested, "total": found.total, "free": found.free}
    sizes |= {"live tensors": found.allocated, "tensors and cache": found.reserved, "allowed": found.allowed}
    sizes |= {f"process {process.pid}": process.bytes for process in found.other_processes[:8]}
    facts = (
        tag("div", "", tag("b", "", units.size(size)), tag("span", "", name))
        for name, size in sizes.items()
        if size is not None
    )
    errors = [f"Line {error.line}: {error.title} ({error.cause})" for error in found.errors]
    others: Iterable[Block] = [Heading("Errors in this log", 3), Items(errors)] if len(errors) > 1 else []
    text = tag(
        "div",
        "document",
        tag("div", "eyebrow", f"cause · {found.cause}"),
        tag("h3", "", found.title),
        tag("p", "", found.summary),
        tag("div", "facts", *facts),
        tag("h4", "", "What to do, in order"),
        tag("ol", "", *(tag("li", "", fix) for fix in found.fixes)),
        from_blocks(others),
    )
    return {"explanation": Content(text=text)}


def _report(snapshot: Snapshot, choices: Choices) -> Contents:
    return {"report": Content(text=from_blocks(report_blocks(snapshot.report)))}


TABS = (
    Tab("timeline", "Timeline", _timeline, (Card("timeline"),), needs_all_ranks=False),
    Tab("lost", "Lost time", _lost_time, (Card("range"), Card("flame", "Lost time by line"))),
    Tab("ranks", "Ranks", _ranks, (Card("stalls", "Stalls by rank and step"), Card("rank-table", has_figure=False))),
    Tab("loaders", "Loaders", _loaders, (Card("loaders", has_figure=False),)),
    Tab("what-if", "What if", _what_if, (Card("workers", "Throughput against workers"),)),
    Tab(
        "memory",
        "Memory",
        _memory,
        (
            Card("device-memory", "GPU memory"),
            Card("batch", "Memory against batch size", half=True),
            Card("host-memory", "Host memory", half=True),
            Card("holders", "What holds it", has_figure=False),
        ),
    ),
    Tab("compare", "Compare", _compare, (Card("comparison", "Two runs"), Card("changes", has_figure=False))),
    Tab("explain", "Explain an error", _explain, (Card("explanation", has_figure=False),)),
    Tab("report", "Report", _report, (Card("report", has_figure=False),)),
)
