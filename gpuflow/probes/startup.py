"""Runs at the start of every Python process of the job, so it does next to nothing until torch is imported."""

from __future__ import annotations

from gpuflow.probes import children
from gpuflow.probes.core.imports import watch_import
from gpuflow.probes.core.launcher import admit_tracer, announce
from gpuflow.record import environment
from gpuflow.record.unpatched import os, time


def start() -> None:
    if scratch := os.environ.get(environment.GUARD):
        from gpuflow.probes.trial.installation import install

        install(scratch)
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
            announce(settings, "imported")
        except Exception as error:
            announce(settings, "notice", text=f"gpuflow could not start recording this job: {error!r}.")

    def begin_keras_session() -> None:
        try:
            from gpuflow.probes.keras import session

            if session.backend():
                session.begin(settings)
        except Exception as error:
            announce(settings, "notice", text=f"gpuflow could not start recording Keras: {error!r}.")

    def watch_options() -> None:
        try:
            from gpuflow.probes.origins import options

            options.watch_argparse()
        except Exception as error:  # as when a file of the job's hides a module of the standard library
            announce(settings, "notice", text=f"gpuflow could not read the script's options: {error!r}.")

    def watch_settings() -> None:
        try:
            from gpuflow.probes.origins import inputs

            inputs.watch_parsers()
        except Exception as error:
            announce(settings, "notice", text=f"gpuflow could not follow the script's settings files: {error!r}.")

    def watch_children() -> None:
        try:
            children.watch_subprocess()
        except Exception as error:
            announce(settings, "notice", text=f"gpuflow could not follow the job's own programs: {error!r}.")

    watch_settings()
    watch_import("subprocess", watch_children)
    watch_import("argparse", watch_options)  # many scripts read their options before they import torch
    watch_import("torch", before=lambda: announce(settings, "torch"), after=begin_session)
    watch_import("keras.src.callbacks.callback_list", begin_keras_session)
