"""Times an iterable that is not a DataLoader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from gpuflow.probes.core import process
from gpuflow.probes.core.fetches import NO_BATCH
from gpuflow.probes.core.interfaces import LoaderState
from gpuflow.probes.core.stacks import call_site

T = TypeVar("T")


class Instrumented(Generic[T]):
    """Behaves as the iterable that it wraps. Outside a recording it only passes items on."""

    __wrapped__: Iterable[T]
    _gpuflow_iterator: Iterator[T]

    def __init__(self, iterable: Iterable[T], name: str | None = None) -> None:
        site = tuple(frame for frame in call_site() if not frame[0].endswith(("gpuflow/api.py", "gpuflow\\api.py")))
        vars(self).update(__wrapped__=iterable, _gpuflow=(name or type(iterable).__name__, site))

    def __iter__(self) -> Iterator[T]:
        return _TimedIterator(iter(self.__wrapped__), *self._gpuflow)

    def __next__(self) -> T:
        if "_gpuflow_iterator" not in vars(self):
            if not isinstance(self.__wrapped__, Iterator):
                raise TypeError(f"{type(self.__wrapped__).__name__!r} object is not an iterator")
            vars(self)["_gpuflow_iterator"] = iter(self)
        return next(self._gpuflow_iterator)

    def __len__(self) -> int:
        return len(self.__wrapped__)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle ask before __init__ has run
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]  # type: ignore[index]


class _TimedIterator(Iterator[T]):
    def __init__(self, iterator: Iterator[T], name: str, site: Any) -> None:
        self._iterator, self._name, self._site = iterator, name, site
        self._state: LoaderState | None = None

    def __next__(self) -> T:
        if not process.current or process.current.dormant:
            return next(self._iterator)
        fetches = process.current.fetches
        if self._state is None or self._state.owner is not fetches:
            self._state = fetches.register(self._site, {"type": self._name, "iterable": True, "configurable": False})
        timed = fetches.begin(self._state)
        try:
            item = next(self._iterator)
        except BaseException as error:
            fetches.end(self._state, timed, NO_BATCH, isinstance(error, StopIteration))
            raise
        fetches.end(self._state, timed, item)
        return item
