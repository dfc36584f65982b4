"""The words for slow copies."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.data import SIDE_EFFECTS
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import transfer

_PINNING = {
    "does not pin": "Let the loader pin its batches.",
    "returns GPU tensors": "Return CPU tensors from the loader, let it pin them, and copy each batch in the loop.",
    "pins": "The loader pins its batches, but this tensor is made afterwards. Copy first and convert on the GPU; "
    "give a custom batch class a pin_memory() method.",
    "none": "Keep the data in a pinned buffer (tensor.pin_memory(), once) and copy from that.",
}


def _volume(volume: transfer.Volume) -> list[str]:
    return [
        f"{units.size(volume.bytes)} a step in {volume.copies:.3g} copies takes {units.duration(volume.seconds)}, "
        f"against {units.duration(volume.compute)} of compute."
    ]


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.2g} GB/s"


@words_for.register
def pageable_copy(facts: transfer.PageableCopy, context: Context) -> Words:
    speed = f", at {_rate(facts.rate)}," if facts.rate else ""
    needed = [f"Pass non_blocking=True to the copy{f' in {context.culprit}' if context.spot else ''}."] * facts.blocking
    return Words(
        f"Batches are copied from pageable memory{speed} while the GPU waits.",
        evidence=_volume(facts.volume),
        fixes=[_PINNING[facts.loader], *needed],
        side_effects=[SIDE_EFFECTS["pin_memory"]],
        needed=needed,
    )


@words_for.register
def made_on_host(facts: transfer.MadeOnHost, context: Context) -> Words:
    return Words(
        f"{context.culprit} copies a tensor that is not the batch to the GPU, which waits for it.",
        evidence=[*_volume(facts.volume), "It does not come from a loader, so pin_memory=True would not reach it."],
        fixes=[
            "Make that tensor on the GPU (device=x.device). If it is the same in every step, make it once, and keep it "
            "with register_buffer()."
        ],
        is_general=True,
    )


@words_for.register
def slow_link(facts: transfer.SlowLink, context: Context) -> Words:
    link, best = facts.link, facts.best
    state = f"runs at Gen{link[0]} x{link[1]}" if link and link != best else f"carries {_rate(facts.rate)}"
    return Words(
        f"Under load the PCIe link {state}, where Gen{best[0]} x{best[1]} should give {_rate(facts.healthy_rate)}.",
        evidence=_volume(facts.volume),
        fixes=["Check the slot, any riser, and lanes shared with other devices. Run on the GPU's own NUMA node."],
    )


@words_for.register
def pinned_copies(facts: transfer.PinnedCopies, context: Context) -> Words:
    smaller = "Send uint8 and convert on the GPU, if the values allow: a quarter of the bytes."
    smaller = smaller if facts.floats else "Send fewer bytes."
    overlap = "Copy the next batch on a second CUDA stream while this one computes."
    if facts.outlast_compute:
        summary = "Copying a batch outlasts computing on it, although it is pinned already."
        return Words(summary, _volume(facts.volume), [smaller, "Keep the dataset on the GPU if it fits.", overlap])
    summary = "The GPU waits for each copy, because copies share a stream with the model."
    return Words(summary, _volume(facts.volume), [overlap, smaller])


@words_for.register
def many_small_copies(facts: transfer.ManySmallCopies, context: Context) -> Words:
    return Words(
        f"Each step makes {facts.volume.copies:,.0f} small copies to the GPU, and pays the latency of each.",
        evidence=_volume(facts.volume),
        fixes=["Stack the pieces on the CPU, best in collate_fn, and copy once."],
    )


@words_for.register
def copy_to_host(facts: transfer.CopyToHost, context: Context) -> Words:
    return Words(
        f"{context.culprit} copies {units.size(facts.bytes)} a step back from the GPU.",
        evidence=[f"The GPU waits {units.duration(facts.seconds)} a step for it."],
        fixes=["Reduce on the GPU, and copy only the result."],
    )
