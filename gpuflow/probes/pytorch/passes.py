"""On detailed steps, times the passes of a model that train nothing: frozen parts, and what backward recomputes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gpuflow.probes.core.objects import ByIdentity
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.spans import Span, Spans
from gpuflow.probes.core.stacks import call_site
from gpuflow.probes.pytorch import randomness
from gpuflow.probes.pytorch.device_clock import held_on
from gpuflow.probes.pytorch.model import ModelProbe, core_of, named_modules, own_parameters, parameters_of
from gpuflow.probes.pytorch.tensors import TENSOR, has_own_storage, shape_of, tensors_in, unseen
from gpuflow.record.schema import UNKNOWN, SpanFlag
from gpuflow.record.unpatched import perf_counter

MOST_SPANS = 1000  # in a step
LAYOUT_LIFE = 64  # passes, after which the job may have frozen or thawed some layers
_needs_grad = TENSOR.requires_grad.__get__


class _Layout(NamedTuple):
    """Of an outermost module."""

    trainable: dict[int, str]  # the paths of the modules that own a weight which needs a gradient, by their ids
    has_frozen: bool
    passes_left: list[int]


class PassProbe:
    def __init__(self, process: Process, spans: Spans, model: ModelProbe) -> None:
        self._process, self._spans, self._model = process, spans, model
        self.reset()

    def reset(self) -> None:
        self.awaited: dict[int, str] = {}  # a call of one of these modules ends the frozen start of a model
        self._ending: Callable[[str], None] | None = None
        self._layouts: ByIdentity[_Layout] = ByIdentity()
        self._versions: ByIdentity[tuple[int, int]] = ByIdentity()
        self._watches_draws = False
        self._reads_memory, self._count, self._bytes, self._recomputed = False, 0, 0, set[int]()
        self._trained_inputs: set[int] | None = None  # the ids of those that the step's first trained model got
        self._first_flags: dict[int, int] = {}
        self._draws: object = None  # as the step began

    @guarded("pass")
    def step_begins(self, reads_memory: bool) -> None:
        self._reads_memory, self._count, self._bytes, self._recomputed = reads_memory, 0, 0, set()
        self._trained_inputs, self._first_flags = None, {}
        self._draws = self._state_of_draws() if self._watches_draws else None

    @guarded("pass")
    def step_ended(self) -> None:
        if self._recomputed:
            part = self._spans.part("recompute", type(core_of(self._model.main)).__name__, 0)
            self._spans.write_sum(part, len(self._recomputed), self._bytes if self._reads_memory else UNKNOWN)
            self._recomputed = set()

    def _has_room(self) -> bool:
        self._count += 1
        return self._count <= MOST_SPANS and self._process.tracker.marks.here()

    @guarded("pass")
    def recomputes(self) -> Callable[[], None] | None:
        """A module that runs inside backward is being computed again, whichever library arranges that."""
        if not self._has_room():
            return None
        started, tracker = perf_counter(), self._process.tracker
        device = getattr(tracker.clock, "device", None) if self._reads_memory else None
        before, span = 0 if device is None else held_on(device), self._spans.begin()
        span.is_summed = True
        self._recomputed.add(tracker.cutter.backwards_ended)
        tracker.marks.cost += perf_counter() - started

        @guarded("pass")
        def end() -> None:
            started = perf_counter()
            self._spans.end(span, 0)
            self._bytes += 0 if device is None else max(0, held_on(device) - before)
            tracker.marks.cost += perf_counter() - started

        return end

    @guarded("pass")
    def begins(self, module: Any, args: Any, kwargs: Any) -> None:
        """For an outermost module that has parameters."""
        self.awaited, self._ending, started = {}, None, perf_counter()
        if not self._has_room():
            return
        with unseen():
            inputs, layout, trained = tensors_in((args, kwargs)), self._layout_of(module), self._model.trains(module)
            with_grad = torch.is_grad_enabled()
            has_graph = with_grad and any(map(_needs_grad, inputs))
            if not (has_graph or (with_grad and layout.trainable)):
                self._time(module, inputs, "gradient-free" if trained else "frozen")
            elif trained and layout.has_frozen and not has_graph and id(module) not in layout.trainable:
                self._time(module, inputs, "frozen")
                self.awaited = layout.trainable
            if trained and self._trained_inputs is None:
                self._trained_inputs = set(map(id, inputs))
        self._process.tracker.marks.cost += perf_counter() - started

    @guarded("pass")
    def reaches_trainable(self, module: Any, args: Any) -> None:
        """Its input has a graph if a trained weight was used without a call of its module."""
        path, ending, self.awaited, self._ending = self.awaited[id(module)], self._ending, {}, None
        with unseen():
            if ending and not any(map(_needs_grad, tensors_in(args))):
                ending(f" before {path}")

    @guarded("pass")
    def ended(self) -> None:
        ending, never_reached, self.awaited, self._ending = self._ending, bool(self.awaited), {}, None
        if ending and not never_reached:
            ending("")

    def _layout_of(self, module: Any) -> _Layout:
        if (layout := self._layouts.get(id(module))) is None or not layout.passes_left[0]:
            needs = {
                (id(part), path): list(map(_needs_grad, own_parameters(part))) for path, part in named_modules(module)
            }
            trainable = dict(key for key, each in needs.items() if any(each))
            layout = self._layouts.note(module, _Layout(trainable, not all(map(all, needs.values())), [LAYOUT_LIFE]))
        layout.passes_left[0] -= 1
        return layout

    def _time(self, module: Any, inputs: list[Any], kind: str) -> None:
        watched = kind == "frozen" and self._model.has_optimizer
        self._watches_draws |= watched
        draws = self._state_of_draws() if watched else None
        flags = self._flags_of(module, inputs, draws) if watched else 0
        site, name = self._process.recorder.writer.stack_id(call_site()), type(core_of(module)).__name__
        span, shapes = self._spans.begin(), [shape for shape in map(shape_of, inputs) if len(shape) > 1]
        if len({shape[0] for shape in shapes}) == 1:
            span.items, span.amount = shapes[0][0], max(map(torch.Size.numel, shapes))
        span.flags = flags
        self._ending = functools.partial(self._end, span, kind, name, site, self._model.is_a_copy(module), draws)

    def _end(self, span: Span, kind: str, name: str, site: int, is_copy: bool, draws: object, suffix: str) -> None:
        started = perf_counter()
        span.flags |= SpanFlag.DRAWS * (draws is not None and draws != self._state_of_draws())
        self._spans.end(span, self._spans.part(kind, name + suffix, site, is_copy))
        self._process.tracker.marks.cost += perf_counter() - started

    def _flags_of(self, module: Any, inputs: list[Any], draws: object) -> int:
        """Only a step's first pass can tell, since the later ones follow all that the first has done."""
        if id(module) not in self._first_flags:
            floats = [one for one in inputs if TENSOR.is_floating_point(one)]
            given, flags = self._trained_inputs, SpanFlag.TAKES_IDS * (not floats)
            flags |= SpanFlag.AFTER_DRAWS * (self._draws not in (None, draws))
            flags |= SpanFlag.AFTER_TRAINED * (given is not None and not given >= set(map(id, floats)))
            self._first_flags[id(module)] = flags | SpanFlag.WEIGHTS_CHANGED * self._weights_changed(module)
        return self._first_flags[id(module)]

    def _weights_changed(self, module: Any) -> bool:
        """As those of a moving average do."""
        weight = next(
            (one for one in parameters_of(module) if has_own_storage(one) and torch._C._has_storage(one)), None
        )
        if weight is None or self._model.trains(module):
            return False
        before, now = self._versions.get(id(module)), (TENSOR._version.__get__(weight), TENSOR.data_ptr(weight))
        self._versions.note(module, now)
        return before not in (None, now)

    def _state_of_draws(self) -> object:
        """A GPU's generator keeps its offset on the host, so reading that waits for nothing."""
        device = getattr(self._process.tracker.clock, "device", None)
        offset = None if device is None else torch.cuda.default_generators[device].get_offset()
        return offset, list(map(randomness.state_of, randomness.shared_generators()))
