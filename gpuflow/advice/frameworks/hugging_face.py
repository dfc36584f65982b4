"""Hugging Face's Trainer, and the trainers built on it. They take everything through TrainingArguments."""

from __future__ import annotations

from typing import ClassVar

from gpuflow.advice.frameworks.base import LOADER_KNOBS, Argument, Framework, NotOffered, Phrase, scaled
from gpuflow.analysis.diagnosis import Change, Knob, Origin

_SCALED = {
    Knob.BATCH: "per_device_train_batch_size",
    Knob.EVALUATION_BATCH: "per_device_eval_batch_size",
    Knob.ACCUMULATION: "gradient_accumulation_steps",
    Knob.SAVE_INTERVAL: "save_steps",
    Knob.EVALUATION_INTERVAL: "eval_steps",
}


class HuggingFace(Framework):
    title = "Transformers"
    versions = (4, 5)
    builds_loaders = True
    lighter_loop = "The nearest are a larger per_device_train_batch_size, and larger logging_steps and eval_steps."
    speedups: ClassVar = {
        Knob.TF32: Argument("tf32", True),
        Knob.BFLOAT16: Argument("bf16", True),
        Knob.FLOAT16: Argument("fp16", True),
        Knob.FUSED_OPTIMIZER: Argument("optim", "adamw_torch_fused"),
        Knob.COMPILE: Argument("torch_compile", True),
    }
    fixes: ClassVar = {
        "pageable-copy": [
            'Let the loader pin its batches, and set accelerator_config={"non_blocking": True} in TrainingArguments.'
        ],
        "serial-copy": ["The Trainer has no way to copy on a second stream. Send fewer bytes, such as uint8 images."],
        "kernel-launch": [
            "Use a larger batch.",
            'Set torch_compile=True and optim="adamw_torch_fused" in TrainingArguments.',
        ],
        "checkpoint": ["Save less often, or set save_only_model=True in TrainingArguments if you never resume."],
        "per-row-indexing": [
            "Give the dataset a __getitems__(indices) method, which the loader then calls once a batch."
        ],
        "cpu-oversubscribed": [
            "Use fewer workers, and start the job with OMP_NUM_THREADS=1 and TOKENIZERS_PARALLELISM=false."
        ],
        "worker-restart": ["Keep the workers alive."],
        "gradient-sync": [
            "Accumulate gradients over more batches. The Trainer then exchanges them once for all.",
            "Set ddp_find_unused_parameters=False in TrainingArguments if every parameter is used.",
        ],
    }
    alternatives: ClassVar = {
        "leak": [
            "In evaluation the Trainer keeps every prediction. preprocess_logits_for_metrics= can shrink them first."
        ],
        "capacity": ["In TrainingArguments, gradient_checkpointing=True and bf16=True each store less for backward."],
        "costly-stage": ["With load_best_model_at_end=True, save_steps must be a multiple of eval_steps."],
        "host-sync": ["In TrainingArguments, logging_nan_inf_filter=False removes a read of the loss in every step."],
        "slow-getitem": ["With the datasets library, do the work once in dataset.map(), which stores its result."],
    }

    def phrase(self, change: Change, origin: Origin) -> Phrase:
        knob = change.knob
        if knob in LOADER_KNOBS and knob.value in origin.fixed:
            return NotOffered(
                f"This version of the Trainer has no argument for {knob.value}. "
                "Upgrade transformers, or raise dataloader_num_workers."
            )
        if knob in LOADER_KNOBS:
            return [Argument(f"dataloader_{knob.value}", change.value)]
        if knob in _SCALED:
            return scaled(_SCALED[knob], change, origin)
        if knob is Knob.OFFLOAD_PREDICTIONS and origin.values.get("eval_accumulation_steps") != 1:
            return [Argument("eval_accumulation_steps", 1)]
        return [Argument("use_cpu", False)] if knob is Knob.USE_GPU and origin.values.get("use_cpu") else []
