"""What a step computes, in which precision, and what its card could do."""

from __future__ import annotations

from collections import Counter
from typing import cast, get_args

from gpuflow.analysis.diagnosis import Knob, Places
from gpuflow.analysis.facts import lines
from gpuflow.analysis.facts.peaks import peaks_of
from gpuflow.analysis.thresholds import AMPERE, REACHED_OF_PEAK, UNKNOWN_CARD_TFLOPS, VOLTA
from gpuflow.record import events
from gpuflow.record.reader import Source
from gpuflow.results import Frame, Precision

PRECISIONS = {"float32": 1, "tf32": 2, "float16": 4, "bfloat16": 4}  # times the float32 rate, on an unknown card


class Arithmetic:
    def __init__(self, source: Source, compute: events.Compute) -> None:
        self.source, self.compute = source, compute
        binding, self._model = source.last(events.Binding), source.last(events.Model)
        self.on_gpu, self.peaks = binding is not None, peaks_of(binding)
        self.capability = (binding.capability if binding else None) or 0.0
        self.flops: Counter[tuple[str, str]] = Counter()  # by kind and precision
        for kind, dtype, flops in compute.flops:
            self.flops[kind, self._precision_of(kind, dtype)] += round(flops)
        self.total = sum(self.flops.values()) if compute.complete else None

    def _precision_of(self, kind: str, dtype: str) -> str:
        allowed = self.compute.tf32_convolution if kind == "convolution" else self.compute.tf32_matmul
        return "tf32" if dtype == "float32" and allowed and self.capability >= AMPERE else dtype

    def share(self, kind: str | None = None, precision: str | None = None) -> float:
        """Of the arithmetic that was seen."""
        chosen = (flops for key, flops in self.flops.items() if kind in (None, key[0]) and precision in (None, key[1]))
        return sum(chosen) / (sum(self.flops.values()) or 1)

    @property
    def precision(self) -> Precision | None:
        name = max((key[1] for key in self.flops), key=lambda one: self.share(precision=one), default=None)
        if not self.total and self._model and self._model.precision:
            name = self._precision_of("matmul", self._model.precision.replace("tf32", "float32"))
        return cast(Precision, name) if name in get_args(Precision) else None

    def frames(self, site: int) -> list[Frame]:
        return lines.user_frames(lines.stack_at(self.source, site))

    def seconds_in(self, precision: str) -> float:
        """What a step's products of this precision take, where they are large."""
        peak = (self.peaks and self.peaks.at(precision)) or UNKNOWN_CARD_TFLOPS * PRECISIONS[precision]
        if precision == "bfloat16" and 0 < self.capability < AMPERE and not self.peaks:
            peak = UNKNOWN_CARD_TFLOPS
        return sum(self.flops.values()) * self.share(precision=precision) / (REACHED_OF_PEAK * 1e12 * peak)

    @property
    def places(self) -> Places:
        forward, optimizer = (
            next(iter(self.frames(site)), None) for site in (self.compute.forward_site, self.compute.optimizer_site)
        )
        return Places(forward, optimizer, self.compute.optimizer, self.compute.model, "cuda" if self.on_gpu else "cpu")

    def untried(self) -> list[Knob]:
        """The changes that this card and this torch support, and that the job lacks. The likeliest gain is first."""
        compute, cuda = self.compute, self.capability >= VOLTA
        full, convolves = self.precision in ("float32", "tf32"), compute.channels_last is not None
        offered = {
            Knob.BFLOAT16: full and (self.capability >= AMPERE or not self.on_gpu),
            Knob.FLOAT16: full and VOLTA <= self.capability < AMPERE,
            Knob.TF32: full and self.capability >= AMPERE and not compute.tf32_matmul,
            Knob.CHANNELS_LAST: compute.channels_last is False,
            Knob.FUSED_OPTIMIZER: compute.fused is False,
            Knob.CUDNN_BENCHMARK: self.on_gpu and convolves and not (self._model and self._model.cudnn_benchmark),
            Knob.COMPILE: not compute.compiled and ((cuda and compute.has_triton) or not self.on_gpu),
        }
        return [knob for knob, applies in offered.items() if applies]


def arithmetic_of(source: Source) -> Arithmetic | None:
    compute = source.last(events.Compute)
    return Arithmetic(source, compute) if compute else None
