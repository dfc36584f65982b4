"""The `gpuflow` command."""

from __future__ import annotations

import io
import sys

import click

from gpuflow.cli import diagnosing, reading, recording, trials
from gpuflow.cli.output import say
from gpuflow.errors import GpuflowError
from gpuflow.version import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100})
@click.version_option(__version__, message="gpuflow %(version)s")
def app() -> None:
    """Find what your GPU waits for, which line causes it, and what the fix will gain."""


@app.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's completion script. Use: eval "$(gpuflow completion bash)"."""
    from click.shell_completion import shell_complete

    shell_complete(app, {}, "gpuflow", "_GPUFLOW_COMPLETE", f"{shell}_source")


for _module in (recording, reading, trials, diagnosing):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            app.add_command(_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a job's names may not fit the console's encoding
    try:
        app(prog_name="gpuflow", windows_expand_args=False)
    except GpuflowError as error:
        say(str(error))
        sys.exit(error.exit_status)
