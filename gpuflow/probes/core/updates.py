"""Decides which of a job's updates end a step."""

from __future__ import annotations

from collections.abc import Callable

from gpuflow.probes.core.safety import guarded

MOST_PARTS = 256  # of one update, where a library steps each group of parameters apart

Reference = Callable[[], object]  # a weak one, to an optimizer


class Updates:
    def __init__(self, is_new: Callable[[object], bool], weights_changed: Callable[[], bool]) -> None:
        self._is_new, self._weights_changed = is_new, weights_changed
        self.lead: Reference = lambda: None  # the optimizer that counts the steps
        self.hooked = False  # whether any optimizer has been seen
        self.hooked_elsewhere = False  # whether another thread has one, whose updates may show in the weights too
        self.missed = 0  # updates that passed for a follower's, and turned out to be the next lead's first
        self.accumulates_unhooked = self._weights_rested = False
        self._followers: dict[int, Reference] = {}  # that have stepped since the lead did
        self._parts_left = 0

    def ends_step(self, optimizer: Reference, backward_passes: int, fed: bool, other_work: bool) -> bool:
        if self.lead is not optimizer:  # Python gives out one reference to an object for as long as that is held
            if not self._takes_the_lead(optimizer, fed):
                return False
        elif self._parts_left and not (backward_passes or fed or other_work):
            self._parts_left -= 1
            return False
        self._parts_left = MOST_PARTS if backward_passes else 0
        self._followers.clear()
        return True

    @guarded("optimizer")
    def _takes_the_lead(self, optimizer: Reference, fed: bool) -> bool:
        """With several optimizers the first one counts the steps, until another one steps twice without it.

        A new one that has had batches of its own, as in the next fold, counts at once.
        """
        self.hooked, followed = True, id(optimizer) in self._followers
        starts_afresh = (alive := optimizer()) is not None and self._is_new(alive) and fed and not self._followers
        if self.lead() is not None and not followed and not starts_afresh:
            self._followers[id(optimizer)] = optimizer
            return False
        self.lead = optimizer
        self.missed += followed
        return True

    def happened_unhooked(self) -> bool:
        """A compiled or hand-written update shows only in the weights. That matters once gradients accumulate."""
        if self.hooked:
            return False
        changed = self._weights_changed()
        self.accumulates_unhooked |= changed and self._weights_rested and not self.hooked_elsewhere
        self._weights_rested = not changed
        return changed and self.accumulates_unhooked
