"""Splits the time that a device lost to its host: pauses, syncs, kernel launches, and the user's own code."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpuflow.analysis.facts import lines
from gpuflow.analysis.facts.idioms import StepLoops
from gpuflow.analysis.facts.lines import Stack, Weights
from gpuflow.analysis.facts.nodes import suspended_rows
from gpuflow.analysis.facts.waiting import stacks_during, waiting_in
from gpuflow.analysis.rows.attribution import MODEL_PHASES, Segments, segments_of
from gpuflow.analysis.rows.raw import TrackTables
from gpuflow.analysis.rows.track import is_nothing
from gpuflow.analysis.thresholds import (
    BACKWARD_FOR_EACH_FORWARD,
    LAUNCH_COST,
    LAUNCHES_MATTER,
    LIKE_STEPS,
    MOSTLY_UNBLOCKED,
    PAUSE_OWNS_ITS_LINE,
    TORN_SAMPLES,
    USUAL_MARGIN,
    USUAL_QUANTILE,
)
from gpuflow.record import events, frames, schema
from gpuflow.record.reader import Array, SourceFrame
from gpuflow.record.schema import MarkFlag, Pause, Phase
from gpuflow.results import HOST

_READS = (Phase.COPY_BACK, Phase.SYNC)
_WAITS = (Phase.COPY, *_READS)


@dataclass
class PauseLoss:
    seconds: float = 0.0
    duration: float = 0.0
    count: int = 0
    sites: Weights = field(default_factory=dict)


class HostLoss:
    """All figures are seconds over the steady state of one track, or over a window of it."""

    def __init__(self, tables: TrackTables, window: tuple[float, float] | None = None) -> None:
        self.tables, track = tables, tables.track
        self._rows = track.steady if window is None else (track.end > window[0]) & (track.start < window[1])
        self._lost = np.where(self._rows, tables.own_host, 0)
        self.total = float(self._lost.sum())
        self._lost[suspended_rows(track)] = 0
        self.pauses = self._take_pauses()
        self.launch = self._ordinary = 0.0
        self.launch_stacks: Weights = {}
        self.code: Weights = {}
        self._seen: Weights = {}  # the seconds in each stack, lost or not
        self.code_by_phase: dict[int, float] = defaultdict(float)
        self.loop_functions: set[tuple[str, str]] = set()
        self._split_the_rest()

    @functools.cached_property
    def step_loops(self) -> StepLoops:
        """Returns the loops around a fetch, a backward pass or an update, or in inference a model call."""
        phases = Phase.FETCH, Phase.BACKWARD, Phase.OPTIMIZER, *[Phase.FORWARD] * (not self.tables.track.trains)
        stepping: dict[tuple[str, str], float] = defaultdict(float)
        whole = stepping.copy()
        for stack, weight in self._seen.items():
            for depth, frame in enumerate(stack):
                for header in frame.loops if lines.phase_of(stack[depth:]) == Phase.BETWEEN else ():
                    whole[frame.file, header] += weight
                    stepping[frame.file, header] += weight * (lines.phase_of(stack) in phases)
        return frozenset(loop for loop, weight in whole.items() if stepping[loop] > TORN_SAMPLES * weight)

    @property
    def without_pauses(self) -> Array:
        """Returns the seconds that each row lost, apart from its pauses."""
        return self._lost

    def _take_pauses(self) -> dict[int, PauseLoss]:
        rows, losses = self.tables.source.read(schema.PAUSES), {}
        rows = rows.where(rows["time"] < self.tables.steps["time"][-1])
        for kind in (Pause.COMPILE, Pause.SAVE, Pause.GARBAGE, Pause.EMPTY_CACHE):
            own = rows.where(rows["kind"] == kind)
            own = own.where(self._rows[self.tables.rows_at(own["time"])])
            step, duration = self.tables.rows_at(own["time"]), own.filled("duration")
            paused = np.bincount(step, duration, len(self._lost))
            taken = np.minimum(paused, self._lost)
            self._lost = self._lost - taken.astype(np.float32)
            sites = lines.weigh(
                self.tables.source, own["site"], duration * taken[step] / np.maximum(paused[step], 1e-12)
            )
            losses[kind] = PauseLoss(float(taken.sum()), float(duration.sum()), len(own), sites)
        return losses

    def _split_the_rest(self) -> None:
        """Divides the usual loss as in the detailed steps, and the excess of rare long steps by sampled stacks."""
        detail, count = self.tables.detail, np.maximum(self.tables.track.count, 1)
        known = self.tables.steady_detail
        idle = detail.idle[known].copy()
        idle[:, Phase.FETCH] = 0
        totals = np.maximum(idle.sum(axis=1), 1e-12)
        remaining = self._lost[detail.rows[known]] if self._rows[detail.rows[known]].all() else totals
        usual = USUAL_MARGIN * float(np.quantile(remaining, USUAL_QUANTILE)) if len(totals) else 0.0
        # Pauses happen between the model's phases, so that is where the part already taken comes from.
        idle[:, Phase.BETWEEN] = np.maximum(
            idle[:, Phase.BETWEEN] - np.maximum(totals - np.minimum(remaining, usual), 0), 0
        )
        ordinary = np.minimum(self._lost, usual * count)
        self._ordinary = float(ordinary.sum())
        by_phase = _as_in_like_steps(idle, ordinary, count)

        sampled: dict[int, Weights] = defaultdict(dict)
        for stack, weight in self._sampled(ordinary).items():
            sampled[lines.phase_of(stack)][stack] = weight
        parts, forward = [], self._making_the_graph(sampled[Phase.FORWARD], sampled[Phase.BETWEEN])
        for phase in (Phase.BETWEEN, *MODEL_PHASES):
            stacks = sampled[phase]
            launching = self._launch_share(phase, stacks)
            self.launch += float(by_phase[phase]) * launching
            self.code_by_phase[phase] = code = float(by_phase[phase]) * (1 - launching)
            others = {stack: weight * (1 - launching if _in_torch(stack) else 1) for stack, weight in stacks.items()}
            parts.append(lines.rescaled(others, code))
            if phase == Phase.BACKWARD and forward:
                stacks = _charged_to(forward, stacks)
            launches = lines.rescaled(stacks, float(by_phase[phase]) * launching)
            self.launch_stacks = lines.combined([self.launch_stacks, launches])
        excess = self._lost - ordinary
        self.code_by_phase[Phase.BETWEEN] += float(excess.sum())
        self.code = lines.combined([*parts, lines.rescaled(self._sampled(excess), float(excess.sum()))])

    def _making_the_graph(self, inside: Weights, outside: Weights) -> Weights:
        """Returns the stacks whose operations backward retraces, each weighted by its part of them."""
        # If forward has too few operations to explain backward's, the rest came from outside the model, as in a loss.
        explained, seen = BACKWARD_FOR_EACH_FORWARD * self.operations[Phase.FORWARD], self.operations[Phase.BACKWARD]
        outside = {stack: weight for stack, weight in outside.items() if not _in_torch(stack, Phase.BETWEEN)}
        if seen <= explained or not outside:
            return inside
        return lines.combined([lines.rescaled(inside, explained), lines.rescaled(outside, seen - explained)])

    def _launch_share(self, phase: int, stacks: Weights) -> float:
        """Estimates the share of a phase's idle time spent launching kernels, from allocation counts and stacks."""
        if self.tables.track.binding is None:
            return 0.0
        if phase == Phase.OPTIMIZER:
            return 1.0
        idle = self.tables.detail.idle[self.tables.steady_detail, phase]
        by_count = (
            min(1.0, LAUNCH_COST * self.operations.get(phase, 0.0) / max(float(idle.mean()), 1e-9))
            if len(idle)
            else 0.0
        )
        torch_weight = sum(weight for stack, weight in stacks.items() if _in_torch(stack, phase))
        by_stack = torch_weight / (sum(stacks.values()) or 1)
        return by_stack if phase == Phase.BETWEEN else max(by_count, by_stack if by_count > LAUNCHES_MATTER else 0.0)

    @functools.cached_property
    def operations(self) -> dict[int, float]:
        """Tensors allocated in each phase of a step."""
        rows, numbers = self.tables.source.read(schema.MEMORY), self.tables.steps["step"]
        steps = numbers[self.tables.detail.rows[self.tables.steady_detail]]
        rows = rows.where(np.isin(rows["step"], steps))
        sums = np.bincount(rows["phase"], rows.filled("allocations"), Phase.END + 1)
        return {phase: float(sums[phase]) / max(1, len(steps)) for phase in MODEL_PHASES}

    @functools.cached_property
    def _waits(self) -> Segments:
        """Returns the segments of steady steps in which the host copies or waits for the device."""
        segments, _, _ = segments_of(self.tables.marks, self.tables.steps)
        kept = np.isin(segments.phase, _WAITS) & self.tables.steady_detail[segments.step]
        return Segments(**{name: column[kept] for name, column in vars(segments).items()})

    @functools.cached_property
    def sync_sites(self) -> tuple[Weights, Weights]:
        """For each call that makes the host wait: calls a step, and seconds of waiting a step."""
        source, waits, steps = self.tables.source, self._waits, max(1, int(self.tables.steady_detail.sum()))
        blocks = (waits.phase == Phase.SYNC) | ((waits.flags & MarkFlag.BLOCKING) > 0)
        return lines.weigh(source, waits.site, blocks / steps), lines.weigh(source, waits.site, waits.host / steps)

    @property
    def reads_back(self) -> bool:
        """Tells whether the host waits for anything but copies to the device."""
        return bool(np.isin(self._waits.phase, _READS).any())

    @functools.cached_property
    def _waits_for_a_batch(self) -> Callable[[Stack], bool]:
        has_any = not is_nothing(self.tables.track.untimed) or any(
            one.background for one in self.tables.source.all(events.Loader)
        )
        return waiting_in(self.tables).for_a_batch if has_any else lambda stack: False

    @functools.cached_property
    def untimed_waits(self) -> Weights:
        """Where the loop stood while it waited for batches that no loader's timer saw."""
        lost = self.tables.track.untimed * self._rows
        stacks = stacks_during(self.tables, lost)
        return lines.rescaled({one: stacks[one] for one in stacks if self._waits_for_a_batch(one)}, float(lost.sum()))

    def _sampled(self, lost: Array) -> Weights:
        """The loop's own stacks by the time that they lost, without the waits and pauses that are counted elsewhere."""
        tables, duration = self.tables, self.tables.steps.filled("duration")
        seen = []
        for source, times, lengths, identities in tables.stack_samples:
            inside = self._rows[tables.rows_at(times)] & (times < tables.steps["time"][-1])
            seen.append(lines.weigh(source, identities, lengths * inside))
        everything = {
            stack: weight for stack, weight in lines.combined(seen).items() if not lines.is_of_a_feeder(stack)
        }
        self._seen = everything
        for stack in everything:
            calling = stack[len(lines.inside_backward(stack)) :]
            if lines.phase_of(stack) in (Phase.BACKWARD, Phase.FETCH) and (frame := lines.first_user_frame(calling)):
                self.loop_functions.add((frame.file, frame.function))
        kept = self._not_blocked(
            everything, float(duration[self._rows].sum() / max(1, tables.track.count[self._rows].sum()))
        )
        paused = {
            site[0]
            for loss in self.pauses.values()
            for site, seconds in loss.sites.items()
            if seconds > PAUSE_OWNS_ITS_LINE * self.total
        }
        return {
            stack: weight * kept.get(stack[0], 1.0)
            for stack, weight in stacks_during(tables, lost).items()
            if lines.phase_of(stack) != Phase.FETCH
            and not lines.is_of_a_feeder(stack)
            and not _is_pause(stack, paused)
            and not self._waits_for_a_batch(stack)
        }

    def _not_blocked(self, sampled: Weights, step_seconds: float) -> dict[object, float]:
        """Returns, for each line that waits for the device, the share of its time that was not such a wait."""
        blocked: dict[object, float] = defaultdict(float)
        for site, seconds in self.sync_sites[1].items():
            blocked[site[0]] += seconds
        spent: dict[object, float] = defaultdict(float)
        for stack, seconds in lines.rescaled(sampled, step_seconds).items():
            spent[stack[0]] += seconds
        shares = {line: 1 - seconds / spent[line] for line, seconds in blocked.items() if spent[line]}
        return {line: share if share > MOSTLY_UNBLOCKED else 0.0 for line, share in shares.items()}

    def freed_by_removing(self, culprit: lines.Culprit) -> float:
        """Returns the seconds saved without the culprit: its own loss, and other code that the device then hides."""
        if self.tables.track.binding is None:
            return culprit.weight
        hidden = max(0.0, sum(self._seen.get(stack, 0.0) for stack in culprit.stacks) - culprit.weight)
        known = self.tables.steady_detail
        # A sync empties the queue, so the launches after it stay exposed.
        waits = known.any() and np.median(self.tables.detail.syncs[known]) > 0
        others = self.code_by_phase[Phase.BETWEEN] if waits else float(self._lost.sum())
        return culprit.weight + float(np.clip(min(others - culprit.weight, self._ordinary), 0, hidden))

    def hidden_without_syncs(self) -> float:
        """What the loop would gain if the host could run ahead of the device. No launch queue outlasts a rare stall."""
        tables, detail, known = self.tables, self.tables.detail, self.tables.steady_detail
        if not known.any() or not detail.syncs[known].any():
            return 0.0
        waits = [*_WAITS, Phase.COLLECTIVE]
        host = detail.host[known].sum(axis=1) - detail.host[known][:, waits].sum(axis=1)
        step = tables.track.seconds[:, detail.rows[known]].sum(axis=0)
        lost = tables.track.seconds[HOST, detail.rows[known]]
        hidden = np.clip(step - host - detail.first_mark[known], 0, lost)  # the probes' own time comes before that mark
        return float(hidden.sum() / max(float(lost.sum()), 1e-12)) * self._ordinary


