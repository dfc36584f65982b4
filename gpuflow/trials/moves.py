"""A move is one change that `tune` can try: the edits that may make it, and how a run shows that one did."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpuflow.analysis.evidence import Evidence
from gpuflow.editing.texts import CannotEdit, Way
from gpuflow.results import Settings

MOST_WAYS = 4  # each that fails costs a trial
Ways = Callable[[], Iterable[Way]]


@dataclass(frozen=True, eq=False)
class Move:
    name: str
    value: int | bool
    sources: tuple[Ways, ...]
    took_effect: Callable[[Evidence], object]
    words: str  # the advice, for where no edit does it
    loader: int | None = None  # whose setting it is
    notes: tuple[str, ...] = ()
    alters_numerics: bool = False
    reorders: bool = False  # the samples
    is_optional: bool = False  # the moves that come with it are of use without it
    require: Callable[[], object] = bool  # raises if the source shows it to be unsafe

    @property
    def key(self) -> tuple[str, int | None]:
        """A later move with the same key takes its place."""
        return self.name, self.loader

    @functools.cached_property
    def _found(self) -> tuple[list[Way], CannotEdit | None]:
        ways, obstacles = list[Way](), list[CannotEdit]()
        try:
            self.require()
        except CannotEdit as hazard:
            return [], hazard
        for source in self.sources:
            try:
                ways.extend(source())  # which keeps those that came before an obstacle
            except CannotEdit as obstacle:
                obstacles.append(obstacle)
        return list(dict.fromkeys(ways))[:MOST_WAYS], next(iter(obstacles), None)

    @property
    def ways(self) -> list[Way]:
        return self._found[0]

    @property
    def obstacle(self) -> CannotEdit | None:
        return self._found[1]


Proposal = list[Move]  # that are tried together


def settings_of(moves: Iterable[Move]) -> Settings:
    return {move.name: move.value for move in moves}
