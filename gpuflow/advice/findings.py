"""Puts a diagnosis into words, in the terms of the user's own framework."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from gpuflow import units
from gpuflow.advice import attached, memory, slow_gpus, slow_loading, slow_loop, traced, wasted_compute
from gpuflow.advice.edits import edits_for
from gpuflow.advice.frameworks import PLAIN, framework_of
from gpuflow.advice.frameworks.base import Framework
from gpuflow.advice.offers import NO_FIX, Advice, advice_for
from gpuflow.advice.places import where_written
from gpuflow.advice.remedies.settings import REMEDIES as SETTINGS
from gpuflow.advice.words import Context, short_location, words_for
from gpuflow.analysis import premises
from gpuflow.analysis.diagnosis import Diagnosis, Knob, Limit, Origin, Spot, changes_of
from gpuflow.analysis.evidence import Evidence, Feed
from gpuflow.analysis.memory.usage import DeviceMemory
from gpuflow.analysis.premises import Case
from gpuflow.results import Edit, Finding, Settings

# Importing these modules registers their entries.
__all__ = ["attached", "memory", "slow_gpus", "slow_loading", "slow_loop", "traced", "wasted_compute"]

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
    "work": "if this work took no time",
}


def finding_of(diagnosis: Diagnosis[Any], evidence: Evidence, device: DeviceMemory | None = None) -> Finding:
    spot, origins = diagnosis.spot, diagnosis.origins
    framework = framework_of(origins[0])[0] if origins else PLAIN
    case = Case(evidence, diagnosis, device, bool(origins) and _is_inside(framework, origins[0], spot))
    waiter = "GPU" if premises.on_gpu(case) or (evidence.model and evidence.model.device == "gpu") else "model"
    context = Context(diagnosis.cause, waiter, spot, diagnosis.rank, case, framework.title if case.inside else None)
    words = words_for(diagnosis.facts, context)
    advice = Advice(fixes=words.explained, changes=diagnosis.changes)
    if not words.explained:
        advice = advice_for(case, {"framework": framework.title, **_values(case), **words.values})
    locate = functools.partial(where_written, evidence)
    edits, notes = edits_for(advice.changes, origins, diagnosis.places, locate)
    edits += [*advice.edits, *words.edits * (advice.gains and not advice.later)]
    notes = [*advice.notes, *notes]
    if framework is not PLAIN:  # Plain PyTorch users already know DataLoader's argument names.
        notes += [
            f"When that is done, the change is {_in_a_sentence(edit)}."
            for edit in edits_for(advice.later, origins, None, locate)[0]
        ]
    if further := len(diagnosis.further_loaders):
        words.evidence.append(f"This one change reaches {further + 1} slow loaders, and the gain is for all.")
    stack = spot.stack if spot else []
    if not stack and diagnosis.loader is not None:  # a library's dataset has no line but the one that led to its loader
        stack = diagnosis.loader_stack
    lines = next((edit.at for edit in edits if edit.at), [])
    made = {change.knob.value for change in advice.changes}
    gain = diagnosis.gain if advice.is_known_to_gain else diagnosis.gain.only_ceiling
    finding = Finding(
        cause=diagnosis.cause,
        summary=words.summary,
        evidence=[*words.evidence, *([words.predicts] if words.predicts and gain.speedup else [])],
        fixes=[*(advice.fixes or [NO_FIX]), *notes],
        remedies=[offer.remedy.name for offer in advice.offers] or ["explained"] * bool(words.explained),
        notes=notes,
        settings={name: value for name, value in diagnosis.settings.items() if name in made},
        edits=edits,
        paste=edits[0].paste if edits else None,
        change_at=lines[0] if lines else None if edits and edits[0].kind == "code" else diagnosis.change_at,
        also_change_at=lines[1:] or diagnosis.also_change_at,
        side_effects=advice.side_effects,
        predicted_speedup=gain.speedup,
        speedup_range=gain.range,
        gain_basis=gain.basis,
        ceiling=gain.ceiling,
        ceiling_reason=gain.limit and _CEILINGS[gain.limit].format(device=context.device),
        next_bottleneck=gain.next_bottleneck,
        stack=stack,
        library_call=spot.library_call if spot else None,
        library_line=spot.library_line if spot and premises.is_own_code(case) is False else None,
        rank=diagnosis.rank,
        loader=diagnosis.loader,
        framework=origins[0].framework if origins else None,
    )
    finding.evidence += [_as_repeat(finding_of(repeat, evidence, device), finding) for repeat in diagnosis.repeats]
    return finding


def _values(case: Case) -> dict[str, str]:
    wanted = {change.knob: change.value for change in (*changes_of(case.diagnosis.settings), *case.diagnosis.changes)}
    values = {"workers": units.plural(wanted[Knob.WORKERS], "worker")} if Knob.WORKERS in wanted else {}
    values |= {"loop": case.diagnosis.spot.loop} if case.diagnosis.spot else {}
    return values | {"batch": f"{wanted.get(Knob.BATCH, 2):g} times as many samples"}


def advice_on_settings(evidence: Evidence, feed: Feed, settings: Settings) -> Advice:
    """Gives advice on settings that come from a user's question or a trial, and not from a cause."""
    now, origins = feed.info.num_workers, [record.origin for record in (feed.record, *feed.record.partners)]
    case = Case(evidence, Diagnosis("", None, settings=settings, origins=origins, loader=feed.info.id))
    wanted = settings.get("num_workers", now)
    left_out = {"more-workers": wanted <= now, "fewer-workers": not 0 < wanted < now, "no-workers": wanted or not now}
    left_out["lasting-workers"] = not settings.get("persistent_workers")
    remedies = [replace(one, helps=()) for one in SETTINGS if not left_out.get(one.name)]
    return advice_for(case, _values(case), remedies)


def _is_inside(framework: Framework, origin: Origin, spot: Spot | None) -> bool:
    """Whether the time goes in the framework's own code, beneath no line of the user's but the one that starts it."""
    if framework is PLAIN or origin.library or not (spot and spot.library_call):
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
    parts += [note for note in repeat.notes if note not in first.notes]
    if not repeat.edits:
        parts += [fix for fix in repeat.fixes[:1] if fix not in first.fixes]
    if repeat.predicted_speedup:
        parts.append(f"Alone, that gains {units.ratio(repeat.predicted_speedup)} ({repeat.gain_basis}).")
    return " ".join(parts)
