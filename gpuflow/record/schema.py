"""What a run folder holds. docs/record-format.md describes every field, and a test keeps the two in step."""

from __future__ import annotations

import struct

FORMAT = 1
MANIFEST = "run.json"
NODES, PROCESSES, WORKERS = "nodes", "processes", "workers"
EVENTS = "events.jsonl"
STACK_NAMES = "stacks.jsonl"
TRIAL_TRACE = "trace.json"  # in the folder of a process that a trial profiled
INBOX = "inbox"
SAMPLE_IN_PROCESS = "sample-in-process"  # a flag file: py-spy cannot read this node's processes
FIGURES = "figures.json"  # the latest figures, which the job's processes pass on to their trackers
AFFINITY = "CPU affinity"  # as the limit on a launcher's cores
UNKNOWN = float("nan")


class RowFile:
    """A file of fixed-width little-endian rows. Columns are given as `name=struct code`."""

    def __init__(self, name: str, /, **columns: str) -> None:
        self.name, self.file, self.columns = name, f"{name}.bin", columns
        layout = struct.Struct("<" + "".join(columns.values()))
        self.pack, self.width = layout.pack, layout.size


class Phase:
    """What the training thread was doing. Plain integers, because they are used on every step."""

    BETWEEN, FETCH, FORWARD, BACKWARD, OPTIMIZER, COPY, COPY_BACK, SYNC, COPY_WAIT, COLLECTIVE, END = range(11)
    NAMES = (
        "between steps", "fetch", "forward", "backward", "optimizer", "copy to device",
        "copy to host", "sync", "wait for copy", "collective", "end of step",
    )  # fmt: skip


class StepKind:
    """What ended a step, from the strongest evidence of training to the weakest."""

    OPTIMIZER, BACKWARD, LOADER, FORWARD = range(4)


class StepFlag:
    DETAILED, SKIPPED, NO_BATCH, GRAD_ON = 1, 2, 4, 8


class MarkFlag:
    PINNED, BLOCKING, SIDE_STREAM, RESUMED = 1, 2, 4, 8
    READ = 16  # a sync that launches no kernel, and waits for the training stream alone
    # For asynchronous collectives: an earlier one is still running, and a new one has just begun.
    EXCHANGING, EXCHANGE_BEGAN = 32, 64


class SpanFlag:
    """What shows that a pass without gradients would not give the same result again."""

    DRAWS, WEIGHTS_CHANGED, NORMALISES = 1, 2, 4  # NORMALISES means that it uses each batch's statistics
    # The pass's input may depend on random numbers that the loop drew, or on the model that trains.
    AFTER_DRAWS, AFTER_TRAINED = 8, 16
    UNCACHED = 32  # of generation instead: it keeps no keys and values


class Pause:
    GARBAGE, SAVE, COMPILE, EMPTY_CACHE = range(4)


STEPS_THAT_ALLOCATE_STATE = 2  # an optimizer's state arrives with the first steps, and is no leak
# A hang lasts at least this many seconds, and this many times the second longest step. The longest step is not used,
# since it may never recur.
SHORTEST_HANG, HANG_FACTOR = 10.0, 2
STEPS_BEFORE_A_HANG = 2  # until then, no step's length is known to compare with
MAX_MARKS = 4000  # in a step, beside the one that ends it
NO_LOADER, NO_INDEX = 0xFFFF, 0xFFFFFFFF
# These stand in for a padding token: a mask or the labels show the padding, or nothing pads the text.
TOLD, NOT_FILLED = -1, -2

