"""Lets traces stand wherever a run is named."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpuflow.errors import GpuflowError
from gpuflow.importers.files import traces_in
from gpuflow.importers.run_folder import import_traces
from gpuflow.record import schema
from gpuflow.record.folders import find_run

Names = Sequence[str | os.PathLike[str] | None]


def are_traces(names: Names) -> bool:
    def is_one(path: Path) -> bool:
        if os.path.exists(path / schema.MANIFEST) or os.path.exists(path / schema.PROCESSES):
            return False
        if not os.path.isdir(path):
            return os.path.exists(path) and path.name != schema.MANIFEST
        return any(file.name != schema.MANIFEST for file in traces_in(path))

    return any(name is not None and is_one(Path(name)) for name in names)


def run_or_traces(names: Names) -> Path:
    """Traces are imported into a folder that lasts as long as this process."""
    if not are_traces(names):
        if len(names) > 1:
            raise GpuflowError("Name one run, or the traces of one job. `gpuflow compare A B` takes two runs.")
        return find_run(next(iter(names), None))
    scratch = tempfile.mkdtemp(prefix="gpuflow-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return import_traces([Path(name) for name in names if name is not None], Path(scratch, "trace"))
