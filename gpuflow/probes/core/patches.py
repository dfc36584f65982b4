"""Replaces attributes in place, and puts them back."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
_INHERITED = object()
_scriptable: list[Function] = []  # TorchScript knows them by id, so they must never be freed


class Patches:
    """A set of wrappers that can be switched on and off together."""

    def __init__(self) -> None:
        self.applied = False
        self._entries: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Function], static: bool = False) -> Function:
        """`make` gets the original and returns its replacement, which takes over its name and signature."""
        original = getattr(owner, name)
        wrapper = _disguise(make(original), original, owner, name)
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


class _BuiltinStandIn(functools.partial[Any]):
    """Pickles as the builtin does, even while it is switched off, as in `target_transform=torch.tensor`."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)  # type: ignore[attr-defined]


def _disguise(wrapper: Any, original: Function, owner: Any, name: str) -> Function:
    """Makes the wrapper pass for the original with inspect, pickle and TorchScript."""
    if isinstance(owner, types.ModuleType) and isinstance(original, types.BuiltinFunctionType):
        wrapper = _BuiltinStandIn(wrapper)
    functools.update_wrapper(wrapper, original)
    if isinstance(original, types.FunctionType):
        with contextlib.suppress(ValueError, TypeError):
            wrapper.__signature__ = inspect.signature(original)  # getfullargspec does not follow __wrapped__
    elif isinstance(original, types.MethodDescriptorType):
        wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    builtins = sys.modules.get("torch.jit._builtins")
    if operator := getattr(builtins, "_find_builtin", lambda _: None)(original):
        builtins._register_builtin(wrapper, operator)  # type: ignore[union-attr]
        _scriptable.append(wrapper)
    return wrapper  # type: ignore[no-any-return]
