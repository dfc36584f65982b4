"""Why copies to the device are slow."""

from __future__ import annotations

from collections.abc import Iterator

from gpuflow import units
from gpuflow.analysis import lines
from gpuflow.analysis.causes.feeding import SIDE_EFFECTS
from gpuflow.analysis.causes.registry import NOTICEABLE, cause, gain_fields, line_fields, loader_line
from gpuflow.analysis.copies import LINK_EFFICIENCY, link_of, nominal_rate
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.lines import Culprit
from gpuflow.analysis.model import COMPUTE, TRANSFER, Finding, Settings
from gpuflow.record.reader import Array

SMALL_COPY, MANY_COPIES = 256 << 10, 12
USUAL_PINNING_GAIN = 2.0


def _share(evidence: Evidence, copies: Array) -> float:
    """Of the run's time, spent on these copies."""
    return float(evidence.shares[TRANSFER] * evidence.copies.seconds[copies].sum() / evidence.copies.total)


def _site(evidence: Evidence, copies: Array) -> Culprit | None:
    record = evidence.copies
    return next(iter(lines.culprits(lines.weigh(record.source, record.sites[copies], record.seconds[copies]))), None)


def _volume(evidence: Evidence, copies: Array) -> str:
    record = evidence.copies
    return (
        f"{units.size(record.bytes[copies].sum() / record.steps)} a step in {copies.sum() / record.steps:.3g} copies "
        f"takes {evidence.per_step(_share(evidence, copies))}, "
        f"against {evidence.per_step(evidence.shares[COMPUTE])} of compute."
    )


def pinned_time_ratio(evidence: Evidence) -> float:
    """How long a pinned copy would take, as a share of the same copy from pageable memory."""
    link, best = link_of(evidence.gpu)
    pageable, nominal = evidence.copies.rate(pinned=False), nominal_rate(link or best)
    pinned = evidence.copies.rate(pinned=True) or (nominal and nominal * LINK_EFFICIENCY)
    return min(1.0, pageable / pinned) if pageable and pinned else 1 / USUAL_PINNING_GAIN


@cause
def pageable_copy(evidence: Evidence) -> Iterator[Finding]:
    record = evidence.copies
    copies = ~record.pinned & (record.bytes >= SMALL_COPY)
    if (share := _share(evidence, copies)) < NOTICEABLE:
        return
    site = _site(evidence, copies)
    feed = max(
        (feed for feed in evidence.feeds if feed.info.configurable), key=lambda feed: feed.record.fetches, default=None
    )
    settings: Settings = {"pin_memory": True} if feed and not (feed.info.pin_memory or feed.record.on_device) else {}
    fixes = (
        [f"Pass non_blocking=True to the copy{f' in {site.name}' if site else ''}."]
        if record.blocking[copies].any()
        else []
    )
    if settings:
        fixes.insert(0, "Let the loader pin its batches.")
    elif feed and feed.record.on_device:
        fixes.insert(0, "Return CPU tensors from the loader, let it pin them, and copy each batch in the loop.")
    elif feed:
        fixes.insert(
            0,
            (
                "The loader pins its batches, but this tensor is made afterwards. Copy first and convert on the GPU; "
                "give a custom batch class a pin_memory() method."
            ),
        )
    else:
        fixes.insert(0, "Keep the data in a pinned buffer (tensor.pin_memory(), once) and copy from that.")
    fields = line_fields(site)
    if settings and feed:
        fields.update(paste=loader_line(settings), change_at=feed.record.created_at, loader=feed.info.id)
        fields.update(also_change_at=feed.other_sites)
    yield Finding(
        cause="pageable-copy",
        summary=(
            f"Batches are copied from pageable memory, at {(record.rate(False) or 0) / 1e9:.2g} GB/s, "
            "while the GPU waits."
        )
        if record.rate(False)
        else "Batches are copied from pageable memory while the GPU waits.",
        evidence=[_volume(evidence, copies)],
        fixes=fixes,
        settings=settings,
        side_effects=[SIDE_EFFECTS["pin_memory"]],
        **fields,
        **gain_fields(evidence, TRANSFER, share * (1 - pinned_time_ratio(evidence)), doubt=0.3),
    )


