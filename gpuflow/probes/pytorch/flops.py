"""Counts a pass's arithmetic from the shapes in autograd's graph, and from the calls of layers that the graph lacks.

It unpacks no saved tensor, and so runs no hook.
"""

from __future__ import annotations

from collections import Counter
from math import prod
from typing import Any

import torch
from torch import Tensor

from gpuflow.probes.core.objects import field, is_a
from gpuflow.probes.pytorch.tensors import TENSOR, is_plain_tensor, is_readable, shape_of

# For each kind of node, the position of its first factor among its inputs.
_PRODUCTS = {"MmBackward0": 0, "BmmBackward0": 0, "AddmmBackward0": 1, "BaddbmmBackward0": 1}
_SAME_VALUES = {f"{name}Backward0" for name in ("T", "Transpose", "Permute", "ToCopy", "View", "Expand")}
FUSED_ATTENTION_PASSES = 3.5  # Fused attention computes the scores again in its backward pass.
HOPS_TO_THE_SCORES = 8  # Masks, scaling, casts and views may lie between a softmax and its scores.
MOST_NODES = 200_000
MATRIX = 2  # dimensions
LOOK_UPS = (torch.nn.Embedding, torch.nn.EmbeddingBag)


class FlopCount:
    """The arithmetic of the forward and backward passes of one step."""

    def __init__(self) -> None:
        self.flops: Counter[tuple[str, str]] = Counter()  # by kind of operation, and dtype
        self.unseen_flops: Counter[tuple[str, str]] = Counter()  # the FLOPs of calls that no graph shows
        self.operations, self.has_compiled_part = 0, False
        self.score_bytes = 0  # the bytes of attention scores that are written to memory
        self.dtype: Any = None  # A custom function is assumed to multiply in this dtype of autocast's.
        self.group = 1  # the ranks that share a frozen weight's product, where the model is split
        # The sizes of the weights that were seen at work, by id. A graph does not identify its frozen weights.
        self._weights: dict[int, int] = {}
        self._frozen = [0]  # the number of frozen weights in each pass

    @property
    def weights(self) -> int:
        return sum(self._weights.values()) + max(self._frozen)

    def add(self, roots: Any, is_inner: bool = False) -> None:
        """Counts the graph behind `roots`. An inner pass is one that reentrant checkpointing runs for a block."""
        losses = [roots] if isinstance(roots, Tensor) else roots if type(roots) in (list, tuple) else []
        nodes = [node for loss in losses if is_a(loss, Tensor) and (node := TENSOR.grad_fn.__get__(loss)) is not None]
        seen = set(nodes)
        self._frozen += [0] * (not is_inner)
        for node in nodes:
            name, inputs = type(node).__name__, node.next_functions
            for source, _ in inputs:
                if source is not None and source not in seen and len(nodes) < MOST_NODES:
                    seen.add(source)
                    nodes.append(source)
            if name in _PRODUCTS:
                first, second = inputs[_PRODUCTS[name] :][:2]
                self._product(node, first, second, name in ("MmBackward0", "AddmmBackward0"))
            elif name == "ConvolutionBackward0":
                self._convolution(node, *inputs[:2])
            elif name.startswith("ScaledDotProduct"):
                self._attention(node, inputs)
            elif name == "CompiledFunctionBackward":
                self.has_compiled_part = True
            elif name == "SoftmaxBackward0" and _follows_a_batched_product(node):
                scores = node._input_metadata[0]
                self.score_bytes += prod(scores.shape) * scores.dtype.itemsize
            elif is_a(node, torch.autograd.function.BackwardCFunction) and "Checkpoint" not in name:
                self._custom(node, inputs)

    def add_call(self, module: Any, x: Any) -> None:
        """Counts a layer that makes no graph, or whose node hides its weight, as frozen or quantised filters do."""
        parameters = field(module, "_parameters")  # In a scripted module, this is not a dict.
        weight = dict.get(parameters, "weight") if is_a(parameters, dict) else None
        if not (is_a(weight, Tensor) and TENSOR.dim(weight) > 1 and is_readable(x)) or is_a(module, *LOOK_UPS):
            return
        if is_in_a_custom_function():  # The function's own node is counted instead.
            return
        convolves, with_grad, shape = is_a(module, torch.nn.modules.conv._ConvNd), torch.is_grad_enabled(), shape_of(x)
        quantised, needs_grad = not TENSOR.is_floating_point(weight), TENSOR.requires_grad.__get__
        if with_grad and (needs_grad(weight) or (needs_grad(x) and not (convolves or quantised))):
            return
        if convolves:
            strides = 1 if field(module, "transposed") else prod(field(module, "stride"))
            products = TENSOR.numel(weight) * prod(shape) / field(module, "in_channels") / strides
        elif type(outputs := field(module, "out_features")) is int:
            products = prod(shape) * outputs
        else:
            products = prod(shape[:-1]) * TENSOR.numel(weight) * (TENSOR.dim(weight) == MATRIX)
        device = TENSOR.device.__get__(x).type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else TENSOR.dtype.__get__(x)
        flops = 2 * products * (1 + (with_grad and needs_grad(x))) / group_of(weight)
        self.unseen_flops["convolution" if convolves else "matmul", str(dtype).removeprefix("torch.")] += int(flops)
        self._weights[id(weight)] = TENSOR.numel(weight)

    def _count(self, kind: str, node: Any, flops: float, dtype: Any = None) -> None:
        self.operations += 1
        self.flops[kind, str(dtype or node._input_metadata[0].dtype).removeprefix("torch.")] += int(flops)

    def _product(self, node: Any, first: Any, second: Any, has_weight: bool) -> None:
        output, left, right = node._input_metadata[0].shape, _shape(first), _shape(second)
        inner, weight = int(left[-1] if left else right[-2] if right else 0), _weight(second)
        group = group_of(weight) if weight is not None else self.group if has_weight and not right else 1
        self._count("matmul", node, 2 * prod(output) * inner * (1 + bool(left) + bool(right)) / group)
        if weight is not None:
            self._weights[id(weight)] = inner * int(output[-1])
        elif has_weight:  # The weight is frozen, or is a slice of a larger one.
            self._frozen[-1] += inner * int(output[-1])

    def _convolution(self, node: Any, images: Any, filters: Any) -> None:
        if not (shape := _shape(filters)):  # The filter is frozen, and `add_call` has counted it.
            return
        output = node._input_metadata[0].shape
        positions = prod(output) / output[1] / (prod(node._saved_stride) if node._saved_transposed else 1)
        self._count("convolution", node, 2 * positions * prod(shape) * (2 + bool(_shape(images))))
        if (weight := _weight(filters)) is None:
            self._frozen[-1] += prod(shape)
        else:
            self._weights[id(weight)] = prod(shape)

    def _custom(self, node: Any, inputs: Any) -> None:
        """Assumes that a custom function multiplies a weight matrix by any input whose rows fit that matrix."""
        given = [(_weight(edge), edge[0]._input_metadata[edge[1]]) for edge in inputs if edge[0] is not None]
        saved = (getattr(one, "data", None) for one in node._raw_saved_tensors)
        held: list[Any] = [one for one in (*(own for own, _ in given), *saved) if type(one) is torch.nn.Parameter]
        for weight in {id(one): one for one in held if is_plain_tensor(one) and one.ndim == MATRIX}.values():
            rows = (one for own, one in given if own is None and one.shape[1:] and one.shape[-1] in weight.shape)
            if x := next(rows, None):
                flops = 2 * prod(x.shape[:-1]) * weight.numel() * (2 + weight.requires_grad)
                self._count("matmul", node, flops, self.dtype or x.dtype)
                self._weights[id(weight)] = weight.numel()

    def _attention(self, node: Any, inputs: Any) -> None:
        output = node._input_metadata[0].shape
        keys = _shape(inputs[1]) or _shape(inputs[2]) or output
        self._count(
            "attention", node, 2 * prod(output[:-1]) * keys[-2] * (keys[-1] + output[-1]) * FUSED_ATTENTION_PASSES
        )


def _shape(edge: tuple[Any, int]) -> list[int] | None:
    """Returns an input's shape, which the graph knows only if the input needs a gradient."""
    return None if edge[0] is None else list(edge[0]._input_metadata[edge[1]].shape)


def _weight(edge: tuple[Any, int]) -> Any:
    """Follows views and casts from an input back to a trained weight, if it has one."""
    while type(edge[0]).__name__ in _SAME_VALUES:
        edge = edge[0].next_functions[0]
    return edge[0].variable if type(edge[0]).__name__ == "AccumulateGrad" else None


def is_in_a_custom_function() -> bool:
    """A custom function runs with gradients off, even in training. Unlike `no_grad`, it turns off forward mode too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def group_of(weight: Any) -> int:
    """Returns how many ranks share a weight, since a DTensor's shape covers all of them."""
    return int(weight.device_mesh.size()) if type(weight).__name__ == "DTensor" else 1


def _follows_a_batched_product(node: Any) -> bool:
    for _ in range(HOPS_TO_THE_SCORES):
        if (node := next((source for source, _ in node.next_functions if source is not None), None)) is None:
            return False
        if (name := type(node).__name__) in _PRODUCTS:
            return name in ("BmmBackward0", "BaddbmmBackward0")
    return False
