"""The facts that a remedy rests on. Each is read from the record, and is true, false, or None for unknown."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gpuflow.analysis.causes import recipes
from gpuflow.analysis.causes.batch_size import most_growth
from gpuflow.analysis.causes.feeding import Loading
from gpuflow.analysis.causes.outside import Seen
from gpuflow.analysis.diagnosis import Diagnosis, Knob, Origin
from gpuflow.analysis.evidence import Evidence, Feed
from gpuflow.analysis.facts import lines, status
from gpuflow.analysis.facts.loaders import LoaderRecord
from gpuflow.analysis.memory import oom
from gpuflow.analysis.memory.usage import DeviceMemory, is_a_slice
from gpuflow.analysis.rows.track import EVALUATION
from gpuflow.analysis.thresholds import (
    BATCH_MATTERS,
    LARGE_COPY,
    LINES_AFTER_A_COPY,
    MANY_LEAVES,
    MOSTLY_COMPUTING,
    MOSTLY_CPU,
    SMALL_COPY,
    SMALL_SHARED_MEMORY,
)
from gpuflow.analysis.work import passes_per_step
from gpuflow.record import events
from gpuflow.record.frames import module_of
from gpuflow.results import COMPUTE

_A_LIBRARYS_MODEL = re.compile(r"^(?!torch\.)\S+\.(forward|generate|fit\w*|train|learn)\b")
_ARRAY_CODE = re.compile(r"(torch|numpy|scipy|random|collections|copy)\b")
_AUGMENTS = re.compile(r"rand|rng|aug|jitter|noise|shuffle|transforms?\b|Compose", re.IGNORECASE)
_REPORTS = re.compile(
    r"log|save|metric|plot|print|upload|eval|score|summary|visuali|report|wandb|histogram", re.IGNORECASE
)


@dataclass
class Case:
    """A diagnosis, with the record that it came from. A job may have died before it had any step."""

    evidence: Evidence
    diagnosis: Diagnosis[Any]
    device: DeviceMemory | None = None
    inside: bool = False  # The time goes in a framework's own loop.

    @property
    def facts(self) -> Any:
        """Returns the cause's own facts, without those that every slow loader or fatal error has."""
        facts = self.diagnosis.facts
        return facts.own if isinstance(facts, Loading | oom.Fatal) else facts

    @property
    def origin(self) -> Origin:
        return next(iter(self.diagnosis.origins), Origin())

    @functools.cached_property
    def feed(self) -> Feed | None:
        own = (feed for feed in self.evidence.feeds if feed.info.id == self.diagnosis.loader)
        return next(own, self.evidence.training_feed)

    @functools.cached_property
    def loaders(self) -> list[LoaderRecord]:
        """Returns the loaders that the change affects."""
        found, origins = self.diagnosis, list(map(id, self.diagnosis.origins))
        others = (
            one
            for one in self.evidence.feeds
            if one.info.id in found.further_loaders or id(one.record.origin) in origins
        )
        return [feed.record for feed in dict.fromkeys(filter(None, [self.feed, *others]))]

    @functools.cached_property
    def stacks(self) -> lines.Weights:
        return self.feed.record.stacks() if self.feed else {}

    @property
    def batch(self) -> events.Batch | None:
        return self.feed.record.batch if self.feed else None

    @property
    def model(self) -> events.Model | None:
        return (self.device and self.device.model) or self.evidence.model

    @property
    def error(self) -> events.OutOfMemory | None:
        return self.device.oom if self.device and self.device.fatal else None

    @property
    def variables(self) -> list[events.Variable] | None:
        crash = self.device.source.last(events.Crash) if self.device else None
        return crash.variables if crash and crash.variables else None


Premise = Callable[[Case], bool | None]


def _all(answers: Iterable[bool | None]) -> bool | None:
    known = list(answers)
    return False if False in known else True if known and None not in known else None


