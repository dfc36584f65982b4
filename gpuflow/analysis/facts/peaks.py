"""The dense peaks of cards, from public tables of NVIDIA's figures. Sparse figures, twice as high, are not used."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuflow.record.events import Binding


class Peaks(NamedTuple):
    """TFLOP/s, with float32 accumulation."""

    float32: float
    tf32: float | None
    half: float
    gigabytes_per_second: float | None

    def at(self, precision: str | None) -> float | None:
        """The tensor cores of a card without TF32 have no bfloat16 either, and that runs as float32 does."""
        bfloat16 = self.half if self.tf32 else self.float32
        return {"float32": self.float32, "tf32": self.tf32, "float16": self.half, "bfloat16": bfloat16}.get(
            precision or ""
        )


# The first that matches. Names are whole words, so that an L40S is no L4, and an A100 no A10.
_CARDS = (
    (r"T4", Peaks(8.1, None, 65, 320)),
    (r"V100\b.*PCIE", Peaks(14, None, 112, 900)),
    (r"V100", Peaks(15.7, None, 125, 900)),
    (r"A10", Peaks(31.2, 62.5, 125, 600)),
    (r"A40", Peaks(37.4, 74.8, 149.7, 696)),
    (r"A[18]00\b.*40GB", Peaks(19.5, 156, 312, 1555)),
    (r"A[18]00", Peaks(19.5, 156, 312, 1940)),
    (r"L4", Peaks(30.3, 60, 121, 300)),
    (r"L40S", Peaks(91.6, 183, 362, 860)),
    (r"H20", Peaks(40, 74, 148, 4000)),
    (r"H[18]00\b.*PCIE", Peaks(51, 378, 756, 2000)),
    (r"H[18]00 NVL", Peaks(60, 418, 835, 3900)),
    (r"H200 NVL", Peaks(60, 418, 835, 4800)),
    (r"H[18]00", Peaks(67, 495, 989, 3350)),
    (r"H200", Peaks(67, 495, 989, 4800)),
    (r"GH200", Peaks(67, 495, 989, 4000)),
    (r"B200", Peaks(80, 1125, 2250, 8000)),
    (r"GB200", Peaks(80, 1250, 2500, 8000)),
    (r"RTX 3090", Peaks(35.6, 35.6, 71, 936)),
    (r"RTX 4090", Peaks(82.6, 82.6, 165.2, 1008)),
    (r"RTX 5090", Peaks(105, 105, 209.5, 1792)),
)
_OTHER_CARDS = re.compile(r"\b(MIG|Laptop|Ti|D|GRID|\d+[QC])\b", re.IGNORECASE)  # variants and slices of those
_SHARED_IN_TIME = re.compile(r"\b(GRID|\d+[QC])\b")  # a virtual GPU shows all of a card's multiprocessors
# By compute capability: the FLOPs of one multiprocessor in one cycle, in float32, TF32 and half precision.
_EACH_CYCLE = {
    6.0: (128, 0, 128),
    6.1: (256, 0, 256),
    **dict.fromkeys((7.0, 7.5), (128, 0, 1024)),
    8.0: (128, 1024, 2048),
    **dict.fromkeys((8.6, 8.9, 12.0, 12.1), (256, 512, 1024)),
    9.0: (256, 2048, 4096),
}
_AT_HALF_RATE = re.compile(r"GeForce|\b(A10G|L40|L20)\b")  # their tensor cores, where they accumulate in float32
_WITHOUT_TENSOR_CORES = re.compile(r"\b(GTX|MX\d+|T\d{3,4})\b")


def peaks_of(card: Binding | None) -> Peaks | None:
    """Those of a card that is not listed follow from its architecture, its multiprocessors and its clock."""
    if not (card and (name := card.name)) or _SHARED_IN_TIME.search(name):
        return None
    listed = (peaks for pattern, peaks in _CARDS if re.search(rf"\b{pattern}\b", name, re.IGNORECASE))
    if not _OTHER_CARDS.search(name) and (peaks := next(listed, None)):
        return peaks
    if not ((each := _EACH_CYCLE.get(round(card.capability or 0, 1))) and card.multiprocessors and card.kilohertz):
        return None
    float32, tf32, half = (flops * card.multiprocessors * card.kilohertz / 1e9 for flops in each)
    if _WITHOUT_TENSOR_CORES.search(name):
        half = float32
    elif _AT_HALF_RATE.search(name):
        tf32, half = tf32 / 2, half / 2
    return Peaks(round(float32, 1), round(tf32, 1) or None, round(half, 1), (card.bytes_per_second or 0) / 1e9 or None)
