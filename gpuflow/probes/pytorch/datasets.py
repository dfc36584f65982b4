"""Describes a loader's dataset as each epoch begins: what workers would copy, and what the job changes in it."""

from __future__ import annotations

import io
import re
import weakref
from collections import deque
from itertools import islice
from types import FunctionType
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Subset, TensorDataset, default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gpuflow.probes.core.interfaces import LoaderState
from gpuflow.probes.core.objects import class_attribute, field, is_a
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.reach import SCALARS, Reach, Reached, lineage, package_of, reach
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch import randomness, tensors
from gpuflow.probes.pytorch.loader_settings import length_of
from gpuflow.record.unpatched import perf_counter

EARLY_EPOCHS, SHARE_OF_TIME = 4, 0.002  # Later epochs are inspected only as often as this share of time allows.
MOST_NAMED = 3
# A forked worker shares these with its parent and with the other workers: a position in a file, or a connection.
_HANDLES = {
    "h5py": ("File", "Dataset", "Group"), "tables": ("File", "Node"), "netCDF4": ("Dataset", "Variable"),
    "lmdb": ("Environment", "Transaction"), "builtins": ("Environment", "Transaction"), "plyvel": ("DB",),
    "sqlite3": ("Connection", "Cursor"), "psycopg": ("Connection",), "psycopg2": ("connection", "cursor"),
    "pymysql": ("Connection",), "mysql": ("MySQLConnectionAbstract",), "pymongo": ("MongoClient",),
    "sqlalchemy": ("Connection", "Session"), "duckdb": ("DuckDBPyConnection",), "_duckdb": ("DuckDBPyConnection",),
    "zipfile": ("ZipFile",), "tarfile": ("TarFile",), "_socket": ("socket",), "shelve": ("Shelf",),
    "cv2": ("VideoCapture",), "decord": ("VideoReader",), "av": ("Container",), "soundfile": ("SoundFile",),
    "rasterio": ("DatasetBase",), "openslide": ("OpenSlide",), "pysam": ("HTSFile", "FastaFile"),
}  # fmt: skip
_ROOTS = ("dataset", "collate_fn")
_SET_BY_USERS = re.compile(r"^dataset\.[a-z]\w*$|epoch$")
_FILES = (io.BufferedReader, io.BufferedRandom, io.FileIO)


def contents_of(dataset: Any, collate: Any) -> Reach:
    return reach(dict(zip(_ROOTS, (dataset, collate))), _is_leaf)


def _is_leaf(value: Any) -> bool:
    return is_a(value, torch.Tensor, io.IOBase, _BaseDataLoaderIter) or bool(
        _handle_name(value) or randomness.method_of(value)
    )


def _handle_name(value: Any) -> str | None:
    stream = io.TextIOWrapper.buffer.__get__(value) if is_a(value, io.TextIOWrapper) else value
    stream = field(stream, "fileobj", stream) if package_of(stream) == "gzip" else stream
    if type(stream) in _FILES:
        return "file" if not stream.closed and stream.readable() else None
    known = (f"{package}.{name}" for package, name in lineage(value) if name in _HANDLES.get(package, ()))
    name = next(known, None)
    return name and name.replace("builtins.", "lmdb.")  # lmdb's native classes do not name their module.


def outline(found: list[Reached], with_settings: bool = False) -> dict[str, int]:
    """Gives a checksum of each value that could change what is loaded. Of a container, it reads the first items."""
    sums = {}
    for path, value, _, own, setting in found:
        # A library's transform stores its last random draw, so its settings are compared only between epochs.
        if not (own or _SET_BY_USERS.search(path) or (setting and with_settings)):
            continue
        kind = type(value)
        if kind in SCALARS:
            sums[path] = hash(value) if value == value else 0  # each NaN has a hash of its own
        elif kind in (list, tuple, deque, dict, set):
            first = (hash(one) if type(one) in SCALARS else id(one) for one in islice(value, 8))
            sums[path] = hash((len(value), *first))
        elif lineage(value)[0] == ("numpy", "ndarray") and not value.dtype.hasobject:
            sums[path] = hash((value.shape, value.flat[:8].tobytes()))
        elif path not in _ROOTS:
            sums[path] = id(value)
    return sums


def lengths(found: list[Reached]) -> dict[str, int]:
    return {one.path: len(one.value) for one in found if type(one.value) in (list, deque, dict, set)}


def changed(before: dict[str, int], after: dict[str, int]) -> list[str]:
    return [path for path, value in before.items() if after.get(path, value) != value]


