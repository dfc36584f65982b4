"""What the training process's other Python threads did during the steady state."""

from __future__ import annotations

import functools

import numpy as np

from gpuflow.analysis.facts import lines
from gpuflow.analysis.facts.lines import Weights
from gpuflow.analysis.rows.raw import TrackTables
from gpuflow.record import events, schema


class OtherThreads:
    def __init__(self, tables: TrackTables) -> None:
        self._source, (self._start, self._end) = tables.source, tables.track.steady_span
        rows = self._source.read(schema.THREAD_CPU)
        # The first reading of a thread holds all of its time so far.
        _, firsts = np.unique(rows["thread"], return_index=True)
        rows = rows.where((rows["time"] > self._start) & ~np.isin(np.arange(len(rows)), firsts))
        self._threads, position = np.unique(rows["thread"], return_inverse=True)
        self._cpu = np.bincount(position, rows.filled("cpu"), len(self._threads))
        self.cores = float(self._cpu.sum()) / max(self._end - self._start, 1e-9)

    @functools.cached_property
    def busiest(self) -> Weights:
        """The stacks of the thread that used most CPU time."""
        return self._stacks(int(self._threads[self._cpu.argmax()])) if len(self._threads) else {}

    @functools.cached_property
    def in_users_code(self) -> Weights:
        return {stack: weight for stack, weight in self._stacks(None).items() if lines.user_frames(stack)}

    def _stacks(self, thread: int | None) -> Weights:
        source, header, parts = self._source, self._source.last(events.Process), []
        for writer in [source, *(node for node in source.run.nodes if node.host == source.host)] if header else ():
            rows = writer.read(schema.THREAD_STACKS)
            wanted = (rows["pid"] == (header and header.pid)) & (thread is None or rows["thread"] == thread)
            inside = np.minimum(rows["time"] + rows.filled("duration"), self._end) - np.maximum(
                rows["time"], self._start
            )
            parts.append(lines.weigh(writer, rows["stack"], np.maximum(inside, 0) * wanted))
        return lines.combined(parts)
