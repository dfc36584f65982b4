"""The words for computing that could be faster."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.statements import THE_ATTENTION
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import efficiency
from gpuflow.analysis.diagnosis import Knob
from gpuflow.results import Edit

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
