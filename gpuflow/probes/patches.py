"""Replaces attributes in place, and puts them back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
_INHERITED = object()


class Patches:
    """A set of wrappers that can be switched on and off together."""

    def __init__(self) -> None:
        self.applied = False
        self._entries: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Function], static: bool = False) -> Function:
        """`make` gets the original and returns its replacement, which takes over its name and signature."""
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(make(original))
        self.replace(owner, name, staticmethod(wrapper) if static else wrapper)
        return wrapper

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        self._entries.append((owner, name, vars(owner).get(name, _INHERITED), replacement))
        if self.applied:
            setattr(owner, name, replacement)

    def apply(self) -> None:
        if not self.applied:
            self.applied = True
            for owner, name, original, replacement in self._entries:
                if vars(owner).get(name, _INHERITED) is original:  # otherwise the job has its own patch there
                    setattr(owner, name, replacement)

    def restore(self) -> None:
        if self.applied:
            self.applied = False
            for owner, name, original, replacement in reversed(self._entries):
                if vars(owner).get(name) is not replacement:
                    continue
                if original is _INHERITED:
                    with contextlib.suppress(AttributeError):  # another thread was first
                        delattr(owner, name)
                else:
                    setattr(owner, name, original)
