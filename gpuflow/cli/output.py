"""Where the commands' text goes."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuflow.errors import GpuflowError
from gpuflow.units import printable

if TYPE_CHECKING:
    from gpuflow.report.document import Block
    from gpuflow.results import Report


def say(text: str) -> None:
    """To stderr, since stdout is the job's. A closed stderr must not change the job's fate."""
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr:
            print("gpuflow:", "\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def show_summary(report: Report) -> None:
    from gpuflow.report.summary import summary_lines

    if not sys.stderr:
        return
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
            from rich.console import Console
            from rich.text import Text

            console = Console(stderr=True, soft_wrap=True)
            lines = summary_lines(report, "█" if console.encoding.startswith("utf") else "#")
            console.print(Text("\n").join([Text(), *(Text(line, style) for line, style in lines)]))
        else:
            print("", *(line for line, _ in summary_lines(report)), sep="\n", file=sys.stderr, flush=True)


def show(result: Any, blocks: Iterable[Block], as_json: bool) -> None:
    from gpuflow.report.document import as_text
    from gpuflow.report.view import json_text

    emit(json_text(result) if as_json else as_text(list(blocks)))


def emit(text: str, end: str = "\n") -> None:
    try:
        print(text, end=end, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
        if isinstance(error, BrokenPipeError):  # as in `gpuflow report | head`
            sys.exit(1)
        raise GpuflowError(f"Cannot write the output: {error.strerror}.") from None


def write_private(path: Path, text: str) -> None:
    """A report holds source lines and a command line, as its run does."""
    try:
        with open(
            os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8", newline=""
        ) as file:
            file.write(text)
    except OSError as error:
        raise GpuflowError(f"Cannot write {path}: {error.strerror}.") from None
    say(f"Wrote {path}")
