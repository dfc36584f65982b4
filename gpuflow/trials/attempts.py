"""Runs a command under one setting after another, within a budget of time, and keeps what each run showed."""

from __future__ import annotations

import textwrap
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuflow import units
from gpuflow.advice.advise import AdvisedRun
from gpuflow.analysis.diagnosis import SPEEDUPS
from gpuflow.analysis.repeats import LossCheck, Losses, typical
from gpuflow.analysis.thresholds import FEWEST_STEPS
from gpuflow.analysis.tuning import SPEEDUP_NAMES, describe
from gpuflow.analysis.whatif import sustained_step_seconds
from gpuflow.errors import GpuflowError
from gpuflow.record import events
from gpuflow.record.masking import mask_text
from gpuflow.results import Frame, Settings
from gpuflow.trials.runner import Trials

TRIAL_STEPS, SETTLING_STEPS = 20, 3
BAR, LONGEST_CAUSE = 20, 200


def of_loaders(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if name not in SPEEDUP_NAMES}


class Options(NamedTuple):
    most: int  # settings of the loader, with the script's own
    seconds: float
    numerics: bool
    budget: float
    rounds: int


@dataclass(eq=False)
class Tried:
    """One setting. Times are the seconds of a step, in each of its runs."""

    settings: Settings
    run: AdvisedRun | None = None  # the first
    times: list[float] = field(default_factory=list)
    confirming: list[float] = field(default_factory=list)  # those made after it was chosen, so free of that luck
    losses: list[Losses] = field(default_factory=list)
    loss_check: LossCheck | None = None
    loss_difference: float | None = None
    rejected: str | None = None
    cost: float = 0.0  # of its last run, in seconds

    @property
    def seconds(self) -> float:
        return typical(self.confirming or self.times)


class Attempts:
    def __init__(self, trials: Trials, command: Sequence[str], options: Options) -> None:
        self._trials, self._command, self._options = trials, command, options
        self._started, self._runs = time.monotonic(), 0
        self.all: list[Tried] = []
        self.sites: list[Frame] = []  # of the loaders that the settings are for

    @property
    def time_left(self) -> float:
        return self._started + self._options.budget - time.monotonic()

    @property
    def usable(self) -> list[Tried]:
        return [one for one in self.all if one.times and not one.rejected]

    def has_tried(self, settings: Settings) -> bool:
        return any(one.settings == settings for one in self.all)

    def start(self, settings: Settings) -> Tried:
        self.all.append(tried := Tried(settings))
        self.repeat(tried)
        return tried

    def repeat(self, tried: Tried, confirming: bool = False) -> None:
        """A failure rejects this setting. As written, it is the command's own, and ends the search."""
        settings, started = tried.settings, time.monotonic()
        self._announce(describe(settings) + ", again" * bool(tried.times))
        # Enough to empty the queue that fills during warm-up, and see a few waves of batches after it.
        steps = TRIAL_STEPS + int(settings.get("num_workers", 0)) * (int(settings.get("prefetch_factor", 2)) + 2)
        stacks = "off" if settings or tried.times else "py-spy"
        try:
            run = self._run(
                settings, {"steps": steps, "seconds": self._options.seconds, "timed_from": SETTLING_STEPS}, stacks
            )
        except GpuflowError as error:
            if not settings and not tried.times:
                raise
            tried.rejected = f"It failed: {error.cause if isinstance(error, _TrialError) else error}"
            self._trials.say(f"  {tried.rejected}")
            return
        measured, seconds = run.evidence.track.source.last(events.Measured), sustained_step_seconds(run.evidence)
        tried.run, tried.cost = tried.run or run, time.monotonic() - started
        tried.times.append(seconds)
        tried.confirming += [seconds] * confirming
        tried.losses.append(measured.losses if measured else [])
        self._trials.say(f"  {units.duration(seconds)} a step, {run.report.verdict}")

    def look_closely(self, settings: Settings, steps: int) -> AdvisedRun:
        self._announce(f"{describe(settings)}, under torch.profiler")
        return self._run(settings, {"steps": steps, "closer_look": True}, "off")

    def _run(self, settings: Settings, plan: dict[str, Any], stacks: str) -> AdvisedRun:
        loaders = of_loaders(settings)
        overrides = {**loaders, "sites": [[site.file, site.line] for site in self.sites]} if loaders else {}
        if self._options.numerics:
            plan["speedups"] = [name for name in settings if name not in loaders]
        # One setting, such as a compile that never ends, must not take the time of all the others.
        limit = max(self.time_left / 2, 3 * self.all[0].cost) if settings else None
        outcome = self._trials.run(self._command, plan, overrides, stacks, timeout=limit)
        try:
            outcome.require_steps(FEWEST_STEPS + 2)
        except GpuflowError as error:
            cause = outcome.analysis.report.run.error or str(error).splitlines()[-1]
            raise _TrialError(
                error, "it ran out of time. Raise --budget or --timeout." if outcome.timed_out else cause
            ) from None
        return outcome.analysis

    def _announce(self, text: str) -> None:
        """With a bar, by the time or by the usual number of trials, whichever is further on."""
        options, used = self._options, time.monotonic() - self._started
        expected = options.most + 2 * options.rounds + len(SPEEDUPS) * options.numerics
        filled = min(BAR - 1, round(BAR * max(used / options.budget, self._runs / expected)))
        self._runs += 1
        self._trials.say(f"[{'#' * filled}{'-' * (BAR - filled)}] Trial {self._runs}, after {used:.0f} s: {text}")


class _TrialError(GpuflowError):
    def __init__(self, error: GpuflowError, cause: str) -> None:
        super().__init__(str(error), error.exit_status)
        self.cause = textwrap.shorten(mask_text(cause), LONGEST_CAUSE, placeholder="...")
