"""Time and peak memory to read a large trace, beside HolisticTraceAnalysis. It installs that in its own environment."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarking import GPUFLOW, ROOT, header, interval, output_of, row

sys.path.insert(0, str(ROOT / "tests"))
from synthetic_traces import Recording

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False).to_json())
"""
KERNELS_IN_A_STEP = 1500
DETAILS = {
    "cpu_op": {"Record function id": 0, "Input type": ["float", "float"], "Input Dims": [[64, 1024], [1024, 1024]]},
    "kernel": {"device": 0, "queued": 0, "context": 1, "registers per thread": 48, "grid": [128, 1, 1]},
}


def write_trace(path: Path, size: float) -> int:
    """Each kernel comes with three operators, three calls and two arrows, much as in recordings. Returns the events."""
    trace, chance, count = Recording(), random.Random(0), 0
    with open(path, "w") as file:
        file.write(json.dumps(trace.header)[:-1] + ', "traceEvents": [\n')
        for _ in trace.steps(1 << 30):
            for event in with_details(trace.events[:-1]):  # the last is the step that has just begun
                file.write(",\n" * bool(count) + json.dumps(event))
                count += 1
            del trace.events[:-1]
            if file.tell() > size:
                break
            trace.fetch(20_000)
            for number in range(KERNELS_IN_A_STEP):
                with trace.inside("aten::linear", "cpu_op"), trace.inside("aten::matmul", "cpu_op"):
                    trace.call("cudaStreamIsCapturing", 1)
                    trace.call("cudaFuncGetAttributes", 2)
                    name = f"void at::native::vectorized_elementwise_kernel<4, Functor{number % 90}<float>>(int, float)"
                    trace.kernel(chance.randint(2, 60), name)
                trace.wait(chance.randint(2, 30))
            trace.sync()
        file.write("\n]}")
    return count


def with_details(events: list[dict]) -> list[dict]:
    arrows = []
    for event in events:
        event["args"] |= {"External id": event["ts"] % 10**9, **DETAILS.get(event["cat"], {})}
        if event["cat"] == "kernel":
            arrow = {"id": event["args"]["correlation"], "pid": 0, "tid": 7, "ts": event["ts"], "cat": "ac2g"}
            arrows += [{"ph": kind, **arrow, "name": "ac2g"} for kind in "sf"]
    return events + arrows


def measured(*command: object) -> tuple[float, float, str]:
    """Seconds, the largest process's peak in GB, and the last line printed."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed:\n{output[-2000:]}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, output


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hta", type=Path, help="an environment that has HolisticTraceAnalysis already")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        environment, folder = options.hta or Path(scratch, "hta"), Path(scratch, "traces")
        if not options.hta:
            output_of(sys.executable, "-m", "venv", environment)
            output_of(environment / "bin" / "pip", "install", "HolisticTraceAnalysis==0.5.0")
        folder.mkdir()
        print(f"{write_trace(folder / 'trace.json', options.gigabytes * 1e9):,} events")
        commands = {
            "gpuflow": [*GPUFLOW, "report", folder, "--json"],
            "HTA": [environment / "bin" / "python", "-c", HTA, folder],
        }
        rounds = [{name: measured(*command) for name, command in commands.items()} for _ in range(options.rounds)]
    compute = {
        "gpuflow": 100 * json.loads(rounds[0]["gpuflow"][2])["breakdown"]["compute"],
        "HTA": json.loads(next(line for line in rounds[0]["HTA"][2].splitlines() if line[:1] == "{"))[
            "compute_time_pctg"
        ]["0"],
    }
    header("Tool", "Time", "Peak memory", "Compute")
    for name in commands:
        seconds, peaks, _ = zip(*(one[name] for one in rounds))
        row(name, interval(list(seconds), "s"), f"{max(peaks):.2f} GB", f"{compute[name]:.1f}%")
    print("\nHTA takes", interval([one["HTA"][0] / one["gpuflow"][0] for one in rounds], "times as long"))
