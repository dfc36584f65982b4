"""Chooses the steps that get costly probes."""

from __future__ import annotations

OVERHEAD = 0.002  # of the run's time
HIGHEST_RATE = 1 / 4  # also bounds the bytes per step
OPENING = ((24, 1.0), (64, 1 / 2), (160, 1 / 4), (400, 1 / 16))  # so that a short run still gets a verdict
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
        wanted = self._drawn(number, thinning)
        # The rate changes after a wanted step and throughout the opening, so only other steps look ahead.
        ahead, rate = (
            range(number + 1, number + (1 if wanted or number < OPENING[-1][0] else LOOK_AHEAD)),
            self._rate / thinning,
        )
        self.due = next((later for later in ahead if draw(later) < rate), ahead.stop)
        return wanted

    def _drawn(self, number: int, thinning: int) -> bool:
        rate = self._rate / thinning
        if number < OPENING[-1][0]:
            rate = max(rate, next(opening for last, opening in OPENING if number < last))
        return draw(number) < rate

    def spent(self, cost: float, step_duration: float) -> None:
        """A detailed step of this length cost this much."""
        self._cost = MEMORY * self._cost + cost
        self._duration = MEMORY * self._duration + step_duration
        self._rate = min(HIGHEST_RATE, OVERHEAD * self._duration / max(self._cost, 1e-9))
