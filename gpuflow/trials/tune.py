"""Tries the most promising loader settings for real."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from gpuflow import units
from gpuflow.advice.advise import AdvisedRun
from gpuflow.advice.data import SIDE_EFFECTS
from gpuflow.advice.edits import edits_for
from gpuflow.advice.questions import what_if
from gpuflow.analysis.diagnosis import changes_of
from gpuflow.analysis.thresholds import CLOSE_ENOUGH, FEWEST_STEPS
from gpuflow.analysis.whatif import main_feed, sustained_step_seconds
from gpuflow.errors import GpuflowError
from gpuflow.results import DATA, Basis, Edit, Frame, Settings
from gpuflow.trials.runner import Trials

TRIAL_STEPS = 20
STILL_WAITING = 0.03  # of the time: with less, more workers cannot show above the noise
ONE_MORE_FOR_EACH = 3  # workers, so that the next trial differs by more than the noise


class Attempt(Struct, kw_only=True):
    settings: Settings
    step_ms: float
    verdict: str
    predicted_speedup: float | None
    measured_speedup: float


class Tuning(Struct, kw_only=True):
    trials: list[Attempt]
    settings: Settings
    speedup: float
    paste: str | None
    change_at: Frame | None
    notes: list[str]
    also_change_at: list[Frame] = []
    edits: list[Edit] = []  # `paste` is the first
    gain_basis: Basis | None = None


def tune(trials: Trials, command: Sequence[str], most: int, seconds: float) -> Tuning:
    def attempt(settings: Settings, sites: list[Frame]) -> AdvisedRun:
        trials.say(f"Trial {len(tried) + 1} of at most {most}: {describe(settings)}")
        overrides = {**settings, "sites": [[site.file, site.line] for site in sites]} if settings else {}
        # Enough to empty the queue that fills during warm-up, and see a few waves of batches after it.
        steps = TRIAL_STEPS + int(settings.get("num_workers", 0)) * (int(settings.get("prefetch_factor", 2)) + 2)
        outcome = trials.run(command, {"steps": steps, "seconds": seconds}, overrides, "off" if settings else "py-spy")
        outcome.require_steps(FEWEST_STEPS + 2)
        trials.say(f"  {units.duration(_step_seconds(outcome.analysis))} a step, {outcome.analysis.report.verdict}")
        return outcome.analysis

    tried: list[tuple[Settings, AdvisedRun]] = []
    tried.append(({}, baseline := attempt({}, [])))
    if (feed := main_feed(baseline.evidence)) is None or baseline.report.verdict == "inconclusive":
        raise GpuflowError(baseline.report.reason or "The command uses no DataLoader whose settings can be tuned.", 1)
    site, others, notes = feed.record.created_at, feed.other_sites, []
    rejected: list[Settings] = []
    while len(tried) + len(rejected) < most:
        candidate = next(
            (c for c in _candidates(tried) if c not in rejected and all(c != known for known, _ in tried)), None
        )
        if candidate is None:
            break
        try:
            tried.append((candidate, attempt(candidate, [site, *others] if site else [])))
        except GpuflowError as error:  # such as a dataset that cannot run in a worker
            rejected.append(candidate)
            notes.append(f"{describe(candidate)} did not work: {str(error).splitlines()[-1]}")

    attempts = [
        Attempt(
            settings=settings,
            step_ms=1e3 * _step_seconds(analysis),
            verdict=analysis.report.verdict,
            predicted_speedup=what_if(baseline, settings).predicted_speedup if settings else None,
            measured_speedup=_step_seconds(baseline) / _step_seconds(analysis),
        )
        for settings, analysis in tried
    ]
    fastest = max(attempt.measured_speedup for attempt in attempts)
    good = [attempt for attempt in attempts if attempt.measured_speedup >= CLOSE_ENOUGH * fastest]
    best = min(
        good,
        key=lambda a: (bool(a.settings), "in_order" in a.settings, a.settings.get("num_workers", 0), len(a.settings)),
    )
    notes += [SIDE_EFFECTS[name] for name in best.settings]
    if feed.record.workers_are_the_frameworks:
        notes.append("A trial cannot change the framework's own workers. `gpuflow run` predicts what they would gain.")
    elif feed.info.iterable:
        notes.append("The dataset is iterable, so its worker count was left alone: it decides which samples are seen.")
    remaining = next(analysis for settings, analysis in tried if settings is best.settings).report.findings
    notes += [f"No setting fixes this: {finding.summary}" for finding in remaining[:1] if not finding.settings]
    edits, cautions = edits_for(changes_of(best.settings), [one.origin for one in (feed.record, *feed.record.partners)])
    lines = next((edit.at for edit in edits if edit.at), [])
    return Tuning(
        trials=attempts,
        settings=best.settings,
        speedup=best.measured_speedup,
        paste=edits[0].paste if edits else None,
        change_at=lines[0] if lines else site,
        notes=[*cautions, *notes],
        also_change_at=lines[1:] if lines else others,
        edits=edits,
        gain_basis="measured" if best.settings else None,
    )


def describe(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items()) or "as written"


def _step_seconds(analysis: AdvisedRun) -> float:
    return sustained_step_seconds(analysis.evidence)


def _candidates(tried: list[tuple[Settings, AdvisedRun]]) -> list[Settings]:
    """First what the best trial's own report advises, then one worker more or fewer."""
    settings, analysis = min(tried, key=lambda pair: _step_seconds(pair[1]))
    feed = main_feed(analysis.evidence)
    if feed is None:
        return []
    advice = [
        finding.settings for finding in analysis.report.findings if finding.settings and finding.loader == feed.info.id
    ]
    together = {name: value for one in reversed(advice) for name, value in one.items()}
    candidates = [settings | change for change in (together, *advice) if change]
    workers = feed.info.num_workers
    if not (feed.info.iterable or feed.record.on_device):
        if analysis.evidence.shares[DATA] > STILL_WAITING and workers < feed.most_workers[0]:
            candidates.append(settings | {"num_workers": workers + max(1, workers // ONE_MORE_FOR_EACH)})
        elif "num_workers" in settings and workers > 1:
            candidates.append(settings | {"num_workers": workers - 1})
    # A trial sets DataLoader's own arguments. It is no use to try one that the user could not then set.
    fixed = {*feed.record.origin.fixed, *["num_workers"] * feed.info.iterable}
    return [candidate for candidate in candidates if fixed.isdisjoint(candidate)]
