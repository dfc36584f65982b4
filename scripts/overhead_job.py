"""The loops that bench_overhead.py times: overhead_job.py KIND STEPS. With 0 steps, it takes turns."""

import time

STARTED = time.time()

import contextlib  # noqa: E402
import itertools  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import sys  # noqa: E402

import psutil  # noqa: E402
import torch  # noqa: E402
from harness import Model, Samples, burn  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

OPENING = 400  # steps that gpuflow samples densely, whose cost is reported apart
REFILLED = 12  # steps that use up what workers made, and refill the caches, after a pause
ROW = torch.zeros(8)


def decode(index):
    burn(1.2)
    return ROW


def loop(kind):
    model, load, workers = {
        "cpu": lambda: (nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 8)), lambda _: ROW, 0),
        "compute-bound": lambda: (Model(5).cuda(), lambda _: ROW, 0),
        "launch-bound": lambda: (nn.Sequential(*(nn.Linear(8, 8) for _ in range(40))).cuda(), lambda _: ROW, 0),
        "data-bound": lambda: (Model(2).cuda(), decode, 2),
    }[kind]()
    optimizer, device = torch.optim.SGD(model.parameters(), 1e-6), next(model.parameters()).device
    traced = contextlib.nullcontext
    if os.environ.get("WITH_TRACEML"):
        import traceml_ai

        traceml_ai.init(mode="auto")
        traced = traceml_ai.trace_step
    batches = iter(DataLoader(Samples(10**9, load), 8, num_workers=workers))

    def train(steps):
        started = time.perf_counter()
        for x in itertools.islice(batches, steps):
            with traced(model):
                optimizer.zero_grad()
                model(x.to(device)).sum().backward()
                optimizer.step()
        return (time.perf_counter() - started) / steps

    return train


def worker_loop():
    """The worker's CPU time for each sample, in batches of 32 that cost next to nothing."""
    batches = iter(DataLoader(range(10**9), 32, num_workers=1, collate_fn=lambda _: time.thread_time()))

    def load(count):
        times = list(itertools.islice(batches, count + 1))
        return (times[-1] - times[0]) / count / 32

    return load


def take_turns(train, folder):
    """Runs a block of steps each time that the benchmark asks, so that rival jobs meet the same noise."""
    train(OPENING)
    with open(f"{folder}/asked") as asked, open(f"{folder}/answers", "w") as answers:
        for line in asked:
            train(REFILLED)
            print(train(int(line)), file=answers, flush=True)


def own_memory():
    """Without the libraries' pages, which the system may drop at any time."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def run_through(train, steps):
    train(1)
    timings = {"first_step": time.time(), "opening": OPENING * train(OPENING)}
    train(steps // 10)
    settled = own_memory()
    train(steps - steps // 10)
    return {**timings, "growth": own_memory() - settled}


if __name__ == "__main__":
    torch.set_num_threads(1)
    kind, steps, folder = sys.argv[1], int(sys.argv[2]), os.environ["BENCH_FOLDER"]
    train = worker_loop() if kind == "worker" else loop(kind)
    timings = run_through(train, steps) if steps else take_turns(train, folder)
    with open(f"{folder}/timings", "w") as file:
        json.dump({**(timings or {}), "started": STARTED, "ended": time.time()}, file)
