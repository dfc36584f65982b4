"""A DataLoader's settings and length, read without running any of the job's code."""

from __future__ import annotations

import multiprocessing
from typing import Any

from torch.utils.data import IterableDataset

from gpuflow.probes.core.objects import attributes, class_attribute, field, is_a
from gpuflow.probes.pytorch.lengths import length_of


def settings_of(loader: Any) -> dict[str, Any]:
    fields = attributes(loader)
    context = fields.get("_DataLoader__multiprocessing_context")
    default_start = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    workers, in_order = _number(fields["num_workers"]) or 0, _number(fields.get("in_order"))
    return {
        "type": type(loader).__name__,
        "dataset": type(fields.get("dataset")).__name__,
        "iterable": is_a(fields.get("dataset"), IterableDataset),
        "batch_size": _number(fields.get("batch_size")) or _number(field(fields.get("batch_sampler"), "batch_size")),
        "num_workers": workers,
        "pin_memory": bool(_number(fields.get("pin_memory"))),
        "persistent_workers": bool(_number(fields.get("persistent_workers"))),
        "prefetch_factor": _number(fields.get("prefetch_factor")) if workers else None,
        "in_order": None if in_order is None else bool(in_order),
        "start_method": class_attribute(type(context), "_name") or default_start,
    }


def batches_in(loader: Any, calls_len: bool) -> int | None:
    if is_a(field(loader, "dataset"), IterableDataset):
        return None
    batched = field(loader, "batch_sampler")
    sampler = field(loader, "sampler") if batched is None else batched
    if not calls_len:
        return length_of(sampler)
    try:
        return len(sampler)
    except Exception:
        return None


def _number(value: Any) -> int | None:
    is_plain = type(value) in (int, bool) or (type(value).__module__ == "numpy" and value.ndim == 0)
    return int(value) if is_plain else None
