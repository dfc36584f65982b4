"""Commands that need no run: explain, doctor and help."""

from __future__ import annotations

import sys

import click

from gpuflow.cli import arguments
from gpuflow.cli.output import emit, say
from gpuflow.errors import GpuflowError


@click.command()
@click.argument("file", default="-", type=click.Path(allow_dash=True, readable=False))
@arguments.as_json
def explain(file: str, as_json: bool) -> None:
    """Explain an out-of-memory error, from a log or standard input. Needs neither torch nor a GPU."""
    import msgspec

    from gpuflow.explain import explain_stream, render

    if file == "-":
        if sys.stdin is None:
            raise GpuflowError("Standard input is closed. Name a file.")
        if sys.stdin.isatty():
            say("Paste the error, then press Ctrl-D (on Windows, Ctrl-Z and Enter).")
        explanation = explain_stream(sys.stdin.buffer)
    else:
        try:
            with open(file, "rb") as log:
                explanation = explain_stream(log)
        except OSError as error:
            raise GpuflowError(
                f"Cannot read {file[:200]}: {error.strerror}. To explain pasted text, pipe it in."
            ) from None
    emit(msgspec.json.format(msgspec.json.encode(explanation)).decode() if as_json else render(explanation))


@click.command()
@arguments.as_json
def doctor(as_json: bool) -> None:
    """Check that this machine's driver, torch, cores and shared memory suit training and gpuflow."""
    import json

    from gpuflow.launch.doctor import run_checks
    from gpuflow.report.document import wrap

    checks = run_checks()
    if as_json:
        emit(json.dumps([check._asdict() for check in checks], indent=2))
        return
    for check in checks:
        found = wrap(check.found, f"{'warn' if check.fix else 'ok':<5}{check.name:<9} ")
        emit("\n".join([*found, *wrap(check.fix or "", " " * 15)]))


@click.command("help")
@click.argument("name", required=False)
@click.pass_context
def help_on(context: click.Context, name: str | None) -> None:
    """Explain a cause or a recipe that a report names, such as too-few-workers."""
    from gpuflow.report.document import as_text
    from gpuflow.report.entries import entry_blocks

    program = context.find_root()
    assert isinstance(program.command, click.Group)
    if command := program.command.commands.get(name or ""):
        emit(command.get_help(click.Context(command, program, name)))
    else:
        emit(as_text(entry_blocks(name)))
