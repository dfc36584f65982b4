"""What the causes of slow loading share: the best settings for a loader, and the shape of its findings."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpuflow import units
from gpuflow.analysis import lines, search
from gpuflow.analysis.causes.registry import NOTICEABLE, cause, line_fields, loader_line
from gpuflow.analysis.evidence import Evidence, Feed
from gpuflow.analysis.lines import Culprit, Stack
from gpuflow.analysis.loaders import LoaderRecord
from gpuflow.analysis.model import DATA, Finding, Settings
from gpuflow.analysis.replay import TRUSTED_ERROR, Replay, Scenario, handover_of_contents
from gpuflow.record.frames import module_of

SIDE_EFFECTS = {
    "num_workers": "Each worker has its own random stream and its own copy of the dataset, so augmentations differ.",
    "persistent_workers": "Workers keep their random streams, and miss changes such as dataset.set_epoch().",
    "prefetch_factor": "More batches wait in shared memory.",
    "in_order": "Batches arrive in a different order on each run.",
    "pin_memory": "Pinned batches use RAM that cannot be swapped.",
}
SMALL_ROW = 32 * units.KIB
TINY_SAMPLE, LARGE_BATCH = 40e-6, 16
CROWDING_SHARE = 0.1  # of a rank's cores


class Starved:
    """A loader that the device waits for."""

    def __init__(self, evidence: Evidence, feed: Feed, replay: Replay) -> None:
        self.evidence, self.feed, self.replay = evidence, feed, replay
        self.record, self.info, self.recorded = feed.record, feed.info, replay.recorded
        self.ceiling = 1 / max(1 - feed.shared_loss, 0.01)
        self.name = "the evaluation loader" if self.record.evaluates else "the loader"

    @functools.cached_property
    def stacks(self) -> lines.Weights:
        """Loaders in the training process share its samples, which show mostly the one that loads longest."""
        here = [one for one in (self.record, *self.record.companions) if not one.info.num_workers]
        if self.record in here and max(here, key=lambda one: one.fetches * one.mean("wall")) is not self.record:
            return {}
        return self.record.stacks()

    def culprit(self, keep: Callable[[Stack], bool] = lambda stack: True) -> Culprit | None:
        return next(iter(lines.culprits({stack: weight for stack, weight in self.stacks.items() if keep(stack)})), None)

    def more_workers(self, base: Scenario) -> Scenario:
        """New workers would restart each epoch, so keeping them is part of the same advice."""
        lasting = replace(base, persistent=base.persistent or not base.workers)
        best = search.best_workers(self.replay, lasting, self.feed.most_workers[0], self.ceiling)
        if best.workers == base.workers:
            return base
        return search.if_it_helps(self.replay, replace(best, persistent=base.persistent), best)

    @functools.cached_property
    def with_workers(self) -> Scenario:
        return self.more_workers(self.recorded)

    @functools.cached_property
    def tail_share(self) -> float:
        """The share of loading time that a few slow batches take beyond the ordinary ones."""
        batches = self.record.batches
        wall = np.maximum(batches["cpu"] + batches["io"] - self.record.collecting, 0)[batches["first"] == 0]
        if len(wall) < 10:
            return 0.0
        slow = wall > 4 * np.median(wall)
        return float(wall[slow].sum() / wall.sum()) if slow.sum() >= 2 and slow.mean() < 0.25 else 0.0

    @property
    def heavy_tail(self) -> bool:
        return self.tail_share >= 0.4 and not self.row_by_row

    @functools.cached_property
    def row_by_row(self) -> bool:
        samples = self.record.mean("samples")
        in_tables = sum(weight for stack, weight in self.stacks.items() if _indexes_a_table(stack))
        if in_tables > 0.5 * sum(self.stacks.values()) and samples > 1:
            return True
        default_collate = self.collate_culprit is None or not self.collate_culprit.stack
        cheap = self.record.mean("load") < TINY_SAMPLE * samples and (self.record.cpu_share or 0) > 0.6
        # Small rows, evenly slow: large ones cost by their bytes, and a slow few are another cause.
        cheap &= self.tail_share < 0.7 and (not self.record.batch or self.record.batch.bytes < SMALL_ROW * samples)
        ordinary_collate = default_collate or self.record.mean("collate") < self.record.mean("load")
        return (
            samples >= LARGE_BATCH
            and cheap
            and ordinary_collate
            and self.record.mean("collate") < TINY_SAMPLE * samples
        )

    @property
    def crowded(self) -> bool:
        return self.info.num_workers > 0 and self.record.mean("queued") >= 0.3 * self.record.mean("wall")

    @property
    def crowded_by_threads(self) -> bool:
        """A worker's other threads do far more than handing batches over explains, and enough to crowd the cores."""
        record = self.record
        core_seconds = (record.per_batch("duration") or 0.0) * self.recorded.cores / self.replay.local_ranks
        least = max(0.5 * record.mean("cpu"), 6 * handover_of_contents(record.batch), CROWDING_SHARE * core_seconds)
        return self.crowded and record.mean("other_cpu") > least

    @functools.cached_property
    def collate_culprit(self) -> Culprit | None:
        return self.culprit(is_collating)

    def cost_evidence(self) -> list[str]:
        record, cpu = self.record, self.record.cpu_share
        facts = [
            f"The {self.evidence.device_word} waits {units.percent(self.feed.lost_share)} of the time for {self.name}.",
            f"A batch of {record.mean('samples'):.0f} takes {units.duration(record.mean('load'))} to load and "
            f"{units.duration(record.mean('collate'))} to collate, "
            f"with {units.plural(self.info.num_workers, 'worker')} "
            f"on {units.plural(self.evidence.cores, 'usable core')}.",
        ]
        if cpu is not None:
            facts.append(f"Of that, {units.percent(cpu)} is CPU time and {units.percent(1 - cpu)} is waiting on I/O.")
        if (transforms := record.transforms()) and transforms[0].share >= 0.25:
            top = transforms[0]
            facts.append(
                f"The transform {top.name} takes {top.ms_per_sample:.2f} ms a sample, {top.share:.0%} of loading."
            )
        return facts

    @property
    def shares_its_line(self) -> bool:
        """Then a change of its settings is a change of a partner's too."""
        return any(partner.created_at == self.record.created_at for partner in self.record.partners)

    def _alone_if_enough(self, scenario: Scenario) -> Scenario:
        if not self.record.partners or (self.shares_its_line and self.replay.settings(scenario)):
            return scenario
        alone = replace(scenario, together=False)
        return alone if self.replay.gain(alone) >= search.CLOSE_ENOUGH * self.replay.gain(scenario) else scenario

    def finding(self, name: str, scenario: Scenario, culprit: Culprit | None, **fields: Any) -> Finding:
        """The prediction is for `scenario`, and the settings are those of it that a DataLoader takes."""
        scenario = self._alone_if_enough(scenario)
        prediction = self.replay.predict(scenario)
        settings: Settings = fields.pop("settings", self.replay.settings(scenario))
        facts = [*fields.pop("evidence", []), *self.cost_evidence()]
        if together := bool(self.record.partners) and scenario.together:
            alone = self.replay.gain(replace(scenario, together=False))
            facts.append(
                f"{len(self.record.partners) + 1} loaders feed each step, and the gain is for changing all. "
                f"In this one alone it gives {units.ratio(alone)}."
            )
            fields["also_change_at"] = self.feed.other_sites
        most = 1 / max(1 - (self.feed.shared_loss if together else self.feed.lost_share), 0.01)
        if abs(self.replay.error) > TRUSTED_ERROR:
            outcome = "the range is wider" if prediction else "no gain is predicted"
            facts.append(f"The pipeline model misses the recorded run by {abs(self.replay.error):.0%}, so {outcome}.")
        if caveat := self.replay.caveat(scenario):
            facts.append(caveat)
        fields = {**line_fields(culprit), **fields}
        if settings:
            fields |= {"paste": loader_line(settings), "change_at": self.record.created_at}
        if prediction:
            ceiling = max(most, prediction.speedup)
            fields |= {
                "predicted_speedup": prediction.speedup,
                "speedup_range": (prediction.low, min(prediction.high, ceiling)),
                "next_bottleneck": self.evidence.next_bottleneck(DATA, prediction.speedup),
            }
        fields["stack"] = fields.get("stack") or lines.user_frames(self.record.site)
        fields["change_at"] = fields.get("change_at") or self.record.created_at
        return Finding(
            cause=name,
            evidence=facts,
            settings=settings,
            side_effects=[*(SIDE_EFFECTS[setting] for setting in settings), *fields.pop("side_effects", [])],
            ceiling=max(most, prediction.speedup if prediction else 1),
            rank=self.evidence.rank,
            loader=self.info.id,
            **fields,
        )


