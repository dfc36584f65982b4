"""Lets a helper process learn that another has ended, or that its parent wants it to."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

import psutil


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OverflowError):
        return False


def when_told(action: Callable[[], object]) -> None:
    """Calls it once standard input gives another byte, or closes."""
    # On Windows, loading a library such as NumPy's hangs while a thread is reading standard input itself.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        os.read(pipe, 1)
        action()

    threading.Thread(target=listen, daemon=True).start()
