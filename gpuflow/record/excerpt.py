"""A stretch of a run that can be read like a whole run, at a cost that depends only on the stretch."""

from __future__ import annotations

import bisect
import functools
import os
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from gpuflow.record import events, schema
from gpuflow.record.reader import LONGEST_RUN, Array, Rows, Run, Source, SourceFrame, Window

BLOCK = 256  # the index holds the earliest and latest time of each block of this many rows
BLOCKS_AT_ONCE = 1024
TOGETHER = 1.0  # seconds within which the hosts of one job's ranks end a step
SETTLED_STEP = 5  # ranks start at different times, but are in step by this one
ALL_TIME = (-LONGEST_RUN, LONGEST_RUN)
CONTEXT = 256  # rows before the stretch. They hold the backlog that it began with, and detailed steps to learn from.
MOST_LEVEL_BLOCKS, OPENING_ROWS = 128, 4096
OUTLINE_PARTS, OUTLINE_PART = 64, 16
_BY_STEP = (schema.LAGS, schema.MARKS, schema.SIDE_FETCHES, schema.COLLECTIVES)
_BY_ROW = (schema.STEPS, schema.DEVICE_TIME)
# A leak shows only over a long time, so these cover the whole span, and not only the steps that are read.
_LEVELS = (
    schema.MEMORY,
    schema.USAGE,
    schema.MAPPED,
    schema.HOST,
    schema.CORES,
    schema.DEVICES,
    schema.DEVICE_PROCESSES,
)
_MOMENTS = (events.Holders, events.OutOfMemory, events.Crash, events.Transforms)


