"""Runs code just before and after the job first imports a module."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    def __init__(self, name: str, before: Callable[[], None], after: Callable[[], None]) -> None:
        self.name, self.before, self.after = name, before, after

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if not hasattr(loader, "__dict__") or isinstance(loader, type):
            return spec
        execute = loader.exec_module

        # Libraries call find_spec just to test for torch, so the watch ends only when the module really runs.
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self.before()
            execute(module)
            self.cancel()
            self.after()

        loader.exec_module = exec_module
        return spec

    def cancel(self) -> None:
        # A new list, because another thread may be looping over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def watch_import(name: str, after: Callable[[], None], before: Callable[[], None] = lambda: None) -> Callable[[], None]:
    """Returns a function that ends the watch. `after` runs at once if the module is already there."""
    watcher = _Watcher(name, before, after)
    if name in sys.modules:
        after()
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.cancel
