"""The training process's side of every DataLoader: its settings, its epochs, and the wait for each batch."""

from __future__ import annotations

import multiprocessing
import weakref
from collections.abc import Callable
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data import dataloader as torch_loaders

from gpuflow.probes.core.fetches import DESCRIBED_BATCHES, NO_BATCH
from gpuflow.probes.core.interfaces import LoaderState
from gpuflow.probes.core.patches import Function
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.roots import is_user_file
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.stacks import call_site
from gpuflow.probes.origins import origin
from gpuflow.probes.origins.making import Making, find_making, observe_making
from gpuflow.probes.pytorch import tensors
from gpuflow.probes.pytorch.overrides import Overrides
from gpuflow.record.frames import RawFrame

STATE = "_gpuflow_loader"  # set on iterators, which cannot be pickled anyway


class _Created(NamedTuple):
    site: tuple[RawFrame, ...]
    overridden: list[str]
    dataset: int  # its id
    making: Making | None


class LoaderProbe:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.overrides = Overrides(process.settings)
        self.before_fetch: Callable[[Any], None] | None = None  # gets the iterator, and may end its epoch
        self._created: dict[int, _Created] = {}

    def install(self) -> None:
        self._hook_creation()
        self._hook_iterators()

    @guarded("loader creation")
    def _hook_creation(self) -> None:
        def noted(original: Function) -> Function:
            def __init__(loader: Any, /, *args: Any, **kwargs: Any) -> None:
                args, kwargs = self._creating(original, loader, args, kwargs) or (args, kwargs)
                original(loader, *args, **kwargs)

            return __init__

        self.process.patches.wrap(DataLoader, "__init__", noted)

    @guarded("loader creation")
    def _creating(self, constructor: Function, loader: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        dataset = id(args[0] if args else kwargs.get("dataset"))
        site, making = tuple(call_site()), observe_making(type(loader))
        if not (site and is_user_file(site[0][0])) and not (making and making.builder):
            # Accelerate and Lightning rebuild the user's loader. The line to change is still the original's.
            first = next((known for known in reversed(self._created.values()) if known.dataset == dataset), None)
            site, making = (first.site, first.making) if first else (site, making)
        while site and site[0][2] == "__init__" and len(site) > 1 and type(loader) is not DataLoader:
            site = site[1:]  # a subclass only passes its caller's settings on
        changed: list[str] = []
        if not self.process.dormant:
            args, kwargs, changed = self.overrides.apply(constructor, site, args, kwargs)
        self._remember(loader, _Created(site, changed, dataset, making))
        return args, kwargs

    def _built_earlier(self, loader: Any) -> _Created:
        making = find_making(loader)
        site = (making.found_at,) if making and making.found_at else tuple(call_site())
        return self._remember(loader, _Created(site, [], 0, making))

    def _remember(self, loader: Any, created: _Created) -> _Created:
        self._created[id(loader)] = created
        weakref.finalize(loader, self._created.pop, id(loader), None).atexit = False
        return created

    @guarded("loader")
    def _hook_iterators(self) -> None:
        base, process, patches = torch_loaders._BaseDataLoaderIter, self.process, self.process.patches

        def timed(original: Function) -> Function:
            def __next__(iterator: Any) -> Any:
                if is_dynamo_compiling() or process.dormant:
                    return original(iterator)
                state, fetches = iterator.__dict__.get(STATE), process.fetches
                # An iterator may outlive a recording, and take its state into the next.
                if (state is None or state.owner is not fetches) and not (state := self._adopt(iterator)):
                    return original(iterator)
                started = fetches.begin(state)
                try:
                    if self.before_fetch:
                        self.before_fetch(iterator)
                    batch = original(iterator)
                except BaseException as error:
                    fetches.end(state, started, NO_BATCH, isinstance(error, StopIteration))
                    raise
                fetches.end(state, started, batch)
                return batch

            return __next__

        def hook_subclass(subclass: type, /, **_: Any) -> None:
            for name in ("__init__", "_reset"):
                if name in vars(subclass):
                    patches.wrap(subclass, name, self._epoch_start)

        patches.wrap(base, "__next__", timed)
        patches.replace(base, "__init_subclass__", classmethod(guarded("loader")(hook_subclass)))
        subclasses = base.__subclasses__()
        for subclass in subclasses:
            subclasses += subclass.__subclasses__()
            hook_subclass(subclass)

    def _epoch_start(self, original: Function) -> Function:
        def start(iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
            loader, fetches = args[0] if args else kwargs.get("loader"), self.process.fetches
            if getattr(fetches.starting, "loader", None) or (state := self._state_of(iterator, loader)) is None:
                return original(iterator, *args, **kwargs)
            fetches.starting.loader = state
            began, started = perf_counter(), fetches.begin(state)
            try:
                return original(iterator, *args, **kwargs)
            finally:
                fetches.starting.loader = None
                fetches.epoch_edge(state, began, False)
                fetches.end(state, started, NO_BATCH)

        return start

    @guarded("loader")
    def _state_of(self, iterator: Any, loader: Any) -> LoaderState | None:
        fetches, writer = self.process.fetches, self.process.recorder.writer
        if self.process.dormant or not hasattr(loader, "num_workers"):
            return None
        if getattr(iterator.__dict__.get(STATE), "owner", None) is not fetches:
            created = self._created.get(id(loader)) or self._built_earlier(loader)
            settings = {**_settings(loader), "overridden": created.overridden}
            iterator.__dict__[STATE] = fetches.register(
                created.site,
                settings,
                _known_length(loader),
                lambda identity: origin.write(writer, identity, loader, settings, created.making),
            )
        return iterator.__dict__[STATE]  # type: ignore[no-any-return]

    @guarded("loader")
    def _adopt(self, iterator: Any) -> LoaderState:
        """It was made before this recording, so only the wait for it can be timed."""
        settings = {"type": "DataLoader", "dataset": type(iterator._dataset).__name__, "configurable": False}
        state = iterator.__dict__[STATE] = self.process.fetches.register(tuple(call_site()), settings)
        return state

    @guarded("batch shape")
    def read_batch(self, state: LoaderState, batch: Any, counts: bool) -> None:
        if state.shapes and (elements := state.elements) > state.largest[0]:
            state.largest = elements, state.shapes  # one behind, so that a failing batch is compared with earlier ones
        if (shapes := tensors.quick_shapes(batch)) != state.shapes:
            state.shapes, state.elements = shapes, sum([shape.numel() for shape in shapes])
        self.process.tracker.elements += state.elements * counts
        if state.fetched in DESCRIBED_BATCHES:
            found = list(islice(tensors.leaves(batch), tensors.MAX_LEAVES))
            plain = [leaf for leaf in found if tensors.is_plain_tensor(leaf)]
            rows = {tensor.shape[0] for tensor in plain if tensor.ndim}
            self.process.recorder.writer.event(
                "batch",
                loader=state.id,
                bytes=sum(map(tensors.size_of, plain)),
                tensors=len(plain),
                other_leaves=len(found) - len(plain),
                shapes=tensors.describe(plain),
                on_device=any(not tensor.is_cpu for tensor in plain),
                rows=rows.pop() if len(rows) == 1 else None,
            )


def _known_length(loader: Any) -> int | None:
    """len() changes a loader over an iterable dataset, and a custom sampler's may be slow or draw random numbers."""
    if isinstance(loader.dataset, IterableDataset):
        return None
    sampler = inner = getattr(loader, "_index_sampler", None)
    while inner is not None:
        if not type(inner).__module__.startswith(("torch.", "accelerate.", "builtins")):
            return None
        inner = getattr(inner, "batch_sampler", getattr(inner, "sampler", None))
    try:
        return len(sampler)  # type: ignore[arg-type]
    except Exception:
        return None


def _settings(loader: Any) -> dict[str, Any]:
    context = getattr(loader, "multiprocessing_context", None)
    default_start = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    batch_size = getattr(loader, "batch_size", None) or getattr(
        getattr(loader, "batch_sampler", None), "batch_size", None
    )
    return {
        "type": type(loader).__name__,
        "dataset": type(loader.dataset).__name__,
        "iterable": isinstance(loader.dataset, IterableDataset),
        "batch_size": batch_size if isinstance(batch_size, int) else None,
        "num_workers": int(loader.num_workers),
        "pin_memory": bool(loader.pin_memory),
        "persistent_workers": bool(getattr(loader, "persistent_workers", False)),
        "prefetch_factor": getattr(loader, "prefetch_factor", None) if loader.num_workers else None,
        "in_order": getattr(loader, "in_order", None),
        "start_method": getattr(context, "_name", None) or default_start,
    }
