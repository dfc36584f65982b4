"""The dashboard's process under `gpuflow run`. It gets its run, socket and token on standard input."""

from __future__ import annotations

import json
import os
import socket
import sys
from pathlib import Path

from gpuflow.lifeline import when_told


def main() -> None:
    print(os.getpid(), flush=True)  # on Windows, the launcher shares its socket with this process by its id
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    folder, handle, token, home = json.loads(sys.stdin.readline())
    when_told(lambda: os._exit(0))
    if sys.platform == "win32":
        listener = socket.fromshare(bytes.fromhex(handle))
    else:
        listener = socket.socket(fileno=handle)
        os.nice(10)  # the job gets the cores first
    os.chdir(home)  # paths are shown relative to it
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from gpuflow.dashboards.server import serve

    serve(Path(folder), listener, token)


if __name__ == "__main__":
    main()
