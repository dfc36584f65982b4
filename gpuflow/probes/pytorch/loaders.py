"""The training process's side of every DataLoader: its settings, its epochs, and the wait for each batch."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _MultiProcessingDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

from gpuflow.probes.core.edges import RESIZED
from gpuflow.probes.core.fetches import LAST_DESCRIBED, NO_BATCH
from gpuflow.probes.core.interfaces import LoaderState
from gpuflow.probes.core.objects import ByIdentity, field, is_a, namespace
from gpuflow.probes.core.patches import subclass_hook
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.reach import SCALARS, lineage, reach
from gpuflow.probes.core.roots import is_user_file
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.splicing import whole
from gpuflow.probes.core.stacks import call_site
from gpuflow.probes.core.wrapping import End
from gpuflow.probes.origins import origin
from gpuflow.probes.origins.making import Making, find_making, observe_making
from gpuflow.probes.pytorch import tensors, work
from gpuflow.probes.pytorch.datasets import DatasetProbe
from gpuflow.probes.pytorch.identity import in_process_group
from gpuflow.probes.pytorch.loader_settings import Overrides, batches_in, settings_of
from gpuflow.record.frames import RawFrame
from gpuflow.record.unpatched import perf_counter

_TORCHS_OWN = (_SingleProcessDataLoaderIter, _MultiProcessingDataLoaderIter)
DESCRIBED_AGAIN = 16  # A batch is described again after this many times as many batches.


class _Created(NamedTuple):
    site: tuple[RawFrame, ...]
    overridden: list[str]
    dataset: int  # the dataset's id()
    making: Making | None


class LoaderProbe:
    def __init__(self, process: SharedState) -> None:
        self.process = process
        self.overrides = Overrides(process.settings)
        self.before_fetch: Callable[[Any], None] | None = None  # gets the iterator, and may end its epoch
        self.on_built: Callable[[dict[str, Any]], None] = lambda given: None
        self.calls_len = False  # len() runs the job's code, so only a trial may call it.
        self.states: ByIdentity[LoaderState] = ByIdentity()  # keyed by iterator
        self._created: ByIdentity[_Created] = ByIdentity()
        self._overriding: set[int] = set()
        self._datasets = DatasetProbe(process)

    def install(self) -> None:
        self._hook_creation()
        self._hook_iterators()

    @guarded("loader creation")
    def _hook_creation(self) -> None:
        probe = self

        def creating(self: Any) -> Any:
            if not is_dynamo_compiling() and (construct := probe._creating(self, locals())):
                return construct()
            return whole()

        self.process.patches.splice("loader creation", creating)

    @guarded("loader creation")
    def _creating(self, loader: Any, variables: dict[str, Any]) -> Callable[[], None] | None:
        """If `--set` changes any argument, returns the call to make in place of this one."""
        if id(loader) in self._overriding:
            self._overriding.remove(id(loader))
            return None
        given = {name: value for name, value in variables.items() if not name.startswith("_") and name != "self"}
        dataset = id(given["dataset"])
        self.on_built(given)
        site, making = tuple(call_site()), observe_making(type(loader))
        if not (site and is_user_file(site[0][0])) and not (making and making.builder):
            # Accelerate and Lightning rebuild the user's loader. The line to change is still the original's.
            first = next((known for known in reversed(self._created.values()) if known.dataset == dataset), None)
            site, making = (first.site, first.making) if first else (site, making)
        while site and site[0][2] == "__init__" and len(site) > 1 and type(loader) is not DataLoader:
            site = site[1:]  # a subclass only passes its caller's settings on
        changes, changed = ({}, []) if self.process.dormant else self.overrides.apply(site, given)
        self._created.note(loader, _Created(site, changed, dataset, making))
        if not changes:
            return None
        self._overriding.add(id(loader))
        return functools.partial(inspect.unwrap(DataLoader.__init__), loader, **given | changes)

    def _built_earlier(self, loader: Any) -> _Created:
        making = find_making(loader)
        site = (making.found_at,) if making and making.found_at else tuple(call_site())
        return self._created.note(loader, _Created(site, [], 0, making))

    @guarded("loader")
    def _hook_iterators(self) -> None:
        probe, process, states = self, self.process, self.states

        def creating(iterator: Any, loader: Any) -> None:
            self._state_of(iterator, loader)

        def fetching(self: Any) -> Any:
            if (state := states.get(id(self)) or probe._adopt(self)) is None:
                return whole()
            fetches, batch, exhausted = process.fetches, NO_BATCH, False
            timed = fetches.begin(state)
            try:
                if probe.before_fetch:
                    probe.before_fetch(self)
                return (batch := whole())
            except StopIteration:
                exhausted = True
                raise
            finally:
                fetches.end(state, timed, batch, exhausted)
                if exhausted:
                    probe._datasets.epoch_ends(state, self)

        process.patches.wrap("iterator creation", creating, "loader")
        process.patches.splice("wait for a batch", fetching)
        for subclass in (subclasses := _BaseDataLoaderIter.__subclasses__()):
            subclasses += subclass.__subclasses__()
            self._hook_epoch_start(subclass)
        process.patches.replace("iterator subclasses", lambda base, _: subclass_hook(base, self._hook_epoch_start))

    @guarded("epoch")
    def _hook_epoch_start(self, subclass: type) -> None:
        """Skips subclasses of torch's two iterators, which call the hooked methods, and the user's own classes."""
        file = field(sys.modules.get(subclass.__module__), "__file__")
        if not any(base in _TORCHS_OWN for base in subclass.__mro__[1:]) and file and not is_user_file(file):
            self.process.patches.wrap("epoch start", self._epoch_begins, "epoch", subclass)

    def _epoch_begins(self, iterator: Any, loader: Any, *_: Any, **__: Any) -> End | None:
        fetches = self.process.fetches
        if getattr(fetches.starting, "loader", None) or (state := self._state_of(iterator, loader)) is None:
            return None
        self._datasets.epoch_begins(state, loader)
        fetches.starting.loader = state
        began, timed = perf_counter(), fetches.begin(state)

        def end(_: object) -> None:
            fetches.starting.loader = None
            fetches.epoch_edge(state, began, False)
            fetches.end(state, timed, NO_BATCH)

        return end

    @guarded("loader")
    def _state_of(self, iterator: Any, loader: Any) -> LoaderState | None:
        fetches, writer = self.process.fetches, self.process.recorder.writer
        if self.process.dormant or field(loader, "num_workers") is None:
            return None
        if id(iterator) not in self.states:
            created = self._created.get(id(loader)) or self._built_earlier(loader)
            settings = {**settings_of(loader), "overridden": created.overridden}
            state = fetches.register(
                created.site,
                settings,
                batches_in(loader, self.calls_len),
                lambda identity: origin.write(writer, identity, loader, settings, created.making),
                type(field(loader, "sampler")).__name__,
            )
            self.states.note(iterator, state)
        return self.states[id(iterator)]

    @guarded("loader")
    def _adopt(self, iterator: Any) -> LoaderState | None:
        """Registers an iterator that was made before this recording. Only the wait for it can be timed."""
        if self.process.dormant:
            return None
        settings = {"type": "DataLoader", "dataset": type(field(iterator, "_dataset")).__name__, "configurable": False}
        return self.states.note(iterator, self.process.fetches.register(tuple(call_site()), settings))

    def read_batch(self, state: LoaderState, batch: Any) -> None:
        first = batch[0] if type(batch) is list and batch else batch
        is_plain = type(first) is Tensor and not (has_torch_function_unary(first) or first.is_nested)
        if not is_plain or first.shape != state.steady_shape or state.fetched == state.describe_at:
            self._read_shapes(state, batch)

    @guarded("batch shape")
    def _read_shapes(self, state: LoaderState, batch: Any) -> None:
        if state.elements > state.largest[0]:  # This lags by one batch, to compare a failing batch with earlier ones.
            state.largest = state.elements, state.shapes
        with tensors.unseen():
            shapes = tensors.quick_shapes(batch)
            # Checking only the first tensor is quicker, but safe only if the others have never changed without it.
            state.varies_apart |= shapes != state.shapes and shapes[:1] == state.shapes[:1]
            state.steady_shape = shapes[0] if shapes and shapes == state.shapes and not state.varies_apart else None
            if shapes != state.shapes:
                state.shapes, state.elements = shapes, sum([shape.numel() for shape in shapes])
                self.process.edges.add(RESIZED, (state, state.elements))
            if state.describe_at <= min(state.fetched, LAST_DESCRIBED):
                state.describe_at *= DESCRIBED_AGAIN
                self._describe_batch(state, batch)

    def _describe_batch(self, state: LoaderState, batch: Any) -> None:
        found = list(islice(tensors.leaves(batch), tensors.MAX_LEAVES))
        others = [leaf for leaf in found if not tensors.is_readable(leaf)]
        # A batch may be an object, as a graph is, and a tensor may carry others, as MONAI's does.
        objects = {str(n): leaf for n, leaf in enumerate(found) if type(leaf) not in SCALARS and namespace(leaf)}
        inside = reach(objects, lambda one: is_a(one, FunctionType), tensors.MAX_LEAVES, tensors.MAX_LEAVES).found
        found += [one.value for one in inside if not one.path.startswith("sys.modules")]
        held = list({id(leaf): leaf for leaf in found if tensors.is_readable(leaf)}.values())
        arrays = [leaf for leaf in others if lineage(leaf)[0] == ("numpy", "ndarray")]
        rows = {shape[0] for shape in map(tensors.shape_of, held) if shape}
        self.process.recorder.writer.event(
            "batch",
            loader=state.id,
            bytes=sum(map(tensors.size_of, held)) + sum(array.nbytes for array in arrays),
            tensors=len(held),
            other_leaves=len(others),
            shapes=tensors.describe(held),
            on_device=not all(map(tensors.TENSOR.is_cpu.__get__, held)),
            rows=rows.pop() if len(rows) == 1 else None,
            fingerprint=work.fingerprint(held) if state.fetched == 1 and in_process_group() else None,
        )
