"""Stack frames: which belong to the user, and which phase a stack is in."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from gpuflow.record.schema import Phase

RawFrame = tuple[str, int, str]  # file, line, function. Stacks are innermost first.

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python\d|/Lib/|^<(frozen|string|eval_with|built)|/bin/[^/.]+$")
_PHASE_ROOTS = (
    ("torch/utils/data/dataloader.py", None, Phase.FETCH),
    ("stateful_dataloader.py", None, Phase.FETCH),
    ("gpuflow/probes/iterables.py", None, Phase.FETCH),
    ("torch/autograd/__init__.py", "backward", Phase.BACKWARD),
    ("torch/nn/modules/module.py", "_call_impl", Phase.FORWARD),
)


def _slashed(file: str) -> str:
    return file.replace("\\", "/")


@functools.lru_cache(maxsize=4096)
def is_own_file(file: str) -> bool:
    return re.search(r"gpuflow/(probes|record)/", _slashed(file)) is not None


@functools.lru_cache(maxsize=4096)
def is_user_file(file: str) -> bool:
    """Judged by the path alone, so that a run reads the same on another machine."""
    return not (_LIBRARY.search(_slashed(file)) or is_own_file(file))


@functools.lru_cache(maxsize=4096)
def module_of(file: str) -> str:
    """`pandas.core.indexing` for that file inside any Python installation."""
    inside = re.split(r"(?:site|dist)-packages/|/lib(?:64)?/python[\d.]+t?/|/Lib/", _slashed(file))[-1]
    return inside.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def phase_of(stack: Sequence[RawFrame]) -> int:
    """The outermost phase wins, as a transform may be a module. An optimizer's closure may run any of them."""
    phase = Phase.BETWEEN
    for file, _, function in reversed(stack):
        path = _slashed(file)
        for suffix, name, found in _PHASE_ROOTS:
            if path.endswith(suffix) and name in (None, function):
                return found
        if path.endswith("torch/optim/optimizer.py") and function == "wrapper":
            phase = Phase.OPTIMIZER
    return phase


def loading_part(stack: Sequence[RawFrame]) -> Sequence[RawFrame] | None:
    """The frames that load a batch, without those that a forked worker inherits. None when it is not loading."""
    for depth, (file, _, function) in enumerate(stack):
        if function == "fetch" and _slashed(file).endswith("_utils/fetch.py"):
            return stack[: depth + 1]
    return None
