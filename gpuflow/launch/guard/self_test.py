"""Tries the copy-on-write view on throwaway files before any real file depends on it."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gpuflow.launch.guard.wrapper import wrap

_PATIENCE_S = 30
_ORIGINAL = "original"
# What a checkpointing script does, and what gpuflow needs: a new file here, and a real write to scratch.
_SCRIPT = """
import os, shutil, sys
decoys, new_file, receipt = sys.argv[1:]
open(decoys + "/overwritten", "w").close()
shutil.rmtree(decoys + "/folder")
os.mkdir(decoys + "/folder")
assert not os.listdir(decoys + "/folder")
if new_file:
    open(new_file, "x").close()
with open(receipt, "w") as file:
    file.write(str(os.getuid()))
"""


def view_problem(mode: str, env: dict[str, str], scratch: Path) -> str | None:
    """Why the view cannot be used, or None if it works."""
    try:
        with tempfile.TemporaryDirectory(prefix="gpuflow-decoys-") as decoys:
            return _try_on(Path(decoys), mode, env, scratch)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"its test did not finish ({type(error).__name__})"


def _try_on(decoys: Path, mode: str, env: dict[str, str], scratch: Path) -> str | None:
    (decoys / "folder").mkdir()
    files = [decoys / "overwritten", decoys / "folder" / "deleted"]
    for file in files:
        file.write_text(_ORIGINAL)
    new_file, receipt = Path.cwd() / f".{decoys.name}", scratch / decoys.name
    arguments = [str(decoys), str(new_file) if os.access(".", os.W_OK) else "", str(receipt)]
    result = subprocess.run(
        wrap(mode, [sys.executable, "-I", "-S", "-c", _SCRIPT, *arguments], scratch),
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_PATIENCE_S,
    )
    if new_file.exists():
        new_file.unlink()
        return "a new file reached the real folder"
    if not all(file.exists() and file.read_text() == _ORIGINAL for file in files):
        return "a change reached a real file"
    if result.returncode:
        return result.stderr.strip().rpartition("\n")[2].removeprefix("gpuflow: ") or "its test failed"
    if not receipt.exists() or receipt.read_text() != str(os.getuid()):
        return "the job cannot write to the scratch folder as its own user"
    receipt.unlink()
    return None
