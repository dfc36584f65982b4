"""What a cause's entry in advice returns, and the names that all entries use."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuflow.analysis.diagnosis import Spot
from gpuflow.analysis.premises import Case
from gpuflow.results import Edit, Frame


@dataclass
class Words:
    summary: str
    evidence: list[str] = field(default_factory=list)
    values: dict[str, object] = field(default_factory=dict)  # These fill in the remedies' texts.
    edits: list[Edit] = field(default_factory=list)  # These edits are the same in every framework.
    explained: list[str] = field(
        default_factory=list
    )  # These fixes are for another library's error, and are shown without weighing any premise.
    predicts: str | None = None  # This says what the prediction is for, and is shown only beside one.


class Context(NamedTuple):
    cause: str
    device: str  # what waits: "GPU", or "model" where there is none
    spot: Spot | None
    rank: int | None
    case: Case
    inside: str | None = None  # This names the framework if the user's line only starts its loop.

    @property
    def workers(self) -> int | None:
        return self.case.diagnosis.settings.get("num_workers")

    @property
    def culprit(self) -> str:
        if self.inside and self.spot and self.spot.library_call:
            return f"{self.spot.library_call.rpartition(' > ')[2]} (inside {self.inside})"
        return name_of(self.spot)


@functools.singledispatch
def words_for(facts: object, context: Context) -> Words:
    """Each kind of facts registers its entry, by the type of the first parameter."""
    raise NotImplementedError(f"advice has no entry for {type(facts).__name__}")


def short_location(frame: Frame) -> str:
    if frame.cell is not None:
        return f"cell In[{frame.cell}], line {frame.line}"
    return f"{os.path.basename(frame.file)}:{frame.line}"


def place(frame: Frame | None) -> str:
    if not frame:
        return "library code"
    return short_location(frame) if frame.function == "<module>" else f"{frame.function} ({short_location(frame)})"


def name_of(spot: Spot | None) -> str:
    if spot and spot.stack:
        return place(spot.stack[0])
    return (spot and spot.library_call) or "library code"
