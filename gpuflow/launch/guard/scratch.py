"""The one folder that a trial really writes to."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

from gpuflow.errors import GpuflowError
from gpuflow.probes.trial.notes import QUESTIONS, SETTINGS
from gpuflow.probes.trial.write_guard import SHARED_MEMORY


def prepare_scratch(scratch: Path) -> Path:
    """Make an empty folder ready for a trial, and return its real path."""
    scratch = scratch.resolve()
    if Path.cwd().is_relative_to(scratch):
        raise GpuflowError(f"The scratch folder {scratch} holds the current folder, which would be left unguarded.")
    try:
        (scratch / QUESTIONS).mkdir()
    except OSError as error:
        raise GpuflowError(f"Cannot write to the scratch folder {scratch}: {error.strerror}.") from error
    return scratch


def write_settings(scratch: Path, **guarded_by_python: bool) -> None:
    settings = {
        "temporary_folders": sorted({os.path.realpath(folder) for folder in (tempfile.gettempdir(), "/tmp")}),
        "already_in_shared_memory": os.listdir(SHARED_MEMORY) if os.path.isdir(SHARED_MEMORY) else [],
    }
    (scratch / SETTINGS).write_text(json.dumps(settings | guarded_by_python), encoding="utf-8")


def remove_scratch(scratch: Path) -> None:
    # Overlayfs leaves folders that even their owner cannot enter.
    for parent, folders, _ in os.walk(scratch):
        for folder in folders:
            path = os.path.join(parent, folder)
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(scratch, ignore_errors=True)
