"""The user's lines at which the model's speed can be changed."""

from __future__ import annotations

import ast
import linecache
from types import CodeType

from gpuflow.probes.core.roots import is_user_file
from gpuflow.probes.origins.sources import Sources, callee
from gpuflow.record.frames import RawFrame


def optimizer_call(name: str) -> tuple[RawFrame | None, str | None]:
    """The line that builds this kind of optimizer, and what the model is called there."""
    sources = Sources([])
    if (call := sources.only_call(name)) is None:
        return None, None
    listed = (node.func for node in ast.walk(call) if isinstance(node, ast.Call) and callee(node) == "parameters")
    models = [ast.unparse(function.value) for function in listed if isinstance(function, ast.Attribute)]
    return sources.frame_of(call), models[0] if len(models) == 1 else None


def line_that_names(code: CodeType, word: str) -> RawFrame | None:
    if is_user_file(code.co_filename):
        for line in sorted({line for _, _, line in code.co_lines() if line}):
            if word in linecache.getline(code.co_filename, line).lower():
                return code.co_filename, line, code.co_name
    return None
