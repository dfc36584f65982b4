"""Records how much arithmetic a step does, and which of torch's faster ways it does not use."""

from __future__ import annotations

import importlib.machinery
from collections import Counter
from types import FunctionType
from typing import Any

import torch

from gpuflow.probes.core.objects import class_attribute, field, is_a
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.stacks import call_site
from gpuflow.probes.origins.statements import attention_line, optimizer_call
from gpuflow.probes.pytorch.compiling import CompilerProbe
from gpuflow.probes.pytorch.flops import LOOK_UPS, FlopCount, group_of
from gpuflow.probes.pytorch.generation import GenerationProbe
from gpuflow.probes.pytorch.model import ModelProbe, modules_of, own_parameters, uses_tf32
from gpuflow.probes.pytorch.tensors import TENSOR, is_plain_tensor, leaves, unseen
from gpuflow.record.frames import RawFrame
from gpuflow.record.schema import StepKind
from gpuflow.record.unpatched import perf_counter

# Counting may take these shares of the run's time. The first few counts get more, because shapes may vary.
EARLY_COUNTS, EARLY_SHARE, LATER_SHARE = 6, 0.01, 0.0001
LONGEST_COUNT = 0.1  # After this many seconds in a step, its later passes are assumed to match the earlier ones.
EXPLAINED_WEIGHTS = 0.9  # If fewer weights are seen at work, the count is incomplete.
CALLED_WEIGHTS = 0.75  # A second model without a graph shows only the calls of its layers, so less is expected.
IMAGE_FILTER_DIMENSIONS = 4
FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class EfficiencyProbe:
    def __init__(
        self, process: SharedState, model: ModelProbe, compiler: CompilerProbe, generation: GenerationProbe
    ) -> None:
        self._process, self._model, self._compiler, self._generation = process, model, compiler, generation
        self.reset()

    def reset(self) -> None:
        self._work: FlopCount | None = None
        self._due = self._cost = 0.0
        self._kind = StepKind.FORWARD  # the kind of the steps that were counted
        self._steps = self._passes = self._counted_passes = 0
        self._totals: Counter[Any] = Counter()
        self._weights: dict[int, int] = {}  # the number of weights in each outermost module that ran in this step
        self._copied = 0  # how many of those belong to a copy of the model, such as a moving average
        self._sites: dict[str, Any] = {}
        self._awaits_backward = True  # Until backward runs, a later forward pass may be the one that trains.
        self._layout: bool | None = None
        self._of_main: set[int] = set()  # the ids of the main model's parameters
        self._sparse = self._evaluates = self.counts_this_pass = False
        self._trainable = self._tokens_before = 0  # weights that train in this step, and tokens seen before it

    def step_begins(self) -> bool:
        """Called as a detailed step begins. Returns whether its arithmetic will be counted."""
        cutter = self._process.tracker.cutter
        # After an evaluation, a step may begin inside the model, and so lack the calls of its first layers.
        is_whole = cutter.last_kind == self._kind or not self._steps
        if self._kind == cutter.strongest_kind and cutter.steps and is_whole and perf_counter() >= self._due:
            self._work, self._cost, self._weights = FlopCount(), 0.0, {}
            self._passes = self._counted_passes = self._copied = self._trainable = 0
            self._tokens_before = self._model.tokens_seen
        return self._work is not None

    @guarded("FLOP")
    def forward_begins(self, module: Any, is_main: bool) -> None:
        self._evaluates = is_main and field(module, "training") is False and not torch.is_grad_enabled()
        if self._work is None or self._generates:
            return
        if is_main and self._awaits_backward and torch.is_grad_enabled():
            self._sites["forward_site"] = self._process.recorder.writer.stack_id(call_site())
        if id(module) in self._weights:
            return
        started, modules = perf_counter(), modules_of(module)
        with unseen():
            weights, copy = _weights_of(modules), self._model.copy_in(module)
            size, has_graph = sum(map(TENSOR.numel, weights)), torch.is_grad_enabled() or is_main
            self._weights[id(module)] = size if has_graph else int(size * CALLED_WEIGHTS)
            self._copied += sum(map(TENSOR.numel, _weights_of([part for part in modules if id(part) in copy])))
            self._trainable += sum(TENSOR.numel(one) for one in weights if TENSOR.requires_grad.__get__(one))
            if not any("FSDP" in kind.__name__ for kind in set(map(type, modules))):  # FSDP gathers whole weights
                self._work.group = max([self._work.group, *map(group_of, weights)])
            if is_main and not self._of_main:
                self._sites |= self._attention_in(modules)
                self._of_main = {id(one) for part in modules for one in own_parameters(part)}
                self._sparse = any(field(part, "sparse") is True for part in modules)
                self._layout = _is_channels_last(weights)
        self._spent(started)

    @property
    def _generates(self) -> bool:
        """Tells whether the model is sampling or evaluating between updates, which is not training's arithmetic."""
        return self._kind <= StepKind.BACKWARD and (self._generation.is_under_way or self._evaluates)

    @guarded("FLOP")
    def module_called(self, module: Any, args: Any) -> None:
        if self._work is not None and args and not (self._process.tracker.in_backward or self._generates):
            started = perf_counter()
            with unseen():
                self._work.add_call(module, args[0])
            if torch.is_autocast_enabled("cuda"):
                self._work.dtype = torch.get_autocast_dtype("cuda")
            self._spent(started)

    @guarded("FLOP")
    def inner_backward_begins(self, roots: Any) -> None:
        if self._work is not None and self._process.tracker.marks.here():
            started = perf_counter()
            with unseen():
                self._work.add(roots, is_inner=True)
            self._spent(started)

    @guarded("FLOP")
    def backward_begins(self, roots: Any) -> None:
        if self._work is not None:
            self._passes += 1
            self._awaits_backward = "forward_site" not in self._sites
            self.counts_this_pass = self._cost < LONGEST_COUNT or not self._counted_passes
            if self.counts_this_pass:
                started, self._counted_passes = perf_counter(), self._counted_passes + 1
                with unseen():
                    self._work.add(roots)
                self._spent(started)

    def _spent(self, started: float) -> None:
        seconds = perf_counter() - started
        self._cost += seconds
        self._process.tracker.marks.cost += seconds

    @guarded("FLOP")
    def step_ended(self, compiled: bool) -> None:
        cutter, work, self._work = self._process.tracker.cutter, self._work, None
        self.counts_this_pass, trains = False, self._kind <= StepKind.BACKWARD
        if self._kind != cutter.strongest_kind:  # The earlier "steps" were only parts of real ones.
            self._kind, self._steps, self._totals, self._due = cutter.strongest_kind, 0, Counter(), 0.0
        elif work and (self._counted_passes if trains else work.unseen_flops) and cutter.last_kind == self._kind:
            self._steps += 1
            self._due = perf_counter() + self._cost / (EARLY_SHARE if self._steps < EARLY_COUNTS else LATER_SHARE)
            counts = [*work.flops.items(), ("operations", work.operations), ("score_bytes", work.score_bytes)]
            self._totals.update({key: count * self._passes // (self._counted_passes or 1) for key, count in counts})
            self._totals.update(work.unseen_flops, tokens=self._model.tokens_seen - self._tokens_before)
            in_use = sum(self._weights.values()) - (0 if self._model.a_copy_runs else self._copied)
            if work.has_compiled_part:
                self._totals["explained"] += self._add_compiled(
                    (in_use - work.weights) // work.group, self._trainable / (in_use or 1)
                )
            else:
                self._totals["explained"] += work.weights >= EXPLAINED_WEIGHTS * in_use
            # The majority decides, since a step that follows an evaluation also holds the modules that ran there.
            self._write(2 * self._totals["explained"] > self._steps, compiled)

    def _add_compiled(self, weights: int, trainable_share: float) -> bool:
        """Assumes that each uncounted weight does as much work as a weight in the compiled graphs."""
        each, passes = self._compiler.flops_per_weight(), self._passes * (2 + trainable_share)
        self._totals.update({key: int(flops * weights * passes) for key, flops in each.items() if weights > 0})
        return bool(each) and weights > 0

    def _write(self, complete: bool, compiled: bool) -> None:
        writer, optimizer = self._process.recorder.writer, self._process.tracker.cutter.updates.lead()
        if "optimizer" not in self._sites and self._kind <= StepKind.BACKWARD:
            frame, model = optimizer_call(type(optimizer).__name__) if optimizer is not None else (None, None)
            whole = self._of_main <= set(map(id, leaves(field(optimizer, "param_groups"))))
            self._sites |= {"optimizer": type(optimizer).__name__, "model": model if whole else None}
            self._sites["optimizer_site"] = writer.stack_id([frame]) if frame else 0
            self._sites["has_triton"] = importlib.machinery.PathFinder.find_spec("triton") is not None
        means = {key: total / self._steps for key, total in self._totals.items()}
        flops = [[*key, mean] for key, mean in means.items() if type(key) is tuple]
        groups = field(optimizer, "param_groups") if type(optimizer) in FUSABLE and not self._sparse else []
        groups = [group for group in groups if not (group.get("foreach") or group.get("differentiable"))]
        writer.event(
            "compute", flops=flops, complete=complete, operations=means["operations"], score_bytes=means["score_bytes"],
            tf32_matmul=uses_tf32("matmul"), tf32_convolution=uses_tf32("conv"), channels_last=self._layout,
            fused=all(group.get("fused") for group in groups) if groups else None, compiled=compiled,
            tokens=means["tokens"], trains=self._kind <= StepKind.BACKWARD, **self._sites,
        )  # fmt: skip

    def _attention_in(self, modules: list[Any]) -> dict[str, Any]:
        """Finds whose code implements attention, for the advice to use a fused kernel."""
        kinds = dict.fromkeys(map(type, modules))
        frames = (frame for kind in kinds if (frame := _attention_line_of(kind)))
        if frame := next(frames, None):
            return {"attention": "own", "attention_site": self._process.recorder.writer.stack_id([frame])}
        if any(kind.__module__.startswith("transformers.") for kind in kinds):
            return {"attention": "transformers"}
        return {"attention": "MultiheadAttention"} if torch.nn.MultiheadAttention in kinds else {}


def _weights_of(modules: list[Any]) -> list[Any]:
    """Returns the parameters that are multiplied, which leaves out embeddings and biases."""
    multiplying = (part for part in modules if not is_a(part, *LOOK_UPS))
    held = {id(one): one for part in multiplying for one in own_parameters(part)}
    return [one for one in held.values() if TENSOR.dim(one) > 1]


def _attention_line_of(kind: type) -> RawFrame | None:
    forward = class_attribute(kind, "forward")
    return attention_line(forward.__code__) if type(forward) is FunctionType else None


def _is_channels_last(weights: list[Any]) -> bool | None:
    """Returns None if the model has no filter whose two layouts would differ."""
    filters = [one for one in weights if is_plain_tensor(one) and one.ndim == IMAGE_FILTER_DIMENSIONS]
    telling = [one for one in filters if one.shape[1] > 1 and one.shape[2] * one.shape[3] > 1]
    return not all(one.is_contiguous() for one in telling) if telling else None
