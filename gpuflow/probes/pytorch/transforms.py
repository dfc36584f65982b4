"""Times each transform of a Compose: any object that loops over a list in its `transforms` attribute."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from gpuflow.probes.core.objects import attributes

MAX_VISITED = 300
MAX_DEPTH = 5
MAX_MEMBERS = 16  # a longer list is data, and no pipeline


class _Timed:
    """Times the gap between handing out one transform and the next, so the transforms need no proxies."""

    plain: Any  # the builtin type that it stands in for
    totals: dict[str, float]
    names: dict[int, str]

    def __iter__(self) -> Iterator[Any]:
        for transform in self.plain.__iter__(self):
            started = perf_counter()
            yield transform
            if name := self.names.get(id(transform)):
                self.totals[name] = self.totals.get(name, 0.0) + perf_counter() - started

    def __getitem__(self, index: Any) -> Any:
        item = self.plain.__getitem__(self, index)
        return _timed(item, self.totals, self.names) if isinstance(index, slice) else item

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain, (list(self.plain.__iter__(self)),)


_TIMED = {plain: type(plain.__name__, (_Timed, plain), {"plain": plain}) for plain in (list, tuple)}


def _timed(transforms: Any, totals: dict[str, float], names: dict[int, str]) -> Any:
    timed = _TIMED[type(transforms)](transforms)
    timed.totals, timed.names = totals, names
    return timed


class TransformTimer:
    def __init__(self, dataset: Any) -> None:
        self._composes = _find_composes(dataset)
        self._swapped: list[tuple[Any, Any, Any, tuple[Any, ...]]] = []
        self._totals: dict[str, float] = {}

    def start(self) -> bool:
        for compose in self._composes:
            original = vars(compose).get("transforms")
            if type(original) in _TIMED:
                timed = vars(compose)["transforms"] = _timed(original, self._totals, _names(original))
                self._swapped.append((compose, original, timed, tuple(original)))
        return bool(self._swapped)

    def stop(self) -> None:
        for compose, original, timed, before in self._swapped:
            if vars(compose).get("transforms") is timed:
                after = list(timed.plain.__iter__(timed))
                if list(map(id, after)) != list(map(id, before)):  # the dataset edited it meanwhile
                    original[:] = after
                vars(compose)["transforms"] = original
        self._swapped = []

    def take(self) -> list[tuple[str, float]]:
        totals = list(self._totals.items())
        self._totals.clear()
        return totals


def _names(transforms: Any) -> dict[int, str]:
    names: dict[int, str] = {}
    for transform in transforms:
        function = getattr(transform, "__dict__", {}).get("lambd", transform)
        name = function.__name__ if isinstance(function, types.FunctionType) else type(transform).__name__
        repeats = sum(known.partition(" ")[0] == name for known in names.values())
        names.setdefault(id(transform), f"{name} ({repeats + 1})" if repeats else name)
    return names


def _find_composes(dataset: Any) -> list[Any]:
    """Through attributes, closures and the globals that `__getitem__` names. It runs none of the job's code."""
    found, seen, queue = [], set[int](), [(dataset, 0)]
    for value, depth in queue:
        if id(value) in seen or len(seen) >= MAX_VISITED or isinstance(value, (type, types.ModuleType)):
            continue
        seen.add(id(value))
        inner = attributes(value).get("transforms")
        if depth and type(inner) in (list, tuple) and inner and all(map(callable, inner)):
            found.append(value)
        elif depth < MAX_DEPTH:
            queue += [(child, depth + 1) for child in _reachable(value)]
    return found


def _reachable(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        cells = [content for cell in value.__closure__ or () for content in gc.get_referents(cell)]
        return named + cells
    if type(value) in (list, tuple, dict):
        return [] if len(value) > MAX_MEMBERS else list(value.values() if type(value) is dict else value)
    methods = [vars(type(value)).get(name) for name in ("__getitem__", "__iter__")]
    return [*attributes(value).values(), *filter(None, methods)]
