"""The programs that a trial may start where the kernel cannot confine them. Any other might change a file."""

from __future__ import annotations

import os
import re
import subprocess
from typing import Any

# For each audit event, the position of its command.
EVENTS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1, "os.spawn": 2}

_PLAIN_WORDS = r"(?: [\w ./:=,%+-]*)?"  # nothing that a shell would act on
_ONLY_ASKS = re.compile(
    r"(?:[\w./\\:-]*[/\\])?(?:nvidia-smi|rocm-smi|uname|ver|lscpu|nproc|ldconfig -p|file -b|sysctl -n"
    r"|git (?:version|--version|rev-parse|describe|config --get)|(?:nvcc|gcc|g\+\+|cc|c\+\+) --version)"
    rf"(?:\.exe)?{_PLAIN_WORDS}"
)
# It gets this guard too, unless its options or its environment hide it.
_PYTHON = re.compile(r"(?:python|pypy)[\d.]*[tw]?(?:\.exe)?", re.IGNORECASE)
_HIDES_THE_GUARD = re.compile(r"-[a-zA-Z]*[IES][a-zA-Z]*")
_IN_A_SHELL = re.compile(r'/bin/sh -c "?(.*?)"?|\S*cmd\.exe /c "(.*)"', re.IGNORECASE | re.DOTALL)


def line_of(command: Any) -> str:
    """Without the shell that `shell=True` puts in front."""
    is_one = isinstance(command, str | bytes | os.PathLike)
    line = os.fsdecode(command) if is_one else subprocess.list2cmdline(command)
    return (inner[1] or inner[2] or "") if (inner := _IN_A_SHELL.fullmatch(line)) else line


def is_harmless(event: str, arguments: tuple[Any, ...], variable: str) -> bool:
    """`variable` is the one that turns the guard on in another Python."""
    command = arguments[EVENTS[event]]
    if _ONLY_ASKS.fullmatch(line_of(command)):
        return True
    if event == "os.system" or not command:
        return False
    # On Windows the words have been joined by now.
    words = re.findall(r'"[^"]*"|\S+', command) if isinstance(command, str) else list(map(os.fsdecode, command))
    environment = os.environ if arguments[-1] is None else arguments[-1]
    is_guarded = variable in environment and "bootstrap" in environment.get("PYTHONPATH", "")
    is_python = _PYTHON.fullmatch(os.path.basename(words[0].strip('"')))
    return bool(is_python and is_guarded and not any(map(_HIDES_THE_GUARD.fullmatch, words[1:])))
