"""What changed between two runs, with noise allowed for."""

from __future__ import annotations

import numpy as np
from msgspec import Struct

from gpuflow.analysis.analyse import Analysis
from gpuflow.analysis.steps.tracks import MAIN
from gpuflow.analysis.thresholds import COMPARED_BLOCKS, CONFIDENCE, OTHER_BATCH, RERUN_NOISE
from gpuflow.record.reader import Array
from gpuflow.record.schema import Phase
from gpuflow.results import CLASSES, Verdict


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
    speedup: float
    step: Change
    classes: list[Change]
    phases: list[Change]
    settings: list[str]
    samples_per_step: tuple[float, float] | None = None  # where they differ; B's times are then for A's samples

    def slower_by(self, percent: float) -> bool:
        return self.step.significant and self.step.after_ms > self.step.before_ms * (1 + percent / 100)


def compare(before: Analysis, after: Analysis) -> Comparison:
    samples = _samples_per_step(before), _samples_per_step(after)
    scale = samples[0] / samples[1] if all(samples) and abs(samples[0] / samples[1] - 1) > OTHER_BATCH else 1.0
    old, new = _blocks(before), scale * _blocks(after)
    floor = RERUN_NOISE * min(float(old.sum(axis=0).mean()), float(new.sum(axis=0).mean()))
    step = _change("step", old.sum(axis=0), new.sum(axis=0), floor)
    old_phases, new_phases = _phases(before), {name: scale * ms for name, ms in _phases(after).items()}
    return Comparison(
        before=before.figures.run.folder,
        after=after.figures.run.folder,
        verdicts=(before.figures.verdict, after.figures.verdict),
        speedup=step.before_ms / max(step.after_ms, 1e-9),
        step=step,
        samples_per_step=samples if scale != 1 else None,
        classes=[_change(name, old[kind], new[kind], floor) for kind, name in enumerate(CLASSES)],
        phases=[
            _change(name, old_phases[name], new_phases[name], floor)
            for name in old_phases
            if old_phases[name].any() or new_phases[name].any()
        ],
        settings=[
            f"{name}: {first.settings[name]} to {value}"
            for first, second in zip(before.figures.loaders, after.figures.loaders)
            for name, value in second.settings.items()
            if first.settings.get(name, value) != value
        ],
    )


def _samples_per_step(analysis: Analysis) -> float:
    return (analysis.figures.samples_per_second or 0.0) * (analysis.figures.step_ms or 0.0) / 1e3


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
    tables = analysis.evidence.focus[0]
    gaps = tables.detail.gap[tables.track.role[tables.detail.rows] == MAIN]
    return {name: 1e3 * gaps[:, phase] if len(gaps) else np.zeros(1) for phase, name in enumerate(Phase.NAMES)}


def _change(name: str, old: Array, new: Array, floor: float) -> Change:
    spread = sum(float(values.var(ddof=1)) / len(values) for values in (old, new) if len(values) > 1)
    noise = float(np.hypot(CONFIDENCE * spread**0.5, floor))
    before, after = float(old.mean()), float(new.mean())
    return Change(name=name, before_ms=before, after_ms=after, noise_ms=noise, significant=abs(after - before) > noise)
