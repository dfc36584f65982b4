"""Keeps the user's files unchanged while a trial reruns their script."""

from gpuflow.launch.guard.choice import COPY_ON_WRITE, STOP_BEFORE_WRITE, Guarded, guard
from gpuflow.launch.guard.scratch import remove_scratch, stopped_program, stopped_write

__all__ = [
    "COPY_ON_WRITE",
    "STOP_BEFORE_WRITE",
    "Guarded",
    "guard",
    "remove_scratch",
    "stopped_program",
    "stopped_write",
]
