"""The words for a loader, or another source of batches, that keeps the device waiting."""

from __future__ import annotations

import functools
import re
from typing import Any

from gpuflow import units
from gpuflow.advice.statements import AT_THE_START
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import data, sources
from gpuflow.analysis.causes.feeding import Costs, Loading
from gpuflow.analysis.predict.replay import HyperThreads
from gpuflow.analysis.rows.track import EVALUATION, INFERENCE
from gpuflow.analysis.thresholds import CORES_ARE_FULL, WORTHWHILE
from gpuflow.results import Edit, SlowSample

SAMPLES_LISTED = 5
STORED_OVER_USED = 8 / 7  # Images are usually stored at 256 pixels for a crop of 224.
_CACHES = {  # by the library of the dataset
    "monai": "Build a monai.data.CacheDataset in place of the Dataset, with the same arguments. It stores their "
    "result. "
    "PersistentDataset does the same on disk.",
    "torch_geometric": "Pass them as pre_transform, or apply them once to a list of the graphs, and keep the rest as "
    "the transform.",
}


def sample_list(samples: list[SlowSample]) -> str:
    names = (f"{one.name} (index {one.index}, " if one.name else f"{one.index} (" for one in samples)
    return ", ".join(f"{name}{units.duration(one.ms / 1e3)})" for name, one in zip(names, samples))


def hyper_thread_caveat(threads: HyperThreads) -> str:
    return (
        f"The {threads.cores:g} usable cores are hyper-threads of {threads.physical_cores:g} physical ones. "
        "The gain is at the low end of its range if a core's second thread adds nothing."
    )


def limit_as_subject(limit: str) -> str:
    return {"framework": "The framework", "shards": "The dataset's count of shards"}.get(limit, limit)


@words_for.register(Loading)
def loading(facts: Loading[Any], context: Context) -> Words:
    words = loader_words(facts.own, facts.costs, context)
    words.evidence += _cost_evidence(facts.costs, context)
    if facts.loaders > 1:
        words.evidence.append(
            f"{facts.loaders} loaders feed each step, and the gain is for changing all. "
            f"In this one alone it gives {units.ratio(facts.gain_alone)}."
        )
    if facts.model_error:
        outcome = "the range is wider" if facts.predicted else "no gain is predicted"
        words.evidence.append(
            f"gpuflow's replay of this loader misses the recorded time by {facts.model_error:.0%}, so {outcome}."
        )
    if facts.fewer_threads:
        call = f"torch.set_num_threads({facts.fewer_threads})"
        words.edits += [Edit(paste=call, kind="code", where=AT_THE_START)] * bool(context.workers)
        words.evidence.append(
            f"The model runs on the CPU, so {call} leaves the workers their cores. The gain is for both changes. "
            "With workers alone, the job may get slower."
        )
    elif facts.crowds_the_model:
        words.evidence.append(
            "The model runs on the CPU, where its threads will compete with the workers. The job may gain nothing, "
            "so check the change with `gpuflow compare`."
        )
    if facts.hyper_threads:
        words.evidence.append(hyper_thread_caveat(facts.hyper_threads))
    return words


def _name(costs: Costs) -> str:
    return {EVALUATION: "the evaluation loader", INFERENCE: "the loader before training"}.get(costs.role, "the loader")


def _cost_evidence(costs: Costs, context: Context) -> list[str]:
    facts = [
        f"The {context.device} waits {units.percent(costs.lost_share)} of the time for {_name(costs)}.",
        f"A batch of {costs.samples:.0f} takes {units.duration(costs.load)} to load and "
        f"{units.duration(costs.collate)} to collate, with {units.plural(costs.workers, 'worker')} "
        f"on {units.plural(costs.cores, 'usable core')}.",
    ]
    if (cpu := costs.cpu_share) is not None:
        facts.append(f"Of that, {units.percent(cpu)} is CPU time and {units.percent(1 - cpu)} is waiting on I/O.")
    if top := costs.transform:
        facts.append(f"The transform {top.name} takes {top.ms_per_sample:.2f} ms a sample, {top.share:.0%} of loading.")
    return facts


def most_of_its_time(context: Context) -> str:
    return f": most of its time is in {context.culprit}." if context.spot else "."


@functools.singledispatch
def loader_words(facts: object, costs: Costs, context: Context) -> Words:
    """As `words_for`, for the causes that are about one loader's batches."""
    raise NotImplementedError(f"advice has no entry for {type(facts).__name__}")


