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
from gpuflow.probes.trial.write_guard import DIVERTED_FOLDER, PROGRAM_FILE, SETTINGS_FILE, SHARED_MEMORY, STOP_FILE


def prepare_scratch(scratch: Path, any_program_may_start: bool) -> Path:
    """Make the folder ready for a trial, and return its real path."""
    scratch = scratch.resolve()
    if not scratch.is_dir():
        raise GpuflowError(f"The scratch folder {scratch} does not exist.")
    if Path.cwd().is_relative_to(scratch):
        raise GpuflowError(f"The scratch folder {scratch} holds the current folder, which would be left unguarded.")
    settings = {
        "temporary_folders": sorted({os.path.realpath(folder) for folder in (tempfile.gettempdir(), "/tmp")}),
        "already_in_shared_memory": os.listdir(SHARED_MEMORY) if os.path.isdir(SHARED_MEMORY) else [],
        "any_program_may_start": any_program_may_start,
    }
    try:
        for note in (STOP_FILE, PROGRAM_FILE):
            (scratch / note).unlink(missing_ok=True)
        shutil.rmtree(scratch / DIVERTED_FOLDER, ignore_errors=True)
        (scratch / SETTINGS_FILE).write_text(json.dumps(settings), encoding="utf-8")
    except OSError as error:
        raise GpuflowError(f"Cannot write to the scratch folder {scratch}: {error.strerror}.") from error
    return scratch


def stopped_write(scratch: Path) -> str | None:
    """The path that the trial was about to change when the guard stopped it."""
    return _note(scratch / STOP_FILE)


def stopped_program(scratch: Path) -> str | None:
    """The command that the trial was about to start when the guard stopped it."""
    return _note(scratch / PROGRAM_FILE)


def _note(file: Path) -> str | None:
    try:
        return os.fsdecode(file.read_bytes()) or None
    except FileNotFoundError:
        return None


def remove_scratch(scratch: Path) -> None:
    # Overlayfs leaves folders that even their owner cannot enter.
    for parent, folders, _ in os.walk(scratch):
        for folder in folders:
            path = os.path.join(parent, folder)
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(scratch, ignore_errors=True)
