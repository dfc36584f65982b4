"""Chooses the steps that get costly probes."""

from __future__ import annotations

import math

OVERHEAD = 0.001  # of the run's time
LOWEST_RATE, HIGHEST_RATE = 1 / 4096, 1 / 4  # the second also bounds the bytes per step
OPENING = 19  # steps that are all detailed, so that a short run still gets a verdict
MEMORY = 0.9


def chosen_in(block: int, level: int) -> int:
    """One of a block's 2**level steps. It is chosen at each lower level too, so ranks with other rates share it."""
    for height in range(level, 0, -1):
        mixed = (block * 64 + height) * 0x9E3779B1 & 0xFFFFFFFF
        mixed = (mixed ^ mixed >> 15) * 0x85EBCA6B & 0xFFFFFFFF
        block = 2 * block + ((mixed ^ mixed >> 13) * 0xC2B2AE35 >> 31 & 1)
    return block


class Budget:
    def __init__(self) -> None:
        self._rate = HIGHEST_RATE
        self._cost = self._duration = 0.0
        self._opening_ends = OPENING
        self.due = 0  # no step before this one is wanted, so none need ask

    def wants(self, number: int, thinning: int) -> bool:
        level = round(math.log2(thinning / max(self._rate, LOWEST_RATE)))
        self.due = chosen_in(number >> level, level)
        if self.due < number:
            self.due = chosen_in((number >> level) + 1, level)
        if number < self._opening_ends:
            self.due = number
        return self.due == number

    def open_again(self, number: int) -> None:
        """What passed for steps until now were only their parts."""
        self._opening_ends, self.due = number + OPENING, number

    def spent(self, cost: float, step_duration: float) -> None:
        """A detailed step of this length cost this much."""
        self._cost = MEMORY * self._cost + cost
        self._duration = MEMORY * self._duration + step_duration
        self._rate = min(HIGHEST_RATE, OVERHEAD * self._duration / max(self._cost, 1e-9))
