"""Chooses the steps that get costly probes."""

from __future__ import annotations

OVERHEAD = 0.0015  # of the run's time
HIGHEST_RATE = 1 / 4  # also bounds the bytes per step
OPENING = 19  # steps that are all detailed, so that a short run still gets a verdict
MEMORY = 0.9
LOOK_AHEAD = 256


def draw(number: int) -> float:
    """Uniform in [0, 1) and the same on every rank, so ranks with different rates still share their steps."""
    mixed = (number + 1) * 0x9E3779B1 & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 15) * 0x85EBCA6B & 0xFFFFFFFF
    return ((mixed ^ mixed >> 13) * 0xC2B2AE35 & 0xFFFFFFFF) / (1 << 32)


class Budget:
    def __init__(self) -> None:
        self._rate = HIGHEST_RATE
        self._cost = self._duration = 0.0
        self.due = 0  # no step before this one is wanted, so none need ask

    def wants(self, number: int, thinning: int) -> bool:
        rate = self._rate / thinning
        wanted = number < OPENING or draw(number) < rate
        # The rate changes after a wanted step, so only other steps look ahead.
        ahead = range(number + 1, number + (1 if wanted else LOOK_AHEAD))
        self.due = next((later for later in ahead if draw(later) < rate), ahead.stop)
        return wanted

    def spent(self, cost: float, step_duration: float) -> None:
        """A detailed step of this length cost this much."""
        self._cost = MEMORY * self._cost + cost
        self._duration = MEMORY * self._duration + step_duration
        self._rate = min(HIGHEST_RATE, OVERHEAD * self._duration / max(self._cost, 1e-9))
