"""Measures what gpuflow costs with its default settings, interleaved with the plain run, TraceML and torch.profiler.

The parts are whole, settled, edges, worker, memory, million and commands.
"""

import argparse
import contextlib
import json
import os
import platform
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from benchmarking import ENV, GPUFLOW, ROOT, SIMULATOR, header, interval, output_of, row

JOB = str(ROOT / "scripts" / "overhead_job.py")
TRACEML = Path(tempfile.gettempdir()) / "gpuflow-bench-traceml"
TOOLS = ["gpuflow", "TraceML", "torch.profiler"]
STEPS = {"short": 10_000, "compute-bound": 1000, "data-bound": 1000, "launch-bound": 1000, "amp": 1000}
MIB = 1 << 20


def command_for(tool: str, kind: str, steps: int) -> tuple[list[str], dict[str, str]]:
    job = [JOB, kind, str(steps)]
    wrapper, env = [sys.executable], {"BENCH_TOOL": tool, "BENCH_PID": str(os.getpid())}
    if tool == "TraceML":
        if not TRACEML.is_dir():
            output_of(sys.executable, "-m", "pip", "install", "--quiet", "--target", TRACEML, "traceml-ai==0.5.0")
        env["PYTHONPATH"] = os.pathsep.join([ENV["PYTHONPATH"], str(TRACEML)])
        job = [str(TRACEML / "bin/traceml"), "run", JOB, "--args", *job[1:]]
    elif tool == "gpuflow":
        wrapper = [*GPUFLOW, "run", "-o", "run", "--", *wrapper]
    return [*([] if kind in ("short", "worker") else SIMULATOR), *wrapper, *job], env


def measure(tool: str, kind: str, steps: int, after: float = 0) -> dict[str, float]:
    command, env = command_for(tool, kind, steps)
    with tempfile.TemporaryDirectory() as folder:
        launched = time.time()
        output_of(*command, cwd=folder, env={**env, "BENCH_FOLDER": folder, "BENCH_AFTER": str(after)})
        exited, result = time.time(), json.loads(Path(folder, "timings").read_text())
        result |= {"launch": result["started"] - launched, "exit": exited - result["ended"]}
        result["start"] = result["first_step"] - launched
        if tool == "gpuflow":
            report = json.loads(output_of(*GPUFLOW, "report", "run", "--json", cwd=folder))
            size = sum(file.stat().st_size for file in Path(folder, "run").rglob("*") if file.is_file())
            result |= {"own": report["overhead"], "verdict": report["verdict"], "disk": size / report["steps"]}
    return result


@contextlib.contextmanager
def waiting_job(tool: str, kind: str) -> Iterator[Callable[[int], list[float]]]:
    """Yields a function that has the job run some steps, and returns their mean time and its memory."""
    command, env = command_for(tool, kind, 0)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        for name in ("asked", "answers"):
            os.mkfifo(f"{folder}/{name}")
        job = pool.submit(output_of, *command, cwd=folder, env={**env, "BENCH_FOLDER": folder})
        with open(f"{folder}/asked", "w") as asked, open(f"{folder}/answers") as answers:
            yield lambda steps: print(steps, file=asked, flush=True) or json.loads(answers.readline())
        job.result()


def in_turns(tools: list[str], kind: str, block: int, turns: int, rounds: int) -> tuple[float, dict[str, list[float]]]:
    """The plain step, and the seconds that each tool adds to it in each round. All jobs of a round live at once,
    so this shows only what is added inside the job.
    """
    plain, added = [], {tool: [] for tool in tools}
    for _ in range(rounds):
        with contextlib.ExitStack() as stack:
            jobs = {tool: stack.enter_context(waiting_job(tool, kind)) for tool in ["plain", *tools]}
            times = dict.fromkeys(jobs, 0.0)
            for _ in range(turns):
                for tool in random.sample(list(jobs), len(jobs)):
                    times[tool] += jobs[tool](block)[0] / turns
        plain.append(times["plain"])
        for tool in tools:
            added[tool].append(times[tool] - times["plain"])
    return statistics.mean(plain), added


def scaled(values: list[float], scale: float) -> list[float]:
    return [scale * value for value in values]


def one_by_one(kind: str, steps: int, rounds: int) -> dict[str, list[dict[str, float]]]:
    """Whole runs in random order, so that each tool's helpers load the machine only during its own job."""
    results = {tool: [] for tool in ["plain", *TOOLS]}
    for _ in range(rounds):
        for tool in random.sample(list(results), len(results)):
            results[tool].append(measure(tool, kind, steps))
    return results


