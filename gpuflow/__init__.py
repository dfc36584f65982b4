"""gpuflow: what the GPU waits for, which line causes it, and what the fix will gain."""

from __future__ import annotations

from gpuflow.version import __version__

# This file loads in every process of a job, so it imports nothing else until it is asked to.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuflow.api import Profile, compare, dashboard, instrument, load_report, profile
    from gpuflow.errors import GpuflowError

__all__ = ["GpuflowError", "Profile", "__version__", "compare", "dashboard", "instrument", "load_report", "profile"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'gpuflow' has no attribute {name!r}")
    from gpuflow import api

    return getattr(api, name)
