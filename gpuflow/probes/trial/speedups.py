"""Makes a trial's changes to how the model computes, as its user would make them, and notes its losses."""

from __future__ import annotations

import functools
import math
import random
import sys
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpuflow.probes.core.imports import watch_import
from gpuflow.probes.core.patches import Function, Patches
from gpuflow.probes.pytorch.efficiency import FUSABLE

MOST_LOSSES = 200
LOSS_SCALE = 256.0  # it stands in for a GradScaler, which the script would have to call


class Speedups:
    """Nothing here is guarded: a change that the script cannot take must fail its trial, and not pass unmade."""

    def __init__(self, changes: list[str]) -> None:
        self._changes, self._losses = changes, list[Any]()
        self._models: list[Any] = []
        self._autocast: Any = None
        self._dtype = next((getattr(torch, name) for name in ("bfloat16", "float16") if name in changes), None)

    def install(self, patches: Patches) -> None:
        """A seed that the script sets comes later, and stands."""
        random.seed(0)
        torch.manual_seed(0)
        watch_import("numpy.random", lambda: sys.modules["numpy.random"].seed(0))
        patches.replace("losses", lambda owner, name: self._around_backward(getattr(owner, name)))
        if "fused_optimizer" in self._changes:
            register_optimizer_step_pre_hook(_fuse)

    def model_begins(self, module: Any, is_main: bool) -> None:
        if not any(module is known for known in self._models):
            self._models.append(module)
            module.register_forward_pre_hook(functools.partial(self._before_forward, []))

    def _before_forward(self, changed: list[bool], module: Any, _: Any) -> None:
        if not changed:
            changed.append(True)
            self._change(module)
        if self._dtype and self._autocast is None and torch.is_grad_enabled():
            # From the model to the backward pass, so that it covers the loss too.
            self._autocast = torch.autocast(next(module.parameters()).device.type, self._dtype)
            self._autocast.__enter__()

    def _change(self, module: Any) -> None:
        if "tf32" in self._changes:
            torch.set_float32_matmul_precision("high")
        if "cudnn_benchmark" in self._changes:
            torch.backends.cudnn.benchmark = True
        if "channels_last" in self._changes:
            module.to(memory_format=torch.channels_last)
        if "compile" in self._changes and any(one.requires_grad for one in module.parameters()):
            module.forward = torch.compile(module.forward)

    def _around_backward(self, original: Function) -> Function:
        @functools.wraps(original)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if torch._C._current_graph_task_id() >= 0:  # inside another pass, as in checkpointing
                return original(tensors, *args, **kwargs)
            if self._autocast is not None:
                self._autocast.__exit__(None, None, None)
                self._autocast = None
            is_loss = isinstance(tensors, torch.Tensor) and tensors.numel() == 1
            if is_loss and len(self._losses) < MOST_LOSSES:
                self._losses.append(tensors.detach())
            if not (is_loss and self._dtype is torch.float16):
                return original(tensors, *args, **kwargs)
            self._scale_gradients(LOSS_SCALE)
            original(tensors * LOSS_SCALE, *args, **kwargs)
            return self._scale_gradients(1 / LOSS_SCALE)

        return backward

    def _scale_gradients(self, factor: float) -> None:
        found = {id(one): one.grad for model in self._models for one in model.parameters() if one.grad is not None}
        if found:
            torch._foreach_mul_(list(found.values()), factor)

    def losses(self) -> list[float | None]:
        return [value if math.isfinite(value) else None for value in map(float, self._losses)]


def _fuse(optimizer: Any, *_: Any) -> None:
    for group in optimizer.param_groups if type(optimizer) in FUSABLE else ():
        group["fused"], group["foreach"] = True, None
