"""Lightning. Its user builds the loaders, and its Trainer takes the settings of the loop."""

from __future__ import annotations

from typing import ClassVar

from gpuflow.advice.frameworks.base import Argument, Framework, Phrase
from gpuflow.analysis.diagnosis import Change, Knob, Origin


class Lightning(Framework):
    title = "Lightning"
    versions = (2,)
    lighter_loop = "The nearest are a larger batch, and the Trainer's log_every_n_steps and enable_progress_bar=False."
    speedups: ClassVar = {
        Knob.BFLOAT16: Argument("precision", "bf16-mixed", of_trainer=True),
        Knob.FLOAT16: Argument("precision", "16-mixed", of_trainer=True),
        Knob.CUDNN_BENCHMARK: Argument("benchmark", True, of_trainer=True),
    }
    fixes: ClassVar = {
        "checkpoint": [
            "Save less often, with every_n_train_steps= or every_n_epochs= in ModelCheckpoint.",
            "Or save in the background, with Trainer(plugins=[AsyncCheckpointIO()]).",
        ],
        "worker-restart": ["Keep the workers alive, and leave the Trainer's reload_dataloaders_every_n_epochs at 0."],
        "gradient-sync": [
            "Accumulate gradients over more batches. Lightning then exchanges them once for all.",
            "Halve the bytes with DDPStrategy(ddp_comm_hook=bf16_compress_hook).",
        ],
        "model-on-cpu": ['Give the Trainer accelerator="gpu". If it then finds none, run `gpuflow doctor`.'],
    }
    alternatives: ClassVar = {
        "capacity": ['Trainer(precision="bf16-mixed") stores less for backward.'],
        "costly-stage": ["The Trainer takes check_val_every_n_epoch=, val_check_interval= and limit_val_batches=."],
        "host-sync": ["self.log(..., prog_bar=True) reads its value back in every step. Log it without prog_bar."],
    }

    def phrase(self, change: Change, origin: Origin) -> Phrase:
        knob, values = change.knob, origin.values
        if knob is Knob.ACCUMULATION and isinstance(now := values.get("accumulate_grad_batches"), int):
            return [Argument("accumulate_grad_batches", round(now * change.value), of_trainer=True)]
        if knob is Knob.DETECT_ANOMALY and values.get("detect_anomaly"):
            return [Argument("detect_anomaly", False, of_trainer=True)]
        if knob is Knob.USE_GPU and values.get("accelerator") == "cpu":
            return [Argument("accelerator", "gpu", of_trainer=True)]
        return super().phrase(change, origin)
