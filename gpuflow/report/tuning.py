"""The result of tune, as a document."""

from __future__ import annotations

from collections.abc import Iterator

from gpuflow import units
from gpuflow.analysis.tuning import Attempt, Tuning, describe
from gpuflow.report.document import Block, Heading, Items, Table
from gpuflow.report.finding import edit_rows
from gpuflow.report.full import row_blocks
from gpuflow.report.kernels import kernel_blocks
from gpuflow.report.phrases import ABSENT, efficiency_line, milliseconds, size


def tuning_blocks(tuning: Tuning) -> Iterator[Block]:
    header = ["settings", "step", "predicted", "measured", "runs", "memory", "loss"]
    columns = [column for column in zip(header, *map(_row, tuning.trials)) if set(column[1:]) != {ABSENT}]
    kept, *rows = zip(*columns)
    yield Table(kept, rows)
    yield Items([_compiling(trial) for trial in tuning.trials if trial.compile_seconds is not None])
    if tuning.paste:
        yield Heading(f"For {_gain(tuning.speedup, tuning.speedup_range)} the speed, as measured in trials:", 3)
        yield from row_blocks(edit_rows(tuning.edits))
    else:
        yield Heading("Keep the settings as they are: none was faster by more than the noise.", 3)
    rate = tuning.efficiency and efficiency_line(tuning.efficiency)
    yield Items([*[f"The model then computes {rate}"] * bool(rate), *tuning.notes])
    if tuning.trace:
        yield from kernel_blocks(tuning.trace)


def _row(trial: Attempt) -> list[str]:
    return [
        describe(trial.settings),
        milliseconds(trial.step_ms),
        units.ratio(trial.predicted_speedup) if trial.predicted_speedup else ABSENT,
        _gain(trial.measured_speedup, trial.speedup_range),
        str(trial.runs),
        size(trial.peak_memory),
        trial.loss or ABSENT,
    ]


def _gain(speedup: float, spread: tuple[float, float] | None) -> str:
    return units.ratio(speedup) + (f" ({spread[0]:.2f} to {spread[1]:.2f})" if spread else "")


def _compiling(trial: Attempt) -> str:
    pays = "it never pays" if trial.pays_after_steps is None else f"it pays after {trial.pays_after_steps:,} steps"
    return f"Compiling took {units.duration(trial.compile_seconds)}, which is not in the time of a step, and {pays}."
