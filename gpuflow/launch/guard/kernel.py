"""Linux calls that Python's `os` lacks. The C library is loaded on first use, so this imports anywhere."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from pathlib import Path

NEW_MOUNT_NAMESPACE, NEW_USER_NAMESPACE = 0x20000, 0x10000000
READ_ONLY, REMOUNT, BIND, RECURSIVE, PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
DETACH = 2
_NO_NEW_PRIVILEGES = 38


def call(function: str, *arguments: int | str | bytes | None) -> int:
    converted = [
        os.fsencode(value) if isinstance(value, str) else ctypes.c_long(value) if isinstance(value, int) else value
        for value in arguments
    ]
    result: int = getattr(_libc(), function)(*converted)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def forgo_new_privileges() -> None:
    """An ordinary user must, before confining a process."""
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def mount(source: str | None, target: str, flags: int = 0, kind: str | None = None, options: str | None = None) -> None:
    try:
        call("mount", source, target, kind, flags, options)
    except OSError as error:
        raise OSError(error.errno, error.strerror, source or target) from None


def mount_table() -> dict[str, str]:
    """The type of file system at each mount point."""
    rows = [line.split(b" ") for line in Path("/proc/self/mounts").read_bytes().splitlines()]
    return {_unescape(row[1]): row[2].decode() for row in rows}


def _unescape(path: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), path))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