def _as_in_like_steps(idle: Array, lost: Array, count: Array) -> Array:
    """Returns lost seconds by phase, dividing each row's loss like the detailed steps that lost about as much."""
    by_phase, totals = np.zeros(idle.shape[1]), np.maximum(idle.sum(axis=1), 1e-9)
    by_size = np.bincount((2 * np.log2(np.maximum(lost / count / 1e-6, 1))).astype(np.intp), lost)
    for size in np.flatnonzero(by_size) if len(totals) else ():
        distance = np.abs(2 * np.log2(totals / 1e-6) - size - 0.5)
        like = np.argsort(distance)[: max(LIKE_STEPS, int((distance <= 1).sum()))]
        shares = idle[like] / totals[like, None]
        # The median keeps one odd step from speaking for all. It is zero throughout where the steps take turns.
        shares = typical if (typical := np.median(shares, axis=0)).sum() > 1 / 2 else shares.mean(axis=0)
        by_phase += by_size[size] * shares / max(float(shares.sum()), 1e-12)
    return by_phase


def _charged_to(forward: Weights, backward: Weights) -> Weights:
    """Autograd launches kernels for each operation of forward, so its time belongs to the lines that made those."""
    own = {stack: weight for stack, weight in backward.items() if not _in_torch(stack)}
    return lines.combined([own, lines.rescaled(forward, sum(backward.values()) - sum(own.values()) or (not own))])


def _in_torch(stack: Stack, phase: int = Phase.FORWARD) -> bool:
    module = frames.module_of(stack[0].file)
    return module.startswith(("torch.optim", "torch.nn.utils", "torch.amp") if phase == Phase.BETWEEN else "torch.")


def _is_pause(stack: Stack, sites: set[SourceFrame]) -> bool:
    in_library = ("torch.serialization", "torch._dynamo.convert_frame", "safetensors")
    return not sites.isdisjoint(stack) or any(frames.module_of(frame.file).startswith(in_library) for frame in stack)