# Written inside the job. `time` is the node's monotonic clock, and durations are seconds.
STEPS = RowFile(
    "steps", time="d", step="I", count="I", duration="f", data="f", backward="f", optimizer="f", sampler="f",
    pin="f", receive="f", cpu="f", queued="f", probe="f", elements="f", fetches="f", fetch_at="f", loader="H",
    kind="B", flags="B",
)  # fmt: skip
SIDE_FETCHES = RowFile("side_fetches", step="I", data="f", sampler="f", pin="f", receive="f", fetches="f", loader="H")
LAGS = RowFile("lags", step="I", lag="f")
MARKS = RowFile("marks", step="I", at="f", lag="f", own="f", bytes="f", site="I", phase="B", flags="B")
BATCHES = RowFile(
    "batches", time="d", load="f", collate="f", cpu="f", other_cpu="f", queued="f", slowest="f", slowest_index="I",
    samples="I", loader="H", first="B",
)  # fmt: skip
TOKENS = RowFile("tokens", time="d", samples="I", real="I", positions="I", named="B", loader="H")
LENGTHS = RowFile("lengths", time="d", length="I", width="I", filler="i", field="B", loader="H")
SPANS = RowFile("spans", time="d", duration="f", items="f", amount="f", part="H", flags="B")
EPOCHS = RowFile("epochs", time="d", duration="f", step="I", loader="H", ended="B")
PAUSES = RowFile("pauses", time="d", duration="f", site="I", kind="B")
MEMORY = RowFile(
    "memory", time="d", step="I", allocated="f", reserved="f", peak="f", allocations="f", phase="B", evaluating="B"
)
STACKS = RowFile("stacks", time="d", duration="f", pid="I", stack="I")
THREAD_STACKS = RowFile("thread_stacks", time="d", duration="f", pid="I", stack="I", thread="Q")
THREAD_CPU = RowFile("thread_cpu", time="d", cpu="f", thread="Q")

# Written by the sampler.
UTILISATION = RowFile("utilisation", time="d", percent="B", device="B")
DEVICES = RowFile(
    "devices", time="d", used="f", power="f", temperature="f", clock="f", slowdown="f", link_generation="f",
    link_width="f", device="B",
)  # fmt: skip
ACTIVITY = RowFile("activity", time="d", sm="f", tensor="f", memory="f", device="B")
LINK = RowFile("link", time="d", rate="f", device="B", inward="B")
GIL = RowFile("gil", time="d", thread="Q", pid="I")
DEVICE_PROCESSES = RowFile("device_processes", time="d", used="f", pid="I", device="B")
HOST = RowFile("host", time="d", cpu="f", ram_available="f", disk_read="f", shm_used="f", throttled="f", oom_kills="f")
CORES = RowFile("cores", time="d", busy="f", own="f")
USAGE = RowFile("usage", time="d", cpu="f", resident="f", private="f", disk_read="f", threads="f", pid="I")
MAPPED = RowFile("mapped", time="d", bytes="f", pid="I")

# Written by the importer. Each moment of a trace has the first of these uses that applies.
USES = (
    "compute", "collective", "device_copy", "pageable_upload", "upload", "download",  # the device is busy
    "unexplained", "loader", "host_collective", "copy_call", "driver", "between_kernels", "launching", "code",
)  # fmt: skip
DEVICE_TIME = RowFile(
    "device_time", **dict.fromkeys(USES, "f"), kernels="f", syncs="f", blocked="f", uploads="f", uploaded="f",
    downloaded="f",
)  # fmt: skip
COLLECTIVES = RowFile("collectives", step="I", duration="f", exposed="f")
IDLE_STACKS = RowFile("idle_stacks", time="d", duration="f", stack="I", use="B")

TABLES = (
    STEPS, SIDE_FETCHES, LAGS, MARKS, BATCHES, TOKENS, EPOCHS, PAUSES, MEMORY, STACKS, THREAD_STACKS, THREAD_CPU,
    UTILISATION, DEVICES, ACTIVITY, DEVICE_PROCESSES, HOST, CORES, USAGE, DEVICE_TIME, COLLECTIVES, IDLE_STACKS,
    LENGTHS, SPANS, LINK, GIL, MAPPED,
)  # fmt: skip
