"""Causes of slowness. Each is one function from the evidence to diagnoses, registered by its decorator."""

from __future__ import annotations

from typing import Any

from gpuflow.analysis.causes import (
    compiling,
    costly_stages,
    data,
    generation,
    gpus,
    host,
    outside,
    ranks,
    sources,
    traced,
    transfer,
)
from gpuflow.analysis.causes.registry import CAUSES, OUTSIDE_CAUSES, TRACE_CAUSES
from gpuflow.analysis.diagnosis import Diagnosis, one_for_each_cause
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.facts.idioms import MANY_OPERATIONS
from gpuflow.analysis.rows.verdict import classify
from gpuflow.analysis.thresholds import HEALTHY_STALL, NEAR_TIE, WORTHWHILE
from gpuflow.results import COMPUTE, DATA, HOST

__all__ = [
    "compiling",
    "costly_stages",
    "data",
    "find_causes",
    "generation",
    "gpus",
    "host",
    "outside",
    "ranks",
    "sources",
    "traced",
    "transfer",
]

GENERAL = ("too-few-workers", "cpu-limited")


def find_causes(evidence: Evidence) -> list[Diagnosis[Any]]:
    """Returns diagnoses by falling gain, with those that explain the verdict's stall first."""
    verdict = int(classify(evidence.totals[:, None])[0])

    def order(diagnosis: Diagnosis[Any]) -> tuple[bool, float]:
        aside = verdict not in diagnosis.classes and (verdict != COMPUTE or not diagnosis.classes)
        return aside, -diagnosis.gain.worth / (NEAR_TIE if diagnosis.cause in GENERAL else 1)

    causes = TRACE_CAUSES if evidence.traces else OUTSIDE_CAUSES if evidence.outside else CAUSES
    found = [diagnosis for cause in causes for diagnosis in cause(evidence)]
    worthwhile = [one for one in found if (one.gain.speedup or one.gain.ceiling or WORTHWHILE) >= WORTHWHILE]
    worthwhile = [one for one in worthwhile if one.gain.is_sure]
    if unbatched := next((one for one in worthwhile if one.cause == "unbatched-inference"), None):
        worthwhile = [one for one in worthwhile if one is unbatched or not _is_mended_by_batching(one, unbatched)]
    if offloading := next((one for one in worthwhile if one.cause == "offloaded-weights"), None):
        worthwhile = [one for one in worthwhile if one is offloading or {*one.classes}.isdisjoint(offloading.classes)]
    starved = verdict == DATA or evidence.shares[DATA] >= HEALTHY_STALL
    if starved and causes is CAUSES and not any(DATA in one.classes for one in worthwhile):
        worthwhile += data.unexplained(evidence)
    return one_for_each_cause(sorted(_one_for_each_loop(sorted(_joined(worthwhile), key=order)), key=order))


def _is_mended_by_batching(diagnosis: Diagnosis[Any], unbatched: Diagnosis[Any]) -> bool:
    at_the_call = diagnosis.spot and unbatched.spot and diagnosis.spot.stack[:1] == unbatched.spot.stack[:1]
    return HOST in diagnosis.classes and bool(at_the_call or diagnosis.cause in ("kernel-launch", "host-sync"))


def _one_for_each_loop(diagnoses: list[Diagnosis[Any]]) -> list[Diagnosis[Any]]:
    """A loop of many small operations loses time both in Python and in launches, and one rewrite removes both."""
    joined: dict[object, Diagnosis[Any]] = {}
    for one in diagnoses:
        is_rewritten = one.cause in ("kernel-launch", "slow-host-code") and one.gain.speedup and not one.changes
        spot = one.spot if is_rewritten else None
        loop = spot and spot.idiom in MANY_OPERATIONS and (spot.idiom, *spot.stack[:1])
        if (first := joined.setdefault(loop or id(one), one)) is not one:
            first.gain = first.gain.within_one_ceiling(one.gain)
    return list(joined.values())


def _joined(diagnoses: list[Diagnosis[Any]]) -> list[Diagnosis[Any]]:
    """Merges diagnoses whose loaders are set by one argument, taking the larger value and both gains."""
    joined: dict[object, Diagnosis[Any]] = {}
    for one in diagnoses:
        place = one.origins[0].place if one.settings and one.gain.speedup and len(one.origins) == 1 else None
        argument = place and (place.flags.get(next(iter(one.settings))) or place.at)
        if (first := joined.setdefault((one.cause, argument or id(one)), one)) is not one:
            first.settings |= {
                name: max(value, first.settings.get(name, value)) for name, value in one.settings.items()
            }
            first.gain = first.gain.with_also(one.gain)
            first.further_loaders += [one.loader or 0]
    return list(joined.values())
