"""What changed between two runs, with noise allowed for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct

from gpuflow.analysis.analyse import Analysis
from gpuflow.analysis.steps.tracks import MAIN
from gpuflow.analysis.thresholds import COMPARED_BLOCKS, CONFIDENCE, OTHER_BATCH, RERUN_NOISE
from gpuflow.record.reader import Array
from gpuflow.record.schema import Phase
from gpuflow.results import CLASSES, Report, Verdict

Pair = tuple[float, float]


class Change(Struct, kw_only=True):
    """Milliseconds a step. `noise_ms` is half the width of the difference's 95% interval."""

    name: str
    before_ms: float
    after_ms: float
    noise_ms: float
    significant: bool


class Comparison(Struct, kw_only=True):
    before: str
    after: str
    verdicts: tuple[Verdict, Verdict]
    speedup: float  # of `job`
    step: Change
    classes: list[Change]
    phases: list[Change]
    settings: list[str]
    samples_per_step: tuple[float, float] | None = None  # where they differ; B's times are then for A's samples
    tokens_per_step: tuple[float, float] | None = None  # likewise, and they count before samples do
    evaluation: Change  # with any other work on batches, for each training step
    job: Change  # the step and evaluation together
    seconds: tuple[float, float]  # of wall time, with start-up
    samples_per_second: tuple[float, float] | None = None  # that were trained on, over the time of `job`
    tokens_per_second: tuple[float, float] | None = None

    def slower_by(self, percent: float) -> bool:
        return self.job.significant and self.job.after_ms > self.job.before_ms * (1 + percent / 100)


def compare(before: Analysis, after: Analysis) -> Comparison:
    reports = before.figures, after.figures
    samples = _per_step(reports, [report.samples_per_second for report in reports])
    tokens = _per_step(reports, [report.tokens_per_second for report in reports])
    work = _if_different(tokens if tokens else samples)
    scale = work[0] / work[1] if work else 1.0
    old, new = _blocks(before), scale * _blocks(after)
    floor = RERUN_NOISE * min(float(old.sum(axis=0).mean()), float(new.sum(axis=0).mean()))
    step = _change("step", old.sum(axis=0), new.sum(axis=0), floor)
    evaluation = _change("evaluation", _evaluation(before), scale * _evaluation(after), floor)
    job = _sum_of("job", step, evaluation)

    def per_second(amounts: Pair | None) -> Pair | None:
        return amounts and (1e3 * amounts[0] / job.before_ms, 1e3 * amounts[1] * scale / job.after_ms)

    old_phases, new_phases = _phases(before), {name: scale * ms for name, ms in _phases(after).items()}
    return Comparison(
        before=before.figures.run.folder,
        after=after.figures.run.folder,
        verdicts=(before.figures.verdict, after.figures.verdict),
        speedup=job.before_ms / max(job.after_ms, 1e-9),
        step=step,
        evaluation=evaluation,
        job=job,
        seconds=(before.figures.run.seconds, after.figures.run.seconds),
        samples_per_step=_if_different(samples),
        tokens_per_step=_if_different(tokens),
        samples_per_second=per_second(samples),
        tokens_per_second=per_second(tokens),
        classes=[_change(name, old[kind], new[kind], floor) for kind, name in enumerate(CLASSES)],
        phases=[
            _change(name, old_phases[name], new_phases[name], floor)
            for name in old_phases
            if old_phases[name].any() or new_phases[name].any()
        ],
        settings=list(dict.fromkeys(_changed_settings(*reports))),
    )


def _changed_settings(before: Report, after: Report) -> Iterator[str]:
    def of_model(report: Report) -> dict[str, object]:
        device = next((device.name for device in report.devices if device.ranks), None)
        model, ranks = report.model, len(report.ranks)
        known = {"precision": model.precision, "parameters": model.parameters, "GPU": device, "ranks": ranks}
        return {name: value for name, value in known.items() if value is not None}

    pairs: list[tuple[Mapping[str, object], Mapping[str, object]]]
    pairs = [(first.settings, second.settings) for first, second in zip(before.loaders, after.loaders)]
    for old, new in [*pairs, (of_model(before), of_model(after))]:
        yield from (f"{name}: {old[name]} to {value}" for name, value in new.items() if old.get(name, value) != value)


def _per_step(reports: Sequence[Report], rates: list[float | None]) -> Pair | None:
    first, second = ((rate or 0.0) * (report.step_ms or 0.0) / 1e3 for report, rate in zip(reports, rates))
    return (first, second) if first and second else None


def _if_different(amounts: Pair | None) -> Pair | None:
    return amounts if amounts and abs(amounts[0] / amounts[1] - 1) > OTHER_BATCH else None


def _evaluation(analysis: Analysis) -> Array:
    """Milliseconds for each training step, as each block of its batches would have it."""
    track = analysis.evidence.track
    seconds = track.seconds[:, track.role > MAIN].sum(axis=0, dtype=np.float64)
    blocks = [block.sum() for block in np.array_split(seconds, max(1, min(COMPARED_BLOCKS, len(seconds))))]
    return np.asarray(np.array(blocks) * 1e3 * len(blocks) / max(1, analysis.evidence.steady_steps))


def _sum_of(name: str, first: Change, second: Change) -> Change:
    before, after = first.before_ms + second.before_ms, first.after_ms + second.after_ms
    noise = float(np.hypot(first.noise_ms, second.noise_ms)) if second.before_ms or second.after_ms else first.noise_ms
    return Change(name=name, before_ms=before, after_ms=after, noise_ms=noise, significant=abs(after - before) > noise)


def _blocks(analysis: Analysis) -> Array:
    """Milliseconds a step, by class and block of steps."""
    track = analysis.evidence.track
    rows = np.flatnonzero(track.role == MAIN)
    edges = np.linspace(0, len(rows), min(COMPARED_BLOCKS, len(rows)) + 1).astype(int)[:-1]
    steps = np.add.reduceat(track.count[rows].astype(np.int64), edges)
    return np.asarray(
        1e3 * np.add.reduceat(track.seconds[:, rows].astype(np.float64), edges, axis=1) / np.maximum(steps, 1)
    )


def _phases(analysis: Analysis) -> dict[str, Array]:
    gaps = analysis.evidence.focus[0].phase_seconds
    return {name: 1e3 * gaps[:, phase] if len(gaps) else np.zeros(1) for phase, name in enumerate(Phase.NAMES)}


def _change(name: str, old: Array, new: Array, floor: float) -> Change:
    spread = sum(float(values.var(ddof=1)) / len(values) for values in (old, new) if len(values) > 1)
    noise = float(np.hypot(CONFIDENCE * spread**0.5, floor))
    before, after = float(old.mean()), float(new.mean())
    return Change(name=name, before_ms=before, after_ms=after, noise_ms=noise, significant=abs(after - before) > noise)
