"""Shows a dashboard in a notebook's output. Only the browser can tell how it reaches the kernel's machine."""

from __future__ import annotations

import importlib
import importlib.resources
import json
import secrets
from pathlib import Path

from gpuflow.launch.dashboard_host import DashboardHost

_current: list[DashboardHost] = []


def show_dashboard(run: Path | None, height: int) -> None:
    """It lasts until the kernel ends, or until the next one is shown. Without a `run`, it follows the latest."""
    close_dashboard()  # each has a server, and a notebook's cells are run many times
    host = DashboardHost(run, 0, in_notebook=True)
    _current.append(host)
    settings = {"id": f"gpuflow-{secrets.token_hex(6)}", "port": host.address.port, "height": height}
    script = (importlib.resources.files(__package__) / "inline.js").read_text(encoding="utf-8")
    call = json.dumps(settings | {"path": f"in/{host.address.token}/"})
    waiting = "The gpuflow dashboard appears here while this notebook's kernel runs."
    output = f'<div id="{settings["id"]}">{waiting}</div><script>({script})({call})</script>'
    display = importlib.import_module("IPython.display").display
    display({"text/html": output, "text/plain": f"gpuflow dashboard: {host.address.url}"}, raw=True)


def close_dashboard() -> None:
    while _current:
        _current.pop().close()
