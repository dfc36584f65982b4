"""Which rank this process is, and which device it trains on."""

from __future__ import annotations

from typing import Any

import torch

from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.recorder import usable_cores
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch.device_clock import active_devices
from gpuflow.record.folders import slurm_restarts
from gpuflow.record.unpatched import os

# torchrun's variable comes first, because its ranks all inherit the values of one Slurm task.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")


class IdentityWriter:
    """Writes each description when it changes."""

    def __init__(self, process: SharedState) -> None:
        self._process = process
        self.reset()

    def reset(self) -> None:
        self._rank: dict[str, Any] = {}
        self._binding: dict[str, Any] = {}

    @guarded("rank")
    def describe_rank(self) -> None:
        if not self._process.distributed and (fields := rank_fields()) != self._rank:
            self._rank, self._process.distributed = fields, fields.get("world_size", 1) > 1
            self._process.recorder.writer.event("identity", **fields)

    def describe_device(self, device: int) -> None:
        others = [cuda_fields(other)["uuid"] for other in sorted(active_devices()) if other != device]
        if (fields := {**cuda_fields(device), "others": list(filter(None, others))}) != self._binding:
            self._binding = fields
            self._process.recorder.writer.event("binding", **fields)


def in_process_group() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def rank_fields() -> dict[str, Any]:
    fields = {
        "attempt": (_number("TORCHELASTIC_RESTART_COUNT") or 0) + slurm_restarts(),
        "cores": usable_cores(),
        "threads": torch.get_num_threads(),
    }
    if in_process_group():
        group = torch.distributed
        return {
            **fields,
            "rank": group.get_rank(),
            "world_size": group.get_world_size(),
            "backend": group.get_backend(),
        }
    return {**fields, "rank": next((_number(name) for name in _RANK_VARIABLES if name in os.environ), 0)}


def cuda_fields(device: int) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(device)
    uuid = getattr(properties, "uuid", None)  # from torch 2.5
    return {
        "kind": "cuda",
        "name": properties.name,
        "uuid": None if uuid is None else str(uuid),
        "memory": properties.total_memory,
        "capability": None if torch.version.hip else properties.major + properties.minor / 10,
        "multiprocessors": properties.multi_processor_count,
        "kilohertz": getattr(properties, "clock_rate", None),  # older versions of torch have no clocks
        "bytes_per_second": 2e3
        * getattr(properties, "memory_clock_rate", 0)
        * getattr(properties, "memory_bus_width", 0)
        / 8,
        "ordinal": device,
        "launches_block": bool(_number("CUDA_LAUNCH_BLOCKING")),
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }


def _number(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
