"""The full report, as a document."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from msgspec.structs import astuple

from gpuflow import units
from gpuflow.advice.narrative import efficiency_comes_first, ending, memory_comes_first, title
from gpuflow.advice.slow_loading import SAMPLES_LISTED, sample_list
from gpuflow.advice.wasted_compute import rate_of
from gpuflow.report import phrases
from gpuflow.report.document import Block, Code, Heading, Items, Paragraph, Table
from gpuflow.report.finding import Row, first_finding, rows_of
from gpuflow.report.phrases import ABSENT, milliseconds, share, size
from gpuflow.report.tables import card_blocks, holder_blocks, loading_parts, trace_blocks
from gpuflow.results import CLASSES, Breakdown, Finding, Loader, Memory, Report

MAX_ROWS = 16
_SHORT_CLASSES = ("data", "transfer", "compute", "host", "comm.")


def report_blocks(report: Report) -> list[Block]:
    advice = (efficiency_blocks, _findings) if efficiency_comes_first(report) else (_findings, efficiency_blocks)
    speed = *advice, stage_blocks, _time, trace_blocks, _patterns, line_blocks, _loaders, _ranks, card_time_blocks
    sections = (_opening, *((_memory, *speed) if memory_comes_first(report) else (*speed, _memory)), _machine, _notes)
    return [block for section in sections for block in section(report)]


def brief_blocks(report: Report) -> list[Block]:
    finding = first_finding(report)
    rows = [row for row in rows_of(finding) if row.brief] if finding else []
    return [Heading(f"gpuflow: {title(report)}", 3), Paragraph(report.headline), *row_blocks(rows)]


def _opening(report: Report) -> Iterator[Block]:
    run = report.run
    yield Heading(f"gpuflow: {title(report)}", 1)
    yield Paragraph(report.headline)
    facts = [
        f"Command: {phrases.command_line(run)}",
        f"Run: {units.duration(run.seconds)}, {ending(run)}" + (f" ({run.error})" if run.error else ""),
        report.steps
        and f"Steps: {report.steps:,}"
        + (f", {milliseconds(report.step_ms)} each" if report.step_ms else "")
        + (f", {report.samples_per_second:,.0f} samples a second" if report.samples_per_second else "")
        + (f", {report.tokens_per_second:,.0f} tokens a second" if report.tokens_per_second else ""),
        (device := phrases.device_line(report)) and f"Device: {device}",
        run.overrides and "Set: " + ", ".join(f"{name}={value}" for name, value in run.overrides.items()),
        report.straggler_rank is not None and f"Straggler: rank {report.straggler_rank}, {report.straggler_doing}",
        report.cost and f"Cost: {phrases.cost_line(report.cost)}",
        not (report.trace or phrases.is_from_outside(report))
        and f"{'Model:' if report.gpu_used is False else 'Is the model too small for this GPU?'} {report.model.answer}",
    ]
    yield Items([fact for fact in facts if isinstance(fact, str) and fact])
    if report.hang:
        yield Heading("Hang")
        yield Paragraph(report.hang.summary)
        yield Code([phrases.frame_line(frame) for frame in report.hang.stack])


def finding_blocks(finding: Finding, number: int) -> Iterator[Block]:
    yield Heading(f"{number}. {finding.cause}", 3)
    yield from row_blocks(rows_of(finding))
    yield Paragraph(f"`gpuflow help {finding.cause}` explains this cause.")


def row_blocks(rows: Iterable[Row]) -> Iterator[Block]:
    forms = {
        "cause": "text",
        "gain": "text",
        "job": "text",
        "where": "edit",
        "paste": "edit",
        "line": "code",
        "caller": "code",
        "call": "code",
    }
    for form, members in itertools.groupby(rows, lambda row: forms.get(row.role)):
        group = list(members)
        if form == "text":
            yield from (Paragraph(row.text) for row in group)
        elif form == "code":
            yield Code([row.text if row.role == "line" else f"  {row.label} {row.text}" for row in group])
        elif form == "edit":
            for where, paste in zip(group[::2], group[1::2]):
                joint = " " if paste.label == "to" else ", and " if where.label == "Change" else ", "
                yield Paragraph(f"{where.label} {where.text}{joint}{paste.label}:")
                yield Code(paste.text.split("\n"), to_paste=True)
        else:
            yield Items([row.text if row.role == "evidence" else f"{row.label}: {row.text}" for row in group])


def _findings(report: Report) -> Iterator[Block]:
    if report.verdict != "inconclusive" and (report.findings or not efficiency_comes_first(report)):
        yield Heading("What to change" + " for speed" * memory_comes_first(report))
        if not report.findings:
            yield Paragraph("Nothing: gpuflow found no change to the loop or its loaders that would gain 5%.")
    for number, finding in enumerate(report.findings, 1):
        yield from finding_blocks(finding, number)


_PARTS = {
    "generation": "Generating with {}",
    "rewards": "Computing rewards in {}",
    "frozen": "Running {}, frozen,",
    "no_grad": "Running {} without gradients",
    "recompute": "Computing the activations of {} again",
}


def efficiency_blocks(report: Report) -> Iterator[Block]:
    efficiency, facts = report.efficiency, []
    if rate := phrases.efficiency_line(efficiency):
        facts.append(f"A step does {(efficiency.flops_per_step or 0) / 1e9:,.2f} GFLOP, at {rate}")
        facts += ["gpuflow does not know this GPU's peak, so there is no MFU."] * bool(
            report.gpu_used and not efficiency.peak_tflops
        )
    elif efficiency.precision and report.gpu_used and not efficiency.tflops:
        facts.append(
            "The FLOPs of a step could not be counted, as happens when part of the model is recurrent or unused. "
            "`gpuflow tune --numerics` counts them in a trial."
        )
    if efficiency.padding_share is not None:
        facts.append(f"{share(efficiency.padding_share)} of the positions in the batches are padding.")
    if report.generation and (rate := rate_of(report.generation)):
        facts.append(f"Generation makes {rate}.")
    facts += [
        f"{_PARTS[part.kind].format(part.name)} takes {share(part.share)} of the time." for part in efficiency.parts
    ]
    activity = {"SMs": efficiency.sm_activity, "tensor cores": efficiency.tensor_core_activity}
    if known := [
        f"{name} {share(value)}"
        for name, value in {**activity, "memory": efficiency.memory_activity}.items()
        if value is not None
    ]:
        facts.append(f"Active, by the GPU's own counters: {', '.join(known)}.")
    if facts or efficiency.findings:
        yield Heading("Efficiency")
        yield Items(facts)
    for number, finding in enumerate(efficiency.findings, 1):
        yield from finding_blocks(finding, number)


def _shares(breakdown: Breakdown) -> list[str]:
    return [share(getattr(breakdown, name)) for name in CLASSES]


def stage_blocks(report: Report) -> Iterator[Block]:
    if not report.stages:
        return
    yield Heading("Stages of the whole run")
    judged = report.verdict != "inconclusive"
    rows = [
        [
            stage.name,
            units.duration(stage.seconds),
            share(stage.share),
            (judged and stage.verdict) or ABSENT,
            stage.finding.cause if stage.finding else ABSENT,
        ]
        for stage in report.stages
    ]
    yield Table(["stage", "time", "share", "verdict", "finding"], rows)
    shown = {finding.cause for finding in report.findings}
    for stage in report.stages:
        if stage.finding and stage.finding.cause not in shown:
            yield Heading(f"For {stage.name}: {stage.finding.cause}", 3)
            yield from row_blocks(rows_of(stage.finding))


def _time(report: Report) -> Iterator[Block]:
    if not report.training or not report.training.seconds:
        return
    yield Heading("Where the time goes")
    parts = [("steps", report.training), ("evaluation", report.evaluation)]
    rows = [
        [name, units.duration(part.seconds), milliseconds(part.step_ms), *_shares(part.breakdown)]
        for name, part in parts
        if part
    ]
    whole = _shares(report.breakdown)
    differs = len(rows) > 1 or (report.trace is not None and whole != _shares(report.training.breakdown))
    yield Table(["", "time", "each", *_SHORT_CLASSES], rows + [["in all", "", "", *whole]] * differs)
    if report.trace:
        if differs:
            yield Paragraph("The host ran ahead, so the trace also holds the GPU's work on the steps before these.")
        if report.warmup_steps:
            yield Paragraph(f"This leaves out {units.plural(report.warmup_steps, 'warm-up step')}.")
        return
    facts = [
        *[
            f"This leaves out {units.duration(report.startup_seconds)} of start-up, "
            f"which includes {units.plural(report.warmup_steps or 0, 'warm-up step')}."
        ]
        * (report.startup_seconds is not None),
        "Steps, by what held each up: "
        + ", ".join(f"{count:,} {name}" for name, count in report.step_classes.items() if count)
        + ".",
        f"Phases on the {'GPU' if report.gpu_used else 'host'}'s clock: "
        + ", ".join(f"{name} {milliseconds(ms)}" for name, ms in report.phases_ms.items())
        + ".",
    ]
    if copies := report.copies:
        rate = f", at {units.number(copies.gigabytes_per_second)} GB/s" if copies.gigabytes_per_second else ""
        facts.append(
            f"Copies to the GPU: {units.number(copies.per_step)} a step, "
            f"{size(copies.bytes_per_step)} in {milliseconds(copies.ms_per_step)}"
            f"{rate}; {share(copies.pinned_share)} pinned, {share(copies.blocking_share)} blocking."
        )
    yield Items(facts)


def _patterns(report: Report) -> Iterator[Block]:
    if report.patterns:
        yield Heading("Over time")
        yield Items([pattern.summary for pattern in report.patterns])


def line_blocks(report: Report) -> Iterator[Block]:
    if report.lines:
        yield Heading("Sampled time by line" if report.lines[0].kind == "sampled" else "Lost time by line")
        rows = [
            [
                share(line.share),
                line.kind,
                f"{phrases.location(line.stack[0])} in {line.stack[0].function}" if line.stack else ABSENT,
                (line.library_call or "").rpartition(" > ")[2],
            ]
            for line in report.lines
        ]
        yield Table(["share", "waits for", "line", "which calls"], rows)


def _loaders(report: Report) -> Iterator[Block]:
    if report.loaders:
        yield Heading("Loaders")
    for loader in report.loaders:
        where = f" at {phrases.location(loader.created_at)}" if loader.created_at else ""
        yield Heading(f"{loader.type}{f' of {loader.dataset}' if loader.dataset else ''}{where} ({loader.role})", 3)
        yield Items(list(_loader_facts(loader)))
        if loader.transforms:
            rows = [[item.name, milliseconds(item.ms_per_sample), share(item.share)] for item in loading_parts(loader)]
            yield Table(["transform", "a sample", "of loading"], rows)


def _loader_facts(loader: Loader) -> Iterator[str]:
    if loader.settings:
        yield ", ".join(f"{name}={value}" for name, value in loader.settings.items() if value is not None)
    shapes = f" of {size(loader.batch_bytes)}: {' '.join(loader.batch_shapes)}" if loader.batch_shapes else ""
    yield f"{units.plural(loader.batches, 'batch', 'batches')}{shapes}; it costs {share(loader.lost_share)} of the run."
    times = {"wait": loader.wait_ms, "load": loader.load_ms, "collate": loader.collate_ms, "sampler": loader.sampler_ms}
    times |= {"receive": loader.receive_ms, "pin": loader.pin_ms}
    if known := [f"{name} {milliseconds(ms)}" for name, ms in times.items() if ms is not None]:
        yield f"For each batch: {', '.join(known)}."
    if wait := phrases.core_wait(loader):
        yield wait
    if loader.cpu_share is not None:
        yield f"Making a batch is {share(loader.cpu_share)} CPU time and {share(1 - loader.cpu_share)} waiting on I/O."
    if loader.worker_startup_ms is not None:
        yield f"Workers take {milliseconds(loader.worker_startup_ms)} to start; {units.plural(loader.epochs, 'epoch')}."
    if loader.slowest_samples:
        yield f"Slowest samples: {sample_list(loader.slowest_samples[:SAMPLES_LISTED])}"


def _ranks(report: Report) -> Iterator[Block]:
    if len(report.ranks) > 1:
        yield Heading(
            "Ranks"
            if len(report.ranks) <= MAX_ROWS
            else f"Ranks: the {MAX_ROWS} most waited for, of {len(report.ranks):,}"
        )
        yield rank_table(report)


def rank_table(report: Report, most: int = MAX_ROWS) -> Table:
    worst = sorted(report.ranks, key=lambda rank: -(rank.others_wait_for_it or 0))[:most]
    rows = [
        [
            str(rank.rank),
            f"{rank.host} {rank.device or ''}".strip(),
            f"{rank.steps:,}" if rank.steps else ABSENT,
            milliseconds(rank.step_ms),
            share(rank.waits_for_others),
            share(rank.others_wait_for_it),
        ]
        for rank in sorted(worst, key=lambda rank: rank.rank)
    ]
    return Table(["rank", "device", "steps", "each", "waits", "is waited for"], rows)


def card_time_blocks(report: Report) -> Iterator[Block]:
    cards = [(device, device.time) for device in report.devices if device.time]
    if len(cards) > 1:
        yield Heading("Each GPU" if len(cards) <= MAX_ROWS else f"The {MAX_ROWS} least busy GPUs, of {len(cards):,}")
        several_hosts, rows = len(report.hosts) > 1, []
        for device, time in (
            cards if len(cards) <= MAX_ROWS else sorted(cards, key=lambda card: card[1].computing)[:MAX_ROWS]
        ):
            seconds = astuple(time)
            rows.append(
                [
                    f"{device.host} " * several_hosts + str(device.index),
                    *(share(one / (sum(seconds) or 1)) for one in seconds),
                ]
            )
        yield Table(["GPU", "start-up", "computes", "waits for others", "stalls", "after", "unused"], rows)


def _memory(report: Report) -> Iterator[Block]:
    if report.memory.findings or report.memory.peak_allocated is not None:
        yield Heading("Memory")
        yield from memory_blocks(report.memory)


def memory_blocks(memory: Memory) -> Iterator[Block]:
    for number, finding in enumerate(memory.findings, 1):
        yield from finding_blocks(finding, number)
    if memory.findings and memory.peak_allocated is not None:
        yield Heading("Where the memory went", 3)
    if memory.peak_allocated is not None:
        facts = [
            (
                f"Rank {memory.rank} peaked at {size(memory.peak_allocated)} of live tensors and "
                f"{size(memory.peak_reserved)} reserved, of {size(memory.total)}."
            ),
        ]
        if split := memory.split:
            facts.append(
                f"{'When it ran out' if memory.oom and memory.oom.fatal else 'Of the peak'}: "
                f"parameters {size(split.parameters)}, gradients {size(split.gradients)}, optimizer state "
                f"{size(split.optimizer_state)}, batch {size(split.batch)}, "
                f"activations and the rest {size(split.activations)}."
            )
        if (oom := memory.oom) and oom.fatal and oom.batch:
            facts.append(
                f"The failing batch was {' '.join(oom.batch)}; the largest before it, "
                f"{' '.join(oom.largest_earlier_batch) or 'none'}."
            )
        yield Items(facts)
    if memory.phases:
        rows = [
            [
                phase.phase + ", where it ran out" * phase.ran_out,
                *map(size, (phase.allocated, phase.reserved, phase.peak)),
            ]
            for phase in memory.phases
        ]
        yield Table(["phase", "live at its end", "reserved", "peak inside it"], rows)
    yield from card_blocks(memory)
    yield from holder_blocks(memory)


def _machine(report: Report) -> Iterator[Block]:
    if report.hosts:
        yield Heading("Machine")

    def figure(value: float | None, unit: str) -> str:
        return ABSENT if value is None else f"{value:.0f} {unit}"

    if devices := ([one for one in report.devices if one.ranks or one.time] or report.devices)[:MAX_ROWS]:
        rows = [
            [
                f"{d.index} {d.name or ''}",
                share(d.utilisation),
                size(d.peak_memory_used),
                figure(d.power_watts, "W"),
                figure(d.temperature, "C"),
                figure(d.clock_mhz, "MHz"),
                ", ".join(d.slowdown_reasons),
            ]
            for d in devices
        ]
        yield Table(["GPU", "busy", "memory", "power", "temp.", "clock", "slowed by"], rows)
    if report.hosts:
        yield Items(
            [
                f"{host.host}: {host.cores:g} of {host.machine_cores} cores usable, {share(host.cpu)} busy; at least "
                f"{size(host.least_ram_available)} of {size(host.ram)} RAM free; "
                f"/dev/shm {size(host.peak_shm_used)} of "
                f"{size(host.shm)}; {size(host.disk_read_bytes)} read from disk."
                for host in report.hosts[:MAX_ROWS]
            ]
        )


def _notes(report: Report) -> Iterator[Block]:
    overhead = (
        [f"gpuflow's own measuring took about {report.overhead:.1%} of the steps' time."]
        if report.overhead is not None
        else []
    )
    if notes := [*report.hints, *report.warnings, *overhead]:
        yield Heading("Notes")
        yield Items(notes)
    if report.blind_spots:
        yield Heading("What gpuflow cannot see in this job")
        yield Items(report.blind_spots)
