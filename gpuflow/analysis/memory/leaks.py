"""Memory that keeps growing, on the device and on the host."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuflow import units
from gpuflow.analysis import lines
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.memory.usage import DeviceMemory
from gpuflow.analysis.model import Finding, Leak, Memory
from gpuflow.explain import fixes_for
from gpuflow.growth import Growth, GrowthWatch
from gpuflow.record import events, schema
from gpuflow.record.reader import Array, Source
from gpuflow.record.schema import Phase

SMALLEST_ON_DEVICE, SMALLEST_ON_HOST = 16 * units.MIB, 200 * units.MIB
MAX_POINTS = 500
MAX_NODES = 16


def steady_growth(positions: Array, values: Array, smallest: int) -> Growth | None:
    if not len(values) or values[-1] - values.min() < smallest:
        return None
    stride = max(1, len(values) // MAX_POINTS)
    older = (len(values) // stride - (stride > 1) * 64) * stride  # the latest readings are kept one by one
    watch = GrowthWatch()
    floors = values[:older].reshape(-1, stride).min(axis=1)
    for position, value in zip(
        [*positions[:older:stride].tolist(), *positions[older:].tolist()], [*floors.tolist(), *values[older:].tolist()]
    ):
        watch.add(position, value)
    growth = watch.growth()
    return growth if growth and growth.grown >= smallest else None


def device_leak(device: DeviceMemory) -> Leak | None:
    rows = device.rows.where((device.rows["phase"] == Phase.END) & (device.rows["step"] >= 2))
    rows = rows.where(np.diff(rows["step"].astype(np.int64), prepend=-1) > 0)
    growth = steady_growth(rows["step"], rows.filled("allocated"), SMALLEST_ON_DEVICE)
    if not growth:
        return None
    since = float(np.interp(growth.start, rows["step"], rows["time"]))
    steps_per_second = float(rows["step"][-1] - growth.start) / max(float(rows["time"][-1]) - since, 1e-9)
    limit = steps_left = None
    if device.total:
        others = sum((device.neighbours(float(rows["time"][-1])) or {}).values())
        limit = device.total - others - (device.outside_allocator() or 0)
        steps_left = 0 if device.fatal else int(max(0.0, limit - float(rows.filled("peak")[-1])) / growth.slope)
    return Leak(
        where="device",
        bytes_per_step=growth.slope,
        bytes_per_second=growth.slope * steps_per_second,
        grown=int(growth.grown),
        steps_left=steps_left,
        seconds_left=None if steps_left is None else steps_left / max(steps_per_second, 1e-9),
        since=since,
        level=int(growth.level),
        limit=limit,
    )


def device_finding(device: DeviceMemory, leak: Leak, memory: Memory) -> Finding:
    # Traced at the end of a step, when what is alive is what is kept. One block is just the latest output.
    traced = [holder for event in device.source.all(events.Holders) for holder in event.holders if holder.blocks >= 3]
    variables = [holder for holder in memory.holders if holder.variable]
    stack = device.frames(max(traced, key=lambda holder: holder.bytes).site) if traced else []
    stack = stack or (memory.oom.stack if memory.oom else [])
    facts = [f"Live tensors grew by {units.size(leak.grown)}, to {units.size(leak.level)}."]
    if traced and stack:
        facts.append(f"What is kept was allocated in {lines.place(stack[0])}.")
    if variables:
        facts.append(
            f"The variable {variables[0].variable} holds {units.size(variables[0].bytes)} in "
            f"{units.plural(variables[0].blocks, 'tensor')}."
        )
    facts.append(
        f"empty_cache() could free at most the {units.size(memory.cached)} of cache, and none of the live tensors. "
        "`del` frees a tensor only when no list, dict or autograd graph still refers to it."
    )
    outlook = ", until it ran out" if device.fatal else ""
    if leak.steps_left:
        outlook = f", and will run out in about {leak.steps_left:,} steps ({units.duration(leak.seconds_left)})"
    during = " during evaluation" if device.evaluating()[-3:].all() else ""
    return Finding(
        cause="leak",
        summary=f"GPU memory grows by {units.size(leak.bytes_per_step)} a step{during}{outlook}.",
        evidence=facts,
        fixes=fixes_for("leak"),
        stack=stack,
        change_at=next(iter(stack), None) if traced else None,
        rank=device.rank if len(device.evidence.cohort) > 1 else None,
    )


def host_leaks(evidence: Evidence) -> Iterator[tuple[Leak, Finding]]:
    """The worst among the training processes, and the worst among the workers."""
    found: dict[str, list[tuple[Growth, Source, int, float]]] = {"rank": [], "worker": []}
    last_step = max((float(track.end[-1]) for track in evidence.tracks), default=np.inf)
    for node in evidence.run.nodes[:MAX_NODES]:
        usage = node.read(schema.USAGE)
        members = [member for member in node.all(events.Member) if member.role in found][-64:]
        for member in members:
            own = usage.where((usage["pid"] == member.pid) & (usage["time"] > node.when(member)))
            # A forked worker's resident size stays flat while it copies its parent's pages. Its private size grows.
            for column in ("resident", "private"):
                known = own.where(~np.isnan(own[column]))
                known = known.where(slice(_before_teardown(known["time"], known[column], last_step)))
                if growth := steady_growth(known["time"], known[column], SMALLEST_ON_HOST):
                    found[member.role].append((growth, node, member.pid, float(known["time"][-1])))
    for role, growths in found.items():
        if growths:
            growth, node, _, last = max(growths, key=lambda entry: entry[0].grown)
            rate = sum({(id(n), p): g.slope for g, n, p, t in growths if n is node and abs(t - last) < 30}.values())
            yield _host_leak(evidence, role, growth, node, rate, last)


def _before_teardown(times: Array, values: Array, last_step: float) -> int:
    """How many readings count. A process frees what it leaked as it exits, and may be read while it does."""
    if not len(values):
        return 0
    closing = max(0, min(int(np.searchsorted(times, last_step)) - 1, len(values) - 2))
    return closing + int(values[closing:].argmax()) + 1


def _host_leak(
    evidence: Evidence, role: str, growth: Growth, node: Source, rate: float, last: float
) -> tuple[Leak, Finding]:
    rows = node.read(schema.HOST)
    available = float(np.interp(last, rows["time"], rows.filled("ram_available"))) if len(rows) else None
    step = evidence.seconds / evidence.steady_steps if evidence.cohort and evidence.steady_steps else None
    seconds_left = None if available is None else available / rate
    leak = Leak(
        where="workers" if role == "worker" else "host",
        bytes_per_step=step and rate * step,
        bytes_per_second=rate,
        grown=int(growth.grown),
        steps_left=int(seconds_left / step) if seconds_left is not None and step else None,
        seconds_left=seconds_left,
        since=growth.start,
        level=int(growth.level),
        limit=None if available is None else int(growth.level + available),
    )
    who = "DataLoader workers" if role == "worker" else "the training process"
    fix = (
        "Keep the dataset's lists in NumPy arrays or tensors: "
        "reading Python objects copies their pages into every worker. "
        "Bound any cache in the dataset."
        if role == "worker"
        else (
            "Look for a list or dict that grows each step, such as outputs moved with .cpu(), "
            "or a loss kept without .item()."
        )
    )
    summary = (
        f"The RAM of {who} grows by {units.size(rate * 60)} a minute, "
        f"which fills it in about {units.duration(seconds_left)}."
    )
    facts = [f"One process grew by {units.size(growth.grown)}, to {units.size(growth.level)}."]
    return leak, Finding(cause="leak", summary=summary, evidence=facts, fixes=[fix])
