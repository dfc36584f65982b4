"""Puts a diagnosis into words, in the terms of the user's own framework."""

from __future__ import annotations

from typing import Any

from gpuflow import units
from gpuflow.advice import data, device, efficiency, host, memory, ranks, sources, stages, threads, traced, transfer
from gpuflow.advice.edits import edits_for
from gpuflow.advice.frameworks import PLAIN, framework_of
from gpuflow.advice.frameworks.base import Framework
from gpuflow.advice.words import Context, short_location, words_for
from gpuflow.analysis.diagnosis import Diagnosis, Limit, Origin, Spot, changes_of
from gpuflow.results import Edit, Finding

__all__ = [
    "data",
    "device",
    "efficiency",
    "finding_of",
    "host",
    "memory",
    "ranks",
    "sources",
    "stages",
    "threads",
    "traced",
    "transfer",
]  # importing them registers their entries

_CEILINGS: dict[Limit, str] = {
    "data": "if the {device} never waited for data",
    "loader": "if the {device} never waited for this loader",
    "loaders": "if the {device} never waited for these loaders",
    "transfer": "if copies took no time",
    "host": "if the {device} never waited for Python code",
    "communication": "if exchanging gradients took no time",
    "compute": "if the model took no time",
    "crowding": "if nothing ever waited for a core",
    "clock": "if the GPU ran at its full clock",
    "sharing": "if the job had the GPU to itself",
    "uneven": "if every rank had the same work",
    "start": "for the whole job, if this work took no time",
    "stage": "if this stage took no time",
}


def finding_of(diagnosis: Diagnosis[Any], on_gpu: bool) -> Finding:
    gain, spot, origins = diagnosis.gain, diagnosis.spot, diagnosis.origins
    framework = framework_of(origins[0])[0] if origins else PLAIN
    inside = bool(origins) and _is_inside(framework, origins[0], spot)
    context = Context(
        diagnosis.cause,
        "GPU" if on_gpu else "model",
        spot,
        diagnosis.rank,
        diagnosis.settings.get("num_workers"),
        framework.title if inside else None,
    )
    words = words_for(diagnosis.facts, context)
    edits, notes = edits_for([*changes_of(diagnosis.settings), *diagnosis.changes], origins, diagnosis.places)
    edits += words.edits
    fixes = words.fixes if words.is_general else framework.fixes_for(diagnosis.cause, words.fixes, inside)
    if framework is not PLAIN:  # a DataLoader's user needs no telling what its arguments are called
        notes += [f"After that, use {_in_a_sentence(edit)}." for edit in edits_for(diagnosis.later, origins)[0]]
    if diagnosis.loaders_reached > 1:
        words.evidence.append(
            f"This one change reaches {diagnosis.loaders_reached} slow loaders, and the gain is for all."
        )
    stack = spot.stack if spot else []
    if not stack and diagnosis.loader is not None:  # a library's dataset has no line but the one that led to its loader
        stack = diagnosis.loader_stack
    lines = next((edit.at for edit in edits if edit.at), [])
    finding = Finding(
        cause=diagnosis.cause,
        summary=words.summary,
        evidence=words.evidence,
        fixes=[*fixes, *notes],
        notes=[*(fix for fix in words.needed if fix in fixes), *notes],
        settings=diagnosis.settings,
        edits=edits,
        paste=edits[0].paste if edits else None,
        change_at=lines[0] if lines else diagnosis.change_at,
        also_change_at=lines[1:] or diagnosis.also_change_at,
        side_effects=list(
            dict.fromkeys([*map(data.SIDE_EFFECTS.__getitem__, diagnosis.settings), *words.side_effects])
        ),
        predicted_speedup=gain.speedup,
        speedup_range=gain.range,
        gain_basis=gain.basis,
        ceiling=gain.ceiling,
        ceiling_reason=gain.limit and _CEILINGS[gain.limit].format(device=context.device),
        next_bottleneck=gain.next_bottleneck,
        stack=stack,
        library_call=spot.library_call if spot else None,
        rank=diagnosis.rank,
        loader=diagnosis.loader,
        framework=origins[0].framework if origins else None,
    )
    finding.evidence += [_as_repeat(finding_of(repeat, on_gpu), finding) for repeat in diagnosis.repeats]
    return finding


def _is_inside(framework: Framework, origin: Origin, spot: Spot | None) -> bool:
    """Whether the time goes in the framework's own code, beneath no line of the user's but the one that starts it."""
    if framework is PLAIN or not (spot and spot.library_call):
        return False
    if not spot.stack:
        return spot.library_call.startswith(f"{origin.framework}.")
    starts_training = spot.library_call.partition(" > ")[0].endswith("trainer.fit")
    return spot.stack[0] == origin.used_at if framework.builds_loaders else starts_training


def _in_a_sentence(edit: Edit) -> str:
    return f"{edit.paste} in {' at '.join(filter(None, [edit.where, ' and '.join(map(short_location, edit.at))]))}"


def _as_repeat(repeat: Finding, first: Finding) -> str:
    """The same cause at another line or loader, as a part of the first one's evidence."""
    parts = [f"Also: {repeat.summary}"]
    parts += [f"For that, use {_in_a_sentence(edit)}." for edit in repeat.edits]
    if not repeat.edits:
        parts += [fix for fix in repeat.fixes[:1] if fix not in first.fixes]
    if repeat.predicted_speedup:
        parts.append(f"Alone, that gains {units.ratio(repeat.predicted_speedup)} ({repeat.gain_basis}).")
    return " ".join(parts)