@loader_words.register
def too_few_workers(facts: data.TooFewWorkers, costs: Costs, context: Context) -> Words:
    workers = units.plural(context.workers or facts.wanted, "worker")
    doing = f"has {units.plural(costs.workers, 'worker')}" if costs.workers else "has no workers"
    words = Words(f"{_name(costs).capitalize()} {doing} and cannot keep up{most_of_its_time(context)}")
    if facts.capped_by:
        words.evidence.append(f"{limit_as_subject(facts.capped_by)} has room for {workers} at most.")
    if facts.mostly_waits:
        words.evidence.append(
            "Workers mostly wait, so more workers than cores help, if the storage can serve them at once."
        )
    return words


@loader_words.register
def slow_getitem(facts: data.SlowGetitem, costs: Costs, context: Context) -> Words:
    where = (
        f"{context.culprit} takes {facts.share:.0%} of the loading time" if context.spot else "Loading samples is slow"
    )
    if facts.cacheable:
        where = f"Reading and decoding files takes {facts.share:.0%} of the loading time"
    words, dataset = Words(f"{where}."), context.case.loaders[0].dataset
    if recipe := facts.recipe:
        words.values = {"side": round(recipe.side * STORED_OVER_USED), "size": units.size(recipe.bytes)}
        words.predicts = f"The gain is for the first fix, which takes away {recipe.saved:.0%} of a sample's time."
    if recipe and recipe.name == "cache-transforms" and dataset.unchanging and dataset.held:
        words.summary = (
            f"Transforms that draw no random numbers take {recipe.saved:.0%} of the loading time, in every epoch."
        )
        words.values["transforms"] = ", ".join(dataset.unchanging.transforms)
        words.values |= {"cache": _CACHES[library]} if (library := dataset.held.library) in _CACHES else {}
    words.summary += _why_not_workers(facts)
    return words


def _why_not_workers(facts: data.SlowGetitem) -> str:
    if facts.workers_gain is None:
        return ""
    if facts.workers_gain >= WORTHWHILE:
        return " More workers would gain less."
    if facts.capped_by == "shards":
        return " The dataset has no shard left for another worker."
    if facts.capped_by:
        return f" {limit_as_subject(facts.capped_by)} has no room for more workers."
    is_full = facts.busy_cores is not None and facts.busy_cores >= CORES_ARE_FULL
    return " More workers cannot help: the cores are all busy." if is_full else " More workers would not help."


@loader_words.register
def slow_first_batch(facts: data.SlowFirstBatch, costs: Costs, context: Context) -> Words:
    return Words(
        f"The first batch of each epoch takes {units.duration(facts.seconds)}, and a later one "
        f"{units.duration(facts.usual)}{most_of_its_time(context)}",
        [f"That is {facts.share:.0%} of all loading time. Those samples are no slower than the others."],
    )


@loader_words.register
def slow_collate(facts: data.SlowCollate, costs: Costs, context: Context) -> Words:
    where = f" in {context.culprit}" if context.spot and context.spot.stack else ""
    return Words(f"Collating takes {units.duration(facts.seconds)} a batch{where}.")


@loader_words.register
def slow_sampler(facts: data.SlowSampler, costs: Costs, context: Context) -> Words:
    return Words(
        f"The sampler takes {units.duration(facts.seconds)} a batch in the training process, where workers cannot help."
    )


@loader_words.register
def slow_samples(facts: data.SlowSamples, costs: Costs, context: Context) -> Words:
    slowest = facts.slowest[:SAMPLES_LISTED]
    what = "samples" if any(sample.name for sample in slowest) else "indices"
    return Words(
        f"A few slow samples take {facts.share:.0%} of all loading time, and hold up the batches behind them.",
        evidence=[f"Slowest {what}: {sample_list(slowest)}."] if slowest else [],
    )


@loader_words.register
def collecting(facts: data.CollectingWhileLoading, costs: Costs, context: Context) -> Words:
    return Words(f"Python's garbage collector takes {facts.share:.0%} of loading time.")


