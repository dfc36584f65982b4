"""The words for slow loading."""

from __future__ import annotations

import functools
from typing import Any

from gpuflow import units
from gpuflow.advice.recipes import where_to_find, with_recipe
from gpuflow.advice.statements import AT_THE_START
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import data
from gpuflow.analysis.causes.feeding import Costs, Loading
from gpuflow.analysis.predict.replay import HyperThreads
from gpuflow.analysis.steps.tracks import EVALUATION, INFERENCE
from gpuflow.results import Edit, SlowSample

SAMPLES_LISTED = 5
SIDE_EFFECTS = {
    "num_workers": "Each worker has its own random stream and its own copy of the dataset, so augmentations differ.",
    "persistent_workers": "Workers keep their random streams, and miss changes such as dataset.set_epoch().",
    "prefetch_factor": "More batches wait in shared memory.",
    "in_order": "Batches arrive in a different order on each run.",
    "pin_memory": "Pinned batches use RAM that cannot be swapped.",
}
_GUARD = 'First put the script\'s own work under `if __name__ == "__main__":`, or worker processes will hang it.'
_NOTEBOOK = "First move the dataset's class and any collate_fn to a .py file: workers here cannot import a notebook."


def sample_list(samples: list[SlowSample]) -> str:
    names = (f"{one.name} (index {one.index}, " if one.name else f"{one.index} (" for one in samples)
    return ", ".join(f"{name}{units.duration(one.ms / 1e3)})" for name, one in zip(names, samples))


def hyper_thread_caveat(threads: HyperThreads) -> str:
    return (
        f"The {threads.cores:g} usable cores are hyper-threads of {threads.physical_cores:g} physical ones. "
        "The gain is at the low end of its range if a core's second thread adds nothing."
    )


def limit_as_subject(limit: str) -> str:
    return "The framework" if limit == "framework" else limit


def limit_name(limit: str | None) -> str:
    return "the framework's own cap" if limit == "framework" else limit or "the machine"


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
    doing = f"has {units.plural(costs.workers, 'worker')}" if costs.workers else "loads in the training process"
    words = Words(f"{_name(costs).capitalize()} {doing} and cannot keep up{most_of_its_time(context)}")
    if facts.capped_by:
        words.evidence.append(f"{limit_as_subject(facts.capped_by)} has room for {workers} at most.")
    if facts.mostly_waits:
        words.evidence.append(
            "Workers mostly wait, so more workers than cores help, if the storage can serve them at once."
        )
    if facts.needs_cuda:
        words.fixes.append("First return CPU tensors, and move each batch in the loop: workers cannot use CUDA.")
    sharding = (
        f"Shard the dataset with torch.utils.data.get_worker_info(), then use {workers}. "
        "Without sharding, every worker yields every sample."
    )
    words.fixes.append(sharding if facts.must_shard else f"Use {workers}.")
    if first := facts.first_workers:
        words.needed = [_NOTEBOOK] if first.in_notebook else [_GUARD] * first.needs_guard
        words.fixes[:0] = words.needed
        words.side_effects.append(
            f"Here each worker is a new Python that imports torch. Allow up to {units.size(first.ram_each)} of RAM for "
            "each, and a few seconds whenever they start."
        )
    return with_spawning(words, facts.spawning)


def with_spawning(words: Words, spawning: data.Spawning | None) -> Words:
    if spawning:
        cost = "On a GPU, each worker process imports the script again in every epoch. That pays only in long epochs."
        words.fixes, words.needed = [_GUARD] * spawning.needs_guard + [*words.fixes, cost], [cost]
    return words


@loader_words.register
def slow_getitem(facts: data.SlowGetitem, costs: Costs, context: Context) -> Words:
    where = f"{context.culprit} takes {facts.share:.0%} of each sample" if context.spot else "Loading samples is slow"
    if facts.cacheable:
        where = f"Reading and decoding files takes {facts.share:.0%} of each sample"
    limit = "the cores are all busy" if facts.cpu_bound else f"{limit_name(facts.capped_by)} has no room"
    workers = f" More workers cannot help: {limit}." if facts.cpu_bound or facts.capped_by else ""
    if facts.workers_would_help or facts.workers_help_a_little:
        workers = " More workers would help only a little." * facts.workers_help_a_little
    fix = "Move the data to a local SSD or to RAM, or read it in larger pieces."
    if facts.cpu_bound:
        fix = "Do this work once and cache the result, make it cheaper, or move it to the GPU."
    effects = ["The cache takes RAM, and time to fill before the first step."] * facts.cacheable
    words = Words(f"{where}.{workers}", fixes=[fix], side_effects=effects)
    return with_recipe(words, facts.recipe) if facts.recipe else words


