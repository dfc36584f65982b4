"""Times the calls that sample from a model, step environments, or score what was sampled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpuflow.probes.core.objects import field
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.spans import Span, Spans
from gpuflow.probes.core.stacks import call_site
from gpuflow.probes.core.wrapping import FAILED, End
from gpuflow.probes.pytorch.tensors import children, shape_of, tensors_in, unseen
from gpuflow.record.schema import UNKNOWN, SpanFlag
from gpuflow.record.unpatched import get_ident, perf_counter

# A shorter call may come in every step, where reading the device's clock and the stack would cost too much.
LONG_CALL = 0.02
Counts = Callable[[Any], tuple[float, float]]  # Reads the number of sequences and of new tokens from a call's result.


class GenerationProbe:
    def __init__(self, process: SharedState, spans: Spans) -> None:
        self._process, self._spans = process, spans
        self.reset()

    def reset(self) -> None:
        self._threads: set[int] = set()  # the threads that are inside a timed call
        self._brief: dict[str, int | None] = {}  # for each kind whose last call was short, that call's part

    @property
    def is_under_way(self) -> bool:
        return get_ident() in self._threads

    def install(self) -> None:
        wrap = self._process.patches.wrap_once_imported
        wrap("generating", self._generates, "generation")
        wrap("generating in bulk", lambda owner, *_, **__: self._begins("generation", owner, _uncounted), "generation")
        wrap("rollouts", self._collects, "generation")
        wrap("rewards", self._scores, "reward")

    def _generates(self, model: Any, /, *args: Any, **kwargs: Any) -> End | None:
        with unseen():
            prompts = tensors_in((args[:1], kwargs.get("input_ids"), kwargs.get("inputs")))
            continues = prompts and field(field(model, "config"), "is_encoder_decoder") is not True
            given = shape_of(prompts[0])[-1] if continues else 0

        def counts(result: Any) -> tuple[float, float]:
            with unseen():
                shapes = [shape_of(one) for one in tensors_in(result)[:1]]
            return (shapes[0][0], shapes[0][0] * max(0, shapes[0][-1] - given)) if shapes else _uncounted(result)

        config = kwargs.get("generation_config")
        caches = kwargs.get(
            "use_cache", field(field(model, "generation_config") if config is None else config, "use_cache")
        )
        return self._begins("generation", model, counts, SpanFlag.UNCACHED * (caches is False))

    def _collects(self, agent: Any, /, *_: Any, **__: Any) -> End | None:
        environments, before = field(agent, "n_envs"), field(agent, "num_timesteps")
        return self._begins("rollout", agent, lambda _: (environments, field(agent, "num_timesteps") - before))

    def _scores(self, trainer: Any, /, *args: Any, **kwargs: Any) -> End | None:
        """The completions are lists by now, and so their real tokens can be counted."""
        texts = list(children(kwargs.get("completion_ids_list", args[-1] if args else None)) or ())
        known = bool(texts) and all(type(text) is list and all(type(one) is int for one in text[:1]) for text in texts)
        counts = (len(texts), sum(map(len, texts))) if known else _uncounted(None)
        return self._begins("rewards", trainer, lambda _: counts)

    def _begins(self, kind: str, owner: Any, counts: Counts, flags: int = 0) -> End | None:
        thread, tracker = get_ident(), self._process.tracker
        if thread in self._threads or self._process.dormant or tracker.capturing:
            return None
        self._threads.add(thread)
        span, name = self._spans.begin(thread == tracker.thread and kind not in self._brief), type(owner).__name__

        def end(result: Any) -> None:
            self._threads.discard(thread)
            if result is not FAILED and thread == tracker.thread and not self._evaluates():
                (span.items, span.amount), span.flags = counts(result), flags
                self._spans.end(span, self._part_of(span, kind, name))

        return end

    def _evaluates(self) -> bool:
        """Tells whether a job that trains took its latest batch from a loader that no update has used."""
        cutter = self._process.tracker.cutter
        if cutter.last_loader:
            self._process.tracker.read()
        return bool(cutter.training_steps and cutter.last_loader and not cutter.last_loader.fetches_per_step)

    def _part_of(self, span: Span, kind: str, name: str) -> int | None:
        is_brief = perf_counter() - span.began < LONG_CALL
        if is_brief and kind in self._brief:
            return self._brief[kind]
        part = self._brief[kind] = self._spans.part(kind, name, self._process.recorder.writer.stack_id(call_site()))
        if not is_brief:
            del self._brief[kind]
        return part


def _uncounted(_: Any) -> tuple[float, float]:
    return UNKNOWN, UNKNOWN
