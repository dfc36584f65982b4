"""The list of causes, and what their findings share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.lines import Culprit
from gpuflow.analysis.model import Finding, Settings

WORTHWHILE = 1.05
NOTICEABLE = 1 - 1 / WORTHWHILE  # the share of time whose removal is worthwhile

Cause = Callable[[Evidence], Iterator[Finding]]
CAUSES: list[Cause] = []


def cause(function: Cause) -> Cause:
    CAUSES.append(function)
    return function


def gain_fields(evidence: Evidence, kind: int, removed: float, doubt: float = 0.15, **changes: Any) -> dict[str, Any]:
    """For a finding that removes this share of the run's time from one class. `doubt` is relative to that share."""
    speedup, ceiling = evidence.speedup(removed), evidence.ceiling(kind)
    return {
        "predicted_speedup": speedup,
        "speedup_range": (
            evidence.speedup(removed * (1 - doubt)),
            max(speedup, min(ceiling, evidence.speedup(removed * (1 + doubt)))),
        ),
        "ceiling": max(speedup, ceiling),
        "next_bottleneck": evidence.next_bottleneck(kind, speedup),
        "rank": evidence.rank,
        **changes,
    }


def line_fields(culprit: Culprit | None) -> dict[str, Any]:
    if culprit is None:
        return {}
    return {"stack": culprit.stack, "library_call": culprit.library_call, "change_at": next(iter(culprit.stack), None)}


def loader_line(settings: Settings) -> str:
    return f"DataLoader(..., {', '.join(f'{name}={value}' for name, value in settings.items())})"
