"""Divides every step's device time into classes. Detailed steps are measured; the others learn from them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuflow.analysis.rows.detail import Detail
from gpuflow.analysis.thresholds import DONORS_PER_BLOCK, REACH
from gpuflow.record.reader import Array, Rows
from gpuflow.record.schema import Phase, StepKind
from gpuflow.results import CLASSES, COMMUNICATION, COMPUTE, DATA, HOST, TRANSFER


def lags_of(lags: Rows, steps: Rows) -> Array:
    """The device's backlog at the end of each step."""
    if not len(lags):
        return np.zeros(len(steps), np.float32)
    if len(lags) == len(steps) and lags["step"][-1] == steps["step"][-1]:
        return lags.filled("lag")
    # By time, not by step: a backlog drains during a long step, and not in the short ones before it.
    measured_at = np.interp(lags["step"], steps["step"], steps["time"])
    return np.interp(steps["time"], measured_at, lags.filled("lag")).astype(np.float32)


def learn(known_x: Array, known_y: Array, x: Array) -> Array:
    """Mean y for similar x. Far beyond what was seen y is that of the longest, so a rare stall keeps all its excess."""
    if not len(known_x):
        return np.zeros_like(x)
    bucket = (2 * np.log2(np.maximum(known_x, 1e-6) / 1e-6)).astype(np.intp)
    counts = np.bincount(bucket)
    seen = counts > 0
    xs, ys = np.bincount(bucket, known_x)[seen] / counts[seen], np.bincount(bucket, known_y)[seen] / counts[seen]
    last = REACH * max(float(known_x.max()), 1e-6)
    beyond = ys[-1] * last / max(xs[-1], 1e-6), ys[-1]
    points = np.concatenate(([0], xs, [last, REACH * last])), np.concatenate(([0], ys, beyond))
    return np.interp(x, *points).astype(np.float32)


def attribute(steps: Rows, lag: Array, detail: Detail, on_gpu: bool, distributed: bool, max_blocks: int) -> Array:
    """Seconds for each class and row. Here communication is the whole wait in collectives, whoever caused it."""
    count = np.maximum(steps["count"], 1).astype(np.float32)
    backlog = np.concatenate((lag[:1] * 0, lag[:-1]))
    duration = steps.filled("duration")
    total = np.maximum(duration + lag - backlog, 0) / count
    duration = duration / count
    fetch = np.minimum(steps.filled("data") / count, duration)

    # A stream can idle only once the work of earlier steps has drained, which bounds each loss from above.
    exposed = np.minimum(np.maximum(duration - backlog, 0), total)
    first_fetch = fetch / np.maximum(steps.filled("fetches") / count, 1)
    hidden = np.minimum(np.maximum(backlog - steps.filled("fetch_at") / count, 0), first_fetch)
    data_bound = np.minimum(fetch - hidden, exposed)
    host_bound = duration - fetch
    if not on_gpu:
        host_bound = np.maximum(host_bound - (steps.filled("backward") + steps.filled("optimizer")) / count, 0)

    rows = detail.rows
    known_data = np.minimum(detail.idle[:, Phase.FETCH], data_bound[rows])
    known_host = (
        detail.idle.sum(axis=1) - detail.idle[:, Phase.FETCH] + np.maximum(detail.first_mark - backlog[rows], 0)
    )
    probe = steps["probe"][rows]
    blocks = list(_blocks(steps, rows, max_blocks))

    def part_of(whole: Array, known: Array, without_probe: bool = False) -> Array:
        """How much of `whole` is of one kind, given that amount for the detailed steps."""
        known = np.minimum(np.maximum(known, 0), whole[rows])
        known_whole = np.fmax(whole[rows] - probe, known) if without_probe else whole[rows]
        part = np.zeros_like(whole)
        for members, donors in blocks if known.any() else ():
            part[members] = learn(known_whole[donors], known[donors], whole[members])
        part[rows] = known
        return np.asarray(np.minimum(part, whole))

    seconds = np.zeros((len(CLASSES), len(steps)), np.float32)
    seconds[DATA] = data_bound - part_of(data_bound, data_bound[rows] - known_data)
    host_bound = np.minimum(host_bound, exposed - seconds[DATA])
    seconds[HOST] = host_bound - part_of(host_bound, host_bound[rows] - known_host, without_probe=True)
    occupied = own = np.maximum(total - seconds[DATA] - seconds[HOST], 0)
    if distributed:
        own = part_of(occupied, occupied[rows] - detail.collective)
    seconds[COMMUNICATION] = occupied - own
    seconds[TRANSFER] = part_of(own, detail.transfer)
    seconds[COMPUTE] = own - seconds[TRANSFER]
    seconds *= count
    return np.asarray(np.maximum(seconds, 0, out=seconds))


def _blocks(steps: Rows, detailed: Array, most: int) -> Iterator[tuple[Array | slice, Array]]:
    """Rows, with the detailed steps that they learn from: of their own kind, and near them in time."""
    training = steps["kind"] <= StepKind.BACKWARD
    kinds = (True, False) if training.any() != training.all() else (bool(training[0]),)
    for kind in kinds:
        donors = np.flatnonzero(training[detailed] == kind)
        if not len(donors):
            donors = np.arange(len(detailed))
        count = max(1, min(most, len(donors) // DONORS_PER_BLOCK))
        groups = [donors[len(donors) * i // count : len(donors) * (i + 1) // count] for i in range(count)]
        edges = [0, *(detailed[group[0]] for group in groups[1:]), len(steps)]
        for group, start, end in zip(groups, edges, edges[1:]):
            yield slice(start, end) if len(kinds) == 1 else start + np.flatnonzero(training[start:end] == kind), group
