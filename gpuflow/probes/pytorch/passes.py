"""On detailed steps, times the passes of a model that train nothing: frozen parts, and what backward recomputes."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from gpuflow.probes.core.objects import ByIdentity, field, is_a
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.spans import Span, Spans
from gpuflow.probes.core.stacks import call_site, stack_of
from gpuflow.probes.pytorch import randomness
from gpuflow.probes.pytorch.device_clock import held_on
from gpuflow.probes.pytorch.flops import is_in_a_custom_function
from gpuflow.probes.pytorch.model import ModelProbe, core_of, modules_of, own_parameters
from gpuflow.probes.pytorch.tensors import TENSOR, has_own_storage, shape_of, tensors_in, unseen
from gpuflow.record.schema import UNKNOWN, SpanFlag
from gpuflow.record.unpatched import perf_counter

MOST_PASSES = 64  # At most this many passes are timed in a step.
LAYOUT_LIFE = 64  # A layout is read again after this many passes, since the job may freeze or unfreeze layers.
# Backward may run hundreds of modules, so it is timed in the first few steps, and then for this share of the time.
FIRST_RECOMPUTES, RECOMPUTE_SHARE = 4, 0.001
_needs_grad = TENSOR.requires_grad.__get__


class _Layout:
    """Which parts of an outermost module train, and which are frozen."""

    def __init__(self, module: Any) -> None:
        modules = modules_of(module)
        weights = {id(part): own_parameters(part) for part in modules}
        self.trainable = frozenset(key for key, own in weights.items() if any(map(_needs_grad, own)))  # modules, by id
        frozen = [one for own in weights.values() for one in own if not _needs_grad(one)]
        self.has_frozen, self.passes_left = bool(frozen), LAYOUT_LIFE
        plain = (one for own in weights.values() for one in own if has_own_storage(one) and torch._C._has_storage(one))
        self._weight = next((weakref.ref(one) for one in plain if not TENSOR.is_inference(one)), lambda: None)
        self._version = self._read_version()
        norms = (part for part in modules if is_a(part, _BatchNorm) and id(part) not in self.trainable)
        self.first_norm = next(map(weakref.ref, norms), lambda: None)

    def _read_version(self) -> object:
        return None if (one := self._weight()) is None else (TENSOR._version.__get__(one), TENSOR.data_ptr(one))

    def weights_changed(self) -> bool:
        """Tells whether the weights have changed since the last call, as those of a moving average do."""
        before, self._version = self._version, self._read_version()
        return before != self._version


class PassProbe:
    def __init__(self, process: SharedState, spans: Spans, model: ModelProbe) -> None:
        self._process, self._spans, self._model = process, spans, model
        self.reset()

    def reset(self) -> None:
        self.awaited: frozenset[int] = frozenset()  # A call of one of these modules ends a model's frozen first layers.
        self._ending: Callable[[], None] | None = None
        self._layouts: ByIdentity[_Layout] = ByIdentity()
        self._passes, self._watches_draws = 0, False
        self._trained_inputs: set[int] | None = None  # the ids of the inputs of the step's first trained model
        self._first_flags: dict[int, int] = {}
        self._draws: tuple[int, object] | None = None  # the GPU's and the host's random states, as the step began
        self._drew_before_training = (False, False)
        self._uploads: list[tuple[weakref.ref[Any], int]] = []  # this step's copies to the GPU, with their versions

    @guarded("pass")
    def step_begins(self) -> None:
        self._passes, self._trained_inputs, self._first_flags, self._uploads = 0, None, {}, []
        self._draws = self._all_draws() if self._watches_draws else None

    @guarded("pass")
    def uploaded(self, tensor: Any) -> None:
        if self._watches_draws and len(self._uploads) < MOST_PASSES and type(tensor) is torch.Tensor:
            with unseen():
                self._uploads += [] if tensor.is_inference() else [(weakref.ref(tensor), tensor._version)]

    @guarded("pass")
    def begins(self, module: Any, args: Any, kwargs: Any) -> None:
        """Called as an outermost module with parameters begins its pass."""
        self.awaited, self._ending, started, marks = frozenset(), None, perf_counter(), self._process.tracker.marks
        self._passes += 1
        if self._passes > MOST_PASSES or not marks.here() or is_in_a_custom_function():
            return
        with unseen():
            inputs, layout, trained = tensors_in((args, kwargs)), self._layout_of(module), self._model.trains(module)
            with_grad = torch.is_grad_enabled()
            has_graph = with_grad and any(map(_needs_grad, inputs))
            if not (has_graph or (with_grad and layout.trainable)):
                self._time(module, inputs, "no_grad" if trained else "frozen", "{}")
            elif trained and layout.has_frozen and not has_graph and id(module) not in layout.trainable:
                self._time(module, inputs, "frozen", "the first layers of {}")
                self.awaited = layout.trainable
            if trained and self._trained_inputs is None:
                self._trained_inputs, self._drew_before_training = set(map(id, inputs)), self._drew()
        marks.cost += perf_counter() - started

    @guarded("pass")
    def reaches_trainable(self, args: Any) -> None:
        """Ends the frozen first layers. If this input has a graph, they used a trained weight and were not frozen."""
        ending, self.awaited, self._ending = self._ending, frozenset(), None
        with unseen():
            if ending and not any(map(_needs_grad, tensors_in(args))):
                ending()

    @guarded("pass")
    def ended(self) -> None:
        ending, never_reached, self.awaited, self._ending = self._ending, bool(self.awaited), frozenset(), None
        if ending and not never_reached:
            ending()

    def _layout_of(self, module: Any) -> _Layout:
        if (layout := self._layouts.get(id(module))) is None or not layout.passes_left:
            layout = self._layouts.note(module, _Layout(module))
        layout.passes_left -= 1
        return layout

    def _time(self, module: Any, inputs: list[Any], kind: str, form: str) -> None:
        self._watches_draws |= (watched := kind == "frozen" and self._model.has_optimizer)
        flags, site = (
            self._flags_of(module, inputs) if watched else 0,
            self._process.recorder.writer.stack_id(call_site()),
        )
        part = self._spans.part(
            kind, form.format(type(core_of(module)).__name__), site, lambda: self._model.is_a_copy(module)
        )
        span, shapes = self._spans.begin(), [shape for shape in map(shape_of, inputs) if len(shape) > 1]
        if len({shape[0] for shape in shapes}) == 1:
            span.items, span.amount = shapes[0][0], max(map(torch.Size.numel, shapes))
        span.flags, self._ending = flags, functools.partial(self._end, span, part, self._draws_on_the_gpu())

    def _end(self, span: Span, part: int | None, draws: int) -> None:
        span.flags |= SpanFlag.DRAWS * (draws != self._draws_on_the_gpu())
        self._spans.end(span, part)

    def _flags_of(self, module: Any, inputs: list[Any]) -> int:
        """Reuses the flags of a step's first pass, since later passes would also see what that pass did."""
        if id(module) not in self._first_flags:
            given, trained, layout = set(map(id, inputs)), self._trained_inputs, self._layouts[id(module)]
            unchanged = (
                one for held, version in self._uploads if (one := held()) is not None and one._version == version
            )
            is_as_loaded, is_shared = given <= set(map(id, unchanged)), trained is not None and given <= trained
            on_gpu, on_host = self._drew_before_training if is_shared else self._drew()
            self._first_flags[id(module)] = (
                SpanFlag.AFTER_DRAWS * (on_host or (on_gpu and not is_as_loaded))
                | SpanFlag.AFTER_TRAINED * (trained is not None and not (is_shared or is_as_loaded))
                | SpanFlag.WEIGHTS_CHANGED * (not self._model.trains(module) and layout.weights_changed())
                | SpanFlag.NORMALISES * (field(layout.first_norm(), "training") is True)
            )
        return self._first_flags[id(module)]

    def _drew(self) -> tuple[bool, bool]:
        """Whether this step has drawn random numbers so far: on the GPU, and on the host."""
        if self._draws is None:
            return False, False
        on_gpu, on_host = self._all_draws()
        return on_gpu != self._draws[0], on_host != self._draws[1]

    def _draws_on_the_gpu(self) -> int:
        """The GPU's generator keeps this offset on the host, so reading it causes no sync."""
        device = getattr(self._process.tracker.clock, "device", None)
        return 0 if device is None else int(torch.cuda.default_generators[device].get_offset())

    def _all_draws(self) -> tuple[int, object]:
        return self._draws_on_the_gpu(), list(map(randomness.state_of, randomness.shared_generators()))


