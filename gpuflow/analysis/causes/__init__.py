"""Causes of slowness. Each is one function from the evidence to findings, registered by its decorator."""

from __future__ import annotations

from gpuflow.analysis.causes import data, device, host, ranks, transfer
from gpuflow.analysis.causes.registry import CAUSES, WORTHWHILE
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.model import Finding

__all__ = ["data", "device", "find_causes", "host", "ranks", "transfer"]

GENERAL = ("too-few-workers", "cpu-limited")
NEAR_TIE = 1.15


def find_causes(evidence: Evidence) -> list[Finding]:
    """Largest gain first. In a near tie, a specific cause goes before more workers or more cores."""
    found = [finding for cause in CAUSES for finding in cause(evidence)]

    def gain(finding: Finding) -> float:
        # Without a prediction, only half of what could be gained counts.
        return finding.predicted_speedup or (1 + (finding.ceiling or 2 * WORTHWHILE - 1)) / 2

    worthwhile = [
        finding for finding in found if (finding.predicted_speedup or finding.ceiling or WORTHWHILE) >= WORTHWHILE
    ]
    return sorted(worthwhile, key=lambda finding: -gain(finding) / (NEAR_TIE if finding.cause in GENERAL else 1))
