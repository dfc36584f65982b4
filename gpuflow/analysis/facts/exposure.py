"""Lays sampled stacks over the time that a track lost."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from gpuflow.analysis.facts import lines
from gpuflow.analysis.facts.lines import Stack, Weights
from gpuflow.analysis.rows.raw import TrackTables
from gpuflow.analysis.thresholds import SAMPLED_BLOCK
from gpuflow.record.reader import Array, Source

MOST_BLOCKS = 64


def _samples_over(tables: TrackTables, amounts: Array, spans: Array) -> Iterator[tuple[Source, Array, Array, Array]]:
    """Samples, each with the part of these amounts that fell while it lasted. An amount fills its row's last `span`."""
    ends, rows = tables.steps["time"], np.flatnonzero(amounts)
    after = np.cumsum(amounts[rows], dtype=np.float64)
    moments = np.maximum.accumulate(np.column_stack((ends[rows] - spans[rows], ends[rows])).ravel())
    until = np.column_stack((after - amounts[rows], after)).ravel()
    for source, times, lengths, identities in tables.stack_samples if len(rows) else ():
        inside = np.interp(times + lengths, moments, until) - np.interp(times, moments, until)
        yield source, times, np.maximum(inside, 0), identities


def stacks_during(tables: TrackTables, lost: Array) -> Weights:
    """Weighted by the time that was lost while each lasted. A device loses nothing while earlier work is queued."""
    duration, backlog = tables.steps.filled("duration"), np.r_[np.float32(0), tables.lag[:-1]]
    exposed = np.minimum(np.maximum(duration - backlog, lost), duration)
    samples = _samples_over(tables, lost, exposed)
    return lines.combined(lines.weigh(source, identities, part) for source, _, part, identities in samples)


def seconds_in(tables: TrackTables, lost: Array, wanted: Callable[[Stack], bool]) -> Array:
    """The part of each row's loss that such stacks account for. Rows are too brief to be sampled one by one."""
    ends, duration = tables.steps["time"], tables.steps.filled("duration") * (lost > 0)
    count = int(np.clip((ends[-1] - ends[0]) / SAMPLED_BLOCK, 1, MOST_BLOCKS))
    cuts, (found, seen) = np.linspace(ends[0], ends[-1], count + 1)[1:-1], np.zeros((2, count))
    for source, times, seconds, identities in _samples_over(tables, duration, duration):
        sites, position = np.unique(identities, return_inverse=True)
        stacks = [lines.stack_at(source, site) for site in sites.tolist()]
        of_the_loop = np.array([bool(stack) and not lines.is_of_a_feeder(stack) for stack in stacks])[position]
        matches = np.array([bool(stack) and wanted(stack) for stack in stacks])[position]
        block = np.searchsorted(cuts, times)
        found += np.bincount(block, seconds * matches, count)
        seen += np.bincount(block, seconds * of_the_loop, count)
    share = np.where(seen > 0, found / np.maximum(seen, 1e-12), found.sum() / max(seen.sum(), 1e-12))
    block = np.searchsorted(cuts, ends)
    spent, of_loss = share * np.bincount(block, duration, count), np.bincount(block, lost, count)
    return np.asarray(lost * np.minimum(spent / np.maximum(of_loss, 1e-12), 1)[block], np.float32)