def edges(rounds: int) -> None:
    results = one_by_one("short", 2000, rounds)
    header("Added", *TOOLS)
    names = {"launch": "Before the script's first line", "start": "Before the first step ends", "exit": "At exit"}
    for key, name in (names | {"memory": "To the job's memory"}).items():
        scale, unit = (1 / MIB, "MiB") if key == "memory" else (1, "s")
        gaps = ([ours[key] - plain[key] for ours, plain in zip(results[tool], results["plain"])] for tool in TOOLS)
        row(name, *(interval(scaled(gap, scale), unit, 2) for gap in gaps))


def whole(rounds: int) -> None:
    """In runs of their own, so that no tool's helpers weigh on the plain job."""
    header("Job", "Step", "Measure", *TOOLS, "gpuflow's own estimate", "Disk for each step", "Verdict")
    for kind, steps in STEPS.items():
        results = one_by_one(kind, steps, rounds)
        plain, last = results["plain"], results["gpuflow"][-1]
        step = statistics.mean(base["step"] for base in plain)
        own = f"{last['own']:.2%}", f"{last['disk']:.0f} B", last["verdict"]
        for key, name in (("step", "wall time"), ("cpu", "CPU time"), ("helpers", "of that, outside the job")):
            added = ([one[key] - base[key] for one, base in zip(results[tool], plain)] for tool in TOOLS)
            row(kind, f"{1e3 * step:.2f} ms", name, *(interval(scaled(gap, 100 / step), "%") for gap in added), *own)


def settled(rounds: int) -> None:
    header("After the first minute", "Share of one core, outside the job")
    for kind in ("compute-bound", "data-bound"):
        runs = [measure("gpuflow", kind, 5000, after=60) for _ in range(max(1, rounds // 4))]
        row(kind, interval([100 * one["helpers"] / one["step"] for one in runs], "%", 2))


def worker(rounds: int) -> None:
    added = in_turns(["gpuflow"], "worker", 300, 20, rounds)[1]
    print("\nAdded to a sample in a worker:", interval(scaled(added["gpuflow"], 1e6), "µs", 2))


def million(_: int) -> None:
    """Whether the cost grows. It is on the simulator, where the probes on tensors' methods are in use too."""
    header(f"Python {platform.python_version()}, after this many steps", "Plain step", "Added", "The job's growth")
    with waiting_job("plain", "tiny") as plain, waiting_job("gpuflow", "tiny") as profiled:
        done, memory = 0, []
        for steps in (1000, 250_000, 500_000, 1_000_000):
            memory.append(profiled(steps - done)[1])
            pairs = [(plain(250)[0], profiled(250)[0]) for _ in range(80)]
            done = steps + 250 * len(pairs)
            step = f"{1e6 * statistics.mean(alone for alone, _ in pairs):.0f} µs"
            added = interval([1e6 * (ours - alone) for alone, ours in pairs], "µs")
            row(f"{steps:,}", step, added, f"{(memory[-1] - memory[0]) / MIB:.1f} MiB")


def memory(_: int) -> None:
    """Resident memory of the launcher and its helpers, with a client that keeps the dashboard analysing."""
    command, readings = command_for("gpuflow", "compute-bound", 11_000)[0], []
    with tempfile.TemporaryDirectory() as folder:
        environment = {**ENV, "BENCH_FOLDER": folder}
        with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True) as process:
            url = re.search(r"http://\S+", process.stderr.readline())[0].replace("/?", "/report.json?")
            (launcher,) = psutil.Process(process.pid).children()
            for second in range(56):
                time.sleep(1)
                if second >= 15:
                    with contextlib.suppress(OSError):
                        urllib.request.urlopen(url).read()
                with contextlib.suppress(psutil.Error):
                    own = [launcher, *(child for child in launcher.children() if JOB not in child.cmdline())]
                    readings.append(sum(member.memory_info().rss for member in own) / MIB)
            process.communicate()
    print(f"\ngpuflow's processes: {max(readings[:14]):.0f} MiB until the dashboard is opened,", end=" ")
    print(f"then {max(readings[20:35]):.0f} MiB, and {max(readings[-10:]):.0f} MiB 20 s later")


def commands(rounds: int) -> None:
    header("Command", "Time")
    for arguments in (["--help"], ["explain"]):
        times = []
        for _ in range(4 * rounds):
            started = time.perf_counter()
            subprocess.run([*GPUFLOW, *arguments], input=b"CUDA error: out of memory", capture_output=True, check=True)
            times.append(time.perf_counter() - started)
        row(f"gpuflow {arguments[0]}", interval(times, "s", 2))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (whole, settled, edges, worker, memory, million, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--tools", type=lambda text: text.split(","), default=TOOLS, help="gpuflow, and which rivals")
    parser.add_argument("parts", nargs="*", metavar="PART")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    TOOLS = options.tools
    for name in options.parts or parts:
        parts[name](options.rounds)
