"""Counts a pass's arithmetic from the shapes in autograd's graph. It unpacks no saved tensor, and so runs no hook."""

from __future__ import annotations

from collections import Counter
from math import prod
from typing import Any

from torch import Tensor

from gpuflow.probes.pytorch.tensors import is_plain_tensor

# By node: where its two factors are among its inputs.
_PRODUCTS = {"MmBackward0": 0, "BmmBackward0": 0, "AddmmBackward0": 1, "BaddbmmBackward0": 1}
_SAME_VALUES = {f"{name}Backward0" for name in ("T", "Transpose", "Permute", "ToCopy", "View", "Expand")}
FUSED_ATTENTION_PASSES = 3.5  # its backward pass computes the scores again
HOPS_TO_THE_SCORES = 8  # from a softmax, through masks, scaling, casts and views
MOST_NODES = 200_000


class Work:
    """Of the forward and backward passes behind some losses."""

    def __init__(self) -> None:
        self.flops: Counter[tuple[str, str]] = Counter()  # by kind of operation, and dtype
        self.operations, self.has_compiled_part = 0, False
        self.weights = 0  # the elements of the weights that one pass was seen to use
        self.score_bytes = 0  # of attention scores that are written out

    def add(self, roots: Any) -> None:
        losses = [roots] if isinstance(roots, Tensor) else roots if type(roots) in (list, tuple) else []
        nodes = [loss.grad_fn for loss in losses if is_plain_tensor(loss) and loss.grad_fn is not None]
        seen, weights = set(nodes), dict[Any, int]()  # by where each comes from, so that reuse counts once
        for node in nodes:
            name, inputs = type(node).__name__, node.next_functions
            for source, _ in inputs:
                if source is not None and source not in seen and len(nodes) < MOST_NODES:
                    seen.add(source)
                    nodes.append(source)
            if name in _PRODUCTS:
                first, second = inputs[_PRODUCTS[name] :][:2]
                size, origin = self._product(node, first, second), _origin(second)
                if name in ("MmBackward0", "AddmmBackward0") or type(origin[0]).__name__ == "AccumulateGrad":
                    weights[node if origin[0] is None else origin] = size
            elif name == "ConvolutionBackward0":
                weights[_origin(inputs[1])] = self._convolution(node, *inputs[:2])
            elif name.startswith("ScaledDotProduct"):
                self._attention(node, inputs)
            elif name == "CompiledFunctionBackward":
                self.has_compiled_part = True
            elif name == "SoftmaxBackward0" and _follows_a_batched_product(node):
                scores = node._input_metadata[0]
                self.score_bytes += prod(scores.shape) * scores.dtype.itemsize
        self.weights = max(self.weights, sum(weights.values()))

    def _count(self, kind: str, node: Any, flops: float) -> None:
        self.operations += 1
        self.flops[kind, str(node._input_metadata[0].dtype).removeprefix("torch.")] += int(flops)

    def _product(self, node: Any, first: Any, second: Any) -> int:
        output, left, right = node._input_metadata[0].shape, _shape(first), _shape(second)
        inner = int(left[-1] if left else right[-2] if right else 0)
        self._count("matmul", node, 2 * prod(output) * inner * (1 + bool(left) + bool(right)))
        return inner * int(output[-1])

    def _convolution(self, node: Any, images: Any, filters: Any) -> int:
        if not (weight := _shape(filters)):  # it is frozen, and only its saved copy has its shape
            return 0
        output = node._input_metadata[0].shape
        positions = prod(output) / output[1] / (prod(node._saved_stride) if node._saved_transposed else 1)
        self._count("convolution", node, 2 * positions * prod(weight) * (2 + bool(_shape(images))))
        return prod(weight)

    def _attention(self, node: Any, inputs: Any) -> None:
        output = node._input_metadata[0].shape
        keys = _shape(inputs[1]) or _shape(inputs[2]) or output
        self._count(
            "attention", node, 2 * prod(output[:-1]) * keys[-2] * (keys[-1] + output[-1]) * FUSED_ATTENTION_PASSES
        )


def _shape(edge: tuple[Any, int]) -> list[int] | None:
    """Of an input that needs a gradient."""
    return None if edge[0] is None else list(edge[0]._input_metadata[edge[1]].shape)


def _origin(edge: tuple[Any, int]) -> tuple[Any, int]:
    while type(edge[0]).__name__ in _SAME_VALUES:
        edge = edge[0].next_functions[0]
    return edge


def _follows_a_batched_product(node: Any) -> bool:
    for _ in range(HOPS_TO_THE_SCORES):
        if (node := next((source for source, _ in node.next_functions if source is not None), None)) is None:
            return False
        if (name := type(node).__name__) in _PRODUCTS:
            return name in ("BmmBackward0", "BaddbmmBackward0")
    return False
