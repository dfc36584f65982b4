"""Explains a whole log: groups its errors, and picks the one that matters most."""

from __future__ import annotations

from collections.abc import Iterable
from typing import IO

from msgspec.structs import asdict, replace

from gpuflow.errors import GpuflowError
from gpuflow.explain.archives import Unpacker
from gpuflow.explain.blocks import BLOCK_SIZE, blocks, decoded
from gpuflow.explain.model import Explanation, LoggedError
from gpuflow.explain.search import Sighting, sightings

MOST_LISTED = 20
_SEVERITIES = ("wrapper", "warning", "suspect", "fatal")


def explain_stream(binary_file: IO[bytes]) -> Explanation:
    """Explain the log in an open binary file, which may be compressed, in constant memory."""
    unpacker = Unpacker()
    try:
        explanation = _explain(piece for file in unpacker.files(binary_file) for piece in decoded(file.chunks))
    except (OSError, UnicodeError) as error:
        raise GpuflowError(f"Cannot read the log: {error}") from error
    except GpuflowError:
        if unpacker.problem:
            raise GpuflowError(f"{unpacker.problem} Found no out-of-memory error in what could be read.") from None
        raise
    if unpacker.problem:
        explanation.read_problem = unpacker.problem
    return explanation


def explain_text(text: str) -> Explanation:
    """Explain a pasted error or log."""
    return _explain(text[start : start + BLOCK_SIZE] for start in range(0, len(text), BLOCK_SIZE))


def _explain(pieces: Iterable[str]) -> Explanation:
    main: Sighting | None = None
    listed: dict[object, LoggedError] = {}
    not_listed = 0
    for sighting in sightings(blocks(pieces)):
        error = sighting.error
        # Among equals the last wins: the job got past the earlier ones.
        if main is None or _weight(error) >= _weight(main.error):
            main = sighting
        key = (error.title, error.severity, error.cause, error.rank, error.numbers.requested)
        if earlier := listed.get(key):
            error = replace(error, line=earlier.line, count=earlier.count + error.count)
        listed[key] = error
        if len(listed) > MOST_LISTED:
            least = min(listed, key=lambda key: _weight(listed[key]))
            not_listed += listed.pop(least).count
    if main is None:
        raise GpuflowError(
            "Found no out-of-memory error in this text. Give the whole error, or the whole log with its stderr. "
            'A job that ends with only "Killed" or status 137 has usually run out of host RAM.',
            exit_status=1,
        )
    error, diagnosis = main
    caveat = " This is a warning, so the job may have gone on." if error.severity == "warning" else ""
    return Explanation(
        **asdict(error.numbers),
        cause=diagnosis.cause,
        title=error.title,
        severity=error.severity,
        line=error.line,
        rank=error.rank,
        summary=diagnosis.reason + caveat,
        fixes=diagnosis.fixes,
        errors=sorted(listed.values(), key=lambda error: error.line),
        errors_not_listed=not_listed,
    )


def _weight(error: LoggedError) -> tuple[int, bool, bool, bool]:
    numbers = error.numbers
    return (
        _SEVERITIES.index(error.severity),
        numbers.allocated is not None,
        numbers.requested is not None,
        error.cause != "unknown",
    )
