"""What `tune` found. It is stored in the run that `tune` keeps, where the dashboard reads it."""

from __future__ import annotations

from msgspec import Struct

from gpuflow.analysis.diagnosis import SPEEDUPS
from gpuflow.analysis.repeats import LossCheck
from gpuflow.results import Basis, Edit, Efficiency, Frame, Settings, Trace

TUNE_FILE = "tune.json"
SPEEDUP_NAMES = [knob.value for knob in SPEEDUPS]


class Attempt(Struct, kw_only=True):
    settings: Settings
    step_ms: float
    verdict: str
    predicted_speedup: float | None
    measured_speedup: float
    speedup_range: tuple[float, float] | None = None  # the 95% interval
    runs: int = 1
    peak_memory: int | None = None
    compile_seconds: float | None = None
    pays_after_steps: int | None = None
    loss: LossCheck | None = None
    loss_difference: float | None = None


class Rejection(Struct):
    settings: Settings
    reason: str


class Tuning(Struct, kw_only=True):
    trials: list[Attempt]
    settings: Settings
    speedup: float
    paste: str | None
    change_at: Frame | None
    notes: list[str]
    also_change_at: list[Frame] = []
    edits: list[Edit] = []  # `paste` is the first
    gain_basis: Basis | None = None
    speedup_range: tuple[float, float] | None = None
    rejected: list[Rejection] = []
    efficiency: Efficiency | None = None  # with the chosen settings
    trace: Trace | None = None  # likewise
    interrupted: bool = False


def describe(settings: Settings) -> str:
    parts = (name if name in SPEEDUP_NAMES else f"{name}={value}" for name, value in settings.items())
    return ", ".join(parts) or "as written"
