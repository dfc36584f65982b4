"""What a tab is made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gpuflow.errors import GpuflowError, describe
from gpuflow.live.snapshots import Snapshot

from .choices import Choices
from .markup import Element, empty, note
from .plotting import Figure


@dataclass(frozen=True)
class Card:
    name: str
    title: str = ""
    has_figure: bool = True
    half: bool = False


@dataclass
class Content:
    figure: Figure | None = None
    text: Element | None = None


Contents = dict[str, Content]  # a card that is left out is hidden


@dataclass(frozen=True)
class Tab:
    name: str
    title: str
    fill: Callable[[Snapshot, Choices], Contents]
    cards: tuple[Card, ...]
    in_preview: bool = False
    needs_server: bool = False  # it shows nothing until the visitor has chosen or typed something

    def contents(self, snapshot: Snapshot | None, choices: Choices) -> Contents:
        try:
            if snapshot is None or (snapshot.read is not None and not self.in_preview):
                raise GpuflowError("This appears once the run has been read.")
            return self.fill(snapshot, choices)
        except Exception as error:  # the other tabs must still be shown
            problem = describe(error, snapshot.analysis.evidence.run.warnings if snapshot else ())
        return {self.cards[0].name: Content(text=empty(problem))}


def figure_or_else(figure: Figure | None, caption: str, missing: str) -> Content:
    return Content(figure, (note(caption) if caption else None) if figure else empty(missing))
