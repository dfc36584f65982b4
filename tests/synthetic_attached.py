"""Writes the record that `gpuflow attach` would make of a loop with known times."""

import numpy as np
from synthetic import GIB, append_rows

from gpuflow.record import schema
from gpuflow.record.folders import create_run, read_manifest
from gpuflow.record.writer import Writer

TORCH = "/env/lib/python3.11/site-packages/torch/"
SOURCES = {
    11: "for x in loader:",
    12: "x = x.cuda()",
    13: "prepare(x)",
    14: "loss = model(x)",
    15: "loss.backward()",
    16: "total += loss.item()",
    17: "log(loss)",
    30: "return decode(self.paths[index])",
    40: "upload(loss)",
    50: "match(boxes)",
}


def loop_at(line, *inside):
    return [*inside, ("/project/train.py", line, "main")]


def loading(function="__getitem__"):
    return [("/project/train.py", 30, function), (TORCH + "utils/data/_utils/fetch.py", 52, "fetch")]


_NEXT = TORCH + "utils/data/dataloader.py", 700, "__next__"
_CALL = TORCH + "nn/modules/module.py", 1700, "_call_impl"
LOAD, STREAM = loop_at(11, *loading(), _NEXT), loop_at(11, *loading("__iter__"), _NEXT)
WAIT = loop_at(11, ("/env/lib/python3.11/selectors.py", 400, "select"), _NEXT)
COPY, READ = loop_at(12), loop_at(16)
PREPARE, LOG = loop_at(13, ("/project/train.py", 50, "prepare")), loop_at(17, ("/project/train.py", 40, "log"))
FORWARD = loop_at(14, (TORCH + "nn/modules/linear.py", 120, "forward"), _CALL)
IN_THE_MODEL = loop_at(14, ("/project/train.py", 50, "match_boxes"), ("/project/train.py", 60, "forward"), _CALL)
BACKWARD = loop_at(15, (TORCH + "autograd/__init__.py", 300, "backward"))
WORKER = TORCH + "utils/data/_utils/worker.py", 350, "_worker_loop"


def rank(busy, *parts, **found):
    """Each part is a stack, and its share of the thread's time."""
    return {"busy": busy, "parts": parts, "found": found}


STARVED = [rank(0.25, (LOAD, 0.9), (FORWARD, 0.05), (BACKWARD, 0.05))]


def write_attached(
    folder,
    ranks,
    *,
    seconds=10,
    machine=(),
    cores_used=0.5,
    link=0.0,
    listed=lambda pid: [pid],
    workers=None,
    gpus=None,
    beside=None,
):
    """`listed` gives the ids that NVML shows on a rank's GPU. `workers` is their count, and their busy share.
    `beside` is the stack of another thread, and the share of the time for which it holds the GIL."""
    folder = create_run(folder, ["python", "train.py"])
    node = Writer(str(folder), schema.NODES, "node0-1")
    machine = {"cores": 16, "machine_cores": 16, "ram": 64 * GIB, "shm": 8 * GIB, **dict(machine)}
    node.event("node", time=0, host="node0", wall_offset=read_manifest(folder)[0], mode="attach", **machine)
    ticks, steps = np.arange(-1, seconds + 1, 0.2), np.arange(0, seconds, 0.1)
    append_rows(node, schema.HOST, time=ticks[::5], cpu=cores_used / machine["cores"], ram_available=50 * GIB)
    append_rows(node, schema.CORES, time=ticks[::5], busy=cores_used, own=cores_used)

    def sample(pid, parts):
        for start, (stack, share) in zip(np.cumsum([0, *(share for _, share in parts)]), parts):
            identity = node.stack_id(stack)
            append_rows(node, schema.STACKS, time=steps + 0.1 * start, duration=0.1 * share, pid=pid, stack=identity)

    for index in range(len(ranks) if gpus is None else gpus):
        card = {"memory": 8 * GIB, "max_link_generation": 3, "max_link_width": 16}
        node.event("device", time=0, index=index, uuid=f"GPU-{index}", name="Test GPU", **card)
        busy, pids = ranks[index % len(ranks)]["busy"], listed(100 + index)
        append_rows(node, schema.UTILISATION, time=ticks, percent=round(100 * busy), device=index)
        append_rows(node, schema.DEVICES, time=ticks[::5], used=GIB * max(1, len(pids)), power=200, device=index)
        for pid in pids:
            append_rows(node, schema.DEVICE_PROCESSES, time=ticks[::5], used=GIB, pid=pid, device=index)
        for inward in (0, 1) if link is not None else ():
            append_rows(node, schema.LINK, time=ticks, rate=link * 11.8e9 * inward, device=index, inward=inward)
    for index, one in enumerate(ranks):
        found = {"rank": index, "world_size": len(ranks), "forks": True, **one["found"]}
        node.event("found_loop", time=0, pid=100 + index, **found)
        sample(100 + index, one["parts"])
    if workers:
        count, busy = workers
        node.event("found_worker", time=0, pid=200, loader=0, ancestors=[100], workers=count, iterable=False)
        sample(200, [([*loading(), WORKER, *WAIT], busy), ([WORKER, *WAIT], 1 - busy)])
    if beside:
        stack, held = node.stack_id(beside[0]), np.arange(len(ticks)) < beside[1] * len(ticks)
        append_rows(node, schema.THREAD_STACKS, time=steps, duration=0.1, pid=100, stack=stack, thread=7)
        append_rows(node, schema.GIL, time=ticks, thread=np.where(held, 7, 0), pid=100)
    node.event("exit", time=seconds)
    node.flush()
    _add_sources(folder / schema.NODES / "node0-1" / schema.STACK_NAMES)
    return folder


def _add_sources(file):
    text = file.read_text()
    for line, source in SOURCES.items():
        for function in ("main", "__getitem__", "__iter__", "log", "prepare", "match_boxes"):
            frame = f'"file":"/project/train.py","line":{line},"function":"{function}","source":'
            text = text.replace(f'{frame}""', f'{frame}"{source}"')
    file.write_text(text)
