"""Divides a step's fetching between its loaders. Its row names one, which has all that no side fetch claims."""

from __future__ import annotations

import numpy as np

from gpuflow.analysis.rows.raw import TrackTables
from gpuflow.record import schema
from gpuflow.record.reader import Array


def own_part(tables: TrackTables, loader: int, column: str) -> Array:
    """One loader's part of a steps column, for each row."""
    rows, side = tables.side_fetches
    whole, named = tables.steps.filled(column), tables.steps["loader"] == loader
    if not len(rows):
        return np.asarray(whole * named)
    claimed = np.bincount(rows, side.filled(column), len(whole))
    own = np.bincount(rows, side.filled(column) * (side["loader"] == loader), len(whole))
    return np.asarray(np.maximum(whole - claimed, 0) * named + own)


def waits_by_loader(tables: TrackTables) -> Array:
    rows, side = tables.side_fetches
    named, size = tables.steps["loader"], schema.NO_LOADER + 1
    moved = np.bincount(side["loader"], side.filled("data"), size) - np.bincount(named[rows], side.filled("data"), size)
    return np.asarray(np.bincount(named, tables.steps.filled("data"), size) + moved)