@loader_words.register
def worker_restart(facts: data.WorkerRestart, costs: Costs, context: Context) -> Words:
    changed = [path for one in context.case.loaders for path in one.dataset.changed_between_epochs]
    why = f" Workers that were kept would miss the script's changes to {changed[0]}." if changed else ""
    return Words(
        f"{_name(costs).capitalize()} starts new workers for every epoch, which takes "
        f"{units.duration(facts.seconds)}.{why}",
        evidence=[f"They started {units.plural(facts.starts, 'time')}, by {facts.start_method}."],
    )


@loader_words.register
def per_row_indexing(facts: data.PerRowIndexing, costs: Costs, context: Context) -> Words:
    record = context.case.loaders[0]
    held, line = record.dataset.held, record.created_at.source if record.created_at else ""
    dataset = match[1] if (match := re.search(r"Loader\((?:dataset=)?([\w.]+)[,)]", line)) else "dataset"
    known = held and held.sampler in ("RandomSampler", "SequentialSampler") and "sampler" not in line
    sampler = f"{held.sampler}({dataset})" if held and known else "sampler"
    batches = f"BatchSampler({sampler}, {record.batch_size or round(facts.rows)}, {bool(held and held.drop_last)})"
    return Words(
        f"Each batch is put together from {facts.rows:,.0f} separate look-ups in data that is already in memory.",
        [f"A row takes {units.duration(facts.seconds_each)}."],
        {"sampler": batches + ", where `sampler` is the one that it has now" * (not known)},
    )


@loader_words.register
def batch_handover(facts: data.BatchHandover, costs: Costs, context: Context) -> Words:
    parts = f"{units.plural(facts.tensors, 'tensor')} and {units.plural(facts.other_leaves, 'other object')}"
    return Words(
        f"Receiving and pinning a batch takes {units.duration(facts.seconds)} in the training process.",
        evidence=[f"A batch is {units.size(facts.bytes)} in {parts}."],
    )


@loader_words.register
def cpu_limited(facts: data.CpuLimited, costs: Costs, context: Context) -> Words:
    limit = facts.limit or "the job's own CPU affinity"
    return Words(f"The job may use {costs.cores:g} of this machine's {facts.machine_cores} cores, because of {limit}.")


def _crowding(share: float) -> str:
    return f"Workers wait for a free core for {share:.0%} of their time."


@loader_words.register
def worker_threads(facts: data.WorkerThreads, costs: Costs, context: Context) -> Words:
    return Words(
        "Each worker runs threads of its own, and together they want more cores than there are.",
        evidence=[
            _crowding(facts.queued_share),
            f"Their other threads use {units.duration(facts.other_cpu)} of CPU a batch.",
        ],
    )


@loader_words.register
def too_many_workers(facts: data.TooManyWorkers, costs: Costs, context: Context) -> Words:
    return Words(
        f"{facts.on_the_node} workers crowd the training loop off {units.plural(costs.cores, 'core')}.",
        evidence=[_crowding(facts.queued_share)],
    )


def _waits(context: Context, share: float) -> list[str]:
    return [f"The {context.device} waits {units.percent(share)} of the time for it."]


@words_for.register
def slow_source(facts: sources.SlowSource, context: Context) -> Words:
    summary, evidence = f"{facts.type} cannot keep up{most_of_its_time(context)}", _waits(context, facts.lost_share)
    if facts.own_workers:
        pool = units.plural(facts.own_workers, "worker")
        return Words(
            f"The dataset's pool of {pool} cannot keep up{most_of_its_time(context)}",
            evidence=[*evidence, "gpuflow cannot time the batches inside that pool, so it predicts no gain."],
        )
    if facts.type == "ArrayData":
        return Words("Keras takes a while to cut each batch from the arrays.", evidence)
    return Words(summary, evidence)


@words_for.register
def slow_producer(facts: sources.SlowProducer, context: Context) -> Words:
    evidence = _waits(context, facts.lost_share)
    if facts.computes is None:
        summary = f"The loop waits in {context.culprit} for batches that something else puts on a queue."
        return Words(summary, evidence)
    return Words(f"The thread that makes the batches cannot keep up{most_of_its_time(context)}", evidence)


@words_for.register
def slow_iterator(facts: sources.SlowIterator, context: Context) -> Words:
    evidence = _waits(context, facts.lost_share)
    if not facts.in_python:
        return Words(f"The loop waits in {context.culprit} for an iterator that gpuflow cannot see into.", evidence)
    after = ", after the loader's workers," * facts.behind_a_loader
    return Words(f"Batches are made in the training process{after} too slowly{most_of_its_time(context)}", evidence)
