"""Tells evaluation from training."""

from __future__ import annotations

from collections.abc import Collection

from gpuflow.probes.core.interfaces import LoaderState

FRUITLESS_TRIES = 3
MOST_SITES = 1000


class Evaluation:
    """A call of `eval()` or `no_grad()` is a sign of one, unless it comes in every step, or no forward pass has
    followed it several times.
    """

    def __init__(self) -> None:
        self.loader: LoaderState | None = None  # whose batches are being evaluated
        self.expected = False  # after a sign, and so forward passes need watching
        self.usual_sites: set[object] = set()  # whose last call was no sign
        self._last: dict[object, int] = {}  # by site: the step of its last call
        self._fruitless: dict[object, int] = {}
        self._pending: set[object] = set()
        self._first_step = 0

    def restart(self, step: int) -> None:
        """What passed for steps until now were only their parts."""
        self._last, self._first_step = {}, step
        self.usual_sites.clear()

    def may_begin(self, site: object, step: int) -> bool:
        """Whether this call makes one expected."""
        if self.loader:
            return False
        if not self._is_rare(site, step):
            self.expected = False
        elif not self.expected and self._fruitless.get(site, 0) <= FRUITLESS_TRIES:
            self.expected = True
            return True
        return False

    def _is_rare(self, site: object, step: int) -> bool:
        if step <= (last := self._last.get(site, self._first_step)) or len(self._last) >= MOST_SITES:
            return site in self._last and site not in self.usual_sites
        self._last[site] = step
        if step - last == 1:
            self.usual_sites.add(site)
            return False
        self.usual_sites.discard(site)
        self._pending.add(site)
        self._fruitless[site] = self._fruitless.get(site, 0) + 1
        return True

    def is_a_step(self, fed_by: Collection[LoaderState], inferences: int) -> bool:
        """While one is expected, a model has run without gradients, on the batches of these loaders."""
        while self._pending:
            self._fruitless[self._pending.pop()] = 0
        if held_out := [loader for loader in fed_by if not loader.fetches_per_step]:
            self.loader, self.expected = held_out[-1], False  # its next fetch ends the step
            return False
        return not fed_by or inferences > 1  # one pass over a training batch may be a teacher's

    def call_off(self) -> None:
        """A backward pass has begun."""
        if self.expected:
            self._pending.clear()
        self.loader, self.expected = None, False
