"""Where a search stands: its best trial so far, and the project as it is written, to which every edit refers."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gpuflow.advice.advise import AdvisedRun
from gpuflow.advice.findings import finding_of
from gpuflow.analysis.diagnosis import Diagnosis, Origin, Places
from gpuflow.editing.project import Project
from gpuflow.editing.python import PythonFile
from gpuflow.editing.texts import CannotEdit, Draft
from gpuflow.results import Finding, Frame


@dataclass
class Standpoint:
    project: Project
    baseline: AdvisedRun
    run: AdvisedRun
    draft: Draft  # that it ran

    @functools.cached_property
    def diagnosed(self) -> list[tuple[Diagnosis[Any], Finding]]:
        """With each repeat of a cause by itself."""
        found = (*self.run.diagnoses, *self.run.efficiency_diagnoses)
        each = (one for first in found for one in (first, *first.repeats))
        return [(one, finding_of(one, self.run.evidence)) for one in each]

    @property
    def findings(self) -> list[Finding]:
        return [finding for _, finding in self.diagnosed]

    @property
    def origin(self) -> Origin:
        """Of the loader that trains, and so of the framework that runs the loop."""
        feed = self.baseline.evidence.training_feed
        return feed.record.origin if feed else Origin()

    @property
    def places(self) -> Places:
        arithmetic = self.baseline.evidence.arithmetic
        return arithmetic.places if arithmetic else Places()

    @property
    def script(self) -> PythonFile:
        if not self.project.inputs.script:
            raise CannotEdit("the command starts no script of yours")
        return self.project.python(self.project.inputs.script)

    @property
    def forward(self) -> tuple[PythonFile, int]:
        """The user's own call of the model."""
        return self.line(self.places.forward if self.places.forward != self.origin.used_at else None)

    def line(self, frame: Frame | None) -> tuple[PythonFile, int]:
        if frame is None:
            raise CannotEdit("it found no line of yours to change")
        return self.project.python(frame.file), frame.line

    def as_written(self, frame: Frame) -> Frame:
        return replace(frame, line=self.draft.original_line(frame.file, frame.line))