def _healthy_rate(evidence: Evidence) -> float | None:
    """What the link should carry, if it carries much less."""
    link, best = link_of(evidence.gpu)
    measured, nominal = evidence.copies.rate(pinned=True), nominal_rate(best)
    narrowed = link and nominal and (nominal_rate(link) or nominal) < nominal
    crawling = measured and nominal and measured < nominal / 2
    return nominal * LINK_EFFICIENCY if nominal and (narrowed or crawling) else None


@cause
def slow_link(evidence: Evidence) -> Iterator[Finding]:
    record, (link, best), healthy = evidence.copies, link_of(evidence.gpu), _healthy_rate(evidence)
    copies = record.bytes >= SMALL_COPY
    if not healthy or not best or (share := _share(evidence, copies)) < NOTICEABLE:
        return
    rate = record.rate(pinned=True) or LINK_EFFICIENCY * (nominal_rate(link) or healthy)
    state = f"runs at Gen{link[0]} x{link[1]}" if link and link != best else f"carries {rate / 1e9:.2g} GB/s"
    yield Finding(
        cause="slow-link",
        summary=(
            f"Under load the PCIe link {state}, where Gen{best[0]} x{best[1]} should give {healthy / 1e9:.2g} GB/s."
        ),
        evidence=[_volume(evidence, copies)],
        fixes=["Check the slot, any riser, and lanes shared with other devices. Run on the GPU's own NUMA node."],
        **line_fields(_site(evidence, copies)),
        **gain_fields(evidence, TRANSFER, share * max(0.0, 1 - rate / healthy), doubt=0.3),
    )


@cause
def small_model(evidence: Evidence) -> Iterator[Finding]:
    record = evidence.copies
    copies = record.pinned & (record.bytes >= SMALL_COPY)
    share, compute = _share(evidence, copies), float(evidence.shares[COMPUTE])
    if share < NOTICEABLE or _healthy_rate(evidence):
        return
    outlasts = share > compute
    floats = any(
        "float32" in shape for feed in evidence.feeds if feed.record.batch for shape in feed.record.batch.shapes[:1]
    )
    smaller = (
        "Send uint8 and convert on the GPU, if the values allow: a quarter of the bytes."
        if floats
        else "Send fewer bytes."
    )
    overlap = "Copy the next batch on a second CUDA stream while this one computes."
    yield Finding(
        cause="small-model" if outlasts else "serial-copy",
        summary="Copying a batch outlasts computing on it, although it is pinned already."
        if outlasts
        else "The GPU waits for each copy, because copies share a stream with the model.",
        evidence=[_volume(evidence, copies)],
        fixes=[smaller, "Keep the dataset on the GPU if it fits.", overlap] if outlasts else [overlap, smaller],
        **line_fields(_site(evidence, copies)),
        **gain_fields(evidence, TRANSFER, share * (0.75 if floats else 0.5) if outlasts else share, doubt=0.25),
    )


@cause
def many_small_copies(evidence: Evidence) -> Iterator[Finding]:
    record = evidence.copies
    copies = record.bytes < SMALL_COPY
    if copies.sum() >= MANY_COPIES * record.steps and (share := _share(evidence, copies)) >= NOTICEABLE:
        yield Finding(
            cause="many-small-copies",
            summary=(
                f"Each step makes {copies.sum() / record.steps:,.0f} small copies to the GPU, "
                "and pays the latency of each."
            ),
            evidence=[_volume(evidence, copies)],
            fixes=["Stack the pieces on the CPU, best in collate_fn, and copy once."],
            **line_fields(_site(evidence, copies)),
            **gain_fields(evidence, TRANSFER, 0.9 * share, doubt=0.3),
        )


@cause
def copy_to_host(evidence: Evidence) -> Iterator[Finding]:
    record = evidence.copies
    share = float(evidence.shares[TRANSFER]) * sum(record.downloads.values()) / record.total
    if share >= NOTICEABLE:
        site = lines.culprits(record.downloads)[0]
        yield Finding(
            cause="copy-to-host",
            summary=f"{site.name} copies {units.size(record.download_bytes)} a step back from the GPU.",
            evidence=[f"The GPU waits {evidence.per_step(share)} a step for it."],
            fixes=["Reduce on the GPU, and copy only the result."],
            **line_fields(site),
            **gain_fields(evidence, TRANSFER, share),
        )
