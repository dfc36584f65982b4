"""Ultralytics, whose `model.train()` and `yolo` command take the same arguments."""

from __future__ import annotations

from typing import ClassVar

from gpuflow.advice.frameworks.base import LOADER_KNOBS, Argument, Framework, NotOffered, Phrase, scaled
from gpuflow.analysis.diagnosis import Change, Knob, Origin

_SMALLER_IMAGES = "A lower imgsz= makes each image cheaper, at some cost in accuracy."


class Ultralytics(Framework):
    title = "Ultralytics"
    versions = (8,)
    builds_loaders = True
    lighter_loop = (
        "The nearest are a larger batch=, and plots=False, save=False or val=False for the work between epochs."
    )
    speedups: ClassVar = {
        Knob.BFLOAT16: Argument("amp", True),  # which means float16 on every card
        Knob.FLOAT16: Argument("amp", True),
        Knob.COMPILE: Argument("compile", True),
        **dict.fromkeys((Knob.FUSED_OPTIMIZER, Knob.CHANNELS_LAST, Knob.CUDNN_BENCHMARK)),
    }
    fixes: ClassVar = {
        "slow-getitem": [
            f"{_SMALLER_IMAGES} So does mosaic=0, which loads one image for each sample and not four.",
            'If cache="ram" is set and the images do not fit in RAM, Ultralytics drops it. Use cache="disk" then.',
        ],
        "cpu-oversubscribed": ["Use fewer workers=, and start the job with OMP_NUM_THREADS=1."],
        "slow-collate": [_SMALLER_IMAGES],
        "kernel-launch": ["Use a larger batch.", "Set compile=True."],
        "checkpoint": ["Ultralytics saves after every epoch. With save=False it saves after the last one alone."],
        "capacity": [
            "Lower the batch. Ultralytics accumulates gradients up to nbs= samples, so the effective batch stays.",
            "Or set batch=-1, and Ultralytics chooses a batch that fits.",
            "A lower imgsz= cuts memory by its square, at some cost in accuracy.",
        ],
        "gradient-sync": ["Use a larger batch=, so that each exchange serves more samples."],
        "model-on-cpu": ["Choose the GPU with device=0. If Ultralytics then finds none, run `gpuflow doctor`."],
    }
    alternatives: ClassVar = {
        "costly-stage": ["With val=False, Ultralytics validates after the last epoch alone."],
        "too-few-workers": [f'cache="ram" saves decoding each image again. {_SMALLER_IMAGES}'],
    }

    def phrase(self, change: Change, origin: Origin) -> Phrase:
        knob = change.knob
        if knob is Knob.WORKERS and knob.value in origin.fixed:
            nearest = "a lower imgsz=" if origin.values.get("cache") else 'cache="ram"'
            return NotOffered(f"Without a CUDA GPU, Ultralytics ignores workers=. The nearest it offers is {nearest}.")
        if knob is Knob.WORKERS:
            return [Argument("workers", change.value)]
        if knob in LOADER_KNOBS and "num_workers" not in origin.fixed:
            return NotOffered(
                f'Ultralytics has no argument for {knob.value}. The nearest are workers= and cache="ram".'
            )
        if knob in (Knob.BATCH, Knob.EVALUATION_BATCH):  # validation's batch follows from training's
            return scaled("batch", change, origin)
        switches = {Knob.CACHE: [Argument("cache", "ram")], Knob.USE_GPU: [Argument("device", 0)]}
        return switches.get(knob, [])