@loader_words.register
def slow_collate(facts: data.SlowCollate, costs: Costs, context: Context) -> Words:
    where = f" in {context.culprit}" if context.spot and context.spot.stack else ""
    fixes = ["Build the batch with whole-tensor operations, keep samples small (uint8), or pad on the GPU."]
    if facts.tokenises:
        fixes = [
            "It tokenises each batch. Tokenise all texts once before training, or cut long texts down first.",
            where_to_find("tokenise-once"),
        ]
    return Words(f"Collating takes {units.duration(facts.seconds)} a batch{where}.", fixes=fixes)


@loader_words.register
def slow_sampler(facts: data.SlowSampler, costs: Costs, context: Context) -> Words:
    return Words(
        f"The sampler takes {units.duration(facts.seconds)} a batch in the training process, "
        f"where workers cannot help.",
        fixes=["Draw an epoch's indices in one call, and yield plain ints, not tensors."],
    )


@loader_words.register
def slow_samples(facts: data.SlowSamples, costs: Costs, context: Context) -> Words:
    slowest = facts.slowest[:SAMPLES_LISTED]
    what = "samples" if any(sample.name for sample in slowest) else "indices"
    return Words(
        f"A few slow samples take {facts.share:.0%} of all loading time, and hold up the batches behind them.",
        evidence=[f"Slowest {what}: {sample_list(slowest)}."] if slowest else [],
        fixes=["Keep more batches ready, so that the loop goes on while a slow one is made."] * facts.by_settings
        + ["Shrink, cache or drop the slow samples."],
    )


@loader_words.register
def collecting(facts: data.CollectingWhileLoading, costs: Costs, context: Context) -> Words:
    return Words(
        f"Python's garbage collector takes {facts.share:.0%} of loading time.",
        fixes=["Call gc.freeze() after set-up, so that it skips the objects that exist by then."],
    )


@loader_words.register
def worker_restart(facts: data.WorkerRestart, costs: Costs, context: Context) -> Words:
    return Words(
        f"{_name(costs).capitalize()} starts new workers for every epoch, which takes {units.duration(facts.seconds)}.",
        evidence=[f"They started {units.plural(facts.starts, 'time')}, by {facts.start_method}."],
        fixes=["Keep the workers alive. Build the loader and its iterator once, outside the loop."],
    )


@loader_words.register
def per_row_indexing(facts: data.PerRowIndexing, costs: Costs, context: Context) -> Words:
    return Words(
        f"Each batch is put together from {facts.rows:,.0f} separate look-ups in data that is already in memory.",
        evidence=[f"A row takes {units.duration(facts.seconds_each)}."],
        fixes=[
            "Keep the data in tensors or NumPy arrays, and index a batch at once: slice them directly, or use "
            "DataLoader(dataset, sampler=BatchSampler(RandomSampler(dataset), N, False), batch_size=None)."
        ],
        side_effects=["The dataset then gets a list of indices, and per-sample transforms must handle a batch."],
    )


@loader_words.register
def batch_handover(facts: data.BatchHandover, costs: Costs, context: Context) -> Words:
    parts = f"{units.plural(facts.tensors, 'tensor')} and {units.plural(facts.other_leaves, 'other object')}"
    packing, shrinking = (
        "Pack the batch into a few tensors in collate_fn.",
        "Make the batch smaller in bytes, such as uint8 images.",
    )
    return Words(
        f"Receiving and pinning a batch takes {units.duration(facts.seconds)} in the training process.",
        evidence=[f"A batch is {units.size(facts.bytes)} in {parts}."],
        fixes=[packing if facts.many else shrinking],
    )


@loader_words.register
def cpu_limited(facts: data.CpuLimited, costs: Costs, context: Context) -> Words:
    limit = facts.limit or "the job's own CPU affinity"
    return Words(
        f"The job may use {costs.cores:g} of this machine's {facts.machine_cores} cores, because of {limit}.",
        fixes=[
            "Give it more cores (Slurm: --cpus-per-task, also on srun; Docker: --cpus), with "
            f"{units.plural(facts.workers, 'worker')}. OMP_PROC_BIND and KMP_AFFINITY also narrow affinity."
        ],
    )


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
        fixes=["Call cv2.setNumThreads(0) in worker_init_fn, and set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1."],
    )


@loader_words.register
def too_many_workers(facts: data.TooManyWorkers, costs: Costs, context: Context) -> Words:
    return Words(
        f"{facts.on_the_node} workers crowd the training loop off {units.plural(costs.cores, 'core')}.",
        evidence=[_crowding(facts.queued_share)],
        fixes=[f"Use {units.plural(facts.wanted, 'worker')}."],
    )
