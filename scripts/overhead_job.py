"""The loops that bench_overhead.py times: overhead_job.py KIND STEPS. With 0 steps, it takes turns."""

import time

STARTED = time.time()

import atexit  # noqa: E402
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

UNCOUNTED = 20  # steps, after which the targets hold
REFILLED = 12  # steps that use up what workers made, and refill the caches, after a pause
SHORT_LAYERS = 3  # for a step of about 0.4 ms
ROW, IMAGE = torch.zeros(8), torch.zeros(3, 32, 32)


def decode(index):
    burn(1.2)
    return ROW


def small_unet():
    def block(inner, outer):
        return [nn.Conv2d(inner, outer, 3, padding=1), nn.BatchNorm2d(outer), nn.ReLU()]

    down = [layer for width in (8, 16, 32) for layer in (*block(width, 2 * width), nn.MaxPool2d(2))]
    up = [layer for width in (32, 16, 8) for layer in (nn.Upsample(scale_factor=2), *block(2 * width, width))]
    return nn.Sequential(*block(3, 8), *down, *up)


def observer(model):
    """Returns what surrounds each step under a rival tool."""
    if os.environ.get("BENCH_TOOL") == "TraceML":
        import traceml_ai

        traceml_ai.init(mode="auto")
        return lambda: traceml_ai.trace_step(model)
    if os.environ.get("BENCH_TOOL") == "torch.profiler":
        # It records every step, and drops its events now and then so that memory lasts. Saving them is not counted.
        profiler = torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=0, active=100))
        profiler.start()
        atexit.register(profiler.stop)
        return lambda: contextlib.nullcontext(profiler.step())
    return contextlib.nullcontext


def loop(kind):
    def linear(layers):
        return nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))).cuda()

    model, after = {
        "short": lambda: (nn.Sequential(*(nn.Linear(8, 8) for _ in range(SHORT_LAYERS))), None),
        "amp": lambda: (small_unet().cuda(), None),
        "compute-bound": lambda: (Model(5).cuda(), float),
        "data-bound": lambda: (Model(2).cuda(), None),
        "tiny": lambda: (linear(1), None),
        "launch-bound": lambda: (linear(30), None),
    }[kind]()
    load, workers = (decode, 2) if kind == "data-bound" else (lambda _: IMAGE if kind == "amp" else ROW, 0)
    # Adam reads two CPU tensors for each parameter, which is the worst case for the probes on `Tensor.item`.
    optimizer = (torch.optim.Adam if kind == "launch-bound" else torch.optim.SGD)(model.parameters(), 1e-6)
    device, observed = next(model.parameters()).device, observer(model)
    batches = iter(DataLoader(Samples(10**9, load), 8, num_workers=workers))

    scaler = torch.amp.GradScaler(enabled=kind == "amp")

    def train_with_amp(x):
        with torch.autocast("cuda"):
            loss = model(x.to(device)).sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    def train(steps):
        started = time.perf_counter()
        for x in itertools.islice(batches, steps):
            with observed():
                optimizer.zero_grad()
                if kind == "amp":
                    train_with_amp(x)
                    continue
                loss = model(x.to(device)).sum()
                loss.backward()
                optimizer.step()
                if after:
                    after(loss.detach())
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
    train(UNCOUNTED)
    with open(f"{folder}/asked") as asked, open(f"{folder}/answers", "w") as answers:
        for line in asked:
            train(REFILLED)
            print([train(int(line)), own_memory()], file=answers, flush=True)


def own_memory():
    """Without the libraries' pages, which the system may drop at any time."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def cpu_so_far():
    """Of every process that the benchmark has started, and of those among them that are a tool's own."""
    job, seconds = psutil.Process(), {}
    for process in psutil.Process(int(os.environ["BENCH_PID"])).children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            # The kernel counts a living process to the nanosecond, and those that it has waited for in ticks.
            seconds[process] = time.clock_gettime(~process.pid << 3 | 2) + sum(process.cpu_times()[2:4])
    helpers = seconds.keys() - {job, *job.children(recursive=True)}
    return {"cpu": sum(seconds.values()), "helpers": sum(map(seconds.get, helpers))}


def run_through(train, steps):
    train(1)
    timings = {"first_step": time.time()}
    train(UNCOUNTED - 1)
    while time.time() < timings["first_step"] + float(os.environ.get("BENCH_AFTER", 0)):
        train(UNCOUNTED)
    before, timings["step"], after = cpu_so_far(), train(steps), cpu_so_far()
    return {**timings, **{name: (after[name] - before[name]) / steps for name in after}, "memory": own_memory()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    kind, steps, folder = sys.argv[1], int(sys.argv[2]), os.environ["BENCH_FOLDER"]
    train = worker_loop() if kind == "worker" else loop(kind)
    timings = run_through(train, steps) if steps else take_turns(train, folder)
    with open(f"{folder}/timings", "w") as file:
        json.dump({**(timings or {}), "started": STARTED, "ended": time.time()}, file)
