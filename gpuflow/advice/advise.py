"""From a run folder to its report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuflow.advice import narrative
from gpuflow.advice.findings import finding_of
from gpuflow.advice.memory import holder_name
from gpuflow.advice.patterns import pattern_of
from gpuflow.analysis.analyse import Analysis, analyse
from gpuflow.record.reader import Run
from gpuflow.results import Report, plain


@dataclass(kw_only=True)
class AdvisedRun(Analysis):
    report: Report


def advise(folder: Path, sources: Sequence[str] = ()) -> AdvisedRun:
    with np.errstate(all="ignore"):  # a damaged record may hold any numbers
        analysis = analyse(Run(folder, sources))
        return AdvisedRun(**vars(analysis), report=plain(_report(analysis)))


def _report(analysis: Analysis) -> Report:
    report = plain(analysis.figures)  # a copy
    on_gpu = bool(report.gpu_used)
    report.findings = [finding_of(diagnosis, on_gpu) for diagnosis in analysis.diagnoses]
    report.memory.findings = [finding_of(diagnosis, on_gpu) for diagnosis in analysis.memory_diagnoses]
    for holder in report.memory.holders:
        holder.variable = holder_name(holder)
    report.patterns = [pattern_of(rhythm, on_gpu) for rhythm in analysis.patterns]
    report.hang = narrative.hang_of(analysis.hang) if analysis.hang else None
    report.reason = narrative.reason(analysis.doubt) if analysis.doubt else None
    report.straggler_doing = narrative.DOING.get(analysis.straggler_class or "")
    report.model.answer = narrative.model_answer(report.model)
    report.headline = narrative.headline(report, next(iter(analysis.diagnoses), None))
    report.hints = list(narrative.hints(report, analysis.caveats))
    report.warnings = [*narrative.warnings(report, analysis.caveats), *sorted(analysis.evidence.run.warnings)]
    return report
