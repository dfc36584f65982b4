"""The loops that bench_overhead.py times: overhead_job.py KIND STEPS. It writes its own timings to $TIMINGS."""

import time

STARTED = time.time()

import contextlib  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import sys  # noqa: E402

import psutil  # noqa: E402
import torch  # noqa: E402
from harness import Model, Samples, burn  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

OPENING = 400  # steps that gpuflow samples densely, whose cost is reported apart
ROW = torch.zeros(8)


def decode(index):
    burn(1.2)
    return ROW


def loop(kind, steps):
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
    marks = {}
    for step, x in enumerate(DataLoader(Samples(8 * (OPENING + steps), load), 8, num_workers=workers), 1):
        with traced(model):
            optimizer.zero_grad()
            model(x.to(device)).sum().backward()
            optimizer.step()
        if step in (1, OPENING, OPENING + steps // 10, OPENING + steps):
            marks[step] = time.time(), psutil.Process().memory_info().rss
    first, opened, settled, last = marks.values()
    return {
        "first_step": first[0],
        "opening": opened[0] - first[0],
        "step": (last[0] - opened[0]) / steps,
        "growth": last[1] - settled[1],
    }


def worker_loop(batches):
    """The worker's CPU time for each sample, in batches of 32 that cost next to nothing."""
    loader = DataLoader(range(32 * batches), 32, num_workers=1, collate_fn=lambda _: time.thread_time())
    times = list(loader)
    return {"step": (times[-1] - times[100]) / (len(times) - 101) / 32}


if __name__ == "__main__":
    torch.set_num_threads(1)
    kind, steps = sys.argv[1], int(sys.argv[2])
    timings = worker_loop(steps) if kind == "worker" else loop(kind, steps)
    with open(os.environ["TIMINGS"], "w") as file:
        json.dump({**timings, "started": STARTED, "ended": time.time()}, file)
