"""Notes from the job's processes to the launcher on their node: one small file each, so nothing is locked."""

from __future__ import annotations

import contextlib
from typing import Any

from gpuflow.record.schema import INBOX
from gpuflow.record.unpatched import json, open, os, time


def post(node_folder: str, kind: str, /, **fields: Any) -> None:
    path = os.path.join(node_folder, INBOX, f"{time.perf_counter_ns():020}-{os.getpid()}")
    with contextlib.suppress(OSError):
        with open(path, "w", encoding="ascii") as file:
            json.dump({"note": kind, "pid": os.getpid(), **fields}, file)
        os.rename(path, path + ".json")


def collect(node_folder: str) -> list[dict[str, Any]]:
    inbox, notes = os.path.join(node_folder, INBOX), []
    with contextlib.suppress(OSError):
        for name in sorted(name for name in os.listdir(inbox) if name.endswith(".json")):
            with contextlib.suppress(ValueError), open(os.path.join(inbox, name), encoding="ascii") as file:
                notes.append(json.load(file))
            os.unlink(os.path.join(inbox, name))
    return notes
