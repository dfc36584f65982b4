"""Notices updates that no optimizer hook sees, by the version counter of one trained tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpuflow.probes.core.objects import is_a
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch.tensors import TENSOR, unseen

MOST_NODES = 200  # of a graph: the last layer's weights are near the loss
MOST_SEARCHES = 20


class WeightWatch:
    def __init__(self) -> None:
        self.watched: Callable[[], Any] = lambda: None
        self._version = self._searches = 0

    @guarded("update")
    def find(self, roots: Any) -> None:
        """Among what this backward pass will reach."""
        self._searches += 1
        loss = roots[0] if type(roots) in (list, tuple) and roots else roots
        if self._searches > MOST_SEARCHES or not is_a(loss, torch.Tensor):
            return
        with unseen():
            nodes = [TENSOR.grad_fn.__get__(loss)]
            for node in nodes:
                if type(node) is torch._C._functions.AccumulateGrad and is_a(node.variable, torch.nn.Parameter):
                    self.watched, self._version = weakref.ref(node.variable), TENSOR._version.__get__(node.variable)
                    return
                if node is not None and len(nodes) < MOST_NODES:
                    nodes += [following for following, _ in node.next_functions]

    @guarded("update")
    def changed(self) -> bool:
        if (weight := self.watched()) is None:
            return False
        with unseen():
            before, self._version = self._version, TENSOR._version.__get__(weight)
        return bool(before != self._version)
