"""Searches for the edits that make a project fastest, and hands them over as a patch with what each gained."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuflow import units
from gpuflow.advice.advise import AdvisedRun, advise
from gpuflow.advice.edits import edits_for
from gpuflow.advice.findings import advice_on_settings
from gpuflow.advice.places import where_written
from gpuflow.advice.questions import what_if
from gpuflow.analysis.causes.efficiency import with_flops
from gpuflow.analysis.diagnosis import LOADER_NAMES, SPEEDUPS, Change, Knob, changes_of
from gpuflow.analysis.rows.track import MAIN
from gpuflow.analysis.trial_runs import measured
from gpuflow.analysis.tuning import TUNE_FILE, Attempt, Kept, Rejection, Tuning, describe
from gpuflow.analysis.whatif import main_feed
from gpuflow.analysis.work import work_of
from gpuflow.editing.texts import Draft, encoded
from gpuflow.errors import GpuflowError
from gpuflow.importers.run_folder import import_traces
from gpuflow.record import events, schema
from gpuflow.record.masking import learn_from, mask_code, mask_command, mask_text
from gpuflow.results import Edit, plain
from gpuflow.trials.attempts import Attempts, SearchOptions, Tried
from gpuflow.trials.moves import settings_of
from gpuflow.trials.proposals import REMEDIES_WITH_EDITS
from gpuflow.trials.runner import Trials
from gpuflow.trials.search import Search

LOOKED_AT_STEPS = 10
PATCH_FILE = "tune.patch"
IDENTICAL = 1e-6  # Losses that differ by less than this share are called identical.


def tune(trials: Trials, command: Sequence[str], options: SearchOptions) -> tuple[Tuning, Draft]:
    attempts = Attempts(trials, command, options)
    search = Search(attempts, options)
    baseline = search.baseline.run
    assert baseline
    if baseline.report.verdict == "inconclusive":
        raise GpuflowError(baseline.report.reason or "The trial gave no verdict.", 1)
    looked, interrupted = None, False
    try:
        search.run()
        if options.numerics and attempts.time_left > 2 * search.choice().cost:
            looked = _look_closely(attempts, search.choice())
    except KeyboardInterrupt:
        interrupted = True
    tuning, draft = _result(attempts, search), attempts.draft_of(search.choice())
    if options.numerics:
        _add_efficiency(tuning, search.choice(), looked)
    if interrupted:
        tuning.notes.insert(0, "The search was stopped. This is the best so far, and it may rest on single runs.")
    tuning.interrupted, tuning.command, tuning.command_changed = interrupted, draft.command, draft.command != [*command]
    tuning = plain(tuning)
    _hand_over(tuning, draft, baseline, trials)
    return tuning, draft


def _masked(patch: str) -> str:
    is_code, lines = True, []
    for line in patch.split("\n"):
        if line.startswith("--- a/"):
            is_code = line.rstrip().endswith(".py")
        mask = str if line.startswith(("--- a/", "+++ b/", "@@")) else mask_code if is_code else mask_text
        lines.append(line[:1] + mask(line[1:]))
    return "\n".join(lines)


def _hand_over(tuning: Tuning, draft: Draft, baseline: AdvisedRun, trials: Trials) -> None:
    """Stores the result without secrets, and apart from the user's runs, so that their latest stays the latest."""
    for text in draft.files.values():
        learn_from(text.splitlines())
    patches = {patch: encoded(patch).decode(errors="replace") for patch in map(draft.patch, (3, 1))}
    # Use fewer lines of context if that keeps a secret, or text that is not UTF-8, out of the patch.
    exact = next((patch for patch, text in patches.items() if _masked(text) == patch), next(iter(patches)))
    text, name = patches[exact], Path("tune", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    if text:
        tuning.patch, tuning.patch_folder = text, draft.folder
    stored = replace(tuning, patch=_masked(text) or None, command=mask_command(tuning.command))
    if folder := trials.keep(baseline, TUNE_FILE, stored, name):
        trials.say(f"To see the trials as a chart, run: gpuflow dashboard {name}")
        if text and stored.patch == text:
            (folder / PATCH_FILE).write_bytes(encoded(exact))
            tuning.patch_file = str((folder / PATCH_FILE).resolve())
    if text != exact:
        tuning.notes.append("These lines are not UTF-8, so only the saved patch and --apply have their exact bytes.")


def _result(attempts: Attempts, search: Search) -> Tuning:
    best, edits = search.choice(), _edits(search)
    lines = next((edit.at for edit in edits if edit.at), [])
    rejected = [Rejection(settings_of(one.added), one.rejected) for one in attempts.all if one.rejected]
    not_tried = [one for one in search.not_tried if not one.settings.items() <= best.settings.items()]
    return Tuning(
        trials=[_attempt(one, search) for one in attempts.usable],
        settings=best.settings,
        speedup=search.baseline.seconds / best.seconds,
        speedup_range=search.range_of(best, search.baseline) if best.edits else None,
        paste=edits[0].paste if edits else None,
        change_at=next(iter(lines), None),
        also_change_at=lines[1:],
        edits=edits,
        notes=[
            *_evidence(search, best),
            *dict.fromkeys(note for move in best.edits for note in move.notes),
            *(f"{describe(one.settings)} did not work. {one.reason}" for one in rejected),
            *(f"{describe(one.settings)} was not tried. {one.reason}" for one in not_tried),
            *_notes(search, best),
        ],
        gain_basis="measured" if best.edits else None,
        rejected=rejected,
        not_tried=not_tried,
        changes=_changes(best),
    )


def _changes(best: Tried) -> list[Kept]:
    """A setting that was changed again counts once, with both gains."""
    if best.parent is None:
        return []
    kept, added = _changes(best.parent), settings_of(best.added)
    gain, alters = (
        best.parent.seconds / best.seconds,
        any(one.alters_numerics or one.reorders for one in best.added),
    )
    if earlier := next((one for one in kept if one.settings.keys() & added.keys()), None):
        earlier.settings, earlier.speedup = earlier.settings | added, earlier.speedup * gain
        earlier.alters_numerics |= alters
        return kept
    return [*kept, Kept(settings=added, speedup=gain, alters_numerics=alters)]


def _edits(search: Search) -> list[Edit]:
    """Returns the chosen loader settings and compute speed-ups as edits, worded as in a report."""
    at, settings = search.standpoint(search.baseline), search.choice().settings
    evidence = at.baseline.evidence
    loaders = {name: value for name, value in settings.items() if name in LOADER_NAMES}
    feed = evidence.training_feed
    origins = [record.origin for record in (feed.record, *feed.record.partners)] if feed else []
    safety = advice_on_settings(evidence, feed, loaders).edits if feed else []
    changes = changes_of(loaders) + [Change(knob, True) for knob in SPEEDUPS if knob.value in settings]
    changes += [Change(Knob.RESEED, True)] * bool(safety) + [Change(Knob.NO_PREFETCH, True)] * (
        "no_prefetching" in settings
    )
    evidence.run.has_just_ended = True
    return edits_for(changes, origins, at.places, functools.partial(where_written, evidence))[0] + safety


def _evidence(search: Search, best: Tried) -> Iterator[str]:
    """Yields the evidence that the edited script trains on the same data, and in the same way, as the original."""
    if not (best.edits and best.run and search.baseline.run):
        return
    work, steps = work_of(best.run.evidence), min(len(best.losses[0]), len(search.baseline.losses[0]))
    same = ["as many samples in a step"] if work.samples and best.run.evidence.track.trains else []
    same += [f"{work.epoch.samples:,.0f} samples in an epoch"] if work.epoch and work.epoch.samples else []
    same += ["the same learning rates"] * bool(measured(best.run.evidence).rates)
    if same:
        yield f"With and without the change, it has {', '.join(same[:-1])}{' and ' * (len(same) > 1)}{same[-1]}."
    if best.loss_check == "same":
        difference = best.loss_difference or 0.0
        near = "is identical to" if difference < IDENTICAL else f"stays within {max(difference, 1e-3):.1%} of"
        proof = " A short trial cannot prove the final accuracy." * (difference >= IDENTICAL)
        yield f"Over {units.plural(steps, 'step')} with the same seed, its loss {near} the unchanged script's.{proof}"
    elif best.run.evidence.track.trains:
        yield "The losses could not be compared, so nothing shows that it trains the same. Check the final accuracy."


def _notes(search: Search, best: Tried) -> Iterator[str]:
    assert best.run
    evidence, feed = best.run.evidence, main_feed(best.run.evidence)
    if feed and feed.info.iterable and feed.lost_share > 0:
        yield "The dataset is iterable, so its worker count was left alone: it decides which samples are seen."
    elif feed and not feed.record.dataset.takes_more_workers:
        yield "Workers are not safe with this dataset as it is, so none were tried. `gpuflow run` says what it needs."
    findings = [*best.run.report.findings[:1], *best.run.report.efficiency.findings]
    speedups = {knob.value for knob in SPEEDUPS}
    for diagnosis, finding in search.standpoint(best).diagnosed:
        has_an_edit = bool(finding.settings or REMEDIES_WITH_EDITS.intersection(finding.remedies))
        has_an_edit |= any(change.knob.value in speedups for change in diagnosis.changes)
        if not has_an_edit and any(one.summary == finding.summary for one in findings):
            lead = "The patch leaves this" if best.edits else "No edit of gpuflow's fixes this"
            yield f"{lead}: {' '.join([finding.summary, finding.fixes[0], *finding.notes])}"
    if best.edits:
        yield "The gain's range covers only the noise between short trials. The whole job may gain more or less."
    if best.edits and feed and not feed.record.whole_epochs and best.run.report.evaluation is None:
        yield "The trials did not reach the end of an epoch or an evaluation, so the gain is for the training steps."
    if search.need_numerics and (evidence.on_gpu or search.need_numerics.keys() - speedups):
        yield f"Pass --numerics to try these, which alter numerics or the order: {', '.join(search.need_numerics)}."


def _attempt(tried: Tried, search: Search) -> Attempt:
    baseline = search.baseline.run
    assert tried.run and baseline
    only_loaders = tried.edits and tried.settings.keys() <= set(LOADER_NAMES) and main_feed(baseline.evidence)
    attempt = Attempt(
        settings=tried.settings,
        step_ms=1e3 * tried.seconds,
        verdict=tried.run.report.verdict,
        predicted_speedup=what_if(baseline, tried.settings).predicted_speedup if only_loaders else None,
        measured_speedup=search.baseline.seconds / tried.seconds,
        speedup_range=search.range_of(tried, search.baseline) if tried.edits else None,
        runs=len(tried.times),
        peak_memory=tried.run.report.memory.peak_allocated,
        loss=tried.loss_check,
        loss_difference=tried.loss_difference,
    )
    if tried.parent and Knob.COMPILE.value in settings_of(tried.added):
        attempt.compile_seconds = max(0.0, _settling(tried.run) - _settling(baseline))
        if (saved := tried.parent.seconds - tried.seconds) > 0:
            attempt.pays_after_steps = math.ceil(attempt.compile_seconds / saved)
    return attempt


def _settling(run: AdvisedRun) -> float:
    """Returns the extra seconds that start-up and warm-up steps took, compared with as many steady steps."""
    track = run.evidence.track
    early = int(track.count[track.role < MAIN].sum())
    return track.steady_span[0] - track.first_start - early * (run.report.step_ms or 0.0) / 1e3


def _look_closely(attempts: Attempts, best: Tried) -> AdvisedRun | None:
    try:
        return attempts.look_closely(best, LOOKED_AT_STEPS)
    except GpuflowError:  # The script may have a profiler of its own, for example.
        return None


def _add_efficiency(tuning: Tuning, best: Tried, looked: AdvisedRun | None) -> None:
    assert best.run
    found = plain(best.run.report.efficiency)
    source = looked.evidence.track.source if looked else None
    counted = source.last(events.Measured) if source else None
    found.findings = []
    tuning.efficiency = with_flops(
        found, found.flops_per_step or (counted.flops if counted else None), 1e3 * best.seconds
    )
    if source and best.run.evidence.on_gpu:
        try:
            run = import_traces([source.folder / schema.TRIAL_TRACE], source.run.folder.with_name("profiled"))
            tuning.trace = advise(run).report.trace
        except GpuflowError:
            tuning.notes.append("torch.profiler saw no kernels here, so there is no list of where the compute goes.")
