"""Reads what torch.compile has found out: why it broke a graph or compiled again, and the arithmetic of its graphs."""

from __future__ import annotations

import re
import sys
from collections import Counter
from math import prod
from typing import Any

import torch

from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.stacks import call_site
from gpuflow.probes.pytorch.flops import FUSED_ATTENTION_PASSES
from gpuflow.record.frames import RawFrame
from gpuflow.record.masking import mask_text

MOST_NOTES, LONGEST_REASON = 200, 160
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+)_at_\d+")
_FACTORS = {
    "linear": 0,
    "matmul": 0,
    "mm": 0,
    "bmm": 0,
    "addmm": 1,
    "baddbmm": 1,
}  # the position of each product's first factor among its inputs


class CompilerProbe:
    def __init__(self, process: SharedState) -> None:
        self._process = process
        self.reset()

    def reset(self) -> None:
        self._notes = 0
        self._breaks: set[tuple[RawFrame, ...]] = set()
        self._failures: dict[Any, int] = {}  # how many of each function's guard failures have been read
        # Each graph is keyed by its weights. It has its forward FLOPs for one element of the batch, and its size.
        self._graphs: dict[tuple[Any, ...], tuple[Counter[tuple[str, str]], int]] = {}

    @guarded("compiler's reason")
    def compile_ended(self) -> None:
        found = sys.modules["torch._dynamo.utils"]
        for one in found.graph_break_reasons:
            stack = tuple((frame.filename, frame.lineno or 0, frame.name) for frame in reversed(one.user_stack))
            if stack not in self._breaks:
                self._breaks.add(stack)
                explanation = re.search(r"Explanation: (.*)", one.reason)
                self._note("break", explanation[1] if explanation else one.reason, list(stack))
        for code, reasons in list(found.guard_failures.items()):
            if len(reasons) > self._failures.get(code, 0):
                self._failures[code], text = len(reasons), str(reasons[-1])
                stack = tuple((file, int(line), name) for file, line, name in reversed(_FRAME.findall(text)))
                reason = re.sub(r"^\d+/\d+: |\s+#.*", "", text)
                self._note("recompile", reason, list(stack or [(code.co_filename, code.co_firstlineno, code.co_name)]))

    def _note(self, kind: str, reason: str, stack: list[RawFrame]) -> None:
        if self._notes < MOST_NOTES:
            self._notes, writer = self._notes + 1, self._process.recorder.writer
            callers = [frame for frame in call_site() if "_dynamo" not in frame[0]]
            site = writer.stack_id([(*frame[:2], _RESUMED.sub(r"\1", frame[2])) for frame in (*stack, *callers)])
            writer.event(
                "compiler_note", kind=kind, reason=mask_text(reason.partition("\n")[0])[:LONGEST_REASON], site=site
            )

    def saw_graph(self, _: Any, graph: Any, /, *__: Any, **___: Any) -> None:
        if not torch.is_grad_enabled():
            return
        flops: Counter[tuple[str, str]] = Counter()
        weights: dict[Any, list[int]] = {}
        for part in (part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)):
            for node in part.graph.nodes:
                if node.op in ("call_function", "call_method") and (found := _arithmetic_of(node)):
                    kind, count, weight = found
                    flops[kind, str(node.meta["example_value"].dtype).removeprefix("torch.")] += count / self._elements
                    weights |= {weight: _sizes(weight)} if weight else {}
        self._graphs[tuple(map(str, weights))] = flops, sum(map(prod, weights.values()))

    @property
    def _elements(self) -> int:
        """Returns the size of the latest batch. A graph with dynamic shapes is assumed to scale with it."""
        loader = self._process.tracker.cutter.last_loader
        return (loader and loader.elements) or 1

    def flops_per_weight(self) -> dict[tuple[str, str], float]:
        """Returns the FLOPs for each weight in a forward pass on the latest batch."""
        weights, flops = sum(size for _, size in self._graphs.values()), Counter[tuple[str, str]]()
        for counts, _ in self._graphs.values():
            flops.update(counts)
        return {key: count * self._elements / weights for key, count in flops.items()} if weights else {}


def _sizes(node: Any) -> list[int]:
    """A symbolic size is read by its example, since asking for its value would add a guard to the job's graph."""
    shape = getattr(getattr(node, "meta", {}).get("example_value"), "shape", ())
    return [size if type(size) is int else size.node.hint or 0 for size in shape]


def _arithmetic_of(node: Any) -> tuple[str, Any, Any] | None:
    """Returns a node's kind of operation, its FLOPs, and the node of its weight if it has one."""
    name, output = getattr(node.target, "__name__", node.target), _sizes(node)
    factors = node.args[_FACTORS.get(name, 0) :][:2]
    first, second = (_sizes(one) for one in (*factors, None, None)[:2])
    if not (output and first and len(second) > 1):
        return None
    if name in _FACTORS:
        return "matmul", 2 * prod(output) * first[-1], None if second[2:] else factors[1]
    if re.fullmatch(r"conv\dd", name):
        return "convolution", 2 * prod(output) * prod(second[1:]), factors[1]
    if name == "scaled_dot_product_attention":  # Every count is later tripled for backward, so divide by 3.
        return (
            "attention",
            2 * prod(output[:-1]) * second[-2] * (second[-1] + output[-1]) * FUSED_ATTENTION_PASSES / 3,
            None,
        )
    return None
