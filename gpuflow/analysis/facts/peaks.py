"""The dense peaks of cards, from public tables of NVIDIA's figures. Sparse figures, twice as high, are not used."""

from __future__ import annotations

import re
from typing import NamedTuple


class Peaks(NamedTuple):
    """TFLOP/s, with float32 accumulation."""

    float32: float
    tf32: float | None
    half: float
    gigabytes_per_second: float

    def at(self, precision: str | None) -> float | None:
        return {"float32": self.float32, "tf32": self.tf32, "float16": self.half, "bfloat16": self.half}.get(
            precision or ""
        )


# The first that matches. Names are whole words, so that an L40S is no L4, and an A100 no A10.
_CARDS = (
    (r"T4", Peaks(8.1, None, 65, 320)),
    (r"V100\b.*PCIE", Peaks(14, None, 112, 900)),
    (r"V100", Peaks(15.7, None, 125, 900)),
    (r"A10", Peaks(31.2, 62.5, 125, 600)),
    (r"A100\b.*40GB", Peaks(19.5, 156, 312, 1555)),
    (r"A100", Peaks(19.5, 156, 312, 1940)),
    (r"L4", Peaks(30.3, 60, 121, 300)),
    (r"L40S", Peaks(91.6, 183, 362, 860)),
    (r"H100\b.*PCIE", Peaks(51, 378, 756, 2000)),
    (r"H100", Peaks(67, 495, 989, 3350)),
    (r"H200", Peaks(67, 495, 989, 4800)),
    (r"B200", Peaks(80, 1125, 2250, 8000)),
    (r"RTX 3090", Peaks(35.6, 35.6, 71, 936)),
    (r"RTX 4090", Peaks(82.6, 82.6, 165.2, 1008)),
    (r"RTX 5090", Peaks(105, None, 209.5, 1792)),
)
_OTHER_CARDS = re.compile(r"\b(MIG|NVL|Laptop|Ti|D|GRID|\d+[QC])\b", re.IGNORECASE)  # variants and slices of those


def peaks_of(name: str | None) -> Peaks | None:
    if not name or _OTHER_CARDS.search(name):
        return None
    return next((peaks for pattern, peaks in _CARDS if re.search(rf"\b{pattern}\b", name, re.IGNORECASE)), None)
