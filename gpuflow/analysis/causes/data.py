"""Why a loader is slow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gpuflow import units
from gpuflow.analysis import lines, search
from gpuflow.analysis.causes.feeding import Starved, is_collating, loader_cause
from gpuflow.analysis.causes.registry import NOTICEABLE, WORTHWHILE, cause, gain_fields, line_fields
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.model import COMPUTE, DATA, Finding
from gpuflow.analysis.replay import Scenario

WORKERS_HELP = 1.15


def _helps(loader: Starved, scenario: Scenario, by: float = WORTHWHILE) -> bool:
    return loader.replay.gain(scenario) >= by


@loader_cause
def too_few_workers(loader: Starved) -> Iterator[Finding]:
    best, info = loader.with_workers, loader.info
    if best.workers <= info.num_workers or not _helps(loader, best) or (loader.heavy_tail and info.num_workers):
        return
    if loader.row_by_row and not _helps(loader, best, 1.5):  # handing tiny batches over eats such a gain
        return
    best = search.best_prefetch(loader.replay, best, loader.feed.most_in_flight)
    culprit, waits = loader.culprit(), (loader.record.cpu_share or 0) < 0.5
    most, limit = loader.feed.most_workers
    facts = [f"{limit} has room for {units.plural(most, 'worker')} at most."] if limit and best.workers >= most else []
    if waits:
        facts.append("Workers mostly wait, so more workers than cores help, if the storage can serve them at once.")
    fields = {"fixes": [f"Use {units.plural(best.workers, 'worker')}."]}
    if info.iterable:
        fields = {
            "fixes": [
                "Shard the dataset with torch.utils.data.get_worker_info(), "
                f"then use {units.plural(best.workers, 'worker')}. "
                "Without sharding, every worker yields every sample."
            ]
        }
    if needs_cuda := loader.record.on_device and not info.num_workers:
        fields["fixes"].insert(0, "First return CPU tensors, and move each batch in the loop: workers cannot use CUDA.")
    doing = (
        "loads in the training process" if not info.num_workers else f"has {units.plural(info.num_workers, 'worker')}"
    )
    yield loader.finding(
        "too-few-workers",
        best,
        culprit,
        summary=f"{loader.name.capitalize()} {doing} and cannot keep up"
        + (f": most of its time is in {culprit.name}." if culprit else "."),
        evidence=facts,
        **fields,
        **({"settings": {}} if info.iterable or needs_cuda else {}),
    )


@loader_cause
def slow_getitem(loader: Starved) -> Iterator[Finding]:
    record = loader.record
    if (
        loader.heavy_tail
        or loader.row_by_row
        or loader.crowded_by_threads
        or record.mean("load") < 0.25 * record.mean("wall")
    ):
        return
    if _helps(loader, loader.with_workers, WORKERS_HELP if loader.ceiling > 1.3 else WORTHWHILE):
        return
    loading = {stack: weight for stack, weight in loader.stacks.items() if not is_collating(stack)}
    culprit = next(iter(lines.culprits(loading)), None)
    share = culprit.weight / sum(loading.values()) if culprit else 1.0
    cpu_bound = (record.cpu_share or 0) >= 0.5
    fixes = [
        "Do this work once and cache the result, make it cheaper, or move it to the GPU."
        if cpu_bound
        else "Move the data to a local SSD or to RAM, or read it in larger pieces."
    ]
    if _helps(loader, scenario := replace(loader.recorded, load=1 - share)):
        where = f"{culprit.name} takes {share:.0%} of each sample" if culprit else "Loading samples is slow"
        limit = "the cores are all busy" if cpu_bound else f"{loader.feed.most_workers[1] or 'the machine'} has no room"
        yield loader.finding(
            "slow-getitem", scenario, culprit, summary=f"{where}. More workers cannot help: {limit}.", fixes=fixes
        )


@loader_cause
def slow_collate(loader: Starved) -> Iterator[Finding]:
    record, culprit = loader.record, loader.collate_culprit
    if record.mean("collate") < 0.35 * record.mean("wall") or loader.row_by_row:
        return
    if _helps(loader, scenario := replace(loader.recorded, collate=0.0)):
        where = f" in {culprit.name}" if culprit and culprit.stack else ""
        yield loader.finding(
            "slow-collate",
            scenario,
            culprit,
            summary=f"Collating takes {units.duration(record.mean('collate'))} a batch{where}.",
            fixes=["Build the batch with whole-tensor operations, keep samples small (uint8), or pad on the GPU."],
        )


@loader_cause
def slow_sampler(loader: Starved) -> Iterator[Finding]:
    seconds = loader.record.per_batch("sampler") or 0.0
    if seconds < 0.2 * (loader.record.per_batch("data") or 0.0):
        return
    if _helps(loader, scenario := replace(loader.recorded, sampler=0.0)):
        sampled = loader.record.loop_stacks()
        sampling = {
            stack: weight for stack, weight in sampled.items() if any(f.function == "_next_index" for f in stack)
        }
        yield loader.finding(
            "slow-sampler",
            scenario,
            next(iter(lines.culprits(sampling)), None),
            summary=(
                f"The sampler takes {units.duration(seconds)} a batch in the training process, "
                "where workers cannot help."
            ),
            fixes=["Draw an epoch's indices in one call, and yield plain ints, not tensors."],
        )


@loader_cause
def slow_samples(loader: Starved) -> Iterator[Finding]:
    replay, recorded = loader.replay, loader.recorded
    if not loader.heavy_tail or not _helps(loader, repaired := replace(recorded, without_tail=True)):
        return
    # A deeper queue rides out a slow batch without changing the order, so it comes first.
    best = search.best_prefetch(replay, recorded, loader.feed.most_in_flight)
    if recorded.workers and not loader.info.iterable:
        best = search.if_it_helps(replay, best, loader.more_workers(best))
    if recorded.workers > 1 and loader.info.in_order:
        best = search.if_it_helps(replay, best, replace(best, in_order=False))
    by_settings = replay.gain(best) - 1 >= 0.7 * (replay.gain(repaired) - 1)
    slowest = loader.record.slowest_samples()
    listed = ", ".join(f"{sample.index} ({units.duration(sample.ms / 1e3)})" for sample in slowest[:5])
    yield loader.finding(
        "slow-samples",
        best if by_settings else repaired,
        loader.culprit(),
        summary=(
            f"A few slow samples take {loader.tail_share:.0%} of all loading time, and hold up the batches behind them."
        ),
        evidence=[f"Slowest indices: {listed}."] if slowest else [],
        fixes=["Keep more batches ready, to ride them out."] * by_settings
        + ["Shrink, cache or drop the slow samples."],
    )


@loader_cause
def collection_while_loading(loader: Starved) -> Iterator[Finding]:
    share = float(loader.record.collecting.sum() / max(loader.record.batches["wall"].sum(), 1e-12))
    if share >= 0.25 and _helps(loader, frozen := replace(loader.recorded, load=1 - share, collate=1 - share)):
        yield loader.finding(
            "garbage-collection",
            frozen,
            None,
            summary=f"Python's garbage collector takes {share:.0%} of loading time.",
            fixes=["Call gc.freeze() after set-up, so that it skips the objects that exist by then."],
        )


@loader_cause
def worker_restart(loader: Starved) -> Iterator[Finding]:
    restart = loader.record.restart
    if (
        restart
        and not loader.info.persistent_workers
        and _helps(loader, lasting := replace(loader.recorded, persistent=True))
    ):
        yield loader.finding(
            "worker-restart",
            lasting,
            None,
            summary=(
                f"{loader.name.capitalize()} starts new workers for every epoch, "
                f"which takes {units.duration(sum(restart))}."
            ),
            evidence=[
                f"They started {units.plural(len(loader.record.epoch_starts), 'time')}, by {loader.info.start_method}."
            ],
            fixes=["Keep the workers alive. Build the loader and its iterator once, outside the loop."],
        )


@loader_cause
def per_row_indexing(loader: Starved) -> Iterator[Finding]:
    # Indexing a whole batch at once leaves a small part of the cost.
    batched = replace(loader.recorded, load=0.05, collate=0.05, sampler=0.05)
    if loader.row_by_row and _helps(loader, batched):
        samples, culprit = loader.record.mean("samples"), loader.culprit()
        yield loader.finding(
            "per-row-indexing",
            batched,
            culprit if culprit and culprit.stack else None,
            summary=(
                f"Each batch is put together from {samples:,.0f} separate look-ups in data that is already in memory."
            ),
            evidence=[f"A row takes {units.duration(loader.record.mean('wall') / samples)}."],
            fixes=[
                "Keep the data in tensors or NumPy arrays, and index a batch at once: slice them directly, or use "
                "DataLoader(dataset, sampler=BatchSampler(RandomSampler(dataset), N, False), batch_size=None)."
            ],
            side_effects=["The dataset then gets a list of indices, and per-sample transforms must handle a batch."],
        )


@loader_cause
def batch_handover(loader: Starved) -> Iterator[Finding]:
    record, batch = loader.record, loader.record.batch
    if loader.crowded_by_threads:  # receiving waits for the worker, which then has no core
        return
    seconds = (record.per_batch("receive") or 0.0) + (record.per_batch("pin") or 0.0)
    if (
        batch
        and seconds >= 0.3 * (record.per_batch("data") or 0.0)
        and _helps(loader, packed := replace(loader.recorded, handover=0.1))
    ):
        parts = f"{units.plural(batch.tensors, 'tensor')} and {units.plural(batch.other_leaves, 'other object')}"
        many = batch.tensors + batch.other_leaves > 16
        yield loader.finding(
            "batch-handover",
            packed,
            None,
            summary=f"Receiving and pinning a batch takes {units.duration(seconds)} in the training process.",
            evidence=[f"A batch is {units.size(batch.bytes)} in {parts}."],
            fixes=[
                "Pack the batch into a few tensors in collate_fn."
                if many
                else "Make the batch smaller in bytes, such as uint8 images."
            ],
        )


@loader_cause
def cpu_limited(loader: Starved) -> Iterator[Finding]:
    node, cores = loader.evidence.node, loader.evidence.cores
    if not node or node.machine_cores < cores + 1 or (loader.record.cpu_share or 0) < 0.3:
        return
    unlimited = loader.more_workers(replace(loader.recorded, cores=node.machine_cores))
    if loader.replay.gain(unlimited) >= WORKERS_HELP * loader.replay.gain(loader.with_workers):
        limit = node.core_limit or "the job's own CPU affinity"
        yield loader.finding(
            "cpu-limited",
            unlimited,
            loader.culprit(),
            settings={},
            summary=f"The job may use {cores:g} of this machine's {node.machine_cores} cores, because of {limit}.",
            fixes=[
                f"Give it more cores (Slurm: --cpus-per-task, also on srun; Docker: --cpus), with "
                f"{units.plural(unlimited.workers, 'worker')}. OMP_PROC_BIND and KMP_AFFINITY also narrow affinity."
            ],
        )


@cause
def cpu_oversubscribed(evidence: Evidence) -> Iterator[Finding]:
    """It may starve the training thread and not the loader, so every loader is looked at."""
    if evidence.shares[DATA] + evidence.host_share(evidence.host.total) < NOTICEABLE:
        return
    for feed in evidence.feeds:
        record, workers = feed.record, feed.info.num_workers
        if not feed.replay or not (loader := Starved(evidence, feed, feed.replay)).crowded:
            continue
        fair = max(1, int(evidence.cores / evidence.local_ranks))
        crowding = f"Workers stand without a core for {record.mean('queued') / record.mean('wall'):.0%} of their time."
        if loader.crowded_by_threads:
            # Besides the loader's delay, crowding costs only as long as the loop itself stands without a core.
            queued = (record.per_batch("queued") or 0.0) * record.fetches / evidence.seconds
            lost = min(feed.lost_share + queued, 1 - float(evidence.shares[COMPUTE]))
            # Some of what the pools do is real work, and no record can say how much.
            yield Finding(
                cause="cpu-oversubscribed",
                summary="Each worker runs threads of its own, and together they want more cores than there are.",
                evidence=[
                    crowding,
                    f"Their other threads use {units.duration(record.mean('other_cpu'))} of CPU a batch.",
                    *loader.cost_evidence(),
                ],
                fixes=[
                    "Call cv2.setNumThreads(0) in worker_init_fn, and set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1."
                ],
                ceiling=max(loader.ceiling, evidence.speedup(lost)),
                loader=feed.info.id,
                **line_fields(loader.culprit()),
            )
        elif workers > fair and not feed.info.iterable:
            fewer = [replace(loader.recorded, workers=count) for count in {max(1, fair - 1), fair}]
            if _helps(loader, best := max(fewer, key=feed.replay.gain)):
                yield loader.finding(
                    "cpu-oversubscribed",
                    best,
                    None,
                    summary=(
                        f"{workers * evidence.local_ranks} workers crowd the training loop off "
                        f"{units.plural(evidence.cores, 'core')}."
                    ),
                    evidence=[crowding],
                    fixes=[f"Use {units.plural(best.workers, 'worker')}."],
                )


@cause
def slow_source(evidence: Evidence) -> Iterator[Finding]:
    """A loader that the pipeline model does not cover: a plain iterable, or one on a background thread."""
    for feed in evidence.feeds:
        if feed.lost_share < NOTICEABLE or feed.replay:
            continue
        record, info = feed.record, feed.info
        culprit = next(iter(lines.culprits(record.stacks())), None)
        can_add = (
            info.configurable
            and not (info.iterable or record.on_device)
            and (info.num_workers < evidence.cores or (record.cpu_share or 1) < 0.5)
        )
        fields = gain_fields(
            evidence, DATA, feed.lost_share, predicted_speedup=None, speedup_range=None, next_bottleneck=None
        )
        yield Finding(
            cause="too-few-workers" if can_add else "slow-getitem",
            summary=f"{info.type} cannot keep up" + (f": most of its time is in {culprit.name}." if culprit else "."),
            evidence=[f"The {evidence.device_word} waits {units.percent(feed.lost_share)} of the time for it."],
            fixes=[
                "Give the loader more workers."
                if can_add
                else "Make batches faster, or ahead of time in other processes."
            ],
            loader=info.id,
            **fields,
            **(line_fields(culprit) or {"stack": lines.user_frames(record.site)}),
        )
