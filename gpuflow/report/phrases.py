"""Wording that the summary, the full report and the dashboard share."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from gpuflow import units
from gpuflow.advice.narrative import ending
from gpuflow.advice.words import short_location
from gpuflow.results import Cost, Efficiency, Frame, JobTime, Loader, Report, RunInfo

ABSENT = "-"
SOME_PADDING = 0.01
LEAST_TFLOPS = 0.001  # below this rate, arithmetic is a negligible part of the step, and no rate is shown


def locations(frames: Sequence[Frame]) -> str:
    return " and ".join(map(location, sorted(frames, key=lambda frame: (frame.file, frame.line))))


def location(frame: Frame) -> str:
    """Returns file:line, which terminals and editors can open. A file under the working folder gets a relative path."""
    if frame.cell is not None:
        return short_location(frame)
    try:
        return f"{frame.file.removeprefix(os.getcwd() + os.sep)}:{frame.line}"
    except OSError:  # the working folder has been deleted
        return f"{frame.file}:{frame.line}"


def frame_line(frame: Frame) -> str:
    return f"{location(frame)} in {frame.function}" + (f": {frame.source}" if frame.source else "")


def command_line(run: RunInfo) -> str:
    return shlex.join(run.command)


def failure(run: RunInfo) -> str:
    """Says in one sentence how a job ended, for a failed job that left no error message."""
    return f"It was {ending(run)}." if (run.exit_status or 0) < 0 else f"It {ending(run)}."


def is_from_outside(report: Report) -> bool:
    """Only a job that was attached to has ranks without steps."""
    return bool(report.ranks) and not (report.steps or report.training or report.trace)


def device_line(report: Report) -> str:
    used = [device for device in report.devices if device.ranks or (device.time and device.time.computing)]
    if report.gpu_used is False:
        return "no GPU used" + (f", {len(report.ranks)} ranks" if len(report.ranks) > 1 else "")
    if report.trace and report.trace.gpu:
        return f"{len(report.ranks)} x " * (len(report.ranks) > 1) + report.trace.gpu
    if not used:
        return units.plural(len(report.ranks), "GPU") if report.ranks else ""
    listed = {rank for device in used for rank in device.ranks}  # of a large run, the dashboard reads only some
    count = len(used) + sum(rank.rank not in listed and rank.device != "CPU" for rank in report.ranks)
    return f"{count:,} x {used[0].name or 'GPU'}" if count > 1 else used[0].name or "1 GPU"


def money(amount: float) -> str:
    return units.number(amount) if 0 < amount < 0.01 else f"{amount:,.2f}"


def cost_line(cost: Cost) -> str:
    energy = f", using {units.number(cost.energy_kwh)} kWh" if cost.energy_kwh else ""
    held = f"{units.number(cost.gpu_hours)} GPU-hours"
    if cost.lost_gpu_hours is None or cost.lost_gpu_hours_a_day is None:
        return f"The job took {held}{energy}."
    lost = f"{units.number(cost.lost_gpu_hours)} of {held} lost{energy}."
    if cost.lost_money is None or cost.lost_money_a_day is None:
        return f"{lost} A day of the same steps would lose {units.number(cost.lost_gpu_hours_a_day)} GPU-hours."
    return (
        f"{lost} At {money(cost.price or 0)} an hour, that costs {money(cost.lost_money)}, "
        f"and a day of the same steps would lose {money(cost.lost_money_a_day)}."
    )


def flops_rate(tflops: float | None) -> str | None:
    if not tflops or tflops < LEAST_TFLOPS:
        return None
    return f"{tflops:,.1f} TFLOP/s" if tflops >= 1 else f"{units.number(1e3 * tflops)} GFLOP/s"


def key_figures(report: Report) -> dict[str, str]:
    """Returns the figures that the live view and the dashboard show first, keyed by their captions."""
    cost = report.cost
    figures = {
        "a step": report.step_ms and milliseconds(report.step_ms),
        "samples a second": report.samples_per_second and units.quantity(report.samples_per_second),
        "tokens a second": report.tokens_per_second and units.quantity(report.tokens_per_second),
        "MFU": report.efficiency.mfu and units.percent(report.efficiency.mfu),
        "step" if report.steps == 1 else "steps": report.steps and f"{report.steps:,}",
        "GPU-hours lost": cost and cost.lost_gpu_hours and units.number(cost.lost_gpu_hours),
    }
    return {name: value for name, value in figures.items() if isinstance(value, str)}


def efficiency_line(efficiency: Efficiency) -> str | None:
    if not (rate := flops_rate(efficiency.tflops)):
        return None
    line = f"{rate}{f' in {efficiency.precision}' if efficiency.precision else ''}"
    if efficiency.mfu is None:
        return f"{line}."
    real = f", and {efficiency.mfu_on_real_tokens:.0%} on real tokens" if efficiency.mfu_on_real_tokens else ""
    real *= (efficiency.padding_share or 0) >= SOME_PADDING
    return f"{line}, which is {efficiency.mfu:.0%} of this GPU's peak of {efficiency.peak_tflops:g} (MFU){real}."


def library_line(frame: Frame) -> str:
    return frame_line(replace(frame, file=re.sub(r".*[/\\](site|dist)-packages[/\\]", "", frame.file)))


def job_time(job: JobTime) -> str:
    now, then, least, most = map(units.duration, (job.recorded_seconds, job.seconds, *job.seconds_range))
    return f"The whole job would take {then} ({least} to {most}), and not {now}."


def milliseconds(value: float | None) -> str:
    return ABSENT if value is None else units.duration(value / 1e3)


def share(value: float | None) -> str:
    return ABSENT if value is None else units.percent(value)


def size(value: float | None) -> str:
    return ABSENT if value is None else units.size(value)


def core_wait(loader: Loader) -> str | None:
    making = (loader.load_ms or 0.0) + (loader.collate_ms or 0.0)
    if not (loader.core_wait_ms and loader.core_wait_ms > 0.02 * making):
        return None
    return f"Of the time to load and collate a batch, {milliseconds(loader.core_wait_ms)} is a wait for a free core."
