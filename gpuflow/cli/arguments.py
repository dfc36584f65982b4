"""Arguments that several commands take."""

from __future__ import annotations

from typing import Annotated

import typer

from gpuflow.errors import GpuflowError

RunName = Annotated[
    str | None, typer.Argument(metavar="[RUN]", help="A run's folder or name. Default: the latest.", show_default=False)
]
Command = Annotated[
    list[str] | None, typer.Argument(metavar="[--] COMMAND...", help="A script, or any command.", show_default=False)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
NoDashboard = Annotated[bool, typer.Option("--no-dashboard", help="Do not serve the dashboard.")]
Port = Annotated[
    int, typer.Option(min=0, max=65535, help="The dashboard's port. Default: a free one.", show_default=False)
]
# Whatever follows the first word that is no option belongs to the user's command.
TAKES_COMMAND = {"allow_interspersed_args": False}

_LEAST = {"num_workers": 0, "prefetch_factor": 1, "batch_size": 1}
_SWITCHES = ("pin_memory", "persistent_workers", "in_order")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def parse_settings(assignments: list[str]) -> dict[str, int | bool]:
    settings: dict[str, int | bool] = {}
    for assignment in (part for given in assignments for part in given.split(",")):
        name, _, value = (piece.strip() for piece in assignment.partition("="))
        name = name.replace("-", "_")
        if name in _SWITCHES and value.lower() in _TRUTH:
            settings[name] = _TRUTH[value.lower()]
        elif name in _LEAST and value.isdecimal() and int(value) >= _LEAST[name]:
            settings[name] = int(value)
        elif name in _SWITCHES or name in _LEAST:
            wanted = "true or false" if name in _SWITCHES else f"a whole number from {_LEAST[name]}"
            raise GpuflowError(f"--set {assignment}: {name} takes {wanted}.")
        else:
            raise GpuflowError(f"--set {assignment}: the settings are {', '.join([*_LEAST, *_SWITCHES])}.")
    return settings
