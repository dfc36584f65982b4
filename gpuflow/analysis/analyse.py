"""From a run to its figures and diagnoses."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuflow.analysis import judgement
from gpuflow.analysis.causes import find_causes
from gpuflow.analysis.diagnosis import Diagnosis
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.facts import status
from gpuflow.analysis.facts.hang import Stopped, find_hang
from gpuflow.analysis.lost_time import costliest_lines
from gpuflow.analysis.memory import analyse_memory
from gpuflow.analysis.memory.usage import DeviceMemory
from gpuflow.analysis.over_time.patterns import Rhythm, find_patterns
from gpuflow.analysis.steps.tracks import EVALUATION, MAIN, WARMUP, Track
from gpuflow.analysis.steps.verdict import breakdown_of, classify, stretch_of, verdict_of
from gpuflow.record.reader import Array, Run
from gpuflow.record.schema import Phase
from gpuflow.results import CLASSES, Rank, Report


@dataclass(kw_only=True)
class Analysis:
    figures: Report  # with its numbers, and none of its sentences or findings
    evidence: Evidence  # the series behind them, for timelines and exports
    memory: DeviceMemory | None = None
    diagnoses: list[Diagnosis[Any]] = field(default_factory=list)
    memory_diagnoses: list[Diagnosis[Any]] = field(default_factory=list)
    patterns: list[Rhythm] = field(default_factory=list)
    hang: Stopped | None = None
    doubt: judgement.Doubt | None = None
    straggler_class: str | None = None
    caveats: judgement.Caveats = field(default_factory=judgement.Caveats)


def analyse(run: Run) -> Analysis:
    evidence = Evidence(run)
    figures = Report(run=status.run_info(run), hosts=status.host_summaries(run), lines=costliest_lines(evidence))
    figures.devices, figures.model = [gpu.summary() for gpu in evidence.gpus.all], judgement.model_size(evidence)
    analysis = Analysis(figures=figures, evidence=evidence, hang=find_hang(run))
    figures.memory, analysis.memory, analysis.memory_diagnoses = analyse_memory(evidence, figures.run)
    if evidence.cohort:
        _describe_steps(evidence, figures)
        analysis.doubt = judgement.doubt(evidence)
    else:
        analysis.doubt = judgement.Doubt(judgement.why_no_steps(run, figures.run.state == "running"))
    if analysis.doubt is None:
        figures.verdict, figures.straggler_rank = verdict_of(evidence.totals), evidence.rank
        analysis.straggler_class = judgement.straggler_class(evidence)
        analysis.diagnoses, analysis.patterns = find_causes(evidence), find_patterns(evidence)
    analysis.caveats = judgement.caveats(evidence, figures)
    return analysis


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
        feed.record.fetches * (feed.record.batch_size or 0) for feed in evidence.feeds if not feed.record.evaluates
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
