"""Applies `--set` to DataLoaders as they are built."""

from __future__ import annotations

import inspect
import json
from collections.abc import Sequence
from typing import Any

from torch.utils.data import IterableDataset

from gpuflow.probes.core.patches import Function
from gpuflow.probes.core.roots import is_user_file
from gpuflow.record import environment
from gpuflow.record.frames import RawFrame

_NEED_WORKERS = {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None, "timeout": 0}


class Overrides:
    def __init__(self, settings: dict[str, str]) -> None:
        self._wanted: dict[str, Any] = json.loads(settings.get(environment.OVERRIDES, "{}"))
        self._sites = self._wanted.pop("sites", None)

    def apply(
        self, constructor: Function, site: Sequence[RawFrame], args: Any, kwargs: Any
    ) -> tuple[Any, Any, list[str]]:
        """The arguments to use, and the names of those that were set."""
        line = next(([file, number] for file, number, _ in site if is_user_file(file)), None)
        if not self._wanted or (self._sites and line not in self._sites):
            return args, kwargs, []
        signature = inspect.signature(constructor)
        try:
            given = dict(signature.bind(None, *args, **kwargs).arguments)
        except TypeError:
            return args, kwargs, []  # torch will raise its own error
        del given["self"]
        wanted = {name: value for name, value in self._wanted.items() if name in signature.parameters}
        if isinstance(given["dataset"], IterableDataset):
            wanted.pop("num_workers", None)  # each worker iterates its own copy, so the count changes the samples
        if given.get("batch_sampler") is not None or given.get("batch_size", 1) is None:
            wanted.pop("batch_size", None)
        given |= wanted
        if not given.get("num_workers"):
            given |= _NEED_WORKERS
        return (), given, [name for name, value in wanted.items() if given[name] == value]
