"""A stretch of a run, which reads like a run. What it costs to analyse depends on the stretch alone."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from gpuflow.record import events, schema, seeking
from gpuflow.record.reader import LONGEST_RUN, Array, Rows, Run, Source, SourceFrame, Window

ALL_TIME = (-LONGEST_RUN, LONGEST_RUN)
CONTEXT = 256  # rows before the stretch. They hold the backlog that it began with, and detailed steps to learn from.
MOST_LEVEL_BLOCKS, OPENING_ROWS = 128, 4096
OUTLINE_PARTS, OUTLINE_PART = 64, 16
_BY_STEP = (schema.LAGS, schema.MARKS, schema.SIDE_FETCHES, schema.COLLECTIVES)
_BY_ROW = (schema.STEPS, schema.DEVICE_TIME)
# A leak shows only over a long time, so these cover the whole span, and not only the steps that are read.
_LEVELS = (schema.MEMORY, schema.USAGE, schema.HOST, schema.CORES, schema.DEVICES, schema.DEVICE_PROCESSES)
_MOMENTS = (events.Holders, events.OutOfMemory, events.Crash, events.Transforms)


class Excerpt(Run):
    def __init__(
        self,
        run: Run,
        stretch: Window,
        span: Window | None,
        processes: Sequence[Source],
        rows: Mapping[Path, range] | None = None,
    ) -> None:
        """The steps of `processes` in `stretch`, or these `rows` of them, which stand for a `span` or the whole run."""
        vars(self).update(vars(run))
        self._whole, self.stretch, self.span = run, stretch, span
        self.offsets: dict[str, float] = seeking.clock_offsets(run)
        if rows is None:
            firsts, lasts = (seeking.rows_at(processes, moment, self.offsets) for moment in stretch)
            rows = {folder: range(first, lasts[folder]) for folder, first in firsts.items()}
        hosts, partial = {source.host for source in processes}, len(processes) < len(run.processes)
        self.processes = [Part(self, source, rows[source.folder]) for source in processes]
        self.nodes = [Part(self, node, range(0)) for node in run.nodes if node.host in hosts or not partial]

    @property
    def whole(self) -> Run:
        return self._whole


class Part(Source):
    """What one writer recorded in an excerpt."""

    def __init__(self, excerpt: Excerpt, whole: Source, rows: range) -> None:
        self.run, self.folder, self.parent, self.whole = excerpt, whole.folder, whole.parent, whole
        self.host, self.clock_shift, self.readable = whole.host, whole.clock_shift, whole.readable
        self._excerpt, self.rows, self.resumed = excerpt, rows, rows.start > 0
        offset = excerpt.offsets.get(self.host, 0.0)
        self._stretch, self._span = (
            (start + offset, end + offset) for start, end in (excerpt.stretch, excerpt.span or ALL_TIME)
        )
        start, end = (moment - self.clock_shift for moment in self._span)
        self.events = [one for one in whole.events if not isinstance(one, _MOMENTS) or start <= one.time <= end]

    def with_context(self) -> Part:
        return Part(self._excerpt, self.whole, range(max(0, self.rows.start - CONTEXT), self.rows.stop))

    def opening(self) -> Source:
        return _Opening(self._excerpt, self.whole, range(0))

    def kinds_of_steps(self, before: bool) -> Array:
        """A sample of those before the excerpt, or of those after its start."""
        first, last = (0, self.rows.start) if before else (self.rows.start, self.rows_in(schema.STEPS))
        starts = np.unique(np.linspace(first, max(first, last - OUTLINE_PART), OUTLINE_PARTS).astype(int))
        return np.concatenate([self.stored(schema.STEPS, int(start), OUTLINE_PART)["kind"] for start in starts])

    def read(self, table: schema.Table) -> Rows:
        if table in _BY_ROW:
            rows = self.stored(table, self.rows.start, len(self.rows))
        elif table in _BY_STEP:
            first, last = (seeking.position(self, table, "step", number) for number in self._step_numbers)
            rows = self.stored(table, first, max(0, last - first))
        elif table in _LEVELS:
            most = None if self._span == self._stretch else MOST_LEVEL_BLOCKS
            rows = seeking.rows_between(self, table, self._span, most)
        else:
            rows = seeking.rows_between(self, table, self._stretch)
        return self.checked(table, rows)

    @functools.cached_property
    def _step_numbers(self) -> tuple[int, int]:
        first, last = (
            int(self.stored(schema.STEPS, max(0, row), 1)["step"].sum())
            for row in (self.rows.start, self.rows.stop - 1)
        )
        return first, last + 1 if self.rows else first

    @functools.cached_property
    def workers(self) -> list[Source]:
        return [Part(self._excerpt, worker, range(0)) for worker in self.whole.workers]

    @functools.cached_property
    def stacks(self) -> dict[int, tuple[SourceFrame, ...]]:
        return self.whole.stacks


class _Opening(Part):
    """The first rows of each table."""

    def read(self, table: schema.Table) -> Rows:
        return self.checked(table, self.stored(table, 0, OPENING_ROWS))