def position(source: Source, table: schema.RowFile, column: str, value: float) -> int:
    """The first row that has at least this value, in a table that is written in the order of that column."""
    names, codes = list(table.columns), list(table.columns.values())
    offset, cell = (
        struct.calcsize("<" + "".join(codes[: names.index(column)])),
        struct.Struct("<" + table.columns[column]),
    )
    try:
        with open(os.path.join(source.folder, table.file), "rb", buffering=0) as file:

            def read(row: int) -> float:
                file.seek(row * table.width + offset)
                return float(cell.unpack(file.read(cell.size))[0])

            return bisect.bisect_left(range(file.seek(0, os.SEEK_END) // table.width), value, key=read)
    except (OSError, struct.error):
        return 0


def rows_between(source: Source, table: schema.RowFile, window: Window, most_blocks: int | None = None) -> Array:
    """The rows in a time window, found by block because samplers write slightly out of order.

    Beyond `most_blocks`, evenly spaced blocks stand for all.
    """
    start, end = (moment - source.clock_shift for moment in window)
    earliest, latest = _index(source, table)
    blocks = np.r_[np.flatnonzero((latest >= start) & (earliest <= end)), len(latest)]  # the last is still growing
    if most_blocks and len(blocks) > most_blocks:
        blocks = np.unique(np.r_[blocks[np.linspace(0, len(blocks) - 2, most_blocks).astype(int)], len(latest)])
    runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1)
    parts = [source.stored(table, int(run[0]) * BLOCK, len(run) * BLOCK) for run in runs]
    rows = np.frombuffer(b"".join(part.tobytes() for part in parts), parts[0].dtype)
    return rows.compress((rows["time"] > start) & (rows["time"] <= end))


def _index(source: Source, table: schema.RowFile) -> Array:
    path, blocks = os.path.join(source.folder, table.file), source.rows_in(table) // BLOCK
    index: Array = source.run.remembered.get(path, np.zeros((2, 0)))[:, :blocks]
    for first in range(index.shape[1], blocks, BLOCKS_AT_ONCE):
        times = source.stored(table, first * BLOCK, min(BLOCKS_AT_ONCE, blocks - first) * BLOCK)["time"]
        times = times[: len(times) // BLOCK * BLOCK].reshape(-1, BLOCK)
        index = np.hstack((index, [np.fmin.reduce(times, axis=1), np.fmax.reduce(times, axis=1)]))
    source.run.remembered[path] = index
    return index


def _rank_of(source: Source) -> int:
    identity = source.last(events.Identity)
    return identity.rank if identity else 0


@functools.lru_cache(1)
def _jobs(run: Run) -> dict[Path, object]:
    """Maps each process's folder to a key that its job's ranks share. A run may hold several jobs in sequence."""
    jobs, turns = dict[Path, object](), Counter[tuple[int, int, int]]()
    for source in sorted(run.processes, key=lambda one: one.when(one.events[0])):
        jobs[source.folder] = source.folder
        if (identity := source.last(events.Identity)) and identity.world_size > 1:
            place = identity.world_size, identity.attempt, identity.rank
            turns[place] += 1
            jobs[source.folder] = *place[:2], turns[place]
    return jobs


@functools.lru_cache(1)
def clock_offsets(run: Run) -> dict[str, float]:
    """The seconds by which a host's clock is ahead of rank 0's, for those that are clearly off."""
    firsts: dict[object, float] = {}
    ends: dict[str, float] = {}
    for source in sorted(run.processes, key=_rank_of):
        if source.host not in ends and len(row := source.stored(schema.STEPS, SETTLED_STEP, 1)):
            end = float(row["time"][0]) + source.clock_shift
            ends[source.host] = end - firsts.setdefault(_jobs(run)[source.folder], end)
    return {host: offset for host, offset in ends.items() if abs(offset) > TOGETHER}


def rows_at(processes: Sequence[Source], moment: float, offsets: dict[str, float]) -> dict[Path, int]:
    """How many rows of steps each process had ended. The ranks of one job are cut at one step where they can be."""
    rows, cuts = {}, dict[object, tuple[int, float]]()
    for source in processes:
        shift, job = source.clock_shift - offsets.get(source.host, 0.0), _jobs(source.run)[source.folder]
        if job in cuts:
            row, end = cuts[job]
            if (np.abs(source.stored(schema.STEPS, row - 1, 1)["time"] + shift - end) < TOGETHER).any():
                rows[source.folder] = row
                continue
        row = rows[source.folder] = position(source, schema.STEPS, "time", moment - shift)
        if 0 < row < source.rows_in(schema.STEPS):
            cuts.setdefault(job, (row, float(source.stored(schema.STEPS, row - 1, 1)["time"].sum()) + shift))
    return rows


class Excerpt(Run):
    def __init__(
        self,
        run: Run,
        stretch: Window,
        span: Window | None,
        processes: Sequence[Source],
        rows: Mapping[Path, range] | None = None,
    ) -> None:
        """Takes the steps of `processes` in `stretch`, or the given `rows`, as a sample of `span` or the whole run."""
        vars(self).update(vars(run))
        self._whole, self.stretch, self.span = run, stretch, span
        self.offsets: dict[str, float] = clock_offsets(run)
        if rows is None:
            firsts, lasts = (rows_at(processes, moment, self.offsets) for moment in stretch)
            rows = {folder: range(first, lasts[folder]) for folder, first in firsts.items()}
        hosts, partial = {source.host for source in processes}, len(processes) < len(run.processes)
        self.processes = [SourceExcerpt(self, source, rows[source.folder]) for source in processes]
        self.nodes = [SourceExcerpt(self, node, range(0)) for node in run.nodes if node.host in hosts or not partial]

    @property
    def whole(self) -> Run:
        return self._whole


class SourceExcerpt(Source):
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

    def with_context(self) -> SourceExcerpt:
        return SourceExcerpt(self._excerpt, self.whole, range(max(0, self.rows.start - CONTEXT), self.rows.stop))

    def opening(self) -> Source:
        return _Opening(self._excerpt, self.whole, range(0))

    def kinds_of_steps(self, before: bool) -> Array:
        """A sample of the kinds of the steps before the excerpt, or of those from its start on."""
        first, last = (0, self.rows.start) if before else (self.rows.start, self.rows_in(schema.STEPS))
        starts = np.unique(np.linspace(first, max(first, last - OUTLINE_PART), OUTLINE_PARTS).astype(int))
        return np.concatenate([self.stored(schema.STEPS, int(start), OUTLINE_PART)["kind"] for start in starts])

    def read(self, table: schema.RowFile) -> Rows:
        if table in _BY_ROW:
            rows = self.stored(table, self.rows.start, len(self.rows))
        elif table in _BY_STEP:
            first, last = (position(self, table, "step", number) for number in self._step_numbers)
            rows = self.stored(table, first, max(0, last - first))
        elif table in _LEVELS:
            most = None if self._span == self._stretch else MOST_LEVEL_BLOCKS
            rows = rows_between(self, table, self._span, most)
        else:
            rows = rows_between(self, table, self._stretch)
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
        return [SourceExcerpt(self._excerpt, worker, range(0)) for worker in self.whole.workers]

    @functools.cached_property
    def stacks(self) -> dict[int, tuple[SourceFrame, ...]]:
        return self.whole.stacks


class _Opening(SourceExcerpt):
    """The first rows of each table."""

    def read(self, table: schema.RowFile) -> Rows:
        return self.checked(table, self.stored(table, 0, OPENING_ROWS))