class DatasetProbe:
    def __init__(self, process: SharedState) -> None:
        self._process = process
        self._seen: weakref.WeakKeyDictionary[LoaderState, _Seen] = weakref.WeakKeyDictionary()

    @guarded("dataset")
    def epoch_begins(self, state: LoaderState, loader: Any) -> None:
        seen = self._seen.get(state) or self._seen.setdefault(state, _Seen(weakref.ref(loader)))
        seen.epochs, started = seen.epochs + 1, perf_counter()
        seen.watches_the_end = False
        if seen.epochs > EARLY_EPOCHS and started < seen.due:
            return
        with tensors.unseen():
            contents = contents_of(field(loader, "dataset"), field(loader, "collate_fn"))
            seen.fields = seen.fields or {**_of_dataset(loader, contents), **_of_sampling(loader)}
        before, now = seen.outline, outline(contents.found, with_settings=True)
        seen.watches_the_end = not field(loader, "num_workers") and seen.epochs < EARLY_EPOCHS
        seen.outline = now if field(loader, "num_workers") else outline(contents.found)
        if seen.epochs > 1:
            known = seen.fields.get("changed_between_epochs", [])
            seen.fields["changed_between_epochs"] = list(dict.fromkeys(known + changed(before, now)))[:16]
            seen.fields["rebuilt"] = seen.loader() is not loader
        if seen.fields != seen.written:
            seen.written = dict(seen.fields)
            self._process.recorder.writer.event("dataset", loader=state.id, **seen.fields)
        seen.due = started + (perf_counter() - started) / SHARE_OF_TIME

    @guarded("dataset")
    def epoch_ends(self, state: LoaderState, iterator: Any) -> None:
        """Takes a new outline, so that changes made by the transforms are not blamed on the script."""
        if (seen := self._seen.get(state)) and seen.watches_the_end:
            seen.watches_the_end = False
            with tensors.unseen():
                found = contents_of(field(iterator, "_dataset"), field(iterator, "_collate_fn")).found
            seen.outline = outline(found, with_settings=True) | seen.outline


class _Seen:
    def __init__(self, loader: weakref.ref[Any]) -> None:
        self.loader, self.epochs, self.due, self.watches_the_end = loader, 0, 0.0, False
        self.outline: dict[str, int] = {}
        self.fields: dict[str, Any] = {}
        self.written: dict[str, Any] = {}


def _of_dataset(loader: Any, contents: Reach) -> dict[str, Any]:
    """Describes the dataset before its first batch. A file that it opens later would be opened in each worker."""
    objects = [one for one in contents.found if type(one.value) not in SCALARS]
    dataset = inner = field(loader, "dataset")
    while class_attribute(type(inner), "__getitem__") is Subset.__getitem__:
        inner = field(inner, "dataset")
    on_gpu = (path for path, value, *_ in objects if is_a(value, torch.Tensor) and tensors.is_cuda(value))
    start = field(loader, "worker_init_fn")
    return {
        "complete": contents.complete,
        "library": package_of(inner),
        "handles": [[path, name] for path, value, *_ in objects if (name := _handle_name(value))][:MOST_NAMED],
        "on_gpu": next(on_gpu, None),
        "reads_a_loader": any(is_a(one.value, _BaseDataLoaderIter) for one in objects),
        "has_set_epoch": class_attribute(type(inner), "set_epoch") is not None,
        "takes_lists": class_attribute(type(inner), "__getitem__") is TensorDataset.__getitem__,
        "plain_collate": field(loader, "collate_fn") is default_collate and type(loader) is DataLoader,
        "worker_init": start and (f"{start.__module__}.{start.__name__}" if type(start) is FunctionType else "?"),
        "shards": _count_of_shards(objects),
        "epoch_for_each_worker": package_of(dataset) == "webdataset" and field(dataset, "nsamples", -1) > 0,
    }


def _count_of_shards(objects: list[Reached]) -> int | None:
    """Counts the files of a stream that a library divides by file. More workers than files would get nothing."""
    for _, value, *_ in objects:
        if lineage(value)[0] == ("webdataset", "SimpleShardList"):
            return len(field(value, "urls"))
        if lineage(value)[0] == ("datasets", "IterableDataset"):
            return int(getattr(value, "num_shards", None) or value.n_shards)
    return None


def _of_sampling(loader: Any) -> dict[str, Any]:
    batcher, sampler = field(loader, "batch_sampler"), field(loader, "sampler")
    collates = batcher is not None
    batcher = batcher if collates else sampler
    if is_plain := type(batcher) is BatchSampler:
        sampler = field(batcher, "sampler")
    part = field(sampler, "rank", field(batcher, "process_index"))  # DistributedSampler's, and Accelerate's
    return {
        "collates": collates,
        "sampler": type(sampler).__name__ if is_plain else None,
        "drop_last": field(batcher, "drop_last") is True,
        "samples": length_of(sampler) if is_plain else None,
        "with_replacement": field(sampler, "replacement") is True,
        "part": part if type(part) is int else None,
    }
