"""Memory that keeps growing, on the device and on the host."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuflow.analysis.diagnosis import Change, Diagnosis, Knob, Spot
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.facts import lines
from gpuflow.analysis.facts.idioms import idiom_of
from gpuflow.analysis.memory.usage import DeviceMemory
from gpuflow.analysis.thresholds import (
    BURST_OF_THE_LARGEST,
    FEWEST_BURSTS,
    FEWEST_MAPPED_READINGS,
    KEPT_BLOCKS,
    LAST_READINGS,
    LEAKING_TOGETHER,
    OVERDUE,
    SMALLEST_ON_DEVICE,
    SMALLEST_ON_HOST,
    STILL_MAPPING,
    USUAL_QUANTILE,
)
from gpuflow.growth import SLOWEST_PART, Growth, GrowthWatch
from gpuflow.record import events, schema
from gpuflow.record.reader import Array, Source
from gpuflow.record.schema import Phase
from gpuflow.results import Holder, Leak, Memory

# These bound the work on a large run.
MAX_POINTS, LATEST_POINTS = 500, 64
MAX_NODES, MAX_MEMBERS = 16, 64


def steady_growth(positions: Array, values: Array, smallest: int) -> Growth | None:
    if not len(values) or values[-1] - values.min() < smallest:
        return None
    stride = max(1, len(values) // MAX_POINTS)
    older = (len(values) // stride - (stride > 1) * LATEST_POINTS) * stride  # the latest readings are kept one by one
    watch = GrowthWatch()
    floors = values[:older].reshape(-1, stride).min(axis=1)
    for position, value in zip(
        [*positions[:older:stride].tolist(), *positions[older:].tolist()], [*floors.tolist(), *values[older:].tolist()]
    ):
        watch.add(position, value)
    found = (growth for growth in (watch.growth(), _in_bursts(positions, values)) if growth)
    return next((growth for growth in found if growth.grown >= smallest), None)


def _in_bursts(positions: Array, values: Array) -> Growth | None:
    """Finds growth in similar jumps that go on to the end, which only in a long run would look like a slope."""
    floor = np.minimum.accumulate(values[::-1])[::-1].astype(np.float64)  # what was never freed again
    rises = np.diff(floor)
    steep = np.flatnonzero(rises > BURST_OF_THE_LARGEST * rises.max(initial=0))
    firsts = steep[np.diff(steep, prepend=-2) > 1]
    if len(firsts) < FEWEST_BURSTS:
        return None
    sizes, moments = np.diff(np.r_[floor[firsts], floor[-1]]), positions[firsts].astype(np.float64)
    gaps = np.diff(moments)
    alike = sizes.min() >= SLOWEST_PART * sizes.mean() and gaps.min() >= SLOWEST_PART * gaps.mean()
    goes_on = positions[firsts[-1] + 1] + OVERDUE * gaps.max() >= positions[-1]
    is_flat_between = np.median((values - floor)[firsts[0] :]) < sizes.mean() / 2
    # The final level must be above the usual earlier ones, or memory is only rising and falling in a cycle.
    is_new = np.quantile(values[: firsts[0] + 1], USUAL_QUANTILE) < floor[-1] - sizes.mean() / 2
    if not (alike and goes_on and is_flat_between and is_new):
        return None
    return Growth(float(sizes[:-1].sum() / gaps.sum()), float(moments[0]), float(sizes.sum()), float(floor[-1]))


def _until_death(times: Array, values: Array, since: float, from_nothing: bool) -> Growth | None:
    """Returns the growth in a job that was killed, where even growth that levels off matters."""
    if from_nothing:
        times, values = np.r_[since, times], np.r_[0, values]
    if not len(values) or (grown := float(values[-1] - values.min())) < SMALLEST_ON_HOST:
        return None
    start = float(times[values.argmin()])
    return Growth(grown / max(float(times[-1]) - start, 1e-3), start, grown, float(values[-1]))


def device_leak(device: DeviceMemory) -> Leak | None:
    rows = device.rows.where(
        (device.rows["phase"] == Phase.END) & (device.rows["step"] >= schema.STEPS_THAT_ALLOCATE_STATE)
    )
    rows = rows.where(np.diff(rows["step"].astype(np.int64), prepend=-1) > 0)
    growth = steady_growth(rows["step"], rows.filled("allocated"), SMALLEST_ON_DEVICE)
    evidence = device.evidence
    parts = evidence.parts if growth and evidence.cohort and not evidence.track.trains else []
    if not growth or any(one.input_grows or (one.is_sorted_by_size and not device.fatal) for one in parts):
        return None  # a longer input needs more memory, and that is no leak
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


class DeviceLeak(NamedTuple):
    leak: Leak
    traced: bool  # The line that allocated the kept memory is known.
    variable: Holder | None
    cached: int | None
    fatal: bool
    evaluating: bool


def diagnose_device_leak(device: DeviceMemory, leak: Leak, memory: Memory) -> Diagnosis[DeviceLeak]:
    # Allocations are traced at the end of a step, so whatever is alive then is being kept.
    traced = [one for event in device.source.all(events.Holders) for one in event.holders if one.blocks >= KEPT_BLOCKS]
    made = lines.stack_at(device.source, max(traced, key=lambda holder: holder.bytes).site) if traced else ()
    stack = lines.user_frames(made) or (memory.oom.stack if memory.oom else [])
    variable = next((holder for holder in memory.holders if holder.variable), None)
    evaluating = bool(device.evaluating()[-LAST_READINGS:].all())
    return Diagnosis(
        "leak",
        DeviceLeak(leak, bool(traced and stack), variable, memory.cached, device.fatal, evaluating),
        spot=Spot(stack, idiom=idiom_of(made)),
        change_at=next(iter(stack), None) if traced else None,
        changes=[Change(Knob.OFFLOAD_PREDICTIONS, True)] * evaluating,
        origins=device.origins(evaluating),
        rank=device.rank if len(device.evidence.cohort) > 1 else None,
    )


class HostLeak(NamedTuple):
    leak: Leak


def host_leaks(evidence: Evidence, killed: bool) -> Iterator[Diagnosis[HostLeak]]:
    """Yields the worst leak among the training processes, and the worst among the workers."""
    found: dict[str, list[tuple[Growth, Source, int, float]]] = {"rank": [], "worker": []}
    # On the host's clock, since a process may free its memory while the GPU still works through the last steps.
    ends = (min([one.end[-1], *one.source.last_row(schema.STEPS)["time"]]) for one in evidence.overall.tracks)
    last_step = float(max(ends, default=np.inf))
    settled = min((track.steady_span[0] for track in evidence.overall.tracks), default=0.0)
    loaders = [info for source in evidence.run.processes for info in source.all(events.Loader) if info.num_workers]
    forks = bool(loaders) and all(info.start_method == "fork" for info in loaders)
    for node in evidence.run.nodes[:MAX_NODES]:
        usage = node.read(schema.USAGE)
        members = [member for member in node.all(events.Member) if member.role in found][-MAX_MEMBERS:]
        for member in members:
            own = usage.where((usage["pid"] == member.pid) & (usage["time"] > node.when(member)))
            # Once its parent has died, all the pages that the two shared count as the worker's own.
            if len(parent := usage["time"][usage["pid"] == (member.owner or member.pid)]):
                own = own.where(own["time"] <= parent[-1])
            # A forked worker's resident size stays flat while it copies its parent's pages. Its private size grows.
            for column in ("resident", "private"):
                known = own.where(~np.isnan(own[column]))
                known = known.where(slice(_before_teardown(known["time"], known[column], last_step)))
                growth = steady_growth(known["time"], known[column], SMALLEST_ON_HOST)
                if killed and not growth:
                    begins_empty = forks and (member.role, column) == ("worker", "private")
                    known = known if begins_empty else known.where(known["time"] > settled)
                    growth = _until_death(known["time"], known[column], node.when(member), begins_empty)
                if growth:
                    found[member.role].append((growth, node, member.pid, float(known["time"][-1])))
    for role, growths in found.items():
        if growths:
            growth, node, pid, last = max(growths, key=lambda entry: entry[0].grown)
            rate = sum(
                {
                    (id(n), p): g.slope for g, n, p, t in growths if n is node and abs(t - last) < LEAKING_TOGETHER
                }.values()
            )
            yield _host_leak(evidence, role, growth, node, pid, rate, last)


def _was_reserved(node: Source, pid: int, growth: Growth, last: float) -> bool:
    """Most leaks keep asking for memory. A buffer or an allocator's pool asks once, and takes RAM as it is filled."""
    rows = node.read(schema.MAPPED)
    rows = rows.where((rows["pid"] == pid) & (rows["time"] >= growth.start) & (rows["time"] <= last))
    if len(rows) < FEWEST_MAPPED_READINGS:
        return False
    # Loading libraries and starting CUDA also map memory, so only the later half of the growth is judged.
    rows = rows.where(slice(-max(len(rows) // 2, FEWEST_MAPPED_READINGS), None))
    first, second = np.array_split(rows.filled("bytes"), 2)
    return bool(second.min() - first.min() < STILL_MAPPING * growth.slope * np.ptp(rows["time"]) / 2)


def _before_teardown(times: Array, values: Array, last_step: float) -> int:
    """How many readings count. A process frees what it leaked as it exits, and may be read while it does."""
    if not len(values):
        return 0
    closing = max(0, min(int(np.searchsorted(times, last_step)) - 1, len(values) - 2))
    return closing + int(values[closing:].argmax()) + 1


def _host_leak(
    evidence: Evidence, role: str, growth: Growth, node: Source, pid: int, rate: float, last: float
) -> Diagnosis[HostLeak]:
    rows = node.read(schema.HOST)
    available = float(np.interp(last, rows["time"], rows.filled("ram_available"))) if len(rows) else None
    step = evidence.seconds / evidence.steady_steps if evidence.cohort and evidence.steady_steps else None
    seconds_left = None if available is None else available / rate
    # A forked worker copies pages that it already maps, so its virtual size says nothing.
    was_reserved = role == "rank" and _was_reserved(node, pid, growth, last)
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
        was_reserved=was_reserved,
        likely_a_buffer=was_reserved and bool(evidence.model and evidence.model.has_environments),
    )
    return Diagnosis("leak", HostLeak(leak))
