"""The words for computing that could be faster, or that is needless."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.statements import THE_ATTENTION
from gpuflow.advice.words import Context, Words, name_of, words_for
from gpuflow.analysis.causes import compiling, efficiency, generation, needless
from gpuflow.analysis.diagnosis import Knob
from gpuflow.results import Edit, Generation

_WORDS = {
    Knob.TF32: "Matrix products run in float32, without this GPU's tensor cores.",
    Knob.BFLOAT16: "The model computes in full precision, and this GPU is much faster in bfloat16.",
    Knob.FLOAT16: "The model computes in full precision, and this GPU is much faster in float16.",
    Knob.FUSED_OPTIMIZER: "The optimizer passes over the weights many times in each step.",
    Knob.CHANNELS_LAST: "Images are stored channels first, which tensor cores must transpose.",
    Knob.COMPILE: "The model is not compiled, so each small operation is a kernel of its own.",
}
_ATTENTION_EDITS = {
    "transformers": ('attn_implementation="sdpa"', "the call that loads or configures the model"),
    "MultiheadAttention": ("need_weights=False", "each call of nn.MultiheadAttention"),
    "own": (
        "torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout)",
        THE_ATTENTION,
    ),
}
TRY_THEM = "`gpuflow tune --numerics -- COMMAND` tries such changes on your script, and measures what each gains."
_CHANGED = {
    "learning rate": "the learning rate changes",
    "shape": "the shape of an input changes",
    "number": "a Python number changes",
    "length": "a list changes its length",
    "object": "it gets another object each time",
}
_BROKEN_BY = {
    "branch": "branches on a tensor's value",
    "read": "reads a tensor's value",
    "print": "prints or logs",
    "shape": "makes a tensor whose shape depends on the data",
}


@words_for.register
def speedup(facts: efficiency.Speedup, context: Context) -> Words:
    return Words(_WORDS[facts.knob], [f"This change affects about {facts.share:.0%} of the time."])


@words_for.register
def eager_attention(facts: efficiency.EagerAttention, context: Context) -> Words:
    paste, where = _ATTENTION_EDITS.get(facts.kind, _ATTENTION_EDITS["own"])
    at = context.spot.stack[:1] if context.spot and facts.code == "own" else []
    return Words(
        "Attention is computed step by step, so all of its scores are written to memory.",
        [f"They take {units.size(facts.score_bytes)} a step."],
        edits=[Edit(paste=paste, kind="code", where=where, at=at)],
    )


@words_for.register
def small_batch(facts: efficiency.SmallBatch, context: Context) -> Words:
    return Words(
        "The batch is too small to fill the GPU, whose memory has room for more.",
        [
            f"A layer takes {units.duration(facts.seconds_each)}, and {facts.memory_used:.0%} of the memory is in use.",
            "The prediction is in samples a second.",
        ],
    )


@words_for.register
def padding(facts: needless.Padding, context: Context) -> Words:
    gains = {
        "Padding to the longest text": facts.longest,
        "Grouping by length": facts.grouping,
        "Packing": facts.packing,
    }
    edits = []
    if facts.longest and not facts.packing and context.case.origin.framework == "transformers":
        where = 'the tokenizer\'s call, in place of padding="max_length"'
        edits = [Edit(paste="padding=False", kind="code", where=where)]
    return Words(
        f"{units.percent(facts.share)} of the positions in a batch are padding, on which the GPU computes too.",
        [
            f"A text has {facts.length:,.0f} tokens on average, and is padded to {facts.width:,.0f}.",
            *(f"{change} gains about {units.ratio(gain, 1)}." for change, gain in gains.items() if gain),
        ],
        edits=edits,
    )


@words_for.register
def recomputing(facts: needless.Recomputing, context: Context) -> Words:
    return Words(
        f"Computing activations again in backward takes {units.percent(facts.share)} of the time, although "
        f"{'they' if facts.all_fit else 'half of them'} would fit in memory.",
        [
            f"Storing them takes about {units.size(facts.activations)} for the largest batch. The job's peak is "
            f"{units.size(facts.peak)}, and {units.size(facts.room)} would be safe."
        ],
    )


@words_for.register
def frozen_work(facts: needless.FrozenWork, context: Context) -> Words:
    name = "the reference model" if facts.is_a_reference else " and ".join(name for name, _ in facts.parts[:2])
    words = Words(
        f"Each epoch repeats the work of a part that never trains, which takes {units.percent(facts.share)} of the "
        f"time: {name}.",
        [f"{name} takes {units.percent(share)}." for name, share in facts.parts],
        {} if facts.is_a_vae else {"of_a_vae": ""},
    )
    if facts.epochs:
        words.predicts = f"The prediction is for computing them in one epoch of {units.number(facts.epochs)}."
    else:
        words.evidence.append("The record has less than two epochs, so it is not known how often the samples recur.")
    return words


@words_for.register
def emulation(facts: needless.Emulation, context: Context) -> Words:
    return Words(
        f"The model computes in bfloat16, which this GPU ({facts.card}) only emulates, without its tensor cores.",
        [f"Those products take about {units.percent(facts.share)} of the time."],
    )


@words_for.register
def dense_gradients(facts: needless.DenseGradients, context: Context) -> Words:
    return Words(
        f"Each step makes and applies a gradient for all {facts.rows:,} rows of the embeddings, although it looks up "
        f"{facts.looked_up:,} at most.",
        [f"Those tables take {units.size(facts.bytes)}."],
    )


def rate_of(rates: Generation) -> str | None:
    if rates.environment_steps_per_second:
        return f"{units.quantity(rates.environment_steps_per_second)} environment steps a second"
    if rates.tokens_per_second:
        return f"{units.quantity(rates.tokens_per_second)} tokens a second"
    return (
        f"at most {units.quantity(rates.positions_per_second)} tokens a second" if rates.positions_per_second else None
    )


@words_for.register
def slow_generation(facts: generation.SlowGeneration, context: Context) -> Words:
    of_tokens, batch = (
        facts.in_environments is None and facts.kind not in ("Stable-Baselines3", "environments"),
        facts.rates.batch,
    )
    rate, state = rate_of(facts.rates), "mostly waits for Python code" if facts.is_idle else "is busy"
    evidence = (
        [f"It runs {units.plural(round(batch), 'sequence' if of_tokens else 'environment')} at a time."]
        if batch
        else []
    )
    if facts.in_environments is not None:
        evidence.append(f"The environments' own steps take {units.percent(facts.in_environments)} of it.")
    return Words(
        f"{'Generating' if of_tokens else 'Collecting experience'} takes {units.percent(facts.share)} of the time"
        f"{f', at {rate}' if rate else ''}. In it the {context.device} {state}.",
        evidence,
        {"environments": round(facts.more * (batch or 1)), "times": facts.more},
    )


@words_for.register
def slow_rewards(facts: generation.SlowRewards, context: Context) -> Words:
    return Words(
        f"Computing rewards takes {units.percent(facts.share)} of the time, most of it in {context.culprit}.",
        [f"That is {units.duration(facts.seconds_each)} for each batch of completions."],
    )


@words_for.register
def uncached_generation(facts: generation.UncachedGeneration, context: Context) -> Words:
    return Words(f"For each new token, {facts.name} computes all the earlier positions again.")


@words_for.register
def unbatched(facts: generation.Unbatched, context: Context) -> Words:
    who = f"In evaluation, {facts.name}" if facts.kind == "evaluation" else facts.name
    return Words(
        f"{who} runs on one item at a time, which takes hardly less than a whole batch would.",
        [f"An item takes {units.duration(facts.seconds_each)}.", f"Batches of {facts.size} would fit."],
        {"items": facts.size},
    )


def _listed(reasons: list[compiling.Reason]) -> list[str]:
    return [f"At {name_of(one.spot)}, the compiler says: {one.text}" for one in reasons]


@words_for.register
def recompiling(facts: compiling.Recompiling, context: Context) -> Words:
    why = f", because {_CHANGED[facts.why]}" if facts.why in _CHANGED else ""
    check = f" The check that fails is: {facts.reasons[0].text}" if facts.reasons else ""
    return Words(
        f"Compiling again keeps the {context.device} waiting for {units.percent(facts.share)} of the run{why}.{check}",
        [
            f"It happened {units.plural(facts.times, 'time')}, for {units.duration(facts.seconds_each)} each.",
            *_listed(facts.reasons[1:]),
        ],
    )


@words_for.register
def graph_breaks(facts: compiling.GraphBreaks, context: Context) -> Words:
    why = f"which {_BROKEN_BY[facts.why]}" if facts.why in _BROKEN_BY else f"where it says: {facts.reasons[0].text}"
    return Words(
        f"torch.compile breaks its graph at {units.plural(facts.lines, 'line')} of yours. The first is in "
        f"{name_of(context.spot)}, {why.rstrip('.')}.",
        _listed(facts.reasons),
    )
