"""The parts of scripts/validate-gpu that run on the GPU: hardware.py CHECK. Each prints one line of JSON."""

import importlib
import json
import multiprocessing
import sys
import time

import cases  # noqa: F401  (it registers its workloads)
import torch
from harness import CASES, Model, Samples, on_gpu, timed_case, update
from torch import nn
from torch.utils.data import DataLoader

# What the workloads were written for.
REFERENCE_MEMORY, REFERENCE_PINNED_RATE = 8 << 30, 0.6e9
LARGEST_COPY_SCALE = 32


def device_seconds(work):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # warms the clocks up
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def card():
    properties, pinned = torch.cuda.get_device_properties(0), torch.zeros(64 << 20, dtype=torch.uint8).pin_memory()
    rate = pinned.numel() / device_seconds(lambda: pinned.cuda(non_blocking=True))
    return {
        "name": properties.name,
        "memory": properties.total_memory,
        "torch": torch.__version__,
        "cycles_per_ms": 3e8 / device_seconds(lambda: torch.cuda._sleep(300_000_000)) / 1e3,
        "memory_scale": properties.total_memory / REFERENCE_MEMORY,
        "copy_scale": max(1, min(LARGEST_COPY_SCALE, round(rate / REFERENCE_PINNED_RATE))),
        "labels": {name: label for name, (_, label) in CASES.items()},
    }


def fixed(*names):
    """Each in a fork of its own, so that torch is imported only once."""
    importlib.import_module("torch._dynamo")
    context, seconds = multiprocessing.get_context("fork"), {}
    for name in names:
        answer = context.Value("d", 0.0)
        child = context.Process(
            target=lambda name=name, answer=answer: setattr(answer, "value", timed_case(name, True))
        )
        child.start()
        child.join()
        seconds[name] = answer.value or None
    return seconds


def convolutions(steps=60):
    """Real kernels, with a pause in each step that must not count as compute."""
    model, optimizer = on_gpu(nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(8))))
    x = torch.zeros(32, 64, 112, 112, device="cuda")
    for _ in range(steps):
        update(model, optimizer, x).item()
        time.sleep(0.02)
    return {}


def profiler(steps=20):
    convolutions(3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        convolutions(steps)
    kernels = [event for event in recorded.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return {
        "kernel_ms": sum(event.time_range.elapsed_us() for event in kernels if "Memcpy" not in event.name) / 1e3 / steps
    }


def short_steps(settled=400, steps=500):
    model, optimizer = on_gpu(Model(5))
    for step, x in enumerate(DataLoader(Samples(8 * (settled + steps)), 8), 1):
        update(model, optimizer, x.cuda())
        if step == settled:
            started = time.perf_counter()
    return {"step_ms": 1e3 * (time.perf_counter() - started) / steps}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1].replace("-", "_")](*sys.argv[2:])))
