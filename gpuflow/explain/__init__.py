"""Explains out-of-memory errors from their text alone, so it needs neither torch nor a GPU."""

from gpuflow.explain.causes import diagnose
from gpuflow.explain.fixes import fixes_for
from gpuflow.explain.log import explain_stream, explain_text
from gpuflow.explain.model import Diagnosis, Explanation, LoggedError, Numbers, ProcessMemory
from gpuflow.explain.terminal import render

__all__ = [
    "Diagnosis",
    "Explanation",
    "LoggedError",
    "Numbers",
    "ProcessMemory",
    "diagnose",
    "explain_stream",
    "explain_text",
    "fixes_for",
    "render",
]
