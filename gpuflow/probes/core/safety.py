"""A probe that fails turns itself off, and the job never hears of it."""

from __future__ import annotations

import functools
import signal
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

failed: set[str] = set()
listeners: list[Callable[[str], None]] = []


def guarded(probe: str) -> Callable[[F], F]:
    """The function returns None, without running, once any part of its probe has failed."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def run(*args: Any) -> Any:
            if probe in failed:
                return None
            try:
                return function(*args)
            except Exception as error:
                if _raised_by_signal_handler(error):
                    raise
                _turn_off(probe, error)
                return None

        return cast(F, run)

    return decorate


def _turn_off(probe: str, error: Exception) -> None:
    failed.add(probe)
    for listener in listeners:
        listener(f"The {probe} probe turned itself off: {type(error).__name__}: {str(error)[:200]}")


def _raised_by_signal_handler(error: Exception) -> bool:
    """Handlers run between any two lines, ours too. Their errors, such as a dead worker, belong to the job."""
    handlers = set()
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        handler = getattr(handler, "func", handler)
        handlers |= {getattr(handler, "__code__", None), getattr(type(handler).__call__, "__code__", None)}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
