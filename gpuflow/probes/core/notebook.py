"""The cells of the IPython session that the job runs in, if it does."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from gpuflow.probes.core.recorder import Recorder
from gpuflow.record.writer import source_line


def shell() -> Any:
    """It imports nothing, since the job may be in the middle of importing IPython on another thread."""
    kind = getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None)
    return getattr(kind, "_instance", None)


def cell_numbers() -> dict[str, int]:
    """By the file name that each cell's code has, oldest first."""
    numbers = getattr(getattr(shell(), "compile", None), "_filename_map", {})
    return dict(sorted(numbers.items(), key=lambda cell: cell[1]))


def record_lines(recorder: Recorder, sampled: Iterable[tuple[str, int]]) -> None:
    """Adds the text of those lines that are in cells, which a sampler outside this process cannot read."""
    cells = cell_numbers()
    lines = [(file, line, source_line(file, line)) for file, line in sampled if file in cells]
    if lines and recorder.started:
        recorder.writer.event("cells", numbers={}, lines=lines)
        recorder.writer.flush()
