"""Answers `whatif` and `compare`, or says why a run cannot."""

from __future__ import annotations

from collections.abc import Iterator

from gpuflow.advice.advise import AdvisedRun
from gpuflow.advice.data import hyper_thread_caveat, limit_as_subject
from gpuflow.analysis import compare as comparing
from gpuflow.analysis.whatif import Caveats, WhatIf, main_feed, predict
from gpuflow.errors import GpuflowError
from gpuflow.results import Settings


def what_if(run: AdvisedRun, settings: Settings, cores: float | None = None, gpu_speed: float = 1.0) -> WhatIf:
    if run.report.verdict == "inconclusive" or not run.report.step_ms:
        raise GpuflowError(f"This run cannot be replayed. {run.report.reason}")
    if gpu_speed != 1 and not run.evidence.on_gpu:
        raise GpuflowError("This run used no GPU, so there is none to make faster.")
    if (settings or cores) and main_feed(run.evidence) is None:
        raise GpuflowError("This run has no DataLoader that can be replayed, so only --gpu-speed can be answered.")
    answer, caveats = predict(run, settings, cores, gpu_speed)
    answer.note = " ".join(_notes(caveats)) or None
    if answer.predicted_speedup is None:
        answer.note = f"The model misses the recorded run by {abs(answer.model_error or 0):.0%}, so it gives no number."
    return answer


def _notes(caveats: Caveats) -> Iterator[str]:
    if caveats.must_shard:
        yield "The dataset is iterable: this holds only if it shards its samples between workers."
    elif caveats.needs_cuda:
        yield "The loader returns GPU tensors, which workers cannot make. It must return CPU tensors first."
    elif caveats.room:
        most, limit = caveats.room
        yield f"{limit_as_subject(limit)} has room for only {most} workers."
    if caveats.fixed:
        yield f"The framework that builds this loader has no argument for {' or '.join(caveats.fixed)}."
    if caveats.loaders > 1:
        yield f"{caveats.loaders} loaders feed each step, and a changed setting applies to all of them."
    if caveats.hyper_threads:
        yield hyper_thread_caveat(caveats.hyper_threads)


def compare(before: AdvisedRun, after: AdvisedRun) -> comparing.Comparison:
    for run in (before, after):
        if run.report.verdict == "inconclusive":
            raise GpuflowError(f"{run.report.run.folder} cannot be compared. {run.report.reason}")
    return comparing.compare(before, after)
