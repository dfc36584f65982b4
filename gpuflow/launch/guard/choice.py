"""Chooses the strongest guard that works on this machine."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from gpuflow.errors import GpuflowError
from gpuflow.launch.guard import environment, landlock, self_test
from gpuflow.launch.guard.scratch import prepare_scratch
from gpuflow.launch.guard.wrapper import LANDLOCK, VIEW_IN_MEMORY, VIEW_ON_DISK, wrap

COPY_ON_WRITE, STOP_BEFORE_WRITE = "copy-on-write", "stop-before-write"
KIND_VARIABLE = "GPUFLOW_GUARD_KIND"
_VIEW_REFUSES = "writes to some mounts and to other users' files, and renaming an existing folder"
_STOP_REFUSES = (
    "writes outside the temporary folder and to SQLite files over 1 GiB, may ignore changes of a file's mode, "
    "and shows new folders only to Python"
)


@dataclass(frozen=True)
class Guarded:
    command: list[str]
    env: dict[str, str]
    kind: str
    description: str
    refuses: str  # what may make a script fail that runs well alone


def guard(command: list[str], env: dict[str, str], scratch: Path, allow_programs: bool = False) -> Guarded:
    """How to start `command` from the current folder so that it changes files only under `scratch`.

    Where the kernel cannot confine other programs, it starts them only with `allow_programs`.
    """
    if not command:
        raise GpuflowError("There is no command to run. Give it after `--`.")
    wanted = env.get(KIND_VARIABLE) or os.environ.get(KIND_VARIABLE)
    if wanted and wanted not in (COPY_ON_WRITE, STOP_BEFORE_WRITE):
        raise GpuflowError(f"{KIND_VARIABLE} is {wanted!r}. It must be {COPY_ON_WRITE} or {STOP_BEFORE_WRITE}.")
    backstop = landlock.version() > 0
    scratch = prepare_scratch(scratch, any_program_may_start=backstop or allow_programs)
    env = environment.without_uploads(env, scratch)
    if wanted != STOP_BEFORE_WRITE:
        # The scratch folder cannot hold the changes when it is itself on an overlay or on NFS.
        for mode in (VIEW_ON_DISK, VIEW_IN_MEMORY):
            problem = self_test.view_problem(mode, env, scratch) if sys.platform == "linux" else "it needs Linux"
            if problem is None:
                return Guarded(wrap(mode, command, scratch), env, COPY_ON_WRITE, _describe_view(mode), _VIEW_REFUSES)
        if wanted == COPY_ON_WRITE:
            raise GpuflowError(f"{KIND_VARIABLE} asks for a copy-on-write view, which does not work here: {problem}.")
    env = environment.with_write_guard(env, scratch)
    if backstop:
        command = wrap(LANDLOCK, command, scratch)
    return Guarded(list(command), env, STOP_BEFORE_WRITE, _describe_stop(backstop, allow_programs), _STOP_REFUSES)


def _describe_view(mode: str) -> str:
    place = "RAM" if mode == VIEW_IN_MEMORY else "a temporary folder"
    return (
        f"Trials run in a copy-on-write view of your files: what they save or delete goes to {place} and is dropped. "
        "The guard cannot see changes made through a server (a database, a bucket, ssh, Docker, Slurm) "
        "or to files directly in /dev/shm."
    )


def _describe_stop(backstop: bool, allow_programs: bool) -> str:
    start = "A trial stops just before its Python code first changes a file; new logs go to a temporary folder. "
    if backstop:
        return start + (
            "The kernel refuses other programs' writes, but the guard cannot see changes made through a server "
            "(a database, a bucket, ssh, Docker, Slurm) or by native code in /dev/shm."
        )
    programs = (
        "Other programs run unguarded, as you allowed."
        if allow_programs
        else "It also stops before it starts another program, which the kernel cannot confine on this machine."
    )
    return (
        f"{start}{programs} The guard cannot see writes by the command itself if it is not Python, by native code "
        "that it does not know, or through a server, so back up what you cannot lose."
    )
