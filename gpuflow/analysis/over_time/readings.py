"""What the samplers read of each GPU and host, as named series on rank 0's clock."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gpuflow.analysis.facts.devices import Gpus
from gpuflow.analysis.over_time.levels import extremes
from gpuflow.analysis.rows.track import Track
from gpuflow.record import events, schema
from gpuflow.record.reader import Array, Run

Readings = dict[tuple[str, str], tuple[Array, Array]]  # by kind and name: times and values


def readings_of(run: Run, gpus: Gpus, tracks: Iterable[Track]) -> Readings:
    shifts = {track.source.host: track.time_shift for track in tracks}
    several_hosts = len({node.host for node in run.whole.nodes}) > 1
    found: Readings = {}

    def add(kind: str, name: str, host: str, times: Array, values: Array) -> None:
        if (known := ~np.isnan(values)).any():
            found[kind, name] = _joined(found.get((kind, name)), times[known] + shifts.get(host, 0.0), values[known])

    used = {gpu for source in run.processes if (gpu := gpus.of(source))}
    for gpu in (gpu for gpu in gpus.all if gpu in used or not used):
        host = gpu.source.host
        name = f"{host} " * several_hosts + f"GPU {gpu.info.index}"
        for view in (gpu, *gpu.later_views):
            add("utilisation", name, host, *view.utilisation)
            add("memory", name, host, view.state["time"], view.state["used"])
    # A requeued job has a launcher for each attempt, and each adds what came after the one before it.
    for source in sorted(run.nodes, key=lambda node: node.when(node.events[0])):
        if node := source.last(events.Node):
            rows = source.read(schema.HOST)
            add("cpu", node.host, node.host, rows["time"][1:], rows["cpu"][1:])  # the first reading has no baseline
            add("ram", node.host, node.host, rows["time"], float(node.ram) - rows["ram_available"])
    return found


def _joined(earlier: tuple[Array, Array] | None, times: Array, values: Array) -> tuple[Array, Array]:
    if earlier is None:
        return times, values
    new = times > earlier[0][-1]
    return np.r_[earlier[0], times[new]], np.r_[earlier[1], values[new]]


def extended(earlier: Readings, later: Readings, width: float | None = None) -> Readings:
    """Appends the later readings. With a `width`, keeps about the lowest and highest in each span of that length."""
    found = dict(earlier)
    for key, series in later.items():
        times, values = _joined(earlier.get(key), *series)
        points = 2 * int((times[-1] - times[0]) / width + 2) if width else len(times)
        kept = extremes(values, points, times) if len(times) > 2 * points else slice(None)
        found[key] = times[kept], values[kept]
    return found
