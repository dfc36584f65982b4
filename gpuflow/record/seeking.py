"""Finds rows by step or by time, without reading a whole table each time."""

from __future__ import annotations

import bisect
import functools
import os
import struct
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpuflow.record import events, schema
from gpuflow.record.reader import Array, Run, Source, Window

BLOCK = 256  # rows, for each of which the index holds the earliest and the latest time
BLOCKS_AT_ONCE = 1024
TOGETHER = 1.0  # seconds within which the hosts of one job's ranks end a step
SETTLED_STEP = 5  # ranks start apart, and are in step by this one


def position(source: Source, table: schema.Table, column: str, value: float) -> int:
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


def rows_between(source: Source, table: schema.Table, window: Window, most_blocks: int | None = None) -> Array:
    """Samplers write somewhat out of order. Beyond `most_blocks`, evenly spaced blocks stand for all."""
    start, end = (moment - source.clock_shift for moment in window)
    earliest, latest = _index(source, table)
    blocks = np.r_[np.flatnonzero((latest >= start) & (earliest <= end)), len(latest)]  # the last is still growing
    if most_blocks and len(blocks) > most_blocks:
        blocks = np.unique(np.r_[blocks[np.linspace(0, len(blocks) - 2, most_blocks).astype(int)], len(latest)])
    runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1)
    parts = [source.stored(table, int(run[0]) * BLOCK, len(run) * BLOCK) for run in runs]
    rows = np.frombuffer(b"".join(part.tobytes() for part in parts), parts[0].dtype)
    return rows.compress((rows["time"] > start) & (rows["time"] <= end))


def _index(source: Source, table: schema.Table) -> Array:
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
    """What the ranks of one job have in common. A folder may hold several jobs of one size, one after another."""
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
