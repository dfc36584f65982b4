"""Puts the guard that runs inside a trial's processes together."""

from __future__ import annotations

import sys

from gpuflow.probes.trial import native_writers
from gpuflow.probes.trial.diversion import Diversion
from gpuflow.probes.trial.write_guard import Guard


def install(scratch: str) -> None:
    guard = Guard(scratch)
    sys.addaudithook(guard.audit)
    (diversion := Diversion(guard)).install()
    native_writers.install(guard, diversion)
