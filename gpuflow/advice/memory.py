"""The words for memory that leaks, or ran out."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis import premises
from gpuflow.analysis.memory import leaks, oom, ram
from gpuflow.explain import diagnose, explain_text, fixes_for
from gpuflow.results import Holder

PROCESSES_LISTED = 4


@words_for.register
def fatal(facts: oom.Fatal, context: Context) -> Words:
    error, words = facts.oom, words_for(facts.own, context)
    if facts.growth and facts.growth is not facts.own:
        words.evidence.insert(0, device_leak(facts.growth, context).summary)
    words.evidence += [
        f"In {'evaluation' if error.evaluating else error.phase} after {units.plural(error.step, 'step')}, "
        f"{units.size(error.requested)} was refused with {units.size(error.free)} of {units.size(error.total)} free.",
        f"Live tensors held {units.size(error.allocated)}, "
        f"and the cache {units.size(error.reserved - error.allocated)} more.",
    ]
    if split := facts.split:
        fixed = split.parameters + split.gradients + split.optimizer_state + facts.stale
        stale = f", and {units.size(facts.stale)} that is no longer used" * bool(facts.stale)
        words.evidence.append(
            f"{units.size(fixed)} does not depend on the batch: parameters {units.size(split.parameters)}, gradients "
            f"{units.size(split.gradients)}, optimizer state {units.size(split.optimizer_state)}{stale}. Activations "
            f"and the rest take {units.size(max(0, split.activations + split.batch - facts.stale))}."
        )
        if context.cause == "capacity" and premises.model_fills_the_card(context.case):
            words.summary += " What fills it does not grow with the batch, so a smaller batch would not help."
    return words


@words_for.register
def stale_tensors(facts: oom.StaleTensors, context: Context) -> Words:
    name, size = facts.variable.name, units.size(facts.variable.bytes)
    summary = f"The variable {name} holds {size} of the GPU's memory, which training does not need there."
    if facts.is_slice:
        kept = units.size(facts.variable.visible)
        summary = f"The variable {name} is a slice of {kept}, which keeps all {size} of its parent on the GPU."
    others = [f"With {', '.join(facts.others)}, that is {units.size(facts.bytes)} in all."] * bool(facts.others)
    return Words(summary, others, {"variable": name})


@words_for.register
def resident_data(facts: oom.ResidentData, context: Context) -> Words:
    return Words(
        f"{units.size(facts.bytes)} stays on the GPU throughout, and is neither weights nor a batch. The largest part "
        f"is {facts.path}.",
        values={"variable": facts.path},
    )


@words_for.register
def large_logits(facts: oom.LargeLogits, context: Context) -> Words:
    kept = "Evaluation keeps them for every batch." if facts.are_gathered else "The loss makes several copies of them."
    return Words(
        f"The logits fill the card: {facts.positions:,} positions in a batch, each with a score for a vocabulary of "
        f"{facts.vocabulary:,}. {kept}"
    )


@words_for.register
def evaluation_with_grad(facts: oom.EvaluationWithGrad, context: Context) -> Words:
    held = [f"{units.size(facts.held)} was still held from earlier batches."] if facts.held else []
    return Words(
        "Evaluation ran with gradients on, so it kept the activations of its batches.",
        evidence=[*held, "`gpuflow rehearse` reaches evaluation in a minute."],
    )


@words_for.register
def needless_graph(facts: oom.NeedlessGraph, context: Context) -> Words:
    return Words(
        "A model that no optimizer trains ran with gradients on, so it kept its activations.",
        ["That model is in eval mode, and its input needs no gradient."],
    )


@words_for.register
def dormant_checkpointing(facts: oom.DormantCheckpointing, context: Context) -> Words:
    return Words("Gradient checkpointing is switched on and never ran, because the model trains in eval mode.")


@words_for.register
def costly_evaluation(facts: oom.CostlyEvaluation, context: Context) -> Words:
    summary = f"Evaluation runs with gradients on, and takes {units.size(facts.bytes)}: more than training."
    return Words(summary)


@words_for.register
def kept_in_evaluation(facts: oom.KeptInEvaluation, context: Context) -> Words:
    return Words(f"Evaluation keeps {units.size(facts.bytes)} for each batch.")


@words_for.register
def spilled(facts: oom.Spilled, context: Context) -> Words:
    return Words(
        f"At least {units.size(facts.bytes)} of the job's GPU memory is in the host's RAM. The driver puts it there "
        "instead of failing, and kernels that use it run many times slower.",
        [f"torch reserved {units.size(facts.reserved)} on a card of {units.size(facts.total)}."],
    )


@words_for.register
def input_spike(facts: oom.InputSpike, context: Context) -> Words:
    now, before = " ".join(facts.shapes), " ".join(facts.earlier_shapes)
    summary = f"This batch, {now}, is {facts.ratio:.1f} times the largest before it, {before}."
    return Words(summary)


@words_for.register
def stray_contexts(facts: oom.StrayContexts, context: Context) -> Words:
    return Words(
        f"{units.size(facts.bytes)} of this GPU is held by {units.plural(facts.ranks, 'other rank')} of the job, "
        "which train on other GPUs."
    )


@words_for.register
def by_numbers(facts: oom.ByNumbers, context: Context) -> Words:
    largest = sorted(facts.numbers.other_processes, key=lambda process: -process.bytes)[:PROCESSES_LISTED]
    listed = [f"Process {process.pid} holds {units.size(process.bytes)}." for process in largest]
    return Words(diagnose(facts.numbers).reason, listed)


@words_for.register
def device_leak(facts: leaks.DeviceLeak, context: Context) -> Words:
    leak = facts.leak
    evidence = [f"Live tensors grew by {units.size(leak.grown)}, to {units.size(leak.level)}."]
    if facts.traced:
        evidence.append(f"What is kept was allocated in {context.culprit}.")
    if held := facts.variable:
        evidence.append(
            f"The variable {holder_name(held)} holds {units.size(held.bytes)} in {units.plural(held.blocks, 'tensor')}."
        )
    evidence.append(
        f"empty_cache() could free at most the {units.size(facts.cached)} of cache, and none of the live tensors. "
        "`del` frees a tensor only when no list, dict or autograd graph still refers to it."
    )
    outlook = ", until it ran out" if facts.fatal else ""
    if leak.steps_left:
        outlook = f", and will run out in about {leak.steps_left:,} steps ({units.duration(leak.seconds_left)})"
    during = " during evaluation" if facts.evaluating else ""
    summary = f"GPU memory grows by {units.size(leak.bytes_per_step)} a step{during}{outlook}."
    return Words(summary, evidence)


def holder_name(holder: Holder) -> str | None:
    cut = f" (slices of {units.size(holder.slice_bytes)}, which keep their parents)" * (holder.slice_bytes is not None)
    return holder.variable and holder.variable + " (with its autograd graph)" * holder.with_graph + cut


@words_for.register
def host_leak(facts: leaks.HostLeak, context: Context) -> Words:
    leak = facts.leak
    who = "DataLoader workers" if leak.where == "workers" else "the training process"
    grows, left = (
        f"The RAM of {who} grows by {units.size(leak.bytes_per_second * 60)} a minute",
        units.duration(leak.seconds_left),
    )
    return Words(
        f"{grows}, inside memory that it reserved earlier. That is either a buffer that fills, or a leak in a "
        f"library with its own allocator, such as pyarrow. If it goes on, the machine will be full in about {left}."
        if leak.was_reserved
        else f"{grows}, which would fill the machine in about {left}.",
        evidence=[f"One process grew by {units.size(leak.grown)}, to {units.size(leak.level)}."],
    )


@words_for.register
def death(facts: ram.Death, context: Context) -> Words:
    summary = (
        explain_text(facts.error).summary
        if facts.error
        else "The system killed a process of the job because RAM ran out."
    )
    if facts.killed_with_ram_to_spare:
        summary = (
            "A process of the job, such as a worker, was killed, but not for want of RAM as far as the record shows."
        )
    evidence = []
    if shared := facts.shared:
        evidence += [f"/dev/shm holds {units.size(shared.size)}."] if shared.size else []
        evidence += [
            f"The loader keeps up to {count} batches of {units.size(size)} there." for count, size in shared.queues
        ]
    elif ram := facts.ram:
        evidence.append(f"Near the end, {units.size(ram.free)} of {units.size(ram.total)} RAM was free on {ram.host}.")
        evidence += (
            [f"The kernel's out-of-memory killer struck {units.plural(ram.kills, 'time')}."] if ram.kills else []
        )
    if not facts.stage:
        sender = "Look in the scheduler's log and in `dmesg` for what sent the signal, such as a time limit."
        return Words(summary, evidence, explained=[sender] * facts.killed_with_ram_to_spare)
    fixes = explain_text(facts.error).fixes if facts.error else fixes_for(context.cause)
    if facts.stage != "training":
        smaller = f"Lower the batch size of {facts.stage}. That leaves training as it is."
        fixes = [smaller, *(fix for fix in fixes if "accumulat" not in fix and "Lower" not in fix)]
    return Words(f"In {facts.stage}: {summary}", evidence, explained=fixes)
