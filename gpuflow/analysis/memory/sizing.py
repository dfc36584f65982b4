"""Memory as a fixed part plus a part for each sample, and the batch that follows from it."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from gpuflow.results import Edit

FIT_FILE = "fit.json"  # in the run that `gpuflow fit` keeps


class Curve(Struct):
    """Bytes as `fixed + per_unit * x + per_square * x * x`. Only an image side or a sequence length needs the last."""

    fixed: float
    per_unit: float
    per_square: float = 0.0

    def at(self, x: float) -> float:
        return self.fixed + x * (self.per_unit + x * self.per_square)

    def largest_within(self, budget: float) -> float:
        room = budget - self.fixed
        if room <= 0:
            return 0.0
        growth = self.per_unit + math.sqrt(max(0.0, self.per_unit**2 + 4 * self.per_square * room))
        return 2 * room / growth if growth > 0 else math.inf


class Point(Struct, kw_only=True):
    """One trial."""

    batch: int | None
    size: int | None = None
    fits: bool
    peak: int | None = None
    reserved: int | None = None
    inference_peak: int | None = None
    samples_per_second: float | None = None
    phases: dict[str, int] = {}


class Fit(Struct, kw_only=True):
    varies: str  # batch or size
    training: Curve
    inference: Curve | None = None
    points: list[Point] = []
    gpu_memory: int | None = None
    largest: int | None = None
    largest_for_inference: int | None = None
    confirmed: bool = False
    effective_batch: int | None = None
    micro_batch: int | None = None
    accumulation_steps: int | None = None
    largest_batch_by_size: dict[int, int] = {}
    predictions: dict[int, int] = {}
    notes: list[str] = []
    phases: list[Curve] = []
    edits: list[Edit] = []  # that set `micro_batch` where the batch must be split, and otherwise `largest`

    def peak_at(self, value: float) -> float:
        """`training` is the phase that peaks near the limit. At a small batch, another may be higher."""
        return max(curve.at(value) for curve in (self.training, *self.phases))


def fit_curve(readings: Mapping[int, float], quadratic: bool = False) -> Curve:
    x, y = np.array(list(readings), float), np.array(list(readings.values()), float)
    if quadratic:
        # With two readings, assume the steeper law: a wrong guess then errs on the safe side.
        powers = (0, 2, 1)[: len(x)]
        terms = dict(zip(powers, np.linalg.lstsq(np.power.outer(x, powers), y, rcond=None)[0].tolist()))
        if terms[2] > 0:
            return Curve(terms[0], terms.get(1, 0.0), terms[2])
    slope, fixed = np.polyfit(x, y, 1).tolist()
    return Curve(fixed, slope)


def accumulation(effective: int, largest: int) -> tuple[int, int]:
    """Micro-batch and steps. An exact divisor keeps the effective batch, unless it would waste half the memory."""
    fewest = math.ceil(effective / largest)
    steps = next((steps for steps in range(fewest, 2 * fewest + 1) if effective % steps == 0), fewest)
    return math.ceil(effective / steps), steps
