"""Writes traces as torch.profiler does, from a script of what the host does. Times are microseconds."""

import contextlib
import gzip
import json
from collections import defaultdict

ORIGIN = 1_750_000_000_000_000
LATENCY, LAUNCH = 8, 5
MAIN, AUTOGRAD = 100, 101
OLD_CATEGORIES = {"kernel": "Kernel", "cuda_runtime": "Runtime", "gpu_memcpy": "Memcpy"}
OLD_CATEGORIES |= {"cpu_op": "Operator", "user_annotation": "Operator"}
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


class Recording:
    def __init__(self, rank=0, world_size=1):
        self.header = {
            "schemaVersion": 1,
            "deviceProperties": [{"id": 0, "name": "Test GPU", "totalGlobalMem": 1 << 34}],
            "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": world_size},
        }
        self.events, self.now, self.thread, self.correlation = [], 0, MAIN, 1000
        self.free_at = defaultdict(int)

    def add(self, category, name, start, length, lane=None, **args):
        pid, tid = lane or (MAIN, self.thread)
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ORIGIN + start, "dur": length}
        self.events.append(event | {"args": args})

    @contextlib.contextmanager
    def inside(self, name, category="user_annotation"):
        start = self.now
        self.add(category, name, start, 0)
        event = self.events[-1]
        yield
        event["dur"] = self.now - start

    def steps(self, count):
        for number in range(count):
            with self.inside(f"ProfilerStep#{number + 3}"):
                yield number

    def wait(self, length):
        self.now += length

    def call(self, name, length):
        self.correlation += 1
        self.add("cuda_runtime", name, self.now, length, correlation=self.correlation)
        self.now += length

    def work(self, category, name, length, stream=7, not_before=0, **args):
        start = max(self.now + LATENCY, self.free_at[stream], not_before)
        self.add(category, name, start, length, (0, stream), correlation=self.correlation, stream=stream, **args)
        self.free_at[stream] = start + length

    def kernel(self, length, name="gemm", operator="aten::mm", **more):
        with self.inside(operator, "cpu_op"):
            self.call("cudaLaunchKernel", LAUNCH)
        self.work("kernel", name, length, **more)

    def copy(self, length, name="Memcpy HtoD (Pageable -> Device)", size=1 << 24):
        self.call("cudaMemcpyAsync", LAUNCH)
        self.work("gpu_memcpy", name, length, bytes=size)

    def sync(self):
        self.call("cudaStreamSynchronize", max(LAUNCH, max(self.free_at.values()) - self.now))

    def fetch(self, length, kind="SingleProcess"):
        with self.inside(f"enumerate(DataLoader)#_{kind}DataLoaderIter.__next__"):
            self.wait(length)

    def update(self, length=100):
        with self.inside("Optimizer.step#SGD.step"):
            self.kernel(length, "multi_tensor_apply", "aten::_foreach_add_")

    def text(self):
        """The host's operators come first, as in a real trace."""
        events = sorted(self.events, key=lambda event: event["cat"] not in ("cpu_op", "user_annotation", "Operator"))
        return json.dumps({**self.header, "traceEvents": events, "traceName": "trace.json"}, indent=1)

    def save(self, path):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(self.text().encode()) if path.suffix == ".gz" else self.text().encode())
        return path


def loop(steps=6, load=0, compute=10_000, kind="SingleProcess", **ranks):
    trace = Recording(**ranks)
    for _ in trace.steps(steps):
        trace.fetch(load, kind)
        trace.kernel(compute)
        trace.update()
        trace.sync()
    return trace
