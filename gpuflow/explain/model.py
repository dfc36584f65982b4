"""What goes into an explanation and what comes out. Sizes are bytes, and None where the error does not say."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

# "suspect" is fatal but may not be about memory; a "wrapper" only passes on another error.
Severity = Literal["wrapper", "warning", "suspect", "fatal"]


class ProcessMemory(Struct, frozen=True):
    pid: int
    bytes: int


class Numbers(Struct, kw_only=True):
    """The state of a device when an allocation failed."""

    requested: int | None = None
    total: int | None = None
    free: int | None = None
    allocated: int | None = None
    reserved: int | None = None  # includes allocated
    allowed: int | None = None
    own_process: int | None = None
    other_processes: list[ProcessMemory] = field(default_factory=list)  # never includes the failing process


class Diagnosis(Struct):
    cause: str
    reason: str
    fixes: list[str]


class LoggedError(Struct, kw_only=True):
    """One distinct error in a log. Its line is that of its first appearance, and its numbers those of its last."""

    title: str
    severity: Severity
    cause: str
    line: int
    rank: int | None
    count: int
    numbers: Numbers


class Explanation(Numbers, kw_only=True):
    """The error that matters most in a log, and a list of them all."""

    cause: str
    title: str
    severity: Severity
    line: int
    rank: int | None
    summary: str
    fixes: list[str]
    errors: list[LoggedError]
    errors_not_listed: int
    read_problem: str | None = None  # why a part of an archive could not be read
