"""Times each transform of a Compose: any object that loops over a list in its `transforms` attribute."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from gpuflow.probes.core.objects import attributes, field, is_a, namespace
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.patch_table import PATCHES

(LIST,) = PATCHES["transforms"].targets
MAX_VISITED = 300
MAX_DEPTH = 5
MAX_MEMBERS = 16  # a longer list is data, and no pipeline


class _Timed:
    """Times the gap between handing out one transform and the next, so the transforms need no proxies.

    The job may read or change its list through this one or under another name, so every method goes to the original.
    """

    original: Any
    totals: dict[str, float]
    names: dict[int, str]

    def __iter__(self) -> Iterator[Any]:
        for transform in self.original:
            started = perf_counter()
            yield transform
            if name := self.names.get(id(transform)):
                self.totals[name] = self.totals.get(name, 0.0) + perf_counter() - started

    def __getitem__(self, index: Any) -> Any:
        item = self.original[index]
        return _timed(item, self.totals, self.names) if type(index) is slice else item

    def __radd__(self, other: Any) -> Any:
        return other + self.original

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.original), (self.original,)


def _forwarding(method: Any) -> Any:
    return property(lambda self: method.__get__(self.original))


def _timed_kind(plain: type) -> type:
    kept = {*vars(_Timed), "__new__", "__init__", "__getattribute__", "__class_getitem__"}
    methods = {name: _forwarding(one) for name, one in vars(plain).items() if callable(one) and name not in kept}
    return type(plain.__name__, (_Timed, plain), methods)


_TIMED = {plain: _timed_kind(plain) for plain in (list, tuple)}


def _timed(transforms: Any, totals: dict[str, float], names: dict[int, str]) -> Any:
    timed = _TIMED[type(transforms)](transforms)
    timed.original, timed.totals, timed.names = transforms, totals, names
    return timed


class TransformTimer:
    def __init__(self, dataset: Any) -> None:
        self._composes = _find_composes(dataset) or []
        self._swapped: list[tuple[dict[str, Any], Any]] = []
        self._totals: dict[str, float] = {}

    def start(self) -> bool:
        for fields in map(namespace, self._composes):
            if type(original := fields.get(LIST)) in _TIMED:
                fields[LIST] = _timed(original, self._totals, _names(original))
                self._swapped.append((fields, fields[LIST]))
        return bool(self._swapped)

    def stop(self) -> None:
        for fields, timed in self._swapped:
            original = timed.original
            if fields.get(LIST) is timed:
                fields[LIST] = original
        self._swapped = []

    def take(self) -> list[tuple[str, float]]:
        totals = list(self._totals.items())
        self._totals.clear()
        return totals


def _names(transforms: Any) -> dict[int, str]:
    names: dict[int, str] = {}
    for transform in transforms:
        function = field(transform, "lambd", transform)
        name = function.__name__ if type(function) is types.FunctionType else type(transform).__name__
        repeats = sum(known.partition(" ")[0] == name for known in names.values())
        names.setdefault(id(transform), f"{name} ({repeats + 1})" if repeats else name)
    return names


@guarded("transform")
def _find_composes(dataset: Any) -> list[Any]:
    """Through attributes, closures and the globals that `__getitem__` names. It runs none of the job's code."""
    found, seen, queue = [], set[int](), [(dataset, 0)]
    for value, depth in queue:
        if id(value) in seen or len(seen) >= MAX_VISITED or is_a(value, type, types.ModuleType):
            continue
        seen.add(id(value))
        if field(value, "_torchdynamo_orig_callable") is not None:  # compiled code checks the list's type
            return []
        inner = field(value, LIST)
        if depth and type(inner) in (list, tuple) and inner and all(map(callable, inner)):
            found.append(value)
        elif depth < MAX_DEPTH:
            queue += [(child, depth + 1) for child in _reachable(value)]
    return found


def _reachable(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:
        named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        cells = [content for cell in value.__closure__ or () for content in gc.get_referents(cell)]
        return named + cells
    if type(value) in (list, tuple, dict):
        return [] if len(value) > MAX_MEMBERS else list(value.values() if type(value) is dict else value)
    methods = [vars(type(value)).get(name) for name in ("__getitem__", "__iter__")]
    return [*attributes(value).values(), *filter(None, methods)]
