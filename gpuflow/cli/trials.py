"""Commands that rerun the user's script: tune, fit and rehearse."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from gpuflow import units
from gpuflow.cli.arguments import AsJson, Command
from gpuflow.cli.output import say, show
from gpuflow.errors import GpuflowError

if TYPE_CHECKING:
    from gpuflow.trials.runner import Trials

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before rerunning the command.")]
Timeout = Annotated[float, typer.Option(min=1, help="Seconds after which a trial is ended.")]


@contextmanager
def _trials(words: list[str] | None, yes: bool, timeout: float) -> Iterator[tuple[Trials, list[str]]]:
    from gpuflow.launch.command import resolve_command
    from gpuflow.trials.runner import Trials

    command = resolve_command(words or [])
    with Trials(say, timeout) as trials:
        say(f"This reruns your command in short trials. {trials.guard_description(command)}")
        if not yes:
            if not (sys.stdin and sys.stdin.isatty()):
                raise GpuflowError("There is no terminal to ask on. Pass --yes to go ahead.")
            if not typer.confirm("Go ahead?", err=True):
                raise GpuflowError("Nothing was run.", 1)
        yield trials, command


def tune(
    command: Command = None,
    trials: Annotated[int, typer.Option(min=2, help="At most this many, the first as written.")] = 4,
    seconds: Annotated[float, typer.Option(min=0.1, help="Of steps in each trial.")] = 10,
    timeout: Timeout = 600,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Try the most promising loader settings in short trials."""
    from gpuflow.report.answers import tuning_blocks
    from gpuflow.trials.tune import tune as run_tuning

    with _trials(command, yes, timeout) as (series, resolved):
        tuning = run_tuning(series, resolved, trials, seconds)
    show(tuning, tuning_blocks(tuning), as_json)


def fit(
    command: Command = None,
    batch: Annotated[
        int | None, typer.Option(min=1, help="The batch that you want: the first tried, and the effective one.")
    ] = None,
    size: Annotated[int | None, typer.Option(min=1, help="The value of {size} that you use now.")] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Answer for a card with this much, such as 24GiB.")
    ] = None,
    points: Annotated[
        str | None, typer.Option(metavar="32=3GB,64=4GB", help="Use these readings, and run nothing.")
    ] = None,
    predict: Annotated[
        list[str] | None, typer.Option(metavar="N", help="Predict the peak at this batch or size.")
    ] = None,
    timeout: Timeout = 600,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Find the largest batch that fits. The command may hold {batch} and {size}."""
    from gpuflow.report.answers import fit_blocks
    from gpuflow.trials.fit import Search, from_points

    card = units.parse_size(gpu_memory) if gpu_memory else None
    wanted = [_whole_number(value, "--predict") for given in predict or [] for value in given.split(",")]
    if points is not None and command:
        raise GpuflowError("Give either --points or a command.")
    if points is not None:
        result = from_points(_readings(points), card, batch)
    else:
        with _trials(command, yes, timeout) as (series, resolved):
            result = Search(series, resolved, batch, size, card).run()
    result.predictions = {value: round(result.peak_at(value)) for value in wanted}
    show(result, fit_blocks(result), as_json)


def _whole_number(text: str, option: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 1e12:
        raise GpuflowError(f"{option} takes whole numbers above 0, not {text!r}.")
    return int(text)


def _readings(text: str) -> dict[int, int]:
    readings: dict[int, int] = {}
    for pair in filter(str.strip, re.split(r"[,;]", text)):
        batch, equals, used = pair.partition("=")
        if not equals:
            raise GpuflowError(
                f"--points: {pair!r} is not BATCH=SIZE. Write 32=3.0GB,64=4.0GB, with a point for decimals."
            )
        if readings.setdefault(_whole_number(batch, "--points"), size := units.parse_size(used)) != size:
            raise GpuflowError(f"--points gives batch {batch.strip()} twice, with different sizes.")
    return readings


def rehearse(
    command: Command = None,
    batches: Annotated[int, typer.Option(min=1, help="Cut every epoch to this many.")] = 6,
    seconds: Annotated[float, typer.Option(min=0.1, help="Of steps, after which to stop waiting for evaluation.")] = 60,
    timeout: Timeout = 600,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Cut every loader short, to reach evaluation now. Exits with 1 if the job would run out of memory."""
    from gpuflow.report.answers import rehearsal_blocks
    from gpuflow.trials.rehearse import rehearse as run_rehearsal

    with _trials(command, yes, timeout) as (series, resolved):
        rehearsal = run_rehearsal(series, resolved, batches, seconds)
    show(rehearsal, rehearsal_blocks(rehearsal), as_json)
    raise typer.Exit(rehearsal.survives is False)
