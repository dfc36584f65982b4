"""Describes what Keras iterates as a loader, and its model. It reads stored fields only."""

from __future__ import annotations

import math
import sys
from itertools import takewhile
from typing import Any

from gpuflow.probes.core.fetches import Fetches
from gpuflow.probes.core.interfaces import LoaderState
from gpuflow.probes.core.objects import field
from gpuflow.probes.core.stacks import call_site
from gpuflow.probes.origins import origin
from gpuflow.probes.origins.builders import builder_of
from gpuflow.probes.origins.callers import callers_in, frames, package_of
from gpuflow.probes.origins.making import Making
from gpuflow.record.writer import Writer


def calling_functions() -> list[str]:
    """Those of Keras between here and the user's line, innermost first."""
    return [frame.f_code.co_name for frame in takewhile(package_of, frames())]


def register(fetches: Fetches, writer: Writer, epochs: Any, stage: str) -> LoaderState:
    adapter = field(epochs, "data_adapter")
    builder = builder_of(adapter, calling_functions(), {})
    assert builder
    if size := _batch_of_pipeline(field(adapter, "_dataset")):
        builder.values["pipeline_batch"] = size
    kind = type(adapter).__name__.removesuffix("Adapter")
    settings = {
        "type": "tf.data.Dataset" if kind == "TFDataset" else kind,
        "dataset": builder.takes_settings,
        "batch_size": builder.values.get("batch_size") or size,
    }
    making = Making(callers_in(list(frames())), "keras", builder)
    return fetches.register(
        tuple(call_site()),
        settings,
        field(epochs, "_num_batches"),
        lambda identity: origin.write(writer, identity, adapter, settings, making),
        stage,
    )


def _batch_of_pipeline(dataset: Any) -> int | None:
    """A tf.data pipeline is a chain of datasets, of which one batches."""
    while dataset is not None and field(dataset, "_batch_size") is None:
        dataset = field(dataset, "_input_dataset")
    return None if dataset is None else int(field(dataset, "_batch_size"))


def model_fields(model: Any, backend: str) -> dict[str, Any]:
    on_gpu = backend == "tensorflow" and sys.modules["tensorflow"].config.list_logical_devices("GPU")
    count = sum(math.prod(weight.shape) for weight in sys.modules["keras"].Layer.weights.fget(model))
    return {
        "name": type(model).__name__,
        "parameters": count,
        **dict.fromkeys(("parameter_bytes", "gradient_bytes", "optimizer_bytes"), 0),
        "device": sys.modules["jax"].default_backend() if backend == "jax" else "gpu" if on_gpu else "cpu",
        "precision": field(field(model, "_dtype_policy"), "_compute_dtype"),
        "asynchronous": bool(on_gpu) or backend == "jax",
    }
