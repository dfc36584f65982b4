"""Tells steady growth from noise, warm-up and cycles. Shared by the probes, the sampler and the analysis."""

from __future__ import annotations

from collections import deque
from itertools import pairwise
from typing import NamedTuple

WINDOWS = 7
SLOWEST_PART = 0.3  # of the mean rise: growth that is levelling off is warm-up

Reading = tuple[float, float]  # position, bytes


class Growth(NamedTuple):
    slope: float  # bytes for each unit of position
    start: float  # the position at which the rise began
    grown: float
    level: float


class GrowthWatch:
    """Keeps the floor of the last few windows at every power-of-two scale, so its size is a logarithm of the run's."""

    def __init__(self) -> None:
        self._scales: list[deque[Reading]] = []
        self._seen = 0
        self._rising: Growth | None = None
        self._last_rise: Growth | None = None
        self._freed_from = 0.0

    def add(self, position: float, value: float) -> None:
        if self._last_rise and value < self._last_rise.level - self._last_rise.grown / 2:
            self._freed_from, self._last_rise = (
                max(self._freed_from, self._last_rise.level + self._last_rise.grown / 8),
                None,
            )
        self._seen += 1
        reading = (position, value)
        for scale in range(self._seen.bit_length()):
            if scale == len(self._scales):
                self._scales.append(deque(maxlen=WINDOWS))
            floors = self._scales[scale]
            floors.append(reading)
            if self._seen >> scale & 1:
                break
            reading = min(floors[-1], floors[-2], key=lambda floor: floor[1])
        self._rising = self._longest_rise((position, value))
        self._last_rise = self._rising or self._last_rise

    def growth(self) -> Growth | None:
        """Memory that is freed again each epoch is no leak, until it climbs past where it was last freed."""
        return self._rising if self._rising and self._rising.level > self._freed_from else None

    def _longest_rise(self, latest: Reading) -> Growth | None:
        for scale in reversed(range(len(self._scales))):
            floors = self._scales[scale]
            span, rise = floors[-1][0] - floors[0][0], floors[-1][1] - floors[0][1]
            if len(floors) < WINDOWS or span <= 0 or rise <= 0:
                continue
            slope = rise / span
            if all(b[1] - a[1] >= SLOWEST_PART * slope * (b[0] - a[0]) for a, b in pairwise((*floors, latest))):
                # The rise may be older than these windows. Coarser ones show how much of it there has been.
                older = [floor for coarser in self._scales[scale : scale + 3] for floor in coarser]
                grown = max(min(latest[1] - level, slope * (latest[0] - at)) for at, level in older)
                return Growth(slope, latest[0] - grown / slope, grown, latest[1])
        return None
