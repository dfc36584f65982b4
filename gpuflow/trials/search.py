"""Chooses what `tune` tries next: loader settings, then one change to the model at a time, then repeats."""

from __future__ import annotations

from gpuflow.advice.edits import can_make
from gpuflow.analysis.repeats import check_losses, speedup_range
from gpuflow.analysis.thresholds import CLOSE_ENOUGH, WORTH_KEEPING
from gpuflow.analysis.whatif import main_feed
from gpuflow.results import COMPUTE, DATA, Settings
from gpuflow.trials.attempts import Attempts, Tried, of_loaders

STILL_WAITING = 0.03  # of the time: with less, no setting of a loader can show above the noise
ONE_MORE_FOR_EACH = 3  # workers, so that the next trial differs by more than the noise
CONTENDER = 0.75  # of the best speed: a cheaper setting that came this near in one run may really tie
FEWEST_ROUNDS = 2
CLEAR_GAIN = 1.1  # that needs no second look


def cost_of(tried: Tried) -> tuple[int, bool, int, int]:
    """What a setting asks of its user, to choose between those that tie."""
    settings, loaders = tried.settings, of_loaders(tried.settings)
    changes = len(settings) - len(loaders) + bool(settings)
    return changes, "in_order" in settings, settings.get("num_workers", 0), len(settings)


class Search:
    def __init__(self, attempts: Attempts, rounds: int) -> None:
        self._attempts, self._rounds = attempts, rounds
        self.baseline = attempts.start({})
        assert self.baseline.run
        self.baseline_run, self.out_of_time = self.baseline.run, False

    @property
    def fastest(self) -> Tried:
        return min(self._attempts.usable or [self.baseline], key=lambda one: one.seconds)

    def _has_time(self) -> bool:
        """For one more trial, and for the repeats at the end."""
        needed = (1 + 2 * min(self._rounds, FEWEST_ROUNDS)) * self.baseline.cost
        self.out_of_time |= self._attempts.time_left < needed
        return not self.out_of_time

    def try_loaders(self, most: int) -> None:
        feed = main_feed(self.baseline_run.evidence)
        as_written = {"num_workers": feed.info.num_workers} if feed else {}
        for _ in range(most):
            changes = (one for one in _loader_settings(self.fastest) if one != as_written)
            untried = (one for one in changes if not self._attempts.has_tried(one))
            if (settings := next(untried, None)) is None or not self._has_time():
                return
            base, tried = self.fastest, self._attempts.start(settings)
            tried.loss_check, tried.loss_difference = base.loss_check, base.loss_difference

    def try_speedups(self) -> None:
        """Each on top of those that were kept. Losses are held to two runs that have the same loader settings."""
        best = reference = self.choice()
        assert reference.run
        evidence = reference.run.evidence
        origins = [evidence.training_feed.record.origin] if evidence.training_feed else []
        knobs = [
            knob for knob in (evidence.arithmetic.untried() if evidence.arithmetic else []) if can_make(knob, origins)
        ]
        if knobs and self._has_time():
            self._attempts.repeat(reference)
        for knob in knobs:
            if not self._has_time():
                return
            if not (tried := self._attempts.start(best.settings | {knob.value: True})).times:
                continue
            tried.loss_check, tried.loss_difference = check_losses(tried.losses[0], reference.losses)
            if tried.loss_check == "not finite":
                tried.rejected = "Its loss became NaN or infinite."
            elif tried.loss_check == "diverges":
                tried.rejected = (
                    f"Its loss differed from that of the script as written, by up to {tried.loss_difference:.0%}."
                )
            elif WORTH_KEEPING < best.seconds / tried.seconds < CLEAR_GAIN and self._has_time():
                for one in (best, tried):
                    self._attempts.repeat(one)
            if not tried.rejected and best.seconds / tried.seconds > WORTH_KEEPING:
                best = tried

    def confirm(self) -> None:
        """Runs the baseline and the contenders in turn. The best of many single runs is partly the luckiest."""
        best = self.choice()
        near = [one for one in self._attempts.usable if best.seconds >= CONTENDER * one.seconds and one.settings]
        others = [one for one in near if one is not best and (one.seconds < best.seconds or not _speedups(best))]
        group = [self.baseline, *dict.fromkeys([best, *sorted(others, key=cost_of)[:1]])] if best.settings else []
        for number in range(self._rounds if group else 0):
            if number >= FEWEST_ROUNDS and self._attempts.time_left < sum(one.cost for one in group):
                return
            for one in group[::-1] if number % 2 else group:
                if not one.rejected:
                    self._attempts.repeat(one, confirming=True)

    def seconds_with(self, settings: Settings) -> float:
        return next((one for one in self._attempts.usable if one.settings == settings), self.baseline).seconds

    def range_of(self, tried: Tried, against: Tried) -> tuple[float, float] | None:
        runs = [one.times for one in self._attempts.usable]
        return speedup_range(against.confirming or against.times, tried.confirming or tried.times, runs)

    def choice(self) -> Tried:
        """The cheapest setting that ties with the fastest. After repeats, it must beat the baseline's noise."""
        usable = self._attempts.usable or [self.baseline]
        confirmed = [one for one in usable if one.confirming] if len(self.baseline.confirming) > 1 else []
        fastest = min(confirmed or usable, key=lambda one: one.seconds)

        def beats(one: Tried, other: Tried) -> bool:
            least = (self.range_of(one, other) or (1, 1))[0] if confirmed else 1 / CLOSE_ENOUGH
            return one.seconds < CLOSE_ENOUGH * other.seconds and least > 1

        if not beats(fastest, self.baseline):
            return self.baseline
        ties = [one for one in confirmed or usable if not beats(fastest, one) and beats(one, self.baseline)]
        return min(ties, key=cost_of)


def _speedups(tried: Tried) -> bool:
    return tried.settings != of_loaders(tried.settings)


def _loader_settings(best: Tried) -> list[Settings]:
    """First what the best trial's report advises, then pinning and lasting workers, then more workers or fewer."""
    assert best.run
    evidence, settings = best.run.evidence, best.settings
    if (feed := main_feed(evidence)) is None:
        return []
    advice = [one.settings for one in best.run.report.findings if one.settings and one.loader == feed.info.id]
    together = {name: value for one in reversed(advice) for name, value in one.items()}
    info, record, workers = feed.info, feed.record, feed.info.num_workers
    switches = {
        "pin_memory": evidence.on_gpu and not (info.pin_memory or record.on_device),
        "persistent_workers": workers
        and not info.persistent_workers
        and len(record.epoch_starts) > 1
        and record.may_keep_workers,
    }
    waits = 1 - evidence.shares[COMPUTE] > STILL_WAITING
    extras = {name: True for name, applies in switches.items() if applies and waits and record.can_set(name)}
    changes: list[Settings] = [together, dict(extras), *advice]
    if record.dataset.takes_more_workers and not info.iterable:
        if evidence.shares[DATA] > STILL_WAITING and workers < feed.most_workers[0]:
            changes.append({"num_workers": workers + max(1, workers // ONE_MORE_FOR_EACH)})
        elif "num_workers" in settings and workers > 1:
            changes.append({"num_workers": workers - 1})
    # A trial sets DataLoader's own arguments. It is no use to try one that the user could not then set.
    fixed = {*record.origin.fixed, *["num_workers"] * info.iterable}
    return [settings | change for change in changes if change and fixed.isdisjoint(change)]
