"""A large run's time by class, kept up as the run grows. Each stretch is read once, and then folded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuflow.analysis.over_time.readings import Readings, extended, readings_of
from gpuflow.analysis.rows.track import Track
from gpuflow.analysis.table.folding import folded, joined
from gpuflow.analysis.table.table import Table, measure_tracks
from gpuflow.record import schema, seeking
from gpuflow.record.excerpt import ALL_TIME, Excerpt
from gpuflow.record.reader import Run, Source

ROWS_AT_ONCE, ROWS_OF_A_PROCESS, SECONDS_AT_ONCE = 1_500_000, 200_000, 20_000.0  # these bound the memory
SPANS_IN_ALL, FEWEST_SPANS, MOST_SPANS = 500_000, 256, 8192  # the last two are for each process


class Ledger:
    def __init__(self) -> None:
        self.until = ALL_TIME[0]  # the moment up to which the run has been entered
        self._rows: dict[Path, int] = {}
        self._tracks: dict[Path, Track] = {}
        self._readings: Readings = {}

    def holds_more_than(self, sizes: dict[Path, int]) -> bool:
        """Whether tables that it has read have since been cut short or deleted."""
        return any(sizes.get(folder, 0) < rows for folder, rows in self._rows.items())

    def lacks(self, run: Run) -> list[Source]:
        """The processes that have steps, of which none has been entered."""
        return [one for one in run.processes if one.folder not in self._tracks and one.rows_in(schema.STEPS)]

    def enter(self, run: Run, until: float, last: bool) -> Iterator[float]:
        """Reads on to this moment, and to the end if it is the `last`. Yields the share that is done now and then."""
        start, offsets = max(self.until, 0.0), seeking.clock_offsets(run)
        unread = [source.rows_in(schema.STEPS) - self._rows.get(source.folder, 0) for source in run.processes]
        loads = sum(unread) / ROWS_AT_ONCE, max(unread, default=0) / ROWS_OF_A_PROCESS
        parts = max(1, math.ceil(max(*loads, (until - start) / SECONDS_AT_ONCE)))
        spans = np.clip(SPANS_IN_ALL // max(1, len(run.processes)), FEWEST_SPANS, MOST_SPANS)
        width = 2.0 ** math.ceil(math.log2(max(until, 1.0) / spans))  # so that a wider span is a whole number of them
        for part in range(1, parts + 1):
            moment = ALL_TIME[1] if last and part == parts else start + (until - start) * part / parts
            ends = seeking.rows_at(run.processes, moment, offsets)
            tracks, readings = self._read(run, run.processes, moment, ends)
            for folder in list(tracks):
                self._tracks[folder] = folded(tracks.pop(folder), width)
            self._readings = extended(self._readings, readings, width)
            self._rows = {folder: max(end, self._rows.get(folder, 0)) for folder, end in ends.items()}
            self.until = min(moment, until)
            yield part / parts

    def with_the_rest(self, run: Run, processes: Sequence[Source]) -> tuple[Table, Readings]:
        """All that was entered, and what these processes have written since, which is read afresh each time."""
        ends = {source.folder: source.rows_in(schema.STEPS) for source in processes}
        tracks, readings = self._read(run, processes, ALL_TIME[1], ends)
        tracks = self._tracks | tracks
        current = [replace(tracks[one.folder], source=one) for one in run.processes if one.folder in tracks]
        return Table(current), extended(self._readings, readings)

    def _read(
        self, run: Run, processes: Sequence[Source], until: float, ends: dict[Path, int]
    ) -> tuple[dict[Path, Track], Readings]:
        rows = {folder: range(self._rows.get(folder, 0), end) for folder, end in ends.items()}
        excerpt = Excerpt(run, (self.until, until), (self.until, until), processes, rows)
        new, gpus = measure_tracks(excerpt)
        readings = readings_of(excerpt, gpus, [*new, *self._tracks.values()])
        sources, tracks = {source.folder: source for source in processes}, {}
        for track in new:
            earlier, folder = self._tracks.get(track.source.folder), track.source.folder
            tracks[folder] = replace(joined(earlier, track) if earlier else track, source=sources[folder])
        return tracks, readings
