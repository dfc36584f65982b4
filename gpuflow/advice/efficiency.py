"""The words for computing that could be faster."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.statements import THE_ATTENTION
from gpuflow.advice.words import Context, Words, words_for
from gpuflow.analysis.causes import efficiency
from gpuflow.analysis.diagnosis import Knob
from gpuflow.results import Edit

_ROUNDING = "It changes the numerics only in their rounding."
SIDE_EFFECTS = {
    Knob.TF32: "It changes the numerics: the inputs of matrix products keep 10 bits of mantissa, and not 23.",
    Knob.BFLOAT16: "It changes the numerics: activations keep 7 bits of mantissa. Check your validation metric.",
    Knob.FLOAT16: "It changes the numerics: activations keep 10 bits and can overflow. Check your validation metric.",
    Knob.FUSED_OPTIMIZER: _ROUNDING,
    Knob.CHANNELS_LAST: f"{_ROUNDING} A call of .view() on an activation may have to become .reshape().",
    Knob.CUDNN_BENCHMARK: f"{_ROUNDING} Runs may differ from each other, and each new input shape costs a search.",
    Knob.COMPILE: "It changes the numerics in their rounding, and dropout's random numbers. Compiling takes time.",
}
_WORDS = {
    Knob.TF32: ("Matrix products run in float32, without this GPU's tensor cores.", "Allow TF32."),
    Knob.BFLOAT16: ("The model computes in full precision, and this GPU is much faster in bfloat16.", "Use autocast."),
    Knob.FLOAT16: (
        "The model computes in full precision, and this GPU is much faster in float16.",
        "Use autocast, with a GradScaler.",
    ),
    Knob.FUSED_OPTIMIZER: ("The optimizer passes over the weights many times in each step.", "Use its fused version."),
    Knob.CHANNELS_LAST: (
        "Images are stored channels first, which tensor cores must transpose.",
        "Store channels last.",
    ),
    Knob.COMPILE: ("The model is not compiled, so each small operation is a kernel of its own.", "Use torch.compile."),
}
_ATTENTION = {
    "transformers": 'Pass attn_implementation="sdpa" to from_pretrained(), and leave output_attentions off.',
    "MultiheadAttention": "Pass need_weights=False in each call of nn.MultiheadAttention.",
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
    summary, fix = _WORDS[facts.knob]
    return Words(
        summary, [f"This change affects about {facts.share:.0%} of the time."], [fix], [SIDE_EFFECTS[facts.knob]]
    )


@words_for.register
def eager_attention(facts: efficiency.EagerAttention, context: Context) -> Words:
    own = "Use torch's fused attention. Give it your own mask and dropout, or is_causal=True for a causal mask."
    paste, where = _ATTENTION_EDITS.get(facts.code or "", _ATTENTION_EDITS["own"])
    at = context.spot.stack[:1] if context.spot and facts.code == "own" else []
    return Words(
        "Attention is computed step by step, so all of its scores are written to memory.",
        [f"They take {units.size(facts.score_bytes)} a step."],
        [_ATTENTION.get(facts.code or "", own)],
        [f"{_ROUNDING} The attention weights are no longer returned."],
        edits=[Edit(paste=paste, kind="code", where=where, at=at)],
    )


@words_for.register
def small_batch(facts: efficiency.SmallBatch, context: Context) -> Words:
    return Words(
        "The batch is too small to fill the GPU, whose memory has room for more.",
        [
            f"A layer takes {units.duration(facts.seconds_each)}, and {facts.memory_used:.0%} of the memory is in use.",
            "The prediction is for twice the batch size, in samples a second.",
        ],
        ["Use a larger batch. `gpuflow fit -- COMMAND` finds the largest that fits."],
        ["It changes training: a larger batch may need another learning rate."],
    )
