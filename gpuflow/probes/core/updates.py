"""Decides which of a job's updates end a step."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from gpuflow.probes.core.interfaces import Framework
from gpuflow.probes.core.safety import guarded

MOST_PARTS = 256  # of one update, where a library steps each group of parameters apart


class Updates:
    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self.lead: Callable[[], object] = lambda: None  # a weak reference to the optimizer that counts the steps
        self.followers: set[int] = set()  # that have stepped since it did
        self.hooked = False  # whether any optimizer has been seen
        self.accumulates_unhooked = self._weights_rested = False
        self._parts_left = 0

    def ends_step(self, optimizer: object, backward_passes: int, fed: bool, other_work: bool) -> bool:
        if self.lead() is not optimizer:
            if not self._takes_the_lead(optimizer, fed):
                return False
        elif self._parts_left and not (backward_passes or fed or other_work):
            self._parts_left -= 1
            return False
        self._parts_left = MOST_PARTS if backward_passes else 0
        return True

    @guarded("optimizer")
    def _takes_the_lead(self, optimizer: object, fed: bool) -> bool:
        """With several optimizers the first one counts the steps, until another one steps twice without it.

        A new one that has had batches of its own, as in the next fold, counts at once.
        """
        self.hooked = True
        starts_afresh = self._framework.saw_optimizer(optimizer) and fed and not self.followers
        if self.lead() is not None and id(optimizer) not in self.followers and not starts_afresh:
            self.followers.add(id(optimizer))
            return False
        self.lead = weakref.ref(optimizer)
        return True

    def happened_unhooked(self) -> bool:
        """A compiled or hand-written update shows only in the weights. That matters once gradients accumulate."""
        if self.hooked:
            return False
        changed = self._framework.weights_changed()
        self.accumulates_unhooked |= changed and self._weights_rested
        self._weights_rested = not changed
        return changed and self.accumulates_unhooked
