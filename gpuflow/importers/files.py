"""Finds the traces in files, folders and archives, and opens each."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from gpuflow import units
from gpuflow.errors import GpuflowError
from gpuflow.explain.archives import Unpacker
from gpuflow.explain.blocks import decoded
from gpuflow.importers.activities import Activities
from gpuflow.importers.trace_json import NotATraceError

LARGEST_TRACE = 16 * units.GIB  # unpacked
ESTIMATED_AFTER, ESTIMATE_DOUBT = 64 * units.MIB, 2
_ENDINGS = (".json", ".json.gz", ".json.xz", ".json.bz2")


def traces_in(folder: Path) -> list[Path]:
    """In the folder itself or, if it has none, one level down."""
    for pattern in ("*", "*/*"):
        if found := sorted(file for file in folder.glob(pattern) if file.name.lower().endswith(_ENDINGS)):
            return found
    return []


def read_traces(paths: Sequence[Path]) -> Iterator[Activities]:
    """Other files are passed over in a folder or an archive that also holds a trace."""
    for path in paths:
        if not (files := traces_in(path) if path.is_dir() else [path]):
            raise GpuflowError(f"{path} holds no trace: it has no .json or .json.gz file.")
        refusals, found = [], False
        for trace in (trace for file in files for trace in _read(file)):
            if isinstance(trace, NotATraceError):
                refusals.append(trace)
            else:
                found = True
                yield trace
            del trace  # or two would be in memory at once
        if not found:
            raise refusals[0]


def _read(path: Path) -> Iterator[Activities | NotATraceError]:
    unpacker = Unpacker()
    try:
        with open(path, "rb") as file:
            for chunks in unpacker.files(file):
                try:
                    yield Activities(str(path), decoded(_within_the_limit(path, file, chunks)))
                except NotATraceError as error:
                    yield error if not unpacker.problem else NotATraceError(f"{path}: {unpacker.problem}")
    except OSError as error:
        raise GpuflowError(f"Cannot read {path}: {error.strerror}.") from None
    yield NotATraceError(f"{path}: {unpacker.problem or 'It holds no trace.'}")


def _within_the_limit(path: Path, file: IO[bytes], chunks: Iterable[bytes]) -> Iterator[bytes]:
    """An archive does not state its size unpacked, so that is estimated from how its first part unpacks."""
    packed, unpacked = os.fstat(file.fileno()).st_size, 0
    for chunk in chunks:
        unpacked += len(chunk)
        estimate = packed * unpacked / file.tell() / ESTIMATE_DOUBT if packed and unpacked > ESTIMATED_AFTER else 0
        if max(packed, unpacked, estimate) > LARGEST_TRACE:
            raise GpuflowError(
                f"{path} is over {units.size(LARGEST_TRACE)} unpacked, which is the most that gpuflow reads. "
                "Record fewer steps, or without with_stack."
            )
        yield chunk
