"""The remedies for memory that leaks or ran out. They reuse the texts of `gpuflow explain` where those fit."""

from __future__ import annotations

from gpuflow.advice.remedies.base import Effect, Remedy, Safe
from gpuflow.analysis import premises as p
from gpuflow.analysis.diagnosis import Knob
from gpuflow.analysis.memory import leaks, oom
from gpuflow.analysis.premises import Premise
from gpuflow.explain import fixes_for

_OF_THE_BATCH = ("capacity", "spilled-to-host", "single-huge-allocation", "large-logits")
_LEAKS = (leaks.DeviceLeak, leaks.HostLeak)
_FIT = "`gpuflow fit -- COMMAND` finds the largest that fits."


def _as_explained(cause: str, *remedies: tuple[str, Premise] | None) -> list[Remedy]:
    """A name and a premise for each of that cause's fixes, or None for one that a recorded job has no use for."""
    pairs = zip(remedies, fixes_for(cause), strict=True)
    return [Remedy(one[0], (cause,), text, (one[1],)) for one, text in pairs if one]


REMEDIES = [
    Remedy(
        "copy-the-slices",
        ("leak", "stale-tensors"),
        "A slice keeps the whole tensor that it was cut from. Keep a copy of it, with .clone() or .cpu().",
        (p.keeps_slices,),
    ),
    Remedy(
        "train-in-training-mode",
        ("capacity",),
        "Call model.train() before the passes that train. from_pretrained() returns a model in eval mode.",
        (p.trains,),
        effects=(
            Effect("That also turns dropout on. Set it to 0 in the model's config to train as before.", None, True),
        ),
        about=(oom.DormantCheckpointing,),
    ),
    Remedy(
        "reduce-before-pairing",
        ("capacity", "single-huge-allocation"),
        "That line seems to make a vector for every pair of items. Reduce first, and pair afterwards: use a matrix "
        "product or torch.cdist, or apply a linear layer to each side and add the results. Failing that, take some "
        "rows at a time.",
        (p.dies_pairing_everything,),
        effects=(Effect("Check on a small input that the new code gives the same result.", None, True),),
    ),
    Remedy(
        "lighter-messages",
        ("capacity", "single-huge-allocation"),
        "The whole graph is one batch, and its layers make a message for every edge. Apply a layer's linear map before "
        "it propagates, or give it a sparse adjacency matrix, as ToSparseTensor does. If that is not enough, train on "
        "sampled subgraphs, with NeighborLoader.",
        (p.dies_on_a_whole_graph,),
        effects=(Effect("Sampling changes training, since a node then sees only some of its neighbours.", None, True),),
    ),
    Remedy("shrink-the-logits", ("large-logits",), fixes_for("large-logits")[2], (p.fact("are_gathered"),)),
    Remedy(
        "shrink-the-predictions",
        ("leak",),
        "The outputs of all batches would not fit in RAM. Keep only what the metric needs of each batch, such as its "
        "argmax or its sums.",
        (p.fact("too_large_for_ram"),),
        about=(oom.KeptInEvaluation,),
        texts={
            "transformers": "The outputs of all batches would not fit in RAM, so eval_accumulation_steps is not "
            "enough. Give the Trainer a preprocess_logits_for_metrics= that keeps only what compute_metrics needs, "
            "such as logits.argmax(-1)."
        },
    ),
    Remedy(
        "offload-predictions",
        ("leak", "capacity", "single-huge-allocation", "fragmentation", "unknown"),
        None,
        (p.evaluates,),
        knobs=(Knob.OFFLOAD_PREDICTIONS,),
        needs_knob=True,
        texts={
            "transformers": "The Trainer keeps every prediction on the GPU. Move them off it as it goes. "
            "preprocess_logits_for_metrics= can shrink them first."
        },
    ),
    Remedy("keep-numbers", ("leak",), fixes_for("leak")[0], (p.grows_on_the_gpu,), about=_LEAKS),
    Remedy(
        "detach-state",
        ("leak",),
        fixes_for("leak")[1],
        (p.grows_on_the_gpu, p.keeps_a_graph),
        effects=(Effect("Gradients no longer flow back into earlier steps through what is detached.", p.trains),),
        about=_LEAKS,
    ),
    Remedy(
        "check-the-buffer",
        ("leak",),
        "If the job fills a large array from np.zeros() or torch.empty(), such as a replay buffer, check that all of "
        "it fits in RAM, or keep it in a file with np.memmap. Otherwise look for a list or dict that grows each step.",
        (p.may_fill_a_buffer,),
        about=_LEAKS,
    ),
    Remedy(
        "find-the-list",
        ("leak",),
        "In RAM, look for a list or dict that grows each step, such as outputs moved with .cpu().",
        (p.grows_in_the_loop,),
        about=_LEAKS,
    ),
    Remedy(
        "share-the-index",
        ("leak",),
        "In workers, keep the dataset's lists in NumPy arrays or tensors: reading Python objects copies their pages "
        "into every worker. Bound any cache in the dataset.",
        (p.grows_in_workers,),
        about=_LEAKS,
    ),
    Remedy(
        "gradients-off",
        ("eval-with-grad",),
        fixes_for("eval-with-grad")[0],
        safe=(
            Safe(p.no_backward_follows, "Check that no backward pass follows this line, or it would stop training."),
        ),
        about=(oom.EvaluationWithGrad, oom.CostlyEvaluation),
    ),
    Remedy(
        "gradients-off-for-that-model",
        ("eval-with-grad",),
        "Put the call of that model, and nothing else, inside `with torch.no_grad():`.",
        (p.graph_is_needless,),
        about=(oom.NeedlessGraph,),
    ),
    Remedy(
        "delete-the-variable",
        ("stale-tensors",),
        "No later line uses {variable}. Add `del {variable}` after its last use.",
        (p.variable_is_unused,),
    ),
    Remedy(
        "weights-to-the-cpu",
        ("stale-tensors",),
        '{variable} holds a copy of the weights. Keep it on the CPU: pass map_location="cpu" to torch.load, or move '
        "its tensors with .cpu().",
        (p.variable_copies_weights,),
    ),
    Remedy(
        "keep-the-data-in-ram",
        ("resident-data",),
        "Keep {variable} and its like on the CPU, and move only the part that a step uses to the GPU.",
        (p.fact("bytes"),),
        effects=(Effect("Each step then has a copy to make."),),
    ),
    Remedy(
        "free-the-cache-in-time",
        ("spilled-to-host",),
        "The live tensors would fit, and only torch's cache does not. Call "
        "torch.cuda.set_per_process_memory_fraction(0.85) at the start, so that torch frees its cache in time.",
        (p.fact("tensors_fit"),),
    ),
    Remedy(
        "smaller-evaluation-batch",
        ("capacity", "single-huge-allocation", "large-logits"),
        "Lower the batch size of evaluation. That leaves training as it is.",
        (p.batch_matters,),
        knobs=(Knob.EVALUATION_BATCH,),
        needs_knob=True,
    ),
    Remedy(
        "reduce-kept-outputs",
        ("leak",),
        fixes_for("eval-with-grad")[1],
        (p.evaluates, p.fact("too_large_for_ram", False)),
        about=(oom.KeptInEvaluation,),
    ),
    Remedy(
        "reduce-the-outputs",
        ("eval-with-grad",),
        fixes_for("eval-with-grad")[1],
        (p.evaluates,),
    ),
    Remedy(
        "keep-less-of-each-batch", ("capacity",), fixes_for("eval-with-grad")[1], (p.evaluates, p.holds_earlier_outputs)
    ),
    Remedy(
        "split-the-sample",
        ("input-spike", "capacity"),
        "One sample is too large, so a smaller batch is not possible. Cut it into pieces, such as windows of a "
        "recording or tiles of an image, run the model on each, and join the results.",
        (p.dies_on_one_sample, p.activations_matter),
        effects=(Effect("The model sees nothing across a cut, so let the pieces overlap.", None, True),),
    ),
    Remedy(
        "smaller-batch",
        _OF_THE_BATCH,
        f"Lower the batch size. {_FIT}",
        (p.batch_matters,),
        effects=(
            Effect("A smaller batch changes training, unless gradients accumulate to make up for it.", p.trains, True),
            Effect(
                "Accumulating does not make up for it if the loss compares a batch's samples, as a contrastive loss "
                "does. Then keep the batch, and recompute activations with torch.utils.checkpoint.",
                p.trains,
                True,
            ),
        ),
        knobs=(Knob.BATCH,),
        needs_knob=True,
        texts={"ultralytics": "Lower the batch. Ultralytics accumulates gradients up to nbs= samples by itself."},
    ),
    Remedy(
        "accumulate",
        _OF_THE_BATCH,
        "With half the batch, accumulate gradients over two batches, which keeps the effective batch.",
        (p.batch_matters, p.trains, p.is_not_known_to_accumulate),
        effects=(
            Effect(
                "If the job already accumulates gradients, halve the batch and accumulate over twice as many batches.",
                p.accumulates,
                True,
            ),
        ),
        knobs=(Knob.ACCUMULATION,),
        needs_knob=True,
        texts={"ultralytics": None, "keras": "With half the batch, give the optimizer gradient_accumulation_steps=2."},
    ),
    Remedy(
        "accumulate-more",
        _OF_THE_BATCH,
        "With half the batch, double the steps of accumulation, which keeps the effective batch.",
        (p.batch_matters, p.is_known_to_accumulate),
        knobs=(Knob.ACCUMULATION,),
        needs_knob=True,
    ),
    Remedy("chunked-loss", ("large-logits",), fixes_for("large-logits")[1], (p.fact("are_gathered", False), p.trains)),
    Remedy(
        "last-position-alone",
        ("large-logits",),
        "If you need only the last position, pass logits_to_keep=1. If you need no logits, call the base model.",
        (p.never_trains,),
    ),
    Remedy(
        "update-one-tensor-at-a-time",
        ("capacity",),
        "Pass foreach=False to the optimizer. By default it updates all the weights at once, which takes a further "
        "copy of them.",
        (p.dies_in_the_optimizer,),
    ),
    Remedy(
        "half-precision-activations",
        ("capacity",),
        "Store activations in half precision, with torch.autocast.",
        (p.activations_matter, p.runs_in_full_precision),
        effects=(Effect("Half precision changes the numerics. Check your validation metric."),),
        texts={
            "transformers": "Store activations in half precision, with bf16=True in TrainingArguments (fp16 on a T4).",
            "lightning": 'Store activations in half precision, with Trainer(precision="bf16-mixed").',
            "keras": 'Store activations in half precision, with the global policy "mixed_float16".',
            "ultralytics": "Store activations in half precision, with amp=True.",
        },
    ),
    Remedy(
        "recompute-activations",
        ("capacity",),
        "Recompute activations in backward, with torch.utils.checkpoint.",
        (p.activations_matter, p.dies_in_training, p.stores_all_activations),
        effects=(Effect("Recomputing makes a step up to a third slower."),),
        texts={
            "transformers": "Recompute activations in backward, with gradient_checkpointing=True in TrainingArguments.",
            **dict.fromkeys(("keras", "ultralytics")),
        },
    ),
    Remedy(
        "smaller-samples",
        ("capacity",),
        "Use shorter sequences or smaller images.",
        (p.activations_matter, p.batch_is_one, p.dies_in_training),
        effects=(Effect("The model then sees less of each sample.", changes_training=True),),
    ),
    Remedy(
        "shard-the-model",
        ("capacity",),
        "Shard the weights, gradients and optimizer state between the GPUs, with FSDP.",
        (p.model_fills_the_card, p.has_several_ranks, p.uses_ddp),
    ),
    Remedy(
        "smaller-optimizer",
        ("capacity",),
        "Use an optimizer that keeps less state, such as an 8-bit Adam.",
        (p.model_fills_the_card, p.optimizer_has_state),
        effects=(Effect("Another optimizer changes training.", changes_training=True),),
    ),
    Remedy(
        "train-adapters",
        ("capacity",),
        "Train adapters or the last layers alone, which need few gradients and little optimizer state.",
        (p.model_fills_the_card, p.dies_in_training, p.trains_all_weights),
        effects=(Effect("Training fewer weights changes what the model can learn.", changes_training=True),),
    ),
    Remedy(
        "half-precision-weights",
        ("capacity",),
        "Load the weights in half precision.",
        (p.model_fills_the_card, p.runs_in_full_precision),
        (
            Safe(
                p.never_trains, "Do that only for weights that do not train: small updates are lost in half precision."
            ),
        ),
    ),
    Remedy(
        "ask-for-an-error",
        ("spilled-to-host",),
        'To get an error instead, choose "Prefer No Sysmem Fallback" in the NVIDIA Control Panel.',
        (p.fact("bytes"),),
        about=(oom.Spilled,),
    ),
    Remedy(
        "cap-the-samples",
        ("input-spike",),
        fixes_for("input-spike")[0],
        (p.shapes_vary,),
        effects=(Effect("Training then sees less of the largest samples.", changes_training=True),),
    ),
    Remedy(
        "batches-to-a-budget",
        ("input-spike",),
        fixes_for("input-spike")[1],
        (p.shapes_vary, p.batch_matters),
        effects=(Effect("Batches then differ in their number of samples.", changes_training=True),),
    ),
    *_as_explained(
        "fragmentation",
        ("expandable-segments", p.segments_can_expand),
        ("limit-splitting", p.segments_are_fixed),
        ("fixed-shapes", p.shapes_vary),
        None,
    ),
    *_as_explained(
        "other-process",
        ("stop-the-other-process", p.another_process_holds_it),
        ("another-gpu", p.another_process_holds_it),
        ("curb-the-other-library", p.another_library_holds_it),
    ),
    *_as_explained(
        "single-huge-allocation",
        ("print-the-shapes", p.dies_in_own_code),
        ("work-in-pieces", p.dies_in_own_code),
        ("fused-attention", p.dies_in_attention),
    ),
    Remedy(
        "smaller-result",
        ("single-huge-allocation",),
        "The library call on that line makes this one tensor. Have it keep its result on the CPU, or work in pieces: "
        "look for an argument such as device=, or for tiling or a chunk size. Failing that, give it a part of the "
        "input at a time.",
        (p.dies_in_a_library,),
    ),
    *_as_explained("memory-fraction-limit", ("raise-the-limit", p.is_limited), ("fit-the-limit", p.batch_matters)),
    *_as_explained(
        "stray-context",
        ("choose-the-device-first", p.has_several_ranks),
        ("load-to-the-cpu", p.has_several_ranks),
        ("no-cuda-in-workers", p.has_workers),
    ),
    *_as_explained(
        "host-ram",
        ("fewer-batches-in-ram", p.has_workers),
        ("load-on-demand", p.has_a_loader),
        ("more-ram", p.fact("ram")),
        None,
    ),
    *_as_explained(
        "shared-memory",
        ("larger-shared-memory", p.fact("shared")),
        ("fewer-batches-in-flight", p.has_workers),
        ("no-shared-memory", p.has_workers),
    ),
    *_as_explained(
        "file-descriptors",
        ("more-open-files", p.fact("error")),
        ("copy-kept-tensors", p.has_workers),
        ("share-by-file-system", p.has_workers),
        ("fewer-shared-tensors", p.has_workers),
        ("close-the-files", p.has_a_loader),
    ),
    *_as_explained(
        "mapping-limit",
        ("copy-mapped-tensors", p.has_workers),
        ("fewer-mapped-tensors", p.has_workers),
        ("more-mappings", p.fact("error")),
        ("check-the-address-space", p.fact("error")),
    ),
    *_as_explained("unknown", None, ("watch-the-gpu", p.on_gpu), ("check-the-host", p.has_a_loader)),
]