def _is_not(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def _of_dataset(name: str) -> Premise:
    def premise(case: Case) -> bool | None:
        """A framework's own pool divides the samples, and stays off the GPU."""
        return _all(one.workers_are_the_frameworks or getattr(one.dataset, name) for one in case.loaders)

    premise.__name__ = f"dataset_{name}"
    return premise


# The job


def on_gpu(case: Case) -> bool:
    return case.evidence.on_gpu if case.evidence.cohort or case.evidence.outside else case.device is not None


def is_seen_from_outside(case: Case) -> bool:
    return case.evidence.outside is not None


def gpu_has_time(case: Case) -> bool:
    return on_gpu(case) and bool(case.evidence.shares[COMPUTE] < MOSTLY_COMPUTING)


def trains(case: Case) -> bool | None:
    if (error := case.error) and not error.passes:
        return error.trains if error.grad_enabled or error.trains else False
    return case.evidence.track.trains if case.evidence.cohort else None


def evaluates(case: Case) -> bool | None:
    if error := case.error:
        return error.evaluating
    return bool((case.evidence.track.role == EVALUATION).any()) if case.evidence.cohort else None


def accumulates(case: Case) -> bool | None:
    given = (case.origin.values.get(name) for name in ("gradient_accumulation_steps", "accumulate_grad_batches"))
    if (count := next(filter(None, given), None)) is not None:
        return bool(count != 1)
    evidence = case.evidence
    return passes_per_step(evidence) > 1 if evidence.cohort and evidence.steady_steps and not evidence.traces else None


def is_not_known_to_accumulate(case: Case) -> bool:
    return not accumulates(case)


def is_known_to_accumulate(case: Case) -> bool:
    return bool(accumulates(case))


def batch_can_grow(case: Case) -> bool | None:
    most = most_growth(case.evidence)
    return None if most is None else most / 2 >= 1


def trains_without_epochs(case: Case) -> bool:
    """Only a loader of fixed length has fewer steps when its batch is larger."""
    feed = case.evidence.training_feed
    return may_train(case) and not (feed and feed.info.length)


def runs_in_full_precision(case: Case) -> bool | None:
    """The products may be in half precision although the weights are not, as under FSDP."""
    if (counted := case.evidence.counted) and counted.precision in ("bfloat16", "float16"):
        return False
    return case.model.precision in ("float32", "tf32") if case.model and case.model.precision else None


def stores_all_activations(case: Case) -> bool | None:
    if case.device and oom.has_recomputed(case.device):
        return False
    return _is_not(case.model.checkpointing) if case.model else None


@functools.cache
def has_yet_to(knob: Knob) -> Premise:
    def premise(case: Case) -> bool | None:
        arithmetic = case.evidence.arithmetic
        return knob in arithmetic.untried() if arithmetic else None

    premise.__name__ = f"has_yet_to_use_{knob.value}"
    return premise


def calls_the_model_whole(case: Case) -> bool | None:
    """A rollout's agent is not a module, so torch.compile cannot take it whole."""
    return not (case.evidence.cohort and case.evidence.part("rollout"))


def clips_no_scaled_gradients(case: Case) -> bool | None:
    """Lightning refuses to clip for a fused optimizer under mixed precision."""
    return None if "lightning" in case.origin.framework and not runs_in_full_precision(case) else True


def takes_any_shape(case: Case) -> bool | None:
    """Compiled code is compiled again for each new shape, unless its shapes are dynamic."""
    counted = case.evidence.counted
    return None if counted and counted.compute.compiled else True


# The line


def is_own_code(case: Case) -> bool | None:
    """Its user can edit what takes the time. They cannot where the line only calls a library's model or loop."""
    if not (spot := case.diagnosis.spot):
        return None
    return bool(spot.stack) and not (case.inside or _A_LIBRARYS_MODEL.search(spot.library_call or ""))


def works_on_arrays(case: Case) -> bool | None:
    """Tells whether the line is the user's own array code, and not a call of a tokenizer, decoder or the like."""
    spot = case.diagnosis.spot
    return is_own_code(case) and bool(spot and _ARRAY_CODE.match(spot.library_call or "torch"))


@functools.cache
def line_is(idiom: str) -> Premise:
    def premise(case: Case) -> bool:
        return case.diagnosis.spot is not None and case.diagnosis.spot.idiom == idiom

    premise.__name__ = f"line_is_{idiom}"
    return premise


def loops_in_python(case: Case) -> bool | None:
    """A line that spends its time in one library call, with no loop around it, has nothing left to vectorise."""
    spot = case.diagnosis.spot
    if spot and (spot.loop or any(" for " in frame.source for frame in spot.stack[:1])):
        return True
    return False if spot and spot.library_call else None


def line_is_repeatable(case: Case) -> bool | None:
    """This is known only for a dataset that was seen to draw no random numbers."""
    return (case.diagnosis.loader is not None and loading_draws(case) is False) or None


def is_in_the_frameworks_loop(case: Case) -> bool:
    return case.inside


def is_not_the_frameworks_loop(case: Case) -> bool:
    return not case.inside


def only_reports(case: Case) -> bool | None:
    spot = case.diagnosis.spot
    names = [f"{frame.function} {frame.source}" for frame in spot.stack[:1]] + [spot.library_call or ""] if spot else []
    return any(map(_REPORTS.search, names)) or None


def follows_a_large_download(case: Case) -> bool:
    """The slow function, or the one that calls it, is where a large tensor comes back from the GPU."""
    copies, spot = case.evidence.copies, case.diagnosis.spot
    if not (spot and copies.download_bytes >= LARGE_COPY and (site := lines.costliest(copies.downloads))):
        return False
    here = (frame for frame in spot.stack[:2] for copy in site.stack[:1] if frame.file == copy.file)
    return any(0 <= frame.line - site.stack[0].line <= LINES_AFTER_A_COPY for frame in here)


def is_mostly_frozen(case: Case) -> bool:
    return trains_all_weights(case) is False


def waits_only_in_uploads(case: Case) -> bool:
    return bool(getattr(case.facts, "only_uploads", False))


def reads_values_back(case: Case) -> bool:
    return not waits_only_in_uploads(case)


def has_blocking_copies(case: Case) -> bool | None:
    return None if case.evidence.traces or case.evidence.outside else bool(case.evidence.copies.blocking.any())


# The loader

dataset_stays_off_the_gpu = _of_dataset("stays_off_the_gpu")
dataset_holds_nothing_open = _of_dataset("holds_nothing_open")
dataset_keeps_no_state = _of_dataset("keeps_no_state")
dataset_works_without_workers = _of_dataset("works_without_workers")
workers_draw_apart = _of_dataset("workers_draw_apart")


def dataset_stays_the_same(case: Case) -> bool | None:
    """A job that was stopped early might have changed it in a later epoch."""
    seen = _of_dataset("stays_the_same")(case)
    return None if seen and status.run_info(case.evidence.run).state != "finished" else seen


def loader_can_be_kept(case: Case) -> bool:
    return not any(one.is_rebuilt_by_a_library for one in case.loaders)


def stream_divides_its_samples(case: Case) -> bool | None:
    if isinstance(case.facts, Seen):
        return case.facts.iterable is False or None
    return _of_dataset("divides_its_samples")(case) if case.loaders else True


def epoch_keeps_its_length(case: Case) -> bool:
    return not any(one.dataset.held and one.dataset.held.epoch_for_each_worker for one in case.loaders)


def has_streams(case: Case) -> bool:
    if isinstance(case.facts, Seen):
        return case.facts.iterable is not False
    return any(one.info.iterable and not one.workers_are_the_frameworks for one in case.loaders)


def loading_draws(case: Case) -> bool | None:
    return case.feed.record.dataset.draws if case.feed else None


def result_is_the_same_each_time(case: Case) -> bool | None:
    """If loading draws random numbers, this line may or may not be the one that draws them."""
    if not (draws := loading_draws(case)):
        return _is_not(draws)
    if not ((spot := case.diagnosis.spot) and spot.stack):  # Without a line, all of loading would be stored.
        return False
    line = f"{spot.stack[0].function} {spot.stack[0].source} {spot.library_call}"
    return False if getattr(case.facts, "work", None) == "augmenting" or _AUGMENTS.search(line) else None


def transforms_are_a_librarys(case: Case) -> bool | None:
    first = case.feed and case.feed.record.dataset.unchanging
    return True if first and not first.own_code else None


def starts_new_pythons(case: Case) -> bool:
    return any(one.new_workers_import_again and not one.info.num_workers for one in case.loaders)


def shared_memory_has_room(case: Case) -> bool | None:
    """Only an attached job is in doubt. With probes, batch sizes are known and limit the advised workers."""
    node = case.evidence.outside.node.last(events.Node) if case.evidence.outside else None
    return None if node and node.shm and node.shm < SMALL_SHARED_MEMORY else True


def script_can_be_imported(case: Case) -> bool | None:
    """A worker that is not forked imports the script. A framework's own pool is checked separately."""
    if outside := case.evidence.outside:
        return outside.focus.found.forks or bool(case.facts.workers) or None
    record = case.feed.record if case.feed else None
    return (
        not (record and starts_new_pythons(case)) or record.workers_are_the_frameworks or record.origin.main_is_guarded
    )


def dataset_can_be_imported(case: Case) -> bool:
    return not (starts_new_pythons(case) and case.origin.in_notebook)


def pool_starts_new_pythons(case: Case) -> bool:
    return any(one.pool_spawns for one in case.loaders)


def pool_can_import_the_script(case: Case) -> bool:
    processes = any(change.knob is Knob.WORKER_PROCESSES for change in case.diagnosis.changes)
    return not (processes and pool_starts_new_pythons(case)) or case.origin.main_is_guarded


def has_workers(case: Case) -> bool | None:
    """Tells whether the loader has workers, or will have them after the change."""
    if (wanted := case.diagnosis.settings.get("num_workers")) is not None:
        return wanted > 0
    if isinstance(case.facts, Seen):
        return None if case.facts.workers is None else case.facts.workers > 0
    loaders = [info for source in case.evidence.run.processes for info in source.all(events.Loader)]
    return any(info.num_workers for info in ([case.feed.info] if case.feed else loaders)) if loaders else None


def has_room_for_workers(case: Case) -> bool | None:
    return case.feed.most_workers[0] > case.feed.info.num_workers if case.feed else True


def loader_is_built_once(case: Case) -> bool:
    """Frameworks that rebuild their own loader are exempt, since they keep it once its workers persist."""
    is_own = (
        one
        for one in case.loaders
        if one.origin.framework in ("pytorch", "accelerate", "lightning", "pytorch_lightning")
    )
    return not any(one.dataset.held and one.dataset.held.rebuilt for one in is_own)


def loading_computes(case: Case) -> bool | None:
    share = case.facts.cpu_share if isinstance(case.facts, Seen) else case.feed.record.cpu_share if case.feed else None
    return None if share is None else share >= MOSTLY_CPU


def loading_waits(case: Case) -> bool | None:
    return _is_not(loading_computes(case))


def samples_repeat(case: Case) -> bool | None:
    return recipes.samples_repeat(case.feed.record) if case.feed else None


def batches_repeat(case: Case) -> bool:
    """Tells whether every epoch has the same batches, with the same samples in each."""
    held = case.feed.record.dataset.held if case.feed else None
    return bool(held and held.sampler == "SequentialSampler" and samples_repeat(case) and not loading_draws(case))


def cache_fits(case: Case) -> bool | None:
    size = case.facts.recipe.bytes
    return size < recipes.room_for_a_cache(case.evidence) if size else None


def images_are_shrunk(case: Case) -> bool:
    return recipes.shrinks_images(case.stacks)


def labels_are_not_in_pixels(case: Case) -> bool | None:
    """A single label for each image is not in pixels, but boxes, points and masks may be."""
    others = case.batch.shapes[1:] if case.batch and not case.batch.other_leaves else None
    return True if others is not None and not any("," in shape for shape in others) else None


def files_are_jpeg(case: Case) -> bool | None:
    plugins = {
        match[1] for stack in case.stacks for frame in stack if (match := re.search(r"(\w+)ImagePlugin", frame.file))
    }
    return plugins == {"Jpeg"} if plugins else None


def transforms_run_on_tensors(case: Case) -> bool:
    return any(module_of(frame.file).startswith(("torchvision", "kornia")) for stack in case.stacks for frame in stack)


def collates_by_default(case: Case) -> bool | None:
    return case.feed.record.dataset.held.plain_collate if case.feed and case.feed.record.dataset.held else None


def dataset_takes_lists(case: Case) -> bool | None:
    held = case.feed.record.dataset.held if case.feed else None
    return True if held and held.takes_lists else None


def dataset_is_own_code(case: Case) -> bool:
    return any(frame.is_users for stack in case.stacks for frame in stack)


def batch_has_many_parts(case: Case) -> bool | None:
    return case.batch.tensors + case.batch.other_leaves > MANY_LEAVES if case.batch else None


def batch_has_float_images(case: Case) -> bool | None:
    """Counts only colour images. One channel may be a spectrogram or a scan, whose values a byte cannot hold."""
    if not (batch := case.batch):
        return None
    in_colour = any(re.search(r"^float32\[\d+, (3, \d+, \d+|\d+, \d+, 3)\]", shape) for shape in batch.shapes)
    return in_colour and bool(recipes.image_sides(batch, "float32")) and batch.bytes >= SMALL_COPY


def batch_is_on_the_cpu(case: Case) -> bool:
    return not any(one.on_device for one in case.loaders)


def dataset_fits_on_the_gpu(case: Case) -> bool | None:
    if not (case.feed and case.batch and case.feed.info.length and (binding := case.evidence.track.binding)):
        return None
    return case.batch.bytes * case.feed.info.length < (binding.memory or 0) / 2


def slow_samples_are_known(case: Case) -> bool:
    """Where the dataset refills a queue, the sample that finds it empty is no slower than the others."""
    return bool(case.facts.slowest) and not any(one.dataset.used_up for one in case.loaders)


def stage_has_a_loader(case: Case) -> bool | None:
    """Passes without a loader may be an agent collecting its training data, so the answer is then unknown."""
    return case.facts.has_loader or None


# Several GPUs
def uses_ddp(case: Case) -> bool | None:
    return case.model.parallel == "ddp" if case.model and case.model.parallel else None


def uses_fsdp(case: Case) -> bool:
    return bool(case.model and case.model.parallel == "fsdp")


def exchanges_for_each_batch(case: Case) -> bool:
    """Tells whether gradients are exchanged for every accumulated batch, and not once for each update."""
    return bool(case.facts.repeats_exchanges or any(one.knob is Knob.BATCH for one in case.diagnosis.changes))


def looks_for_unused_parameters(case: Case) -> bool:
    return bool(case.model and case.model.find_unused_parameters)


def uses_every_parameter(case: Case) -> bool | None:
    """The record can never confirm this. It only denies it, when the counted arithmetic misses some weights."""
    arithmetic = case.evidence.arithmetic
    return False if arithmetic and not (arithmetic.compute.complete or arithmetic.compute.compiled) else None


def sends_whole_gradients(case: Case) -> bool | None:
    return _is_not(case.model.compresses) if case.model else None


def uses_nccl(case: Case) -> bool | None:
    backend = case.evidence.track.identity.backend
    return "nccl" in backend if backend else None


def has_several_ranks(case: Case) -> bool:
    return any(one.world_size > 1 for source in case.evidence.run.processes for one in source.all(events.Identity))


def batches_ignore_training(case: Case) -> bool | None:
    """Batches from a loader's workers cannot depend on training. For any others, stacks cannot tell."""
    return case.facts.behind_a_loader or None


def fits_on_one_gpu(case: Case) -> bool | None:
    """Each card also holds a context and a cache, so a sum that is too large settles nothing."""
    return case.facts.fits or None


def batches_differ_in_size(case: Case) -> bool | None:
    sizes = [size for size in case.facts.elements.values() if size]
    return max(sizes) > min(sizes) if len(sizes) > 1 else None


def batches_are_alike(case: Case) -> bool | None:
    return _is_not(batches_differ_in_size(case))


# Memory


def batch_matters(case: Case) -> bool | None:
    """Tells whether the batch can be made smaller, and whether that would have saved the memory that ran out."""
    if batch_is_one(case):
        return False
    return oom.batch_matters(case.device) if case.device else True


def activations_matter(case: Case) -> bool | None:
    return oom.batch_matters(case.device) if case.device else None


def model_fills_the_card(case: Case) -> bool | None:
    return not dies_on_a_whole_graph(case) and _is_not(activations_matter(case))


def dies_in_the_optimizer(case: Case) -> bool:
    stack = case.device.stack_at_error if case.device and case.error else ()
    return any(frame.function.startswith("_multi_tensor_") for frame in stack)


def optimizer_has_state(case: Case) -> bool | None:
    held = case.device.footprint if case.device else None
    return (held.optimizer_state > 0 or None) if held and trains(case) is not False else trains(case) and None


def trains_all_weights(case: Case) -> bool | None:
    frozen = case.model.frozen_bytes if case.model else None
    return None if frozen is None or case.model is None else 2 * frozen < case.model.parameter_bytes


def no_backward_follows(case: Case) -> bool | None:
    """An evaluation that ran to its end had no backward pass."""
    return _is_not(case.error.trains) if case.error else True


def graph_is_needless(case: Case) -> bool | None:
    crash = case.device.source.last(events.Crash) if case.device else None
    return crash.needless_graph if crash else None


def keeps_slices(case: Case) -> bool:
    return any(map(is_a_slice, (case.variables or [])[:1])) or bool(getattr(case.facts, "is_slice", False))


def keeps_a_graph(case: Case) -> bool | None:
    return any(one.with_graph for one in case.variables) if case.variables else None


def grows_on_the_gpu(case: Case) -> bool:
    return bool(case.facts.leak.where == "device")


def grows_in_the_loop(case: Case) -> bool:
    return bool(case.facts.leak.where == "host" and not case.facts.leak.was_reserved)


def may_fill_a_buffer(case: Case) -> bool:
    return bool(case.facts.leak.was_reserved)


def grows_in_workers(case: Case) -> bool:
    return bool(case.facts.leak.where == "workers")


def variable_is_unused(case: Case) -> bool:
    return bool(case.facts.variable.unused)


def variable_copies_weights(case: Case) -> bool:
    return bool(case.facts.variable.copies_weights and not case.facts.variable.unused)


def segments_can_expand(case: Case) -> bool | None:
    """Tells whether expandable segments are available, as on Linux, and not yet switched on."""
    return (case.error.expandable is False if case.error.passes is not None else None) if case.error else None


def shapes_vary(case: Case) -> bool | None:
    error = case.error
    if isinstance(case.facts, oom.InputSpike):
        return True
    return error.batch != error.largest_batch if error and error.batch and error.largest_batch else None


def another_process_holds_it(case: Case) -> bool | None:
    numbers = getattr(case.facts, "numbers", None)
    return bool(numbers.other_processes) or (False if numbers.own_process else None) if numbers else None


def another_library_holds_it(case: Case) -> bool | None:
    return _is_not(another_process_holds_it(case))


def segments_are_fixed(case: Case) -> bool | None:
    return not case.error.expandable if case.error else None


def dies_in_training(case: Case) -> bool | None:
    return False if case.error and case.error.evaluating else trains(case)


def may_train(case: Case) -> bool:
    return trains(case) is not False


def never_trains(case: Case) -> bool | None:
    return _is_not(trains(case))


def batch_is_one(case: Case) -> bool:
    """Judges by the framework's setting or, without a loader, by the input of the call that failed."""
    if case.device and case.error and not case.error.batch and oom.shapes_at_error(case.device):
        return not oom.has_several_samples(case.device) and not dies_on_a_whole_graph(case)
    return case.origin.values.get("batch_size") == 1


def dies_on_one_sample(case: Case) -> bool:
    """Training is excluded, since splitting a sample there would change the gradients."""
    device = case.device
    return bool(
        device
        and oom.shapes_at_error(device)
        and not oom.has_several_samples(device)
        and dies_in_training(case) is False
    )


def holds_earlier_outputs(case: Case) -> bool | None:
    """What evaluation kept from its earlier batches is a real part of the memory that ran out."""
    if not (error := case.error) or (error.step and (error.held_at_step_end is None or not error.footprint)):
        return None
    held = error.footprint
    fixed = held.parameters + held.gradients + held.optimizer_state if held else 0
    return bool(error.step) and (error.held_at_step_end or 0) - fixed >= BATCH_MATTERS * error.allocated


def dies_in_a_library(case: Case) -> bool | None:
    return _is_not(dies_in_own_code(case))


def dies_in_own_code(case: Case) -> bool | None:
    return oom.dies_in_own_code(case.device) if case.device and case.error else None


def dies_on_a_whole_graph(case: Case) -> bool:
    return case.device is not None and oom.dies_on_a_whole_graph(case.device)


def dies_pairing_everything(case: Case) -> bool:
    return case.device is not None and oom.pairs_everything(case.device)


def dies_in_attention(case: Case) -> bool:
    stack = case.device.stack_at_error if case.device and case.error else ()
    return any(re.search("(?i)attention|attn|softmax", f"{frame.function} {frame.source}") for frame in stack[:3])


def is_limited(case: Case) -> bool | None:
    return case.error.limit < case.error.total if case.error else None


def has_a_loader(case: Case) -> bool:
    return any(source.all(events.Loader) for source in case.evidence.run.processes)


@functools.cache
def fact(name: str, value: object = True) -> Premise:
    """Makes a premise from a field of the cause's own facts."""

    def premise(case: Case) -> bool | None:
        found = getattr(case.facts, name)
        if isinstance(value, str):  # For a named kind, None means "another kind" and not "unknown".
            return bool(found == value)
        return None if found is None else bool(found) == value

    premise.__name__ = f"{name}={value}"
    return premise
