"""A DataLoader's settings and length, read without running any of the job's code, and `--set`, which overrides them."""

from __future__ import annotations

import ast
import functools
import multiprocessing
import operator
import weakref
from collections.abc import Sequence
from types import CodeType, FunctionType, MappingProxyType, WrapperDescriptorType
from typing import Any

from torch.utils.data import IterableDataset

from gpuflow.probes.core.definitions import definition_of, statements_of
from gpuflow.probes.core.objects import NATIVE_FIELDS, attributes, class_attribute, field, is_a
from gpuflow.probes.core.roots import is_user_file
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch import tensors
from gpuflow.record import environment
from gpuflow.record.frames import RawFrame
from gpuflow.record.unpatched import json

_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}
_PROXIES = (*weakref.ProxyTypes, MappingProxyType)  # These are native, but may call the job's code.
_ABSENT = object()
_NEED_WORKERS = {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None, "timeout": 0}


@guarded("loader length")
def length_of(value: Any) -> int | None:
    try:
        with tensors.unseen():
            return _length(value)
    except (ValueError, LookupError, ArithmeticError, AttributeError, SyntaxError, TypeError):
        return None


def _length(value: Any) -> int:
    if tensors.is_plain_tensor(value):
        return int(value.shape[0])
    if type(value).__module__.partition(".")[0] == "pandas":  # Its len() runs none of the job's code.
        return len(value)
    if type(value) in _PROXIES:
        raise TypeError
    method = class_attribute(type(value), "__len__")
    return _whole(method(value) if type(method) is WrapperDescriptorType else _result(method, value))


def _whole(value: Any) -> int:
    if type(value) is not int:
        raise TypeError
    return value


@functools.lru_cache(maxsize=64)
def _statements(code: CodeType) -> list[ast.stmt]:
    return statements_of(definition_of(code))


def _result(method: Any, owner: Any) -> Any:
    if type(method) is not FunctionType:
        raise TypeError
    statements, names = _statements(method.__code__), {**method.__globals__, method.__code__.co_varnames[0]: owner}
    while True:
        match statements[0]:
            case ast.Return(value=ast.expr() as value):
                return _value(value, names)
            case ast.If(test=test, body=body, orelse=otherwise) if type(taken := _value(test, names)) is bool:
                statements = [*(body if taken else otherwise), *statements[1:]]
            case _:
                raise ValueError


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value=constant):
            return constant
        case ast.Name(id=name):
            return names[name]
        case ast.Attribute(value=owner, attr=name):
            return _attribute(_value(owner, names), name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_whole(_value(operand, names))
        case ast.BinOp(left=left, op=op, right=right):
            return _ARITHMETIC[type(op)](_whole(_value(left, names)), _whole(_value(right, names)))
        case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot() as op], comparators=[ast.Constant(value=None)]):
            return (_value(left, names) is None) == isinstance(op, ast.Is)
        case ast.Subscript(value=owner, slice=index) if is_a(sequence := _value(owner, names), list, tuple):
            return (list if is_a(sequence, list) else tuple).__getitem__(sequence, _whole(_value(index, names)))
        case ast.Call(func=ast.Name(id="len"), args=[argument]):
            return _length(_value(argument, names))
        case ast.Call(func=ast.Attribute(value=owner, attr="size"), args=[ast.Constant(value=0)]):
            return _length(_value(owner, names))
    raise ValueError


def _attribute(owner: Any, name: str) -> Any:
    declared = class_attribute(type(owner), name, _ABSENT)
    if type(declared) is property:
        return _result(declared.fget, owner)
    if type(declared) in NATIVE_FIELDS:
        return declared.__get__(owner)
    if (found := field(owner, name, declared)) is _ABSENT:
        raise AttributeError(name)
    return found


def settings_of(loader: Any) -> dict[str, Any]:
    fields = attributes(loader)
    context = fields.get("_DataLoader__multiprocessing_context")
    default_start = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    workers, in_order = _number(fields["num_workers"]) or 0, _number(fields.get("in_order"))
    return {
        "type": type(loader).__name__,
        "dataset": type(fields.get("dataset")).__name__,
        "iterable": is_a(fields.get("dataset"), IterableDataset),
        "batch_size": _number(fields.get("batch_size")) or _number(field(fields.get("batch_sampler"), "batch_size")),
        "num_workers": workers,
        "pin_memory": bool(_number(fields.get("pin_memory"))),
        "persistent_workers": bool(_number(fields.get("persistent_workers"))),
        "prefetch_factor": _number(fields.get("prefetch_factor")) if workers else None,
        "in_order": None if in_order is None else bool(in_order),
        "start_method": class_attribute(type(context), "_name") or default_start,
    }


def batches_in(loader: Any, calls_len: bool) -> int | None:
    if is_a(field(loader, "dataset"), IterableDataset):
        return None
    batched = field(loader, "batch_sampler")
    sampler = field(loader, "sampler") if batched is None else batched
    if not calls_len:
        return length_of(sampler)
    try:
        return len(sampler)
    except Exception:
        return None


def _number(value: Any) -> int | None:
    is_plain = type(value) in (int, bool) or (type(value).__module__ == "numpy" and value.ndim == 0)
    return int(value) if is_plain else None


class Overrides:
    def __init__(self, settings: dict[str, str]) -> None:
        self._wanted: dict[str, Any] = json.loads(settings.get(environment.OVERRIDES, "{}"))
        self._sites = self._wanted.pop("sites", None)

    def apply(self, site: Sequence[RawFrame], given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Takes all of DataLoader's arguments. Returns those to change, and the names of the overrides that apply."""
        line = next(([file, number] for file, number, _ in site if is_user_file(file)), None)
        if not self._wanted or (self._sites and line not in self._sites):
            return {}, []
        wanted = {name: value for name, value in self._wanted.items() if name in given}
        if is_a(given["dataset"], IterableDataset):
            wanted.pop("num_workers", None)  # each worker iterates its own copy, so the count changes the samples
        if given["batch_sampler"] is not None or given["batch_size"] is None:
            wanted.pop("batch_size", None)
        changes = wanted if (given | wanted)["num_workers"] else wanted | _NEED_WORKERS
        return changes, [name for name, value in wanted.items() if changes[name] == value]
