"""Runs at the start of every Python process of the job, so it does next to nothing until torch is imported."""

from __future__ import annotations

import os
import sys
import time

from gpuflow.probes.imports import watch_import
from gpuflow.record import environment, schema

_PR_SET_PTRACER = 0x59616D61


def start() -> None:
    if os.environ.get(environment.GUARD):
        from gpuflow.probes import write_guard

        write_guard.install()
    if environment.RUN not in os.environ:
        return
    started = time.perf_counter()
    settings = {name: value for name, value in os.environ.items() if name.startswith("GPUFLOW_")}
    announce(settings, "python")
    admit_tracer(int(settings.get(environment.LAUNCHER, 0)))

    def begin_session() -> None:
        try:
            from gpuflow.probes import session

            session.begin(settings, import_seconds=time.perf_counter() - started)
        except Exception as error:
            announce(settings, "notice", text=f"The probes could not start: {error!r}.")

    watch_import("torch", before=lambda: announce(settings, "torch"), after=begin_session)


def node_folder(settings: dict[str, str]) -> str:
    return os.path.join(settings[environment.RUN], schema.NODES, settings.get(environment.NODE, ""))


def announce(settings: dict[str, str], kind: str, /, **fields: object) -> None:
    """Tell the launcher, unless it is on another node (srun, ssh), where our process id means nothing."""
    from gpuflow.record import inbox

    host = os.uname().nodename if hasattr(os, "uname") else ""
    if settings.get(environment.HOST, "") == host:
        inbox.post(node_folder(settings), kind, **fields)


def admit_tracer(launcher: int) -> None:
    """Under Yama's default, only an ancestor may read a process. py-spy is the launcher's child, so name it."""
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", encoding="ascii") as file:
            restricted = file.read().strip() == "1"
        if restricted and launcher and sys.platform == "linux":
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(launcher), 0, 0, 0)
    except (OSError, ImportError):
        return  # no Yama, or py-spy will be refused and the in-process sampler takes over
