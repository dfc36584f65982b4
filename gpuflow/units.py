"""Quantities and names as people read and type them."""

from __future__ import annotations

import math
import re

from gpuflow.errors import GpuflowError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
UNKNOWN = "unknown"
_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([KMGT])(?:i?B)?|B)\s*", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Names come from the job, and must not steer a terminal."""
    return _CONTROL.sub(" ", text)


def size(count: float | None) -> str:
    if count is None:
        return UNKNOWN
    for unit, scale in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(count) >= scale:
            return f"{_three_digits(count / scale)} {unit}"
    return f"{count:.0f} B"


def parse_size(text: str) -> int:
    """Bytes in `24GiB` or `3.0 GB`. Both are binary, as on a GPU's box and in nvidia-smi."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise GpuflowError(f"{text!r} is not a size. Give a number and a unit, such as 24GiB or 512MB.")
    return int(float(match[1]) * (1 << 10 * " KMGT".index((match[2] or " ").upper())))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    for unit, scale, start in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1), ("ms", 1e-3, 1e-4)):
        if abs(seconds) >= start:
            return f"{_three_digits(seconds / scale)} {unit}"
    return f"{seconds * 1e6:.0f} µs" if seconds else "0 ms"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.0%}"


def ratio(speedup: float | None, decimals: int = 2) -> str:
    return UNKNOWN if speedup is None else f"{speedup:.{decimals}f}x" if speedup < 10 else f"{speedup:.0f}x"


def quantity(count: float) -> str:
    """A large count in short form, such as 109M."""
    for unit, scale in (("B", 1e9), ("M", 1e6), ("k", 1e4)):
        if count >= scale:
            return f"{_three_digits(count / (1e3 if unit == 'k' else scale))}{unit}"
    return f"{count:,.0f}"


def number(value: float) -> str:
    """With about three digits that count, and never an exponent."""
    decimals = min(9, max(0, 2 - math.floor(math.log10(abs(value))))) if value and math.isfinite(value) else 0
    return f"{value:,.{decimals}f}".rstrip("0").rstrip(".") if decimals else f"{value:,.0f}"


def plural(count: float, noun: str, many: str | None = None) -> str:
    return f"{count:,.10g} {noun if count == 1 else many or noun + 's'}"


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:.1f}" if abs(value) >= 9.995 else f"{value:.2f}"


def between(start: float, end: float) -> str:
    """Seconds since a run started, with enough digits to tell the two apart."""
    digits = min(6, max(0, 1 - math.floor(math.log10(max(end - start, 1e-6)))))
    return f"from {start:,.{digits}f} s to {end:,.{digits}f} s"
