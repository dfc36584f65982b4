"""vLLM's refusal to start on a GPU that has less free memory than it means to take."""

from __future__ import annotations

from gpuflow.explain import figures, fixes
from gpuflow.explain.model import Diagnosis
from gpuflow.explain.wording import Message, Wording
from gpuflow.units import size


def _too_little_free(message: Message) -> Diagnosis:
    free, total = message.numbers.free, message.numbers.total
    reason = "vLLM takes a fixed share of the GPU as it starts, and less than that was free."
    lower = "Lower gpu_memory_utilization to less than the share that is free"
    if free is not None and total:
        reason += f" {size(total - free)} of the card's {size(total)} was in use before it had loaded anything."
        lower += f", which is {int(100 * free / total) / 100:.2f}"
    others = fixes.fixes_for("other-process")[:2]
    return Diagnosis(
        "other-process", reason, [others[0], f"{lower}. The model and its cache must fit in that.", others[1]]
    )


WORDINGS = (
    Wording(
        b"freememoryondevice",
        "vLLM found too little free memory",
        _too_little_free,
        figures.vllm_numbers,
        then=rb".{0,60}?onstartupislessthan",
    ),
)
