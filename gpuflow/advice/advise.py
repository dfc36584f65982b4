"""From a run folder to its report."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.advice import attached, narrative, traced
from gpuflow.advice.blind_spots import blind_spots
from gpuflow.advice.edits import can_make
from gpuflow.advice.findings import finding_of
from gpuflow.advice.memory import holder_name
from gpuflow.advice.patterns import pattern_of
from gpuflow.analysis.analyse import Analysis, analyse
from gpuflow.analysis.diagnosis import Diagnosis
from gpuflow.analysis.job_time import job_time
from gpuflow.analysis.table.table import TimeTable
from gpuflow.importers.opening import are_traces, run_or_traces
from gpuflow.record.reader import Run
from gpuflow.results import Finding, Report, plain


@dataclass(kw_only=True)
class AdvisedRun(Analysis):
    report: Report


def advise(folder: Path, sources: Sequence[str] = (), has_just_ended: bool = False) -> AdvisedRun:
    run = Run(folder, sources)
    run.has_just_ended = has_just_ended
    return advise_from(run)


def advise_from(run: Run, overall: TimeTable | None = None, recent: Analysis | None = None) -> AdvisedRun:
    with np.errstate(all="ignore"):  # a damaged record may hold any numbers
        analysis = analyse(run, overall, recent)
        return AdvisedRun(**vars(analysis), report=plain(_report(analysis)))


def advise_on(names: Sequence[str | os.PathLike[str] | None], sources: Sequence[str] = ()) -> AdvisedRun:
    """A run by its folder or name, the latest run for None, or the traces of one job."""
    folder = run_or_traces(names)
    run = advise(folder, sources)
    if are_traces(names):  # The run imported from traces is deleted when this process ends.
        run.report.run.folder = run.figures.run.folder = " ".join(map(str, names))
    return run


Worded = tuple[Diagnosis[Any], Finding]


def _with_a_remedy_first(ranked: list[Worded]) -> list[Worded]:
    """Moves to the front the first finding that has a remedy and explains the same time as the top one."""
    usable = (pair for pair in ranked if pair[1].remedies and set(pair[0].classes) & set(ranked[0][0].classes))
    first = next(usable, None)
    return sorted(ranked, key=lambda pair: pair is not first)


def _report(analysis: Analysis) -> Report:
    report = plain(analysis.figures)  # a copy
    on_gpu = bool(report.gpu_used)

    def worded(diagnosis: Diagnosis[Any]) -> Finding:
        finding, once = finding_of(diagnosis, analysis.evidence), diagnosis.gain.once
        finding.job = job_time(analysis.evidence, report.run, finding.predicted_speedup, finding.speedup_range, once)
        return finding

    ranked = _with_a_remedy_first([(diagnosis, worded(diagnosis)) for diagnosis in analysis.diagnoses])
    report.findings = [finding for _, finding in ranked]
    report.efficiency.findings = [
        finding
        for found in analysis.efficiency_diagnoses
        if all(can_make(change.knob, found.origins) for change in found.changes)
        and ((finding := worded(found)).remedies or found.cause in narrative.NEEDLESS)
    ]
    report.efficiency.findings.sort(key=narrative.worth_of, reverse=True)
    for stage in report.stages:
        stage.finding = worded(found) if (found := analysis.stage_diagnoses.get(stage.name)) else None
    report.memory.findings = [
        finding_of(found, analysis.evidence, analysis.memory) for found in analysis.memory_diagnoses
    ]
    for holder in report.memory.holders:
        holder.variable = holder_name(holder)
    report.patterns = [pattern_of(rhythm, on_gpu) for rhythm in analysis.patterns]
    report.hang = narrative.hang_of(analysis.hang) if analysis.hang else None
    report.unexplained = narrative.unexplained_of(unknown) if (unknown := analysis.caveats.unexplained) else None
    report.reason = analysis.doubt and (attached.reason(analysis.doubt) or narrative.reason(analysis.doubt, report.run))
    report.straggler_doing = narrative.DOING.get(analysis.straggler_class or "")
    report.model.answer = narrative.model_answer(report.model)
    report.headline = narrative.headline(report, ranked[0][0] if ranked else None, analysis.caveats)
    if analysis.caveats.lost_steps and report.steps:
        report.headline += " That is from a damaged record, which lacks some of the steps."
    report.hints = list(narrative.hints(report, analysis.caveats))
    report.blind_spots = blind_spots(report, analysis.evidence)
    report.warnings = [*narrative.warnings(report, analysis.caveats), *sorted(analysis.evidence.run.warnings)]
    if analysis.evidence.outside:
        report.warnings[:0] = attached.warnings(analysis.evidence.outside, report)
    if traces := analysis.evidence.traces:
        report.warnings[:0] = traced.warnings(report, traces)
        if analysis.evidence.run.span:
            report.warnings.insert(0, "The shares of kernels, operators and the host's work are for the whole trace.")
    return report
