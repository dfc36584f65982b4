"""The training process's side of every DataLoader: its settings, its epochs, and the wait for each batch."""

from __future__ import annotations

import multiprocessing
import os
import threading
import weakref
from itertools import islice
from threading import get_ident
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data import dataloader as torch_loaders

from gpuflow.probes import tensors
from gpuflow.probes.overrides import Overrides
from gpuflow.probes.patches import Function
from gpuflow.probes.safety import guarded
from gpuflow.probes.stacks import call_site
from gpuflow.probes.steps import LoaderState
from gpuflow.record.frames import RawFrame, is_user_file
from gpuflow.record.schema import EPOCHS, NO_LOADER

if TYPE_CHECKING:
    from gpuflow.probes.session import Session

STATE = "_gpuflow_loader"  # set on iterators, which cannot be pickled anyway
NO_BATCH = object()
MAX_LOADERS = 1000
DESCRIBED_BATCHES = (1, 16, 256)
BACKGROUND, NESTED = -1.0, -2.0  # in place of a start time, for a fetch that is not the loop's own wait


class LoaderProbe:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.overrides = Overrides(session.settings)
        self.starting = threading.local()  # `.loader` while an iterator is being built on this thread
        self._created: dict[int, tuple[tuple[RawFrame, ...], list[str], int]] = {}
        self._states: dict[str, LoaderState] = {}
        self._owner = object()  # an iterator may outlive a recording, and take its state into the next
        self._busy_in_background: LoaderState | None = None
        self._inner: LoaderState | None = None
        self._watching_waits = False

    def forget_states(self) -> None:
        self._states, self._owner, self.starting = {}, object(), threading.local()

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

        self.session.patches.wrap(DataLoader, "__init__", noted)

    @guarded("loader creation")
    def _creating(self, constructor: Function, loader: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        dataset = id(args[0] if args else kwargs.get("dataset"))
        site = tuple(call_site())
        if not (site and is_user_file(site[0][0])):
            # Accelerate and Lightning rebuild the user's loader. The line to change is still the original's.
            site = next((known for known, _, data in reversed(self._created.values()) if data == dataset), site)
        while site and site[0][2] == "__init__" and len(site) > 1 and type(loader) is not DataLoader:
            site = site[1:]  # a subclass only passes its caller's settings on
        changed: list[str] = []
        if not self.session.dormant:
            args, kwargs, changed = self.overrides.apply(constructor, site, args, kwargs)
        self._created[id(loader)] = site, changed, dataset
        weakref.finalize(loader, self._created.pop, id(loader), None).atexit = False
        return args, kwargs

    @guarded("loader")
    def _hook_iterators(self) -> None:
        base, patches = torch_loaders._BaseDataLoaderIter, self.session.patches

        def timed(original: Function) -> Function:
            def __next__(iterator: Any) -> Any:
                if is_dynamo_compiling():
                    return original(iterator)
                state, tracker = iterator.__dict__.get(STATE), self.session.tracker
                if state is tracker.expected and state and tracker.thread == get_ident():
                    tracker.expected, tracker.in_fetch, began = None, True, perf_counter()
                    try:
                        batch = original(iterator)
                    except BaseException as error:
                        tracker.leave_routine()
                        self.fetch_ends(state, began, NO_BATCH, isinstance(error, StopIteration))
                        raise
                    tracker.routine_fetch_ended(state, began)
                    if tracker.clock or self.session.distributed:  # shapes explain OOMs and uneven ranks
                        self._note_batch(state, batch, True)
                    return batch
                if (state is None or state.owner is not self._owner) and not (state := self._adopt(iterator)):
                    return original(iterator)
                started = self.fetch_begins(state)
                try:
                    if self.session.trial:
                        self.session.trial.check_epoch(iterator)
                    batch = original(iterator)
                except BaseException as error:
                    self.fetch_ends(state, started, NO_BATCH, isinstance(error, StopIteration))
                    raise
                self.fetch_ends(state, started, batch, False)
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
            loader = args[0] if args else kwargs.get("loader")
            if getattr(self.starting, "loader", None) or (state := self._state_of(iterator, loader)) is None:
                return original(iterator, *args, **kwargs)
            self.starting.loader = state
            began, started = perf_counter(), self.fetch_begins(state)
            try:
                return original(iterator, *args, **kwargs)
            finally:
                self.starting.loader = None
                self.epoch_edge(state, began, False)
                self.fetch_ends(state, started, NO_BATCH, False)

        return start

    @guarded("loader")
    def _state_of(self, iterator: Any, loader: Any) -> LoaderState | None:
        if self.session.dormant or not hasattr(loader, "num_workers"):
            return None
        if getattr(iterator.__dict__.get(STATE), "owner", None) is not self._owner:
            site, changed, _ = self._created.get(id(loader)) or (tuple(call_site()), [], 0)
            iterator.__dict__[STATE] = self.register(
                site, {**_settings(loader), "overridden": changed}, _known_length(loader)
            )
        return iterator.__dict__[STATE]  # type: ignore[no-any-return]

    @guarded("loader")
    def _adopt(self, iterator: Any) -> LoaderState | None:
        """It was made before this recording, so only the wait for it can be timed."""
        if self.session.dormant:
            return None
        settings = {"type": "DataLoader", "dataset": type(iterator._dataset).__name__, "configurable": False}
        state = iterator.__dict__[STATE] = self.register(tuple(call_site()), settings, None)
        return state

    def register(self, site: tuple[RawFrame, ...], settings: dict[str, Any], length: int | None) -> LoaderState:
        # One line often builds both the training and the validation loader, and only their lengths differ.
        key = repr((site, settings, length if len(self._states) < MAX_LOADERS // 10 else None))
        if key not in self._states:
            if len(self._states) >= MAX_LOADERS:
                return LoaderState(NO_LOADER, self._owner)
            state = self._states[key] = LoaderState(len(self._states), self._owner)
            writer = self.session.recorder.writer
            state.description = {"id": state.id, "site": writer.stack_id(site), "length": length, **settings}
            writer.event("loader", **state.description)
        return self._states[key]

    @guarded("loader")
    def fetch_begins(self, state: LoaderState) -> float | None:
        tracker = self.session.tracker
        if tracker.thread != get_ident():
            if self.session.dormant:
                return None
            if tracker.thread is not None or threading.current_thread() is not threading.main_thread():
                self._runs_in_background(state)
                return BACKGROUND
            tracker.adopt_thread()
        if state.background == tracker.thread:  # the thread that fetched first turned out to be the loop itself
            state.background = None
            self.session.recorder.writer.event("loader", **state.description)
        if tracker.in_fetch:
            self._inner = state
            return NESTED
        return tracker.fetch_begins(state)

    @guarded("loader")
    def fetch_ends(self, state: LoaderState, started: float | None, batch: Any, exhausted: bool) -> None:
        if started is None:
            return
        tracker = self.session.tracker
        if batch is not NO_BATCH:
            self._note_batch(state, batch, started != NESTED)
        if started == BACKGROUND:
            self._busy_in_background = None
            tracker.fetches += batch is not NO_BATCH
        elif started != NESTED:
            # Advice about a wrapped DataLoader belongs to that loader, not to its wrapper.
            owner, self._inner = self._inner or state, None
            if exhausted:
                self.epoch_edge(owner, started, True)
            tracker.fetch_ends(owner, started, batch is not NO_BATCH, exhausted)

    @guarded("loader")
    def epoch_edge(self, state: LoaderState, started: float, ended: bool) -> None:
        duration = perf_counter() - started
        self.session.recorder.writer.row(EPOCHS, started, duration, self.session.tracker.step, state.id, ended)

    @guarded("batch shape")
    def _note_batch(self, state: LoaderState, batch: Any, counts: bool) -> None:
        if state.shapes and (elements := state.elements) > state.largest[0]:
            state.largest = elements, state.shapes  # one behind, so that a failing batch is compared with earlier ones
        if (shapes := tensors.quick_shapes(batch)) != state.shapes:
            state.shapes, state.elements = shapes, sum([shape.numel() for shape in shapes])
        self.session.tracker.elements += state.elements * counts
        state.fetched += 1
        if state.fetched in DESCRIBED_BATCHES:
            found = list(islice(tensors.leaves(batch), tensors.MAX_LEAVES))
            plain = [leaf for leaf in found if tensors.is_plain_tensor(leaf)]
            self.session.recorder.writer.event(
                "batch",
                loader=state.id,
                bytes=sum(map(tensors.size_of, plain)),
                tensors=len(plain),
                other_leaves=len(found) - len(plain),
                shapes=tensors.describe(plain),
                on_device=any(not tensor.is_cpu for tensor in plain),
            )

    def fetches_here(self) -> bool:
        """Whether this thread has been through a few batches, and is not inside another now."""
        mine = (state for state in list(self._states.values()) if state.background == get_ident())
        return self._busy_in_background is None and any(state.fetched >= 2 for state in mine)

    def _runs_in_background(self, state: LoaderState) -> None:
        """Its time in `next` is not the loop's wait. The loop waits on a queue, and so on a condition."""
        self._busy_in_background = state
        if not state.background:
            state.background = get_ident()
            self.session.recorder.writer.event("loader", **state.description, background=True)
        if self._watching_waits:
            return
        self._watching_waits = True

        def timed(original: Function) -> Function:
            def wait(*args: Any, **kwargs: Any) -> Any:
                if (begun := self._wait_begins(state)) is None:
                    return original(*args, **kwargs)
                try:
                    return original(*args, **kwargs)
                finally:
                    self._wait_ends(*begun)

            return wait

        self.session.patches.wrap(threading.Condition, "wait", timed)

    @guarded("background loader")
    def _wait_begins(self, first: LoaderState) -> tuple[LoaderState, float] | None:
        tracker = self.session.tracker
        if tracker.thread != get_ident() or tracker.in_fetch or self.session.dormant:
            return None
        # The loading thread may be between two fetches, but a wait on a queue is still a wait for it.
        state = self._busy_in_background or (first if first.background and _waits_on_queue() else None)
        return (state, tracker.fetch_begins(state)) if state else None

    @guarded("background loader")
    def _wait_ends(self, state: LoaderState, started: float) -> None:
        self.session.tracker.fetch_ends(state, started, 0)


def _waits_on_queue() -> bool:
    return any(os.path.basename(file) == "queue.py" and function == "get" for file, _, function in call_site()[:2])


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