def is_collating(stack: Stack) -> bool:
    """A dataset is entered through a special method, and a collate function is not."""
    entry = next((frame for frame in reversed(stack[:-1]) if frame.function != "<listcomp>"), None)
    return entry is not None and entry.function not in ("__getitem__", "__getitems__", "__next__", "__iter__")


def _indexes_a_table(stack: Stack) -> bool:
    """The source counts too, because a stack read from a running job often lacks its briefest frames."""
    in_pandas = any(
        module_of(frame.file).startswith("pandas.core.") and frame.function == "__getitem__" for frame in stack
    )
    return in_pandas or re.search(r"\.i?(loc|at)\[", getattr(lines.first_user_frame(stack), "source", "")) is not None


def starved_loaders(evidence: Evidence) -> list[Starved]:
    if "starved" not in evidence.memo:
        feeds = [feed for feed in evidence.feeds if feed.lost_share >= NOTICEABLE]
        feeds.sort(key=lambda feed: -feed.lost_share)
        evidence.memo["starved"] = [Starved(evidence, feed, feed.replay) for feed in feeds if feed.replay]
    return list(evidence.memo["starved"])


def loader_cause(function: Callable[[Starved], Iterator[Finding]]) -> Callable[[Starved], Iterator[Finding]]:
    """Registers a cause that is tried on each starved loader."""

    @cause
    def on_each(evidence: Evidence) -> Iterator[Finding]:
        covered: list[LoaderRecord] = []  # by the advice for a partner
        for loader in starved_loaders(evidence):
            for finding in () if loader.record in covered else function(loader):
                if finding.also_change_at or (finding.settings and loader.shares_its_line):
                    covered += loader.record.partners
                yield finding

    return function
