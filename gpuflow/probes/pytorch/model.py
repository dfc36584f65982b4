"""Describes the model and its optimizers, through weak references only."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch.tensors import describe, is_plain_tensor, size_of, tensors_in
from gpuflow.record.writer import Writer

MAX_ROOTS = 64


class ModelProbe:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.has_optimizer = self.trains_in_eval_mode = False
        self._roots: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._main: weakref.ref[Any] | None = None
        self._main_size = 0
        self._inputs: tuple[int, list[str]] = (0, [])
        self._written: dict[str, Any] = {}

    def saw_optimizer(self, optimizer: Any) -> None:
        self.has_optimizer = True
        self._optimizers.add(optimizer)
        self.trains_in_eval_mode = self.main is not None and not self.main.training

    def saw_forward(self, module: Any, args: Any, kwargs: Any) -> bool:
        """Whether this outermost module has parameters, as a loss or a transform has not."""
        known = self._roots.get(id(module))
        if known is None or known[0]() is not module:
            if len(self._roots) >= MAX_ROOTS:
                self._roots = {key: root for key, root in self._roots.items() if root[1] and root[0]() is not None}
            size = sum(max(1, _count(parameter)) for parameter in module.parameters())
            known = self._roots[id(module)] = weakref.ref(module), size
        if known[1] and (known[1] > self._main_size or self.main is None):
            self._main, self._main_size = known
        if self.is_main(module):
            inputs = tensors_in((args, kwargs))
            if (elements := sum(tensor.numel() for tensor in inputs)) > self._inputs[0]:
                self._inputs = elements, describe(inputs)
        return bool(known[1])

    @property
    def main(self) -> Any:
        """The outermost module with most parameters."""
        return self._main() if self._main else None

    def is_main(self, module: Any) -> bool:
        return self.main is module

    def parameters(self) -> list[Any]:
        modules = [module for reference, _ in self._roots.values() if (module := reference()) is not None]
        found = {id(parameter): parameter for module in modules for parameter in module.parameters()}
        for optimizer in self._optimizers:
            found |= {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
        return list(found.values())

    def device_type(self) -> str:
        parameters = self.parameters()
        return str(max(parameters, key=_count).device.type) if parameters else "cpu"

    @guarded("model")
    def write(self, writer: Writer) -> None:
        parameters = self.parameters()
        if not parameters:
            return
        device = self.device_type()
        here = [parameter for parameter in parameters if parameter.device.type == device]
        trained = [parameter for parameter in here if parameter.requires_grad and self.has_optimizer]
        states = [
            value for optimizer in self._optimizers for state in optimizer.state.values() for value in _values(state)
        ]
        main = self.main
        inner = main
        while wrapped := getattr(inner, "_modules", {}).get("module") or getattr(inner, "_modules", {}).get(
            "_orig_mod"
        ):
            inner = wrapped
        fields = {
            "name": type(inner).__name__ if inner is not None else "model",
            "parameters": sum(map(_count, parameters)),
            "parameter_bytes": sum(map(_local_bytes, here)),
            "gradient_bytes": sum(map(_local_bytes, trained)),
            "optimizer_bytes": sum(_local_bytes(value) for value in states if value.device.type == device),
            "device": device,
            "anomaly_detection": torch.is_anomaly_enabled() or self._written.get("anomaly_detection", False),
            "cudnn_benchmark": bool(torch.backends.cudnn.benchmark),
            "find_unused_parameters": main is not None and bool(vars(main).get("find_unused_parameters")),
            "inputs": self._inputs[1],
            "input_elements": self._inputs[0],
        }
        if fields != self._written:
            self._written = fields
            writer.event("model", **fields)


def _values(state: Any) -> list[Any]:
    return [value for value in state.values() if isinstance(value, torch.Tensor)] if isinstance(state, dict) else []


def _count(parameter: Any) -> int:
    return 0 if torch.nn.parameter.is_lazy(parameter) else int(parameter.numel())


def _local_bytes(tensor: Any) -> int:
    """A sharded tensor counts for this rank's part."""
    local = getattr(tensor, "_local_tensor", tensor)
    return size_of(local) if is_plain_tensor(local) or _count(local) else 0
