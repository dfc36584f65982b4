"""Has the kernel refuse the writes that the guard inside Python cannot see."""

from __future__ import annotations

import json
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from gpuflow.launch.guard import kernel, seccomp
from gpuflow.probes.trial.notes import SETTINGS

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14


def version() -> int:
    """The kernel's Landlock version, or 0 where there is none to use."""
    if sys.platform != "linux" or not seccomp.knows_this_machine():
        return 0
    try:
        found = kernel.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0
    # Version 1 forbids every move between folders, within scratch too, which breaks compile caches.
    return found if found >= 2 else 0


def confine(scratch: str) -> None:
    """From now on, this process and its children can change files only in scratch space."""
    on_files = _WRITE_FILE | (_TRUNCATE if version() >= 3 else 0)
    on_folders = on_files | _REMOVE_AND_MAKE | _MOVE
    ruleset = kernel.call("syscall", _CREATE_RULESET, struct.pack("=Q", on_folders), 8, 0)
    # Scripts reopen their own output as /dev/stdout, which may lead to a file.
    outputs = [path for path in ("/proc/self/fd/1", "/proc/self/fd/2") if os.path.isfile(path)]
    for path in (scratch, "/dev", "/proc", *outputs, *_handed_over(scratch)):
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", on_folders if os.path.isdir(path) else on_files, descriptor)
        kernel.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        os.close(descriptor)
    kernel.forgo_new_privileges()
    kernel.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    seccomp.drop_metadata_changes(refuse_truncate=not on_files & _TRUNCATE)


def _handed_over(scratch: str) -> Iterator[str]:
    """Temporary files named in the environment: that is how launchers give native runtimes their shared state."""
    temporary = json.loads(Path(scratch, SETTINGS).read_bytes())["temporary_folders"]
    for value in os.environ.values():
        folder = os.path.dirname(value)
        if os.path.dirname(folder) not in temporary or Path.cwd().is_relative_to(folder):
            continue
        if os.path.isfile(value):
            yield value
        elif os.access(folder, os.R_OK) and os.path.isdir(folder) and not os.listdir(folder):
            yield folder
