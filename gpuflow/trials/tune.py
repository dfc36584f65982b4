"""Finds the settings that make a script fastest by trying them, and says what each gained."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuflow.advice.advise import AdvisedRun, advise
from gpuflow.advice.edits import edits_for
from gpuflow.advice.findings import advice_on_settings
from gpuflow.advice.narrative import can_be_tried
from gpuflow.advice.offers import Advice
from gpuflow.advice.questions import what_if
from gpuflow.advice.remedies.computing import SIDE_EFFECTS
from gpuflow.analysis.causes.efficiency import with_flops
from gpuflow.analysis.diagnosis import Change, Knob, changes_of
from gpuflow.analysis.evidence import Feed
from gpuflow.analysis.rows.track import MAIN
from gpuflow.analysis.tuning import TUNE_FILE, Attempt, Rejection, Tuning, describe
from gpuflow.analysis.whatif import main_feed
from gpuflow.errors import GpuflowError
from gpuflow.importers.run_folder import import_traces
from gpuflow.record import events, schema
from gpuflow.results import plain
from gpuflow.trials.attempts import Attempts, Options, Tried, of_loaders
from gpuflow.trials.runner import Trials
from gpuflow.trials.search import Search

LOOKED_AT_STEPS = 10


def tune(trials: Trials, command: Sequence[str], options: Options) -> Tuning:
    attempts = Attempts(trials, command, options)
    search = Search(attempts, options.rounds)
    baseline = search.baseline_run
    feed = main_feed(baseline.evidence)
    if baseline.report.verdict == "inconclusive" or not (feed or options.numerics):
        no_loader = "The command uses no DataLoader whose settings can be tuned. --numerics tries changes to the model."
        raise GpuflowError(baseline.report.reason or no_loader, 1)
    if feed and feed.record.created_at:
        attempts.sites = [feed.record.created_at, *feed.other_sites]
    looked, interrupted = None, False
    try:
        search.try_loaders(options.most - 1)
        if options.numerics:
            before = search.choice()
            search.try_speedups()
            if search.choice() is not before:  # a faster model may wait for its loader again
                search.try_loaders(options.most - 1)
        search.confirm()
        if options.numerics and attempts.time_left > 0:
            looked = _look_closely(attempts, search.choice())
    except KeyboardInterrupt:
        interrupted = True
    tuning = _result(attempts, search, feed)
    if options.numerics:
        _add_efficiency(tuning, search.choice(), looked)
        if not baseline.evidence.arithmetic:
            tuning.notes.append("No training step of a torch model was seen, so no change to the model was tried.")
    elif can_be_tried(baseline.report):
        tuning.notes.append("The model itself could compute faster. Pass --numerics to try that too.")
    if interrupted:
        tuning.notes.insert(0, "The search was stopped. This is the best so far, and it may rest on single runs.")
    tuning.interrupted = interrupted
    tuning = plain(tuning)
    _store(tuning, baseline, trials)
    return tuning


def _store(tuning: Tuning, baseline: AdvisedRun, trials: Trials) -> None:
    """Apart from the user's own runs, so that their latest stays the latest."""
    name = Path("tune", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    if trials.keep(baseline, TUNE_FILE, tuning, name):
        trials.say(f"To see the trials as a chart, run: gpuflow dashboard {name}")


def _result(attempts: Attempts, search: Search, feed: Feed | None) -> Tuning:
    best = search.choice()
    assert best.run
    evidence, loaders = best.run.evidence, of_loaders(best.settings)
    records = [feed.record, *feed.record.partners] if feed else [one.record for one in [evidence.training_feed] if one]
    baseline = search.baseline_run
    places = baseline.evidence.arithmetic.places if baseline.evidence.arithmetic else None
    advice = advice_on_settings(baseline.evidence, feed, loaders) if feed else Advice()
    changes = changes_of(best.settings) + [Change(Knob.RESEED, True)] * bool(advice.edits)
    changes += [Change(Knob.NO_PREFETCH, True)] * (loaders.get("num_workers") == 0)
    edits, cautions = edits_for(changes, [record.origin for record in records], places)
    edits, cautions = edits + advice.edits, [*advice.fixes[:1] * bool(advice.later), *advice.notes, *cautions]
    lines = next((edit.at for edit in edits if edit.at), attempts.sites)
    effects = advice.side_effects
    effects += [f"{name}: {SIDE_EFFECTS[Knob(name)]}" for name in best.settings if name not in loaders]
    rejected = [Rejection(one.settings, one.rejected) for one in attempts.all if one.rejected]
    return Tuning(
        trials=[_attempt(one, search) for one in attempts.usable],
        settings=best.settings,
        speedup=search.baseline.seconds / best.seconds,
        speedup_range=search.range_of(best, search.baseline) if best.settings else None,
        paste=edits[0].paste if edits else None,
        change_at=next(iter(lines), None),
        also_change_at=lines[1:],
        edits=edits,
        notes=[
            *cautions,
            *effects,
            *(f"{describe(one.settings)} did not work. {one.reason}" for one in rejected),
            *_notes(search, best, feed),
        ],
        gain_basis="measured" if best.settings else None,
        rejected=rejected,
    )


def _notes(search: Search, best: Tried, feed: Feed | None) -> Iterator[str]:
    if best.loss_check == "same":
        yield (
            f"Over the first steps, its loss stays within {best.loss_difference:.1%} of the unchanged script's, "
            "with the same "
            "seed. A short trial cannot prove the final accuracy."
        )
    elif best.loss_check:
        yield "The losses could not be compared, so nothing shows that it trains the same. Check the final accuracy."
    if feed and feed.record.workers_are_the_frameworks:
        yield "A trial cannot change the framework's own workers. `gpuflow run` predicts what they would gain."
    elif feed and feed.info.iterable:
        yield "The dataset is iterable, so its worker count was left alone: it decides which samples are seen."
    elif feed and not feed.record.dataset.takes_more_workers:
        yield "Workers are not safe with this dataset as it is, so none were tried. `gpuflow run` says what it needs."
    assert best.run
    yield from (f"No setting fixes this: {one.summary}" for one in best.run.report.findings[:1] if not one.settings)
    by_hand = [one for one in best.run.report.efficiency.findings if one.cause == "eager-attention"]
    yield from (f"A trial cannot change this: {one.summary} {one.fixes[0]}" for one in by_hand)
    if search.out_of_time:
        yield "The time ran out before every setting was tried. Raise --budget to try the rest."


def _attempt(tried: Tried, search: Search) -> Attempt:
    assert tried.run
    baseline = search.baseline_run
    only_loaders = tried.settings and tried.settings == of_loaders(tried.settings)
    attempt = Attempt(
        settings=tried.settings,
        step_ms=1e3 * tried.seconds,
        verdict=tried.run.report.verdict,
        predicted_speedup=what_if(baseline, tried.settings).predicted_speedup if only_loaders else None,
        measured_speedup=search.baseline.seconds / tried.seconds,
        speedup_range=search.range_of(tried, search.baseline) if tried.settings else None,
        runs=len(tried.times),
        peak_memory=tried.run.report.memory.peak_allocated,
        loss=tried.loss_check,
        loss_difference=tried.loss_difference,
    )
    if Knob.COMPILE.value in tried.settings:
        attempt.compile_seconds = max(0.0, _settling(tried.run) - _settling(baseline))
        without = {name: value for name, value in tried.settings.items() if name != Knob.COMPILE.value}
        if (saved := search.seconds_with(without) - tried.seconds) > 0:
            attempt.pays_after_steps = math.ceil(attempt.compile_seconds / saved)
    return attempt


def _settling(run: AdvisedRun) -> float:
    """What the first steps took beyond as many later ones."""
    track = run.evidence.track
    early = int(track.count[track.role < MAIN].sum())
    return track.steady_span[0] - track.first_start - early * (run.report.step_ms or 0.0) / 1e3


def _look_closely(attempts: Attempts, best: Tried) -> AdvisedRun | None:
    try:
        return attempts.look_closely(best.settings, LOOKED_AT_STEPS)
    except GpuflowError:  # as when the script has a profiler of its own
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
