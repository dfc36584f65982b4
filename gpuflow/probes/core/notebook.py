"""The cells of the IPython session that the job runs in, if it does."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from gpuflow.probes.core.recorder import Recorder
from gpuflow.record.quoting import source_line


def shell() -> Any:
    """The running IPython shell, or None. This imports nothing, as another thread may be importing IPython."""
    kind = getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None)
    return getattr(kind, "_instance", None)


def cell_numbers() -> dict[str, int]:
    """Maps the file name of each cell's code to the cell's number, oldest first."""
    numbers = getattr(getattr(shell(), "compile", None), "_filename_map", {})
    return dict(sorted(numbers.items(), key=lambda cell: cell[1]))


def record_lines(recorder: Recorder, sampled: Iterable[tuple[str, int]]) -> None:
    """Records the text of sampled lines in notebook cells, which a sampler outside this process cannot read."""
    cells = cell_numbers()
    lines = [(file, line, source_line(file, line)) for file, line in sampled if file in cells]
    if lines and recorder.started:
        recorder.writer.event("cells", numbers={}, lines=lines)
        recorder.writer.flush()
