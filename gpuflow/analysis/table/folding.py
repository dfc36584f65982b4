"""Joins a process's tracks, and folds their rows into spans of time, so that a run of any length takes little room."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gpuflow.analysis.rows.track import AMOUNTS, INFERENCE, MAIN, ROLES, Track, is_nothing, nothing
from gpuflow.record.reader import Array

_ROLES = len(ROLES)
_SUMMED = ("seconds", "count", *AMOUNTS)


def _rows(track: Track) -> dict[str, Array]:
    rows = {name: getattr(track, name) for name in ("end", "role", "detailed", *_SUMMED)}
    return rows | {"count": track.count.astype(np.uint32), "worst": track.worst_steps()}


def joined(earlier: Track, later: Track) -> Track:
    before, after = _rows(earlier), _rows(later)
    earlier_steps = earlier.steps
    if later.trains and not earlier.trains:  # what looked like the job's main loop only came before its training
        before["role"], earlier_steps = np.where(earlier.steady, np.uint8(INFERENCE), earlier.role), 0
    after["end"] = np.maximum(later.end, earlier.end[-1])
    rows: dict[str, Any] = {name: _after(before[name], after[name]) for name in before}
    return replace(
        later,
        steps=earlier_steps + later.steps,
        trains=earlier.trains or later.trains,
        first_start=earlier.first_start,
        time_shift=earlier.time_shift,
        gaps=earlier.gaps | later.gaps,
        **{name: getattr(earlier, name) + getattr(later, name) for name in ("skipped", "probe_seconds")},
        **rows,
    )


def _after(earlier: Array, later: Array) -> Array:
    if is_nothing(earlier) and is_nothing(later):
        return nothing(len(earlier) + len(later))
    return np.concatenate((earlier, later), axis=-1)


def folded(track: Track, width: float) -> Track:
    """One row for each role in each span of this many seconds. The totals and the worst steps stay exact."""
    rows = {name: values for name, values in _rows(track).items() if not (name in AMOUNTS and is_nothing(values))}
    # Start-up and warm-up are a few rows, and keep their places.
    early = np.cumsum(np.diff(track.role < MAIN, prepend=False))
    keys = ((track.end // width).astype(np.int64) + early) * _ROLES + track.role
    rows, keys = _merged(rows, keys)
    if (np.diff(keys) < 0).any():  # training and evaluation take turns within a span
        order = np.argsort(keys, kind="stable")
        rows, keys = _merged({name: values[..., order] for name, values in rows.items()}, keys[order])
        rows["end"] = _in_turn(rows, keys // _ROLES)
    arrays: dict[str, Any] = dict.fromkeys(AMOUNTS, nothing(len(rows["end"]))) | rows
    return replace(track, **arrays)


def _merged(rows: dict[str, Array], keys: Array) -> tuple[dict[str, Array], Array]:
    firsts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    merged = {
        name: (np.add if name in _SUMMED else np.maximum).reduceat(values, firsts, axis=-1, dtype=values.dtype)
        for name, values in rows.items()
    }
    return merged, keys[firsts]


def _in_turn(rows: dict[str, Array], spans: Array) -> Array:
    """Ends that put the roles of each span one after another."""
    firsts = np.flatnonzero(np.r_[True, spans[1:] != spans[:-1]])
    lengths = np.diff(np.r_[firsts, len(spans)])
    elapsed = np.cumsum(rows["seconds"].sum(axis=0), dtype=np.float64)
    ends = np.repeat(np.maximum.reduceat(rows["end"], firsts) - elapsed[firsts + lengths - 1], lengths) + elapsed
    return np.asarray(np.maximum.accumulate(ends))
