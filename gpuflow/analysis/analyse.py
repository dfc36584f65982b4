"""From a run folder to its report."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuflow.analysis import narrative, status
from gpuflow.analysis.causes import find_causes
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.hang import find_hang
from gpuflow.analysis.lost_time import costliest_lines
from gpuflow.analysis.memory import analyse_memory
from gpuflow.analysis.memory.usage import DeviceMemory
from gpuflow.analysis.model import CLASSES, Rank, Report, plain
from gpuflow.analysis.patterns import find_patterns
from gpuflow.analysis.tracks import EVALUATION, MAIN, WARMUP, Track
from gpuflow.analysis.verdict import breakdown_of, classify, stretch_of, verdict_of
from gpuflow.record.reader import Array, Run
from gpuflow.record.schema import Phase


@dataclass
class Analysis:
    """The report, with the series behind it for timelines and exports."""

    report: Report
    evidence: Evidence
    memory: DeviceMemory | None


def analyse(folder: Path) -> Analysis:
    with np.errstate(all="ignore"):  # a damaged record may hold any numbers
        return analyse_run(Run(folder))


def analyse_run(run: Run) -> Analysis:
    evidence = Evidence(run)
    report = Report(run=status.run_info(run), hosts=status.host_summaries(run), hang=find_hang(run))
    report.devices = [gpu.summary() for gpu in evidence.gpus.all]
    report.memory, memory = analyse_memory(evidence, report.run)
    report.model = narrative.model_size(evidence)
    report.lines = costliest_lines(evidence)
    if evidence.cohort:
        _describe_steps(evidence, report)
        _judge(evidence, report)
    else:
        report.reason = (
            "Waiting for the first step."
            if report.run.state == "running" and run.processes
            else status.why_no_steps(run)
        )
    report.headline = narrative.headline(report)
    report.warnings += [*status.notices(run), *sorted(run.warnings)]
    return Analysis(plain(report), evidence, memory)


def _describe_steps(evidence: Evidence, report: Report) -> None:
    by_rank: dict[int, list[Track]] = defaultdict(list)
    main: dict[Track, tuple[Array, int]] = {}
    classes = np.zeros(len(CLASSES))
    for track in evidence.tracks:
        by_rank[track.rank].append(track)
        main[track] = track.totals(track.role == MAIN), int(track.count[track.role == MAIN].sum())
    for track in (cohort[0] if cohort is not evidence.cohort else evidence.track for cohort in evidence.cohorts):
        classes += np.bincount(classify(track.seconds), track.count * (track.role == MAIN), len(CLASSES))
    report.ranks = [_rank(evidence, tracks, main) for _, tracks in sorted(by_rank.items())]
    report.steps = max(rank.steps for rank in report.ranks)
    report.step_classes = {f"{name}-bound": int(count) for name, count in zip(CLASSES, classes)}
    report.breakdown = breakdown_of(evidence.totals)
    training = sum((totals for totals, _ in main.values()), np.zeros(len(CLASSES)))
    report.training = stretch_of(training / len(by_rank), sum(steps for _, steps in main.values()) / len(by_rank))
    report.step_ms = report.training.step_ms
    evaluated = sum(int(track.count[track.role == EVALUATION].sum()) for track in evidence.tracks)
    if evaluated:
        report.evaluation = stretch_of(
            np.maximum(evidence.totals - training, 0) / len(by_rank), evaluated / len(by_rank)
        )

    track, tables = evidence.track, evidence.focus[0]
    report.gpu_used = evidence.on_gpu
    report.startup_seconds = max(0.0, min(track.steady_span[0] + track.time_shift for track in evidence.tracks))
    report.warmup_steps, report.skipped_steps = 1 + int((track.role == WARMUP).sum()), track.skipped
    report.overhead = track.probe_seconds / evidence.seconds if evidence.steady_steps and evidence.seconds else None
    gaps = tables.detail.gap[track.role[tables.detail.rows] == MAIN]
    if len(gaps):
        report.phases_ms = {name: 1e3 * float(gap) for name, gap in zip(Phase.NAMES, gaps.mean(axis=0)) if gap}
    report.copies = evidence.copies.summary()
    report.loaders = [feed.record.summary(feed.lost_share) for feed in evidence.feeds]
    samples = sum(
        feed.record.fetches * (feed.info.batch_size or 0) for feed in evidence.feeds if not feed.record.evaluates
    )
    if samples and main[track][0].sum():
        report.samples_per_second = len(evidence.cohort) * samples / float(main[track][0].sum())


def _rank(evidence: Evidence, tracks: list[Track], main: dict[Track, tuple[Array, int]]) -> Rank:
    totals = sum((evidence.track_totals[track] for track in tracks), np.zeros(len(CLASSES)))
    seconds, steps, last = float(totals.sum()), sum(main[track][1] for track in tracks), tracks[-1]
    gpu, together = evidence.gpus.of(last.source), last.identity.world_size > 1 and seconds > 0
    return Rank(
        rank=last.rank,
        host=last.source.host,
        device=f"GPU {gpu.info.index}" if gpu else last.binding.name if last.binding else "CPU",
        steps=sum(track.steps for track in tracks),
        step_ms=1e3 * sum(float(main[track][0].sum()) for track in tracks) / steps if steps else None,
        breakdown=breakdown_of(totals),
        waits_for_others=sum(float(track.waited[track.steady].sum()) for track in tracks) / seconds
        if together
        else None,
        others_wait_for_it=sum(track.waited_for for track in tracks) / seconds if together else None,
    )


def _judge(evidence: Evidence, report: Report) -> None:
    report.reason = narrative.doubt(evidence)
    if report.reason is None:
        report.verdict = verdict_of(evidence.totals)
        report.straggler_rank, report.straggler_doing = evidence.rank, narrative.straggler_doing(evidence)
        report.findings = find_causes(evidence)
        report.patterns = find_patterns(evidence)
    report.hints = list(narrative.hints(evidence, report))
    report.warnings += narrative.limits(evidence, report)
    size = evidence.track.identity.world_size
    if size > 1 and (missing := status.missing_ranks({track.rank for track in evidence.cohort}, size)):
        report.warnings.append(missing)
