"""Answers "what if": other loader settings, more cores, or a faster GPU."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from msgspec import Struct

from gpuflow.analysis.analyse import Analysis
from gpuflow.analysis.causes.transfer import pinned_time_ratio
from gpuflow.analysis.evidence import Evidence, Feed
from gpuflow.analysis.model import COMPUTE, DATA, Settings, plain
from gpuflow.analysis.replay import Prediction
from gpuflow.analysis.tracks import MAIN
from gpuflow.analysis.verdict import HEALTHY_STALL
from gpuflow.errors import GpuflowError


class WhatIf(Struct, kw_only=True):
    settings: Settings
    cores: float
    gpu_speed: float
    recorded_step_ms: float
    step_ms: float | None = None
    predicted_speedup: float | None = None
    speedup_range: tuple[float, float] | None = None
    next_bottleneck: str | None = None
    model_error: float | None = None
    note: str | None = None


def main_feed(evidence: Evidence) -> Feed | None:
    """The loader that costs most or, if none costs anything, the one that feeds most steps."""
    feeds = [feed for feed in evidence.feeds if feed.replay] if evidence.cohort else []
    return max(feeds, key=lambda feed: (round(feed.lost_share, 2), feed.record.fetches), default=None)


def sustained_step_seconds(evidence: Evidence) -> float:
    """A short run's time for each step, with evaluation and epoch changes, but without its workers' head start."""
    track, feed = evidence.track, main_feed(evidence)
    first, last = int(track.steady.argmax()), len(track.end)
    if feed and feed.info.num_workers and not feed.record.evaluates:
        workers, epochs = feed.info.num_workers, feed.record.epoch_starts[feed.record.epoch_starts >= first]
        fetched = np.cumsum(feed.record.fetched)
        drained = int(np.searchsorted(fetched, workers * (feed.info.prefetch_factor or 2))) + 1
        if len(epochs) >= 2:
            first, last = int(epochs[0]), int(epochs[-1])
        elif not len(epochs) and last - max(first, drained) >= 2 * workers:
            first = max(first, drained)
            last -= (last - first) % workers  # batches arrive in waves, one from each worker
    steps = track.count[first:last][track.role[first:last] == MAIN].sum()
    return float(track.seconds[:, first:last].sum() / max(1, steps))


def what_if(analysis: Analysis, settings: Settings, cores: float | None = None, gpu_speed: float = 1.0) -> WhatIf:
    report, evidence = analysis.report, analysis.evidence
    if report.verdict == "inconclusive" or not report.step_ms:
        raise GpuflowError(f"This run cannot be replayed. {report.reason}")
    if gpu_speed != 1 and not evidence.on_gpu:
        raise GpuflowError("This run used no GPU, so there is none to make faster.")
    answer = WhatIf(
        settings=settings, cores=cores or evidence.cores, gpu_speed=gpu_speed, recorded_step_ms=report.step_ms
    )
    feed = main_feed(evidence)
    if feed is None or feed.replay is None:
        if settings or cores:
            raise GpuflowError("This run has no DataLoader that can be replayed, so only --gpu-speed can be answered.")
        speedup = evidence.speedup(float(evidence.shares[COMPUTE]) * (1 - 1 / gpu_speed))
        prediction: Prediction | None = Prediction(speedup, speedup / 1.15, speedup * 1.05, 0.0)
    else:
        scenario = replace(feed.replay.scenario(settings), cores=answer.cores, gpu_speed=gpu_speed)
        if scenario.pinned != feed.info.pin_memory and evidence.on_gpu:
            ratio = pinned_time_ratio(evidence) if evidence.copies.rate() else 1.0
            scenario = replace(scenario, transfer=ratio if scenario.pinned else 1 / ratio)
        prediction, answer.model_error = feed.replay.predict(scenario), feed.replay.error
        most, limit = feed.most_workers
        if scenario.workers != feed.info.num_workers and feed.info.iterable:
            answer.note = "The dataset is iterable: this holds only if it shards its samples between workers."
        elif scenario.workers and not feed.info.num_workers and feed.record.on_device:
            answer.note = "The loader returns GPU tensors, which workers cannot make. It must return CPU tensors first."
        elif scenario.workers > most and limit:
            answer.note = f"{limit} has room for only {most} workers."
        shared = None
        if partners := feed.record.partners:
            shared = f"{len(partners) + 1} loaders feed each step, and a changed setting applies to all of them."
        answer.note = " ".join(filter(None, (answer.note, shared, feed.replay.caveat(scenario)))) or None
    if prediction is None:
        answer.note = f"The model misses the recorded run by {abs(answer.model_error or 0):.0%}, so it gives no number."
        return plain(answer)
    answer.predicted_speedup, answer.speedup_range = prediction.speedup, (prediction.low, prediction.high)
    answer.step_ms = report.step_ms / prediction.speedup
    starved = prediction.data_share >= HEALTHY_STALL
    answer.next_bottleneck = "data" if starved else evidence.next_bottleneck(DATA, evidence.ceiling(DATA))
    return plain(answer)
