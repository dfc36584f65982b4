"""Runs with known answers, written through the real record writer without running a job.

Each step runs host code, fetches, copies, launches its kernels, and then waits for the device. A cost is seconds:
a number, or a function of (rank, array of step numbers).
"""

import contextlib
import json
import time

import numpy as np

from gpuflow.record import schema
from gpuflow.record.folders import create_run
from gpuflow.record.reader import dtype_of
from gpuflow.record.schema import MarkFlag, Phase, StepFlag
from gpuflow.record.writer import Writer

GIB = 1 << 30
LAUNCH = 5e-6
STARTUP = 3.0
RANKS_PER_NODE = 8
LOOP = ("/project/train.py", 40, "main")
LOADING = [
    ("/project/data.py", 12, "__getitem__"),
    ("/lib/site-packages/torch/utils/data/_utils/fetch.py", 50, "fetch"),
]
FETCHING = [("/lib/site-packages/torch/utils/data/dataloader.py", 700, "__next__"), LOOP]


def write_run(
    folder,
    ranks=1,
    steps=200,
    *,
    data=0.0,
    data_cpu_share=0.0,
    data_queued_share=0.0,
    workers=0,
    batch=None,
    machine=None,
    transfer=1e-4,
    compute=0.01,
    host=1e-4,
    communication=0.0,
    allocated=lambda step: GIB + 0 * step,
    detail_every=None,
    clock_skew=0.0,
    utilisation=None,
    host_function="log_metrics",
    command=("python", "train.py"),
    status=0,
    cpu_threads=None,
    batch_bytes=1 << 20,
    host_calls=(),
    loading=LOADING,
    blocking=False,
    has_loader=True,
    loader_length=None,
    shared_batches=False,
):
    """`data` is the wait for a batch. `workers` never rest, unless `batch` gives other columns for their batches.

    `clock_skew` is added to each further node's clock. With `cpu_threads`, the model runs on the CPU.
    `host_calls` are the frames beneath `host_function`, and `loading` those that make a batch.
    """
    folder = create_run(folder, command)
    numbers = np.arange(steps)
    costs = {"data": data, "transfer": transfer, "compute": compute, "host": host}

    def costs_of(rank):
        return {name: np.broadcast_to(c(rank, numbers) if callable(c) else c, steps) for name, c in costs.items()}

    slowest = np.zeros(steps)
    for rank in range(ranks):
        slowest = np.maximum(slowest, sum(costs_of(rank).values()))
    duration = slowest + communication
    ends = STARTUP + np.cumsum(duration)
    started = time.time() - float(ends[-1]) - 60
    manifest = json.loads((folder / schema.MANIFEST).read_text())
    (folder / schema.MANIFEST).write_text(json.dumps({**manifest, "started": started}))
    every = detail_every or (4 if steps <= 2000 else 32)
    detailed = numbers[(numbers > 0) & ((numbers * 2654435761 >> 8) % every == 0)]
    for first in range(0, ranks, RANKS_PER_NODE):
        name, offset = f"node{first // RANKS_PER_NODE}", started + clock_skew * (first // RANKS_PER_NODE)
        members = range(first, min(ranks, first + RANKS_PER_NODE))
        node = _start_node(folder, name, offset, machine or {})
        for rank in members:
            own = costs_of(rank)
            load = workers * duration if workers else own["data"]
            own["batch"] = {"load": load, "cpu": data_cpu_share * load, "queued": data_queued_share * load}
            own["batch"] |= batch or {}
            own |= {
                "threads": cpu_threads,
                "bytes": batch_bytes,
                "loading": loading,
                "blocking": blocking,
                "has_loader": has_loader,
                "length": loader_length,
            }
            own["part"] = 0 if shared_batches else rank
            _write_rank(folder, name, offset, rank, ranks, own, duration, ends, detailed, allocated, workers)
            host_stack = [*host_calls, ("/project/train.py", 9, host_function), LOOP]
            _write_samples(node, rank, own, duration, ends, utilisation, allocated, host_stack)
        if status is not None:
            node.event("exit", time=float(ends[-1]) + 1, status=status)
        node.flush()
    return folder


def append_rows(writer, table, **columns):
    rows = np.zeros(max(np.size(values) for values in columns.values()), dtype_of(table))
    if all(np.size(values) for values in columns.values()):
        for name, values in columns.items():
            rows[name] = values
        writer.appender(table)(rows.tobytes())


def add_epochs(folder, count):
    """Divides the steps of each rank into so many whole epochs."""
    for process in (folder / schema.PROCESSES).iterdir():
        steps = np.fromfile(process / schema.STEPS.file, dtype_of(schema.STEPS))
        writer = Writer(str(folder), schema.PROCESSES, process.name)
        for part in np.array_split(steps, count):
            writer.row(schema.EPOCHS, part["time"][0] - part["duration"][0] + 1e-6, 0, part["step"][0], 0, False)
            writer.row(schema.EPOCHS, part["time"][-1] - 1e-6, 0, part["step"][-1], 0, True)
        writer.flush()
    return folder


def tell(folder, kind, /, rank=0, **fields):
    """Adds an event to a rank's record."""
    writer = Writer(str(folder), schema.PROCESSES, f"node0-{rank}")
    writer.event(kind, **{"time": 900, **fields})
    writer.flush()
    return folder


@contextlib.contextmanager
def edited(folder, table):
    """The rows of a run's only process or node, to be changed in place."""
    (path,) = folder.glob(f"*/*/{table.file}")
    rows = np.fromfile(path, dtype_of(table))
    yield rows
    rows.tofile(path)


def _start_node(folder, name, offset, machine):
    node = Writer(str(folder), schema.NODES, name)
    machine = {"cores": 64, "machine_cores": 64, "ram": 512 * GIB, "shm": 64 * GIB, **machine}
    node.event("node", time=0, host=name, wall_offset=offset, **machine)
    return node


def _write_rank(folder, node, offset, rank, ranks, own, duration, ends, detailed, allocated, workers):
    writer, numbers = Writer(str(folder), schema.PROCESSES, f"{node}-{rank}"), np.arange(len(ends))
    writer.event("process", time=0, host=node, pid=1000 + rank, wall_offset=offset, torch="2.14.1")
    backend, threads = "nccl" if ranks > 1 else None, own["threads"]
    writer.event("identity", time=0, rank=rank, world_size=ranks, backend=backend, threads=threads)
    if not threads:
        writer.event("binding", time=0, kind="cuda", name="Test GPU", uuid=f"{rank:08x}", memory=8 * GIB)
    sizes = {"parameter_bytes": 4 * 10**7, "gradient_bytes": 4 * 10**7, "optimizer_bytes": 8 * 10**7}
    writer.event("model", time=0, name="Net", parameters=10**7, device="cpu" if threads else "cuda", **sizes)
    site = writer.stack_id([("/project/train.py", 20, "main")])
    settings = {"batch_size": 32, "start_method": "fork", "num_workers": workers, "length": own["length"]}
    if own["has_loader"]:
        writer.event("loader", time=0, id=0, site=site, type="DataLoader", **settings)
    writer.event("batch", time=0, loader=0, bytes=own["bytes"], tensors=1, other_leaves=0, shapes=["float32[32, 8192]"])
    writer.event("dataset", time=0, loader=0, part=own["part"], changed_between_epochs=[])
    writer.event("habits", time=0, loader=0)
    flags = np.zeros(len(ends), np.uint8)
    flags[detailed] = StepFlag.DETAILED
    cpu = duration if threads else own["host"]
    step = {"duration": duration, "data": own["data"], "fetch_at": own["host"], "cpu": cpu, "flags": flags}
    step["elements"] = 32 * 8192
    append_rows(writer, schema.STEPS, time=ends, step=numbers, count=1, fetches=1, backward=2 * LAUNCH, **step)
    append_rows(writer, schema.LAGS, step=numbers, lag=0)
    began = ends - duration + own["host"]
    append_rows(writer, schema.BATCHES, time=began, samples=32, slowest_index=0xFFFFFFFF, **own["batch"])
    held = allocated(detailed)
    sizes = {"allocated": held, "reserved": held + GIB, "peak": held + GIB / 2}
    append_rows(writer, schema.MEMORY, time=ends[detailed], step=detailed, phase=Phase.END, **sizes)

    host, data, transfer, compute = (own[name][detailed] for name in ("host", "data", "transfer", "compute"))
    launch, total, zero = host + data + transfer, duration[detailed], np.zeros(len(detailed))
    exchanged = Phase.COLLECTIVE if ranks > 1 else Phase.BACKWARD
    marks = [  # phase, host time, device time
        (Phase.BETWEEN, zero, zero),
        (Phase.FETCH, host, host),
        (Phase.COPY, host + data, host + data),
        (Phase.FORWARD, launch, launch),
        (Phase.BACKWARD, launch + LAUNCH, launch + compute / 3),
        (exchanged, launch + 2 * LAUNCH, launch + compute),
        (Phase.OPTIMIZER, launch + 3 * LAUNCH, total),
        (Phase.SYNC, launch + 4 * LAUNCH, total),
        (Phase.END, total, total),
    ]
    phase = np.tile([mark[0] for mark in marks], len(detailed))
    at, done = (np.stack([mark[column] for mark in marks], axis=1).ravel() for column in (2 if threads else 1, 2))
    copying = MarkFlag.PINNED | MarkFlag.BLOCKING * own["blocking"]
    copy = {"bytes": (phase == Phase.COPY) << 20, "flags": (phase == Phase.COPY) * copying}
    lag = np.maximum(done - at, 0)
    append_rows(writer, schema.MARKS, step=np.repeat(detailed, len(marks)), at=at, lag=lag, phase=phase, **copy)
    writer.flush()


def _write_samples(node, rank, own, duration, ends, utilisation, allocated, host_stack):
    index, pid = rank % RANKS_PER_NODE, 1000 + rank
    node.event("device", time=0, index=index, uuid=f"GPU-{rank:08x}", name="Test GPU", memory=8 * GIB, max_clock=1000)
    node.event("member", time=STARTUP, pid=pid, role="rank")
    times = np.arange(0, ends[-1], 0.2)
    kernels = np.cumsum(duration - own["data"] - own["host"] - own["transfer"])
    busy = np.diff(np.interp(times, np.r_[STARTUP, ends], np.r_[0, kernels]), prepend=0) / 0.2
    percent = np.round(100 * (busy if utilisation is None else utilisation * (times > STARTUP)))
    append_rows(node, schema.UTILISATION, time=times, percent=percent, device=index)
    times = times[::5]
    used = (allocated(np.searchsorted(ends, times)) + 1.3 * GIB) * (times >= STARTUP)
    append_rows(node, schema.DEVICES, time=times, used=used, power=250, temperature=60, clock=1000, device=index)
    append_rows(node, schema.DEVICE_PROCESSES, time=times[used > 0], used=used[used > 0], pid=pid, device=index)
    cpu = times * (own["threads"] or 1)
    append_rows(node, schema.USAGE, time=times, cpu=cpu, resident=GIB, private=np.nan, threads=8, pid=pid)
    if not index:
        append_rows(node, schema.HOST, time=times, cpu=1 / 64, ram_available=400 * GIB)

    times = np.random.default_rng(rank).uniform(STARTUP, ends[-1], int(max(400, 2 * ends[-1])))
    times.sort()
    step = np.searchsorted(ends, times)
    into = times - (ends - duration)[step]
    in_host, in_fetch = into < own["host"][step], into < (own["host"] + own["data"])[step]
    identities = np.where(in_host, node.stack_id(host_stack), node.stack_id([*own["loading"], *FETCHING]))
    length = (ends[-1] - STARTUP) / len(times)
    append_rows(node, schema.STACKS, time=times[in_fetch], duration=length, pid=pid, stack=identities[in_fetch])
    node.flush()
