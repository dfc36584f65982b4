"""What NVML saw of each GPU, and which rank used it."""

from __future__ import annotations

import functools

import numpy as np

from gpuflow import results
from gpuflow.analysis.rows.track import Track
from gpuflow.analysis.thresholds import (
    BEFORE_THE_JOB,
    BUSY,
    COMPANY,
    FEWEST_SAMPLES_BEFORE,
    LASTING_SLOWDOWN,
    LONGEST_WARMUP,
    UNDER_LOAD,
    UNLISTED_TENANT,
    WARMUP_AT_MOST_ONE_IN,
)
from gpuflow.record import events, schema
from gpuflow.record.excerpt import SourceExcerpt
from gpuflow.record.reader import Array, Rows, Run, Source

SLOWDOWNS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "thermal", 0x40: "hardware thermal", 0x80: "power brake"}


class NodeTables:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.read = functools.cache(source.read)

    @functools.cached_property
    def from_the_start(self) -> NodeTables:
        """An excerpt lacks the samples from before the job, which show what others do on its GPUs."""
        return NodeTables(self.source.opening()) if isinstance(self.source, SourceExcerpt) else self


class Gpu:
    def __init__(self, node: NodeTables, info: events.Device) -> None:
        self._node, self.info, self.source = node, info, node.source
        self.tracks: list[Track] = []
        self.later_views: list[Gpu] = []  # the same card, as other launchers on its host saw it
        # These are cached, because several checks call them and a run may have a thousand cards.
        self.has_company, self.slowdown_reasons = functools.cache(self._has_company), functools.cache(self._slowdowns)
        self.utilisation_before = functools.cache(self._utilisation_before)

    def _own(self, table: schema.RowFile) -> Rows:
        rows = self._node.read(table)
        return rows.where(rows["device"] == self.info.index)

    @functools.cached_property
    def utilisation(self) -> tuple[Array, Array]:
        """The end of each sample's window, and the share of it in which a kernel ran."""
        rows = self._own(schema.UTILISATION)
        return rows["time"], np.minimum(rows["percent"], 100) / np.float32(100)

    @functools.cached_property
    def state(self) -> Rows:
        return self._own(schema.DEVICES)

    @functools.cached_property
    def processes(self) -> Rows:
        return self._own(schema.DEVICE_PROCESSES)

    def activity(self, start: float, end: float) -> list[float | None]:
        """Returns the mean activity of SMs, tensor cores and memory. A sample covers the time since the last."""
        rows = self._own(schema.ACTIVITY)
        rows = rows.where((rows["time"] > start) & (rows["time"] <= end)).where(slice(1, None))
        return [mean(rows[name]) for name in ("sm", "tensor", "memory")]

    def busy_between(self, start: float, end: float) -> float | None:
        times, busy = self.utilisation
        inside = np.diff(np.clip(times, start, end))  # of each sample's window, which begins at the one before it
        return float(busy[1:] @ inside / inside.sum()) if inside.sum() > 0 else None

    def busy_in_the_first_steps(self, track: Track) -> float | None:
        """Returns the busy share just after warm-up, when an idle neighbour is unlikely to have started yet."""
        source = track.source
        row = source.stored(schema.STEPS, min(LONGEST_WARMUP, source.rows_in(schema.STEPS) // WARMUP_AT_MOST_ONE_IN), 1)
        start = float(row["time"].sum()) + source.clock_shift
        return self.from_the_start.busy_between(start, start + BEFORE_THE_JOB)

    def under_load(self) -> Rows:
        times, busy = self.utilisation
        if not len(times):
            return self.state.where(slice(0))
        return self.state.where(np.interp(self.state["time"], times, busy) >= UNDER_LOAD)

    @functools.cached_property
    def from_the_start(self) -> Gpu:
        return self if (node := self._node.from_the_start) is self._node else Gpu(node, self.info)

    def _utilisation_before(self, track: Track) -> float | None:
        """Returns the utilisation before the job's first step, which is taken to be other processes' work."""
        (times, busy), moment = self.from_the_start.utilisation, _first_start(track)
        early = times < moment - BEFORE_THE_JOB
        since_launch = early & (times > 0)  # NVML's history reaches further back, to before a neighbour may have begun
        before = busy[since_launch if since_launch.sum() >= FEWEST_SAMPLES_BEFORE else early]
        return float(np.median(before)) if len(before) >= FEWEST_SAMPLES_BEFORE else None

    def _unlisted(self, start: float, end: float) -> float | None:
        """Bytes that no listed process holds. NVML leaves out the processes of other containers."""
        state, listed = self.state, self.processes
        row = np.minimum(np.searchsorted(state["time"], listed["time"]), max(0, len(state) - 1))
        held = np.bincount(row, listed["used"], len(state))[: len(state)]
        unlisted = (state["used"] - held)[(state["time"] >= start) & (state["time"] <= end)]
        return float(np.median(known)) if len(known := unlisted[~np.isnan(unlisted)]) else None

    def _has_company(self, start: float, end: float) -> bool:
        """Tells whether the GPU is shared. It counts processes, since a container changes their ids."""
        times = self.processes["time"]
        _, at_once = np.unique(times[(times >= start) & (times <= end)], return_counts=True)
        return bool(len(at_once) and (at_once.mean() > COMPANY or (self._unlisted(start, end) or 0) > UNLISTED_TENANT))

    def others_may_compute(self, track: Track) -> bool:
        """Tells whether other processes may compute here. Those that sat idle before the job are ruled out."""
        before, span, early = _first_start(track) - BEFORE_THE_JOB, track.steady_span, self.from_the_start
        idle_before = (self.utilisation_before(track) or 0.0) < BUSY
        if not self.has_company(*span):
            return not idle_before and (not len(self.processes) or self._unlisted(*span) is None)
        if (unlisted := self._unlisted(*span) or 0.0) > UNLISTED_TENANT:
            return not idle_before or unlisted > (early._unlisted(-np.inf, before) or 0.0) + UNLISTED_TENANT
        return not (idle_before and (early.processes["time"] < before).any())

    def _slowdowns(self) -> list[str]:
        if not self.state.filled("slowdown").any():
            return []
        bits = np.minimum(self.under_load().filled("slowdown"), 1 << 30).astype(np.int64)
        return [name for bit, name in SLOWDOWNS.items() if len(bits) and ((bits & bit) > 0).mean() >= LASTING_SLOWDOWN]

    def summary(self, users: list[Track]) -> results.Device:
        """`users` are the processes that compute on it, whether or not it is the card that their events follow."""
        spans = [track.steady_span for track in self.tracks or users] or [(-np.inf, np.inf)]
        start, end = min(span[0] for span in spans), max(span[1] for span in spans)
        times, busy = self.utilisation
        state = self.state.where((self.state["time"] >= start) & (self.state["time"] <= end))
        peak = largest(self.state["used"])
        return results.Device(
            host=self.source.host,
            index=self.info.index,
            name=self.info.name,
            uuid=self.info.uuid,
            ranks=sorted({track.rank for track in self.tracks}),
            memory=self.info.memory,
            utilisation=mean(busy[(times > start) & (times <= end)]),
            peak_memory_used=None if peak is None else int(peak),
            power_watts=mean(state["power"]),
            temperature=largest(state["temperature"]),
            clock_mhz=mean(state["clock"]),
            slowdown_reasons=self.slowdown_reasons(),
        )


def _first_start(track: Track) -> float:
    if not track.source.resumed:
        return track.first_start
    first = track.source.stored(schema.STEPS, 0, 1)
    return float((first["time"] - first["duration"]).sum()) + track.source.clock_shift


def mean(values: Array) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


def largest(values: Array) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.max()) if len(known) else None


class Gpus:
    def __init__(self, run: Run, tracks: list[Track]) -> None:
        self._by_host: dict[str, list[Gpu]] = {}
        # Launchers on one host may see the same GPUs, or each its own. The one that started first saw most.
        for node in sorted(run.nodes, key=lambda node: node.when(node.events[0])):
            known, tables = self._by_host.setdefault(node.host, []), NodeTables(node)
            seen = {gpu.info.uuid or gpu.info.index: gpu for gpu in known}
            for info in node.all(events.Device):
                first = seen.get(info.uuid or info.index)
                (first.later_views if first else known).append(Gpu(tables, info))
        self.all = [gpu for gpus in self._by_host.values() for gpu in gpus]
        for track in tracks:
            if gpu := self.of(track.source):
                gpu.tracks.append(track)

    def of(self, process: Source) -> Gpu | None:
        """Finds a process's GPU by UUID. Torch 2.4 gives none, and then only an unambiguous match counts."""
        binding, gpus = process.last(events.Binding), self._by_host.get(process.host, [])
        if binding is None:
            return None
        if binding.uuid:
            return next((gpu for gpu in gpus if (gpu.info.uuid or "").endswith(binding.uuid)), None) or (
                gpus[0] if len(gpus) == 1 and not gpus[0].info.uuid else None
            )
        header = process.last(events.Process)
        entries = (binding.visible or "").split(",")
        entry = entries[binding.ordinal] if binding.ordinal is not None and binding.ordinal < len(entries) else ""
        named = [gpu for gpu in gpus if entry.startswith("GPU-") and (gpu.info.uuid or "").startswith(entry)]
        holding = [gpu for gpu in gpus if header and header.pid in gpu.processes["pid"]]
        return next((found[0] for found in (named, holding, gpus) if len(found) == 1), None)

    def beside(self, track: Track) -> list[Gpu]:
        """Returns the other GPUs that a single process used. Ranks get none, since their work would be mixed up."""
        bindings = track.source.all(events.Binding) if track.identity.world_size == 1 else []
        used = tuple({uuid for binding in bindings for uuid in (binding.uuid, *binding.others) if uuid})
        found = [gpu for gpu in self._by_host.get(track.source.host, []) if (gpu.info.uuid or "").endswith(used)]
        return [gpu for gpu in found if track not in gpu.tracks]
