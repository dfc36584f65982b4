"""Tells the calls of `eval()` and `no_grad()` that may begin an evaluation from those that are part of training."""

from __future__ import annotations

FRUITLESS_TRIES = 3
MOST_SITES = 1000


class Signs:
    """One that comes in every step is part of it. So is one that no forward pass has followed several times."""

    def __init__(self) -> None:
        self._last: dict[object, tuple[int, bool]] = {}  # by site: the step, and whether it was rare then
        self._fruitless: dict[object, int] = {}
        self._pending: set[object] = set()
        self._first_step = 0

    def restart(self, step: int) -> None:
        """What passed for steps until now were only their parts."""
        self._last, self._first_step = {}, step

    def is_rare(self, site: object, step: int) -> bool:
        last, rare = self._last.get(site) or (self._first_step, False)
        if step > last and len(self._last) < MOST_SITES:
            self._last[site] = step, (rare := step - last > 1)
            if rare:
                self._pending.add(site)
                self._fruitless[site] = self._fruitless.get(site, 0) + 1
        return rare

    def is_fruitless(self, site: object) -> bool:
        return self._fruitless.get(site, 0) > FRUITLESS_TRIES

    def bore_fruit(self) -> None:
        while self._pending:
            self._fruitless[self._pending.pop()] = 0

    def lapse(self) -> None:
        self._pending.clear()
