"""Tells which arguments of a call came straight from the command line."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping
from typing import Any

from gpuflow.probes.core import notebook
from gpuflow.probes.origins import options
from gpuflow.probes.origins.callers import frames
from gpuflow.probes.origins.options import Flag, Option
from gpuflow.probes.origins.sources import Sources, callee
from gpuflow.probes.origins.tracing import Root, Tracer, argument

POSITIONS = {"batch_size": 1, "num_workers": 5, "pin_memory": 7}  # in DataLoader's signature
UNKNOWN = object()  # in place of a value that could not be read


def has_options() -> bool:
    """A notebook has no command line, whatever its parsers read."""
    return (bool(options.parsed) or "click" in sys.modules or "hydra" in sys.modules) and not notebook.shell()


def flags_of(sources: Sources, call: ast.Call | None, values: Mapping[str, object]) -> dict[str, Flag]:
    """An option counts only if the source leads to it, and it was given the value that is now in use."""
    found = {}
    for name, value in values.items() if call and has_options() else ():
        given = argument(call, name, POSITIONS.get(name) if callee(call) == "DataLoader" else None)
        option = option_behind(sources, Tracer(sources).follow(given))
        if option and option.flag and type(option.value) in options.PLAIN:
            interpolated = type(option.value) is str and option.value.startswith("${")
            if value is UNKNOWN or interpolated or option.value == value:
                found[name] = option.flag
    return found


def option_behind(sources: Sources, root: Root | None) -> Option | None:
    if root is None:
        return None
    node, path = root
    if isinstance(node, ast.Call):
        words = [*node.args[:1], *(keyword.value for keyword in node.keywords if keyword.arg == "args")]
        if any(_is_written_out(given) for given in words):
            return None  # the words are in the source
        inside = {"parse_args": (), "parse_known_args": (0,)}.get(callee(node) or "")
        return options.parsed.get(str(path[-1])) if path and path[:-1] == inside else None
    function = next((outer for outer in sources.around(node) if isinstance(outer, ast.FunctionDef)), None)
    if not isinstance(node, ast.arg) or function is None:
        return None
    called_by = running.called_by if (running := sources.running(function)) else None
    if called_by in ("click", "typer"):
        names = path if node is function.args.kwarg else (node.arg, *path)
        return options.of_click(str(names[0])) if len(names) == 1 else None
    config, owner = _hydra_config(), sources.parent(function)
    if config is not None and function.name == "__init__" and isinstance(owner, ast.ClassDef):
        targets = list(options.hydra_targets(config, owner.name))
        return options.of_hydra(config, (*targets[0], node.arg, *path)) if len(targets) == 1 else None
    is_main = any(callee(decorator) == "main" for decorator in function.decorator_list)
    return options.of_hydra(config, path) if config is not None and is_main and path else None


def _is_written_out(words: ast.expr) -> bool:
    """As `[]` and `"--lr 1".split()` are, and `None`, `argv` and `sys.argv[1:]` are not."""
    parts = list(ast.walk(words))
    return not any(isinstance(part, ast.Name) for part in parts) and getattr(words, "value", True) is not None


def _hydra_config() -> Any:
    running = (frame for frame in frames() if frame.f_globals.get("__name__") == "hydra.core.utils")
    return next((frame.f_locals.get("task_cfg") for frame in running if frame.f_code.co_name == "run_job"), None)