class RecomputeProbe:
    """A module that runs inside backward is being computed again, whichever library arranges that."""

    def __init__(self, process: SharedState, spans: Spans, model: ModelProbe) -> None:
        self._process, self._spans, self._model = process, spans, model
        self.reset()

    def reset(self) -> None:
        self._steps, self._bytes, self._cost, self._due = 0, 0, 0.0, 0.0
        self._passes: set[int] = set()  # the numbers of this step's backward passes
        self._is_timed, self._tokens_before, self._site = False, 0, 0

    def step_begins(self) -> None:
        self._is_timed = self._steps < FIRST_RECOMPUTES or perf_counter() >= self._due
        self._tokens_before = self._model.tokens_seen

    @guarded("recompute")
    def begins(self) -> Callable[[], None] | None:
        """Returns a function that ends the span. The memory added meanwhile is what storing activations would take."""
        started, tracker = perf_counter(), self._process.tracker
        if not (self._is_timed and tracker.marks.here()):
            return None
        if not self._passes:
            self._site = self._process.recorder.writer.stack_id(stack_of(sys._getframe()))
        before, span = self._held(), self._spans.begin()
        span.is_summed = True
        self._passes.add(tracker.cutter.backwards_ended)
        self._spent(started)
        return functools.partial(self._end, span, before)

    @guarded("recompute")
    def _end(self, span: Span, before: int) -> None:
        started = perf_counter()
        self._spans.end(span, 0)
        self._bytes += max(0, self._held() - before)
        self._spent(started)

    def _held(self) -> int:
        device = getattr(self._process.tracker.clock, "device", None)
        return 0 if device is None else held_on(device)

    def _spent(self, started: float) -> None:
        self._cost += (seconds := perf_counter() - started)
        self._process.tracker.marks.cost += seconds

    @guarded("recompute")
    def step_ended(self) -> None:
        if self._passes:
            part = self._spans.part("recompute", type(core_of(self._model.main)).__name__, self._site)
            tokens = self._model.tokens_seen - self._tokens_before
            self._spans.write_sum(part, tokens or len(self._passes), self._bytes or UNKNOWN)
            self._steps, self._due = self._steps + 1, perf_counter() + self._cost / RECOMPUTE_SHARE
        self._passes, self._bytes, self._cost, self._is_timed = set(), 0, 0.0, False
