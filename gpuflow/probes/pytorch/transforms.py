"""Times each transform of a Compose: any object that loops over a list in its `transforms` attribute."""

from __future__ import annotations

import math
import re
import sys
import types
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import torch

from gpuflow.probes.core.objects import field, is_a, namespace
from gpuflow.probes.core.reach import lineage, names_in, reach
from gpuflow.probes.core.roots import is_user_file
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.patch_table import PATCHES
from gpuflow.probes.pytorch import randomness, tensors
from gpuflow.probes.pytorch.datasets import contents_of
from gpuflow.record.unpatched import perf_counter

(LIST,) = PATCHES["transforms"].targets
MOST_VISITED = 300  # The search is short, since every worker repeats it in every epoch.
JUDGED_SAMPLES = 4
_MAY_VARY = re.compile(r"rand|rng|seed|time|epoch|step", re.IGNORECASE)


class _Judge:
    """Finds the first transforms of a Compose that draw no random number, whose result could be stored."""

    def __init__(self, dataset: Any, transforms: Any) -> None:
        private = randomness.private_among(contents_of(dataset, None).found)
        self._generators = [*randomness.shared_generators(), *(one.value for one in private)]
        self._transforms, self._state = list(transforms), list[int]()
        self.count = len(list(takewhile(lambda one: not _looks_random(one), transforms)))
        self.samples = 0
        self._sizes: dict[int, int] = {}  # a sample's bytes before each transform

    @guarded("transform")
    def reached(self, position: int, frame: types.FrameType) -> None:
        """The transforms before this position have run. `frame` is that of the Compose, which holds the sample."""
        self.samples += position == 0
        if self.samples > JUDGED_SAMPLES:
            return
        before, self._state = self._state, list(map(randomness.state_of, self._generators))
        if before and before != self._state:  # A draw before the first transform was the dataset's own.
            self.count = min(self.count, max(0, position - 1))
        if position <= self.count:
            self._sizes[position] = max(self._sizes.get(position, 0), *map(_bytes_in, frame.f_locals.values()))

    def result(self) -> dict[str, Any] | None:
        first, names = self._transforms[: self.count], _names(self._transforms)
        if not (first and self.samples and self.count in self._sizes):
            return None
        return {
            "transforms": [names[id(one)] for one in first],
            "bytes": self._sizes[self.count],
            "own_code": any(map(_own_code, first)),
        }


def _looks_random(transform: Any) -> bool:
    """The user's own code may make a new generator each time, or depend on the epoch. No state would show that."""
    codes = _own_code(transform)
    return ("monai", "RandomizableTrait") in lineage(transform) or any(
        _MAY_VARY.search(name) for code in codes for name in names_in(code)
    )


def _own_code(transform: Any) -> list[types.CodeType]:
    functions = (one.value for one in contents_of(transform, None).found if type(one.value) is types.FunctionType)
    return [function.__code__ for function in functions if is_user_file(function.__code__.co_filename)]


def _bytes_in(sample: Any) -> int:
    with tensors.unseen():
        return sum(_bytes_of(one.value) for one in reach({"": sample}, _is_a_transform).found)


def _is_a_transform(value: Any) -> bool:
    """Leaves out torch_geometric's graphs, which are samples although they are callable."""
    return callable(value) and field(value, "_store") is None


def _bytes_of(value: Any) -> int:
    if tensors.is_readable(value):
        return tensors.size_of(value)
    if ("PIL", "Image") in (kinds := lineage(value)):
        return math.prod(field(value, "_size", ())) * len(field(value, "_mode", "RGB"))
    return int(value.nbytes) if kinds[0] == ("numpy", "ndarray") else 0


class _Timed:
    """Times the gap between handing out one transform and the next, so the transforms need no proxies.

    The job may read or change its list through this one or under another name, so every method goes to the original.
    """

    original: Any
    totals: dict[str, float]
    names: dict[int, str]
    judge: _Judge | None

    def __iter__(self) -> Iterator[Any]:
        for position, transform in enumerate(self.original):
            if self.judge:
                self.judge.reached(position, sys._getframe(1))
            started = perf_counter()
            yield transform
            if name := self.names.get(id(transform)):
                self.totals[name] = self.totals.get(name, 0.0) + perf_counter() - started
        if self.judge:
            self.judge.reached(len(self.original), sys._getframe(1))

    def __getitem__(self, index: Any) -> Any:
        item = self.original[index]
        if type(index) is not slice:
            return item
        return _timed(item, self.totals, self.names, self.judge if len(item) == len(self.original) else None)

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


def _timed(transforms: Any, totals: dict[str, float], names: dict[int, str], judge: _Judge | None) -> Any:
    timed = _TIMED[type(transforms)](transforms)
    timed.original, timed.totals, timed.names, timed.judge = transforms, totals, names, judge
    return timed


class TransformTimer:
    def __init__(self, dataset: Any) -> None:
        self._composes = _find_composes(dataset) or []
        self._judge: _Judge | None = None
        self._swapped: list[tuple[dict[str, Any], Any]] = []
        self._totals: dict[str, float] = {}

    def start(self, dataset: Any, judging: bool) -> bool:
        for fields in map(namespace, self._composes):
            if type(original := fields.get(LIST)) in _TIMED:
                judge = guarded("transform")(_Judge)(dataset, original) if judging and not self._swapped else None
                self._judge = self._judge or judge
                fields[LIST] = _timed(original, self._totals, _names(original), judge)
                self._swapped.append((fields, fields[LIST]))
        return bool(self._swapped)

    def stop(self) -> None:
        for fields, timed in self._swapped:
            original = timed.original
            if fields.get(LIST) is timed:
                fields[LIST] = original
        self._swapped = []

    def unchanging(self) -> dict[str, Any] | None:
        """The fields of the record's `Unchanging`, after a batch that was judged."""
        judge, self._judge = self._judge, None
        return judge.result() if judge else None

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
    contents = reach({"": dataset}, lambda value: value is not dataset and _ends_the_search(value), MOST_VISITED)
    found = [one.value for one in contents.found]
    # Compiled code checks the list's type.
    if any(field(value, "_torchdynamo_orig_callable") is not None for value in found):
        return []
    return [value for value in found[1:] if _is_a_compose(value)]


def _ends_the_search(value: Any) -> bool:
    return _is_a_compose(value) or is_a(value, torch.Tensor)


def _is_a_compose(value: Any) -> bool:
    inner = field(value, LIST)
    return type(inner) in (list, tuple) and bool(inner) and all(map(callable, inner))
