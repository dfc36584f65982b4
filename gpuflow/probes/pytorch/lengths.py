"""Works out a loader's length from the source of each `__len__` on the way, since calling one would run the job's code.

It follows only what cannot have an effect: fields, properties, `len`, comparisons with None, and whole-number sums.
"""

from __future__ import annotations

import ast
import functools
import operator
import weakref
from types import CodeType, FunctionType, MappingProxyType, WrapperDescriptorType
from typing import Any

from gpuflow.probes.core.definitions import definition_of, statements_of
from gpuflow.probes.core.objects import NATIVE_FIELDS, class_attribute, field, is_a
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch import tensors

_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}
_PROXIES = (*weakref.ProxyTypes, MappingProxyType)  # native, but they pass the call on
_ABSENT = object()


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
    if type(value).__module__.partition(".")[0] == "pandas":  # its index is behind native code of its own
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
