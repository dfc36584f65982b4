"""Applies `--set` to DataLoaders as they are built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils.data import IterableDataset

from gpuflow.probes.core.objects import is_a
from gpuflow.probes.core.roots import is_user_file
from gpuflow.record import environment
from gpuflow.record.frames import RawFrame
from gpuflow.record.unpatched import json

_NEED_WORKERS = {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None, "timeout": 0}


class Overrides:
    def __init__(self, settings: dict[str, str]) -> None:
        self._wanted: dict[str, Any] = json.loads(settings.get(environment.OVERRIDES, "{}"))
        self._sites = self._wanted.pop("sites", None)

    def apply(self, site: Sequence[RawFrame], given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """From all of DataLoader's arguments: those to change, and the names of those that were set."""
        line = next(([file, number] for file, number, _ in site if is_user_file(file)), None)
        if not self._wanted or (self._sites and line not in self._sites):
            return {}, []
        wanted = {name: value for name, value in self._wanted.items() if name in given}
        if is_a(given["dataset"], IterableDataset):
            wanted.pop("num_workers", None)  # each worker iterates its own copy, so the count changes the samples
        if given["batch_sampler"] is not None or given["batch_size"] is None:
            wanted.pop("batch_size", None)
        changes = wanted if (given | wanted)["num_workers"] else wanted | _NEED_WORKERS
        return changes, [name for name, value in wanted.items() if changes[name] == value]
