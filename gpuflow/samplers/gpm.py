"""Reads NVML's GPM counters, which cards from Hopper on have: how much of the GPU is at work, and not only whether."""

from __future__ import annotations

from typing import Any

import pynvml

from gpuflow.record.schema import UNKNOWN

METRICS = (2, 5, 10)  # SM activity, tensor cores, and the bandwidth of memory


class Counters:
    def __init__(self, handle: Any) -> None:
        self._handle, self._has_first = handle, False
        self._samples: list[Any] = []
        try:
            if pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                self._samples = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]
        except Exception:  # the binding raises more than NVMLError, and old ones lack these functions
            return

    def since_last(self) -> list[float] | None:
        """Shares, in the order of `METRICS`."""
        if not self._samples:
            return None
        self._samples.reverse()
        try:
            pynvml.nvmlGpmSampleGet(self._handle, self._samples[1])
            had_first, self._has_first = self._has_first, True
            return self._between(*self._samples) if had_first else None
        except Exception:  # as when another profiler holds the counters
            self._has_first = False
            return None

    def _between(self, first: Any, second: Any) -> list[float]:
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(METRICS)
        request.sample1, request.sample2 = first, second
        for metric, identity in zip(request.metrics, METRICS):
            metric.metricId = identity
        pynvml.nvmlGpmMetricsGet(request)
        return [UNKNOWN if metric.nvmlReturn else metric.value / 100 for metric in request.metrics[: len(METRICS)]]
