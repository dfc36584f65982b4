"""Looks into the job's objects without running any of its code."""

from __future__ import annotations

from typing import Any


def attributes(value: Any) -> dict[str, Any]:
    """Those of the instance itself. Properties and `__getattr__` are passed by."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
