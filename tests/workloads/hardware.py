"""The parts of scripts/validate-gpu that run on the GPU: hardware.py CHECK. Each prints one line of JSON."""

import itertools
import json
import sys
import time

import cases  # noqa: F401  (it registers its workloads)
import torch
from harness import CASES, Model, Samples, on_gpu, update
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
        "loops": list(LOOPS),
        "labels": {name: label for name, (_, label) in CASES.items()},
    }


def convolutions():
    """Real kernels, with a pause in each step that must not count as compute."""
    model, optimizer = on_gpu(nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(8))))
    x = torch.zeros(32, 64, 112, 112, device="cuda")
    while True:
        update(model, optimizer, x).item()
        time.sleep(0.02)
        yield


def busy_gpu_with_copies():
    model, optimizer = on_gpu(nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(8))))
    batch = torch.zeros(2048, 4096).pin_memory()
    while True:
        yield update(model, optimizer, batch.cuda(non_blocking=True))


def tiny_kernels():
    model, optimizer = on_gpu(nn.Sequential(*(nn.Linear(32, 32) for _ in range(60))))
    x = torch.zeros(16, 32, device="cuda")
    while True:
        yield update(model, optimizer, x)


def slow_loader():
    def read(index):
        time.sleep(0.03)
        return images

    images, (model, optimizer) = torch.zeros(64, 3, 224, 224), on_gpu(Model(10))
    for x in DataLoader(Samples(10**6, read), None):
        yield update(model, optimizer, x.cuda()).item()


LOOPS = {loop.__name__: loop for loop in (convolutions, busy_gpu_with_copies, tiny_kernels, slow_loader)}


def live(name, seconds=8):
    steps = LOOPS[name]()
    next(steps)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        next(steps)
    torch.cuda.synchronize()
    return {}


def trace(name, file, warmup=10, active=20):
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=active, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=lambda done: done.export_chrome_trace(file)) as prof:
        for _ in itertools.islice(LOOPS[name](), warmup + active):
            prof.step()
    return {}


def short_steps(settled=20, steps=1000):
    model, optimizer = on_gpu(Model(5))
    for step, x in enumerate(DataLoader(Samples(8 * (settled + steps)), 8), 1):
        update(model, optimizer, x.cuda())
        if step == settled:
            torch.cuda.synchronize()
            started = time.perf_counter()
    torch.cuda.synchronize()
    return {"step_ms": 1e3 * (time.perf_counter() - started) / steps}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1].replace("-", "_")](*sys.argv[2:])))
