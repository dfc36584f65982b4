"""The `gpuflow` command."""

from __future__ import annotations

import io
import os
import sys
from typing import Annotated

import typer

from gpuflow import __version__
from gpuflow.cli import diagnosing, reading, recording, trials
from gpuflow.cli.arguments import TAKES_COMMAND
from gpuflow.cli.output import say
from gpuflow.errors import GpuflowError

# Plain help: rendering it with rich would double the time that it takes.
app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpuflow {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find what your GPU waits for, which line causes it, and what the fix will gain."""


app.command(context_settings=TAKES_COMMAND)(recording.run)
for _reader in (reading.report, reading.dashboard, reading.whatif, reading.compare):
    app.command()(_reader)
for _trial in (trials.tune, trials.fit, trials.rehearse):
    app.command(context_settings=TAKES_COMMAND)(_trial)
for _other in (diagnosing.explain, recording.attach, reading.export, reading.merge, diagnosing.doctor, recording.demo):
    app.command()(_other)
app.command("list")(reading.list_runs)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a job's names may not fit the console's encoding
    try:
        app(prog_name="gpuflow")
    except GpuflowError as error:
        say(str(error))
        sys.exit(error.exit_status)
    except BrokenPipeError:  # as in `gpuflow report | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
