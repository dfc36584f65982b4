"""Times each transform of a Compose: any object that loops over a list in its `transforms` attribute."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterator
from time import perf_counter
from typing import Any

MAX_VISITED = 300
MAX_DEPTH = 5


class _TimedList(list[Any]):
    """Times the gap between handing out one transform and the next, so the transforms need no proxies."""

    def __init__(self, transforms: Any, totals: dict[str, float], names: list[str] | None = None) -> None:
        super().__init__(transforms)
        self._totals, self._names = totals, names or _names(transforms)

    def __iter__(self) -> Iterator[Any]:
        for name, transform in zip(self._names, super().__iter__()):
            started = perf_counter()
            yield transform
            self._totals[name] = self._totals.get(name, 0.0) + perf_counter() - started

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _TimedList(item, self._totals, self._names[index]) if isinstance(index, slice) else item


class TransformTimer:
    def __init__(self, dataset: Any) -> None:
        self._composes = _find_composes(dataset)
        self._swapped: list[tuple[Any, Any, _TimedList]] = []
        self._totals: dict[str, float] = {}

    def start(self) -> bool:
        for compose in self._composes:
            original = vars(compose).get("transforms")
            if type(original) in (list, tuple):
                timed = vars(compose)["transforms"] = _TimedList(original, self._totals)
                self._swapped.append((compose, original, timed))
        return bool(self._swapped)

    def stop(self) -> None:
        for compose, original, timed in self._swapped:
            if vars(compose).get("transforms") is timed:
                if type(original) is list:
                    original[:] = list.__iter__(timed)  # keeps an edit that the dataset made meanwhile
                vars(compose)["transforms"] = original
        self._swapped = []

    def take(self) -> list[tuple[str, float]]:
        totals = list(self._totals.items())
        self._totals.clear()
        return totals


def _names(transforms: Any) -> list[str]:
    names: list[str] = []
    for transform in transforms:
        function = getattr(transform, "__dict__", {}).get("lambd", transform)
        name = function.__name__ if isinstance(function, types.FunctionType) else type(transform).__name__
        repeats = sum(known.partition(" ")[0] == name for known in names)
        names.append(f"{name} ({repeats + 1})" if repeats else name)
    return names


def _find_composes(dataset: Any) -> list[Any]:
    """Through attributes, closures and the globals that `__getitem__` names. It runs none of the job's code."""
    found, seen, queue = [], set[int](), [(dataset, 0)]
    for value, depth in queue:
        if id(value) in seen or len(seen) >= MAX_VISITED or isinstance(value, (type, types.ModuleType)):
            continue
        seen.add(id(value))
        inner = _attributes(value).get("transforms")
        if depth and type(inner) in (list, tuple) and inner and all(map(callable, inner)):
            found.append(value)
        elif depth < MAX_DEPTH:
            queue += [(child, depth + 1) for child in _reachable(value)]
    return found


def _attributes(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _reachable(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        cells = [content for cell in value.__closure__ or () for content in gc.get_referents(cell)]
        return named + cells
    if type(value) in (list, tuple, dict):
        return [] if len(value) > 16 else list(value.values() if type(value) is dict else value)
    methods = [vars(type(value)).get(name) for name in ("__getitem__", "__iter__")]
    return [*_attributes(value).values(), *filter(None, methods)]
