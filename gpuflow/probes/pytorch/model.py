"""Describes the model and its optimizers, through weak references only."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from gpuflow.probes.core.objects import NATIVE_FIELDS, class_attribute, field, is_a
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch.tensors import describe, leaves, tensors_in, unseen
from gpuflow.record.writer import Writer

MAX_ROOTS = 64
_TENSOR = torch._C.TensorBase  # whose methods no subclass has overridden


class ModelProbe:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.has_optimizer = self.trains_in_eval_mode = False
        self._roots: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._main: weakref.ref[Any] | None = None
        self._main_size = 0
        self._inputs: tuple[int, list[str]] = (0, [])
        self._written: dict[str, Any] = {}

    def saw_optimizer(self, optimizer: Any) -> None:
        self.has_optimizer = True
        self._optimizers[id(optimizer)] = optimizer
        self.trains_in_eval_mode = self.in_eval_mode

    def saw_forward(self, module: Any, args: Any, kwargs: Any) -> bool:
        """Whether this outermost module has parameters, as a loss or a transform has not."""
        known = self._roots.get(id(module))
        if known is None or known[0]() is not module:
            if len(self._roots) >= MAX_ROOTS:
                self._roots = {key: root for key, root in self._roots.items() if root[1] and root[0]() is not None}
            with unseen():
                size = sum(max(1, _count(parameter)) for parameter in _parameters_of(module))
            known = self._roots[id(module)] = weakref.ref(module), size
        if known[1] and (known[1] > self._main_size or self.main is None):
            self._main, self._main_size = known
        if self.is_main(module):
            with unseen():
                inputs = tensors_in((args, kwargs))
                if (elements := sum(tensor.numel() for tensor in inputs)) > self._inputs[0]:
                    self._inputs = elements, describe(inputs)
        return bool(known[1])

    @property
    def main(self) -> Any:
        """The outermost module with most parameters."""
        return self._main() if self._main else None

    @property
    def in_eval_mode(self) -> bool:
        return field(self.main, "training") is False

    def is_main(self, module: Any) -> bool:
        return self.main is module

    @guarded("model")
    def write(self, writer: Writer) -> None:
        with unseen():
            fields = self._describe()
        if fields and fields != self._written:
            self._written = fields
            writer.event("model", **fields)

    def _parameters(self) -> list[Any]:
        found = [one for reference, _ in self._roots.values() for one in _parameters_of(reference())]
        for optimizer in self._optimizers.values():
            found += _tensors_among(field(optimizer, "param_groups"))
        return list({id(parameter): parameter for parameter in found}.values())

    def _describe(self) -> dict[str, Any] | None:
        if not (parameters := self._parameters()):
            return None
        device = _TENSOR.device.__get__(max(parameters, key=_count)).type
        here = [parameter for parameter in parameters if _is_on(parameter, device)]
        trained = [parameter for parameter in here if _TENSOR.requires_grad.__get__(parameter) and self.has_optimizer]
        states = [one for optimizer in self._optimizers.values() for one in _tensors_among(field(optimizer, "state"))]
        inner = main = self.main
        while wrapped := [part for name, part in _members(inner, "_modules") if name in ("module", "_orig_mod")]:
            inner = wrapped[0]
        return {
            "name": type(inner).__name__ if inner is not None else "model",
            "parameters": sum(map(_count, parameters)),
            "parameter_bytes": sum(map(_local_bytes, here)),
            "gradient_bytes": sum(map(_local_bytes, trained)),
            "optimizer_bytes": sum(_local_bytes(value) for value in states if _is_on(value, device)),
            "device": device,
            "anomaly_detection": torch.is_anomaly_enabled() or self._written.get("anomaly_detection", False),
            "cudnn_benchmark": bool(torch.backends.cudnn.benchmark),
            "find_unused_parameters": field(main, "find_unused_parameters") is True,
            "inputs": self._inputs[1],
            "input_elements": self._inputs[0],
        }


def _members(module: Any, kind: str) -> list[tuple[str, Any]]:
    """Its `_parameters` or `_modules`. A subclass may override the methods that list them."""
    members = field(module, kind)
    if is_a(members, dict):
        return list(dict.items(members))
    return list(members.items()) if type(members).__module__.startswith("torch.jit.") else []


def _parameters_of(root: Any) -> list[Any]:
    modules, seen = [root], {id(root)}
    for module in modules:
        for _, part in _members(module, "_modules"):
            if id(part) not in seen:
                seen.add(id(part))
                modules.append(part)
    found = {id(one): one for module in modules for _, one in _members(module, "_parameters")}
    return [one for one in found.values() if is_a(one, torch.Tensor)]


def _tensors_among(nest: Any) -> list[Any]:
    return [leaf for leaf in leaves(nest) if is_a(leaf, torch.Tensor)]


def _is_on(tensor: Any, device: str) -> bool:
    return bool(_TENSOR.device.__get__(tensor).type == device)


def _count(tensor: Any) -> int:
    return int(_TENSOR.numel(tensor))


def _local_bytes(tensor: Any) -> int:
    """A sharded tensor counts for this rank's part."""
    slot = class_attribute(type(tensor), "_local_tensor")
    local = slot.__get__(tensor) if type(slot) in NATIVE_FIELDS else field(tensor, "_local_tensor", tensor)
    return _count(local) * int(_TENSOR.element_size(local))
