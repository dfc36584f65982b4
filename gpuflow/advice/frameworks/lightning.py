"""Lightning. Its user builds the loaders, and its Trainer takes the settings of the loop."""

from __future__ import annotations

from typing import ClassVar

from gpuflow.advice.frameworks.base import Argument, Framework, Phrase
from gpuflow.analysis.diagnosis import Change, Knob, Origin


class Lightning(Framework):
    title = "Lightning"
    versions = (2,)
    compiling = "{model} = torch.compile({model})"  # `compile()` would not reach `training_step`
    neighbours = ("batch_size", "max_epochs")
    speedups: ClassVar = {
        Knob.BFLOAT16: Argument("precision", "bf16-mixed", of_trainer=True),
        Knob.FLOAT16: Argument("precision", "16-mixed", of_trainer=True),
        Knob.CUDNN_BENCHMARK: Argument("benchmark", True, of_trainer=True),
    }

    def phrase(self, change: Change, origin: Origin) -> Phrase:
        knob, values = change.knob, origin.values
        if knob is Knob.ACCUMULATION and isinstance(now := values.get("accumulate_grad_batches"), int):
            return [Argument("accumulate_grad_batches", round(now * change.value), of_trainer=True)]
        if knob is Knob.DETECT_ANOMALY and values.get("detect_anomaly"):
            return [Argument("detect_anomaly", False, of_trainer=True)]
        if knob is Knob.USE_GPU and values.get("accelerator") == "cpu":
            return [Argument("accelerator", "gpu", of_trainer=True)]
        if knob is Knob.NATIVE_HALF:
            return [Argument("precision", "16-mixed", of_trainer=True)]
        return super().phrase(change, origin)
