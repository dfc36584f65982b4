"""Tells steady growth from noise, warm-up and cycles. Shared by the probes, the sampler and the analysis."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

WINDOWS = 7
SLOWEST_PART = 0.3  # of the mean rise: growth that is levelling off is warm-up


class Growth(NamedTuple):
    slope: float  # bytes for each unit of position
    start: float  # the position at which the rise began
    grown: float
    level: float


class GrowthWatch:
    """Keeps the floor of the last few windows at every power-of-two scale, so its size is a logarithm of the run's."""

    def __init__(self) -> None:
        self._scales: list[deque[tuple[float, float]]] = []
        self._seen = 0
        self._base: tuple[float, float] | None = None
        self._highest = self._highest_before_base = 0.0
        self._latest = (0.0, 0.0)

    def add(self, position: float, value: float) -> None:
        if self._base is None or value <= self._base[1] or value < (self._base[1] + self._latest[1]) / 2:
            self._base, self._highest_before_base = (position, value), self._highest
        self._highest = max(self._highest, value)
        self._latest = point = (position, value)
        self._seen += 1
        for scale in range(self._seen.bit_length()):
            if scale == len(self._scales):
                self._scales.append(deque(maxlen=WINDOWS))
            floors = self._scales[scale]
            floors.append(point)
            if self._seen >> scale & 1:
                break
            point = min(floors[-1], floors[-2], key=lambda floor: floor[1])

    def growth(self) -> Growth | None:
        """Memory that is freed again each epoch is no leak, so only a new high counts."""
        if self._base is None or self._latest[1] <= self._highest_before_base:
            return None
        for floors in reversed(self._scales):
            if len(floors) < WINDOWS:
                continue
            points = [*floors]
            span, rise = points[-1][0] - points[0][0], points[-1][1] - points[0][1]
            if span <= 0 or rise <= 0:
                continue
            slope = rise / span
            steady = all(b[1] - a[1] > SLOWEST_PART * slope * (b[0] - a[0]) for a, b in zip(points, points[1:]))
            still_rising = self._latest[1] - points[-1][1] >= SLOWEST_PART * slope * (self._latest[0] - points[-1][0])
            if steady and still_rising:
                grown = min(self._latest[1] - self._base[1], slope * (self._latest[0] - self._base[0]))
                return Growth(slope, self._base[0], grown, self._latest[1])
        return None
