"""Measures what gpuflow costs with its default settings, interleaved with the plain run and with TraceML.

bench_overhead.py [--rounds N] [PART ...], where the parts are cpu, edges, gpu, worker, memory, million and commands.
"""

import argparse
import contextlib
import json
import os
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
RIVALS = ["gpuflow", "traceml"]
MIB = 1 << 20


def command_for(tool: str, kind: str, steps: int) -> tuple[list[str], dict[str, str]]:
    job = [JOB, kind, str(steps)]
    if tool == "traceml":
        if not TRACEML.is_dir():
            output_of(sys.executable, "-m", "pip", "install", "--quiet", "--target", TRACEML, "traceml-ai==0.5.0")
        paths = os.pathsep.join([ENV["PYTHONPATH"], str(TRACEML)])
        return [sys.executable, str(TRACEML / "bin/traceml"), "run", JOB, "--args", *job[1:]], {
            "PYTHONPATH": paths,
            "WITH_TRACEML": "1",
        }
    wrapper = [*GPUFLOW, "run", "-o", "run", "--"] if tool == "gpuflow" else []
    return [*(SIMULATOR if kind.endswith("-bound") else []), *wrapper, sys.executable, *job], {}


def measure(tool: str, kind: str, steps: int) -> dict[str, float]:
    command, env = command_for(tool, kind, steps)
    with tempfile.TemporaryDirectory() as folder:
        launched = time.time()
        output_of(*command, cwd=folder, env={**env, "BENCH_FOLDER": folder})
        exited, result = time.time(), json.loads(Path(folder, "timings").read_text())
        result |= {"launch": result["started"] - launched, "exit": exited - result["ended"]}
        result["start"] = result["first_step"] - launched
        if tool == "gpuflow":
            report = json.loads(output_of(*GPUFLOW, "report", "run", "--json", cwd=folder))
            size = sum(file.stat().st_size for file in Path(folder, "run").rglob("*") if file.is_file())
            result |= {"own": report["overhead"], "verdict": report["verdict"], "disk": size / report["steps"]}
    return result


@contextlib.contextmanager
def waiting_job(tool: str, kind: str) -> Iterator[Callable[[int], float]]:
    """Yields a function that has the job run some steps, and returns their mean time."""
    command, env = command_for(tool, kind, 0)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        for name in ("asked", "answers"):
            os.mkfifo(f"{folder}/{name}")
        job = pool.submit(output_of, *command, cwd=folder, env={**env, "BENCH_FOLDER": folder})
        with open(f"{folder}/asked", "w") as asked, open(f"{folder}/answers") as answers:
            yield lambda steps: print(steps, file=asked, flush=True) or float(answers.readline())
        job.result()


def in_turns(tools: list[str], kind: str, block: int, turns: int, rounds: int) -> tuple[float, dict[str, list[float]]]:
    """The plain step, and the seconds that each tool adds to it in each round. All jobs of a round live at once."""
    plain, added = [], {tool: [] for tool in tools}
    for _ in range(rounds):
        with contextlib.ExitStack() as stack:
            jobs = {tool: stack.enter_context(waiting_job(tool, kind)) for tool in ["plain", *tools]}
            times = dict.fromkeys(jobs, 0.0)
            for _ in range(turns):
                for tool in random.sample(list(jobs), len(jobs)):
                    times[tool] += jobs[tool](block) / turns
        plain.append(times["plain"])
        for tool in tools:
            added[tool].append(times[tool] - times["plain"])
    return statistics.mean(plain), added


def scaled(values: list[float], scale: float) -> list[float]:
    return [scale * value for value in values]


def cpu(rounds: int) -> None:
    step, added = in_turns(RIVALS, "cpu", 200, 50, rounds)
    header(f"On a CPU step of {1e3 * step:.2f} ms", "gpuflow", "TraceML")
    row("Added to a step", *(interval(scaled(added[tool], 1e6), "µs") for tool in RIVALS))


def edges(rounds: int) -> None:
    results = {tool: [] for tool in ["plain", *RIVALS]}
    for _ in range(rounds):
        for tool in random.sample(list(results), len(results)):
            results[tool].append(measure(tool, "cpu", 2000))
    header("Added", "gpuflow", "TraceML")
    names = {"launch": "Before the script's first line", "start": "Before the first step ends"}
    for key, name in (names | {"opening": "To the first 400 steps", "exit": "At exit"}).items():
        gaps = ([ours[key] - plain[key] for ours, plain in zip(results[tool], results["plain"])] for tool in RIVALS)
        row(name, *(interval(gap, "s", 2) for gap in gaps))


def gpu(rounds: int) -> None:
    header("Simulated GPU", "Step", "Slowdown", "Probes' own time", "Disk for each step", "Verdict")
    for kind in ("compute-bound", "launch-bound", "data-bound"):
        step, added = in_turns(["gpuflow"], kind, 60, 16, rounds)
        whole = measure("gpuflow", kind, 4000)
        slowdown = interval(scaled(added["gpuflow"], 100 / step), "%")
        row(kind, f"{1e3 * step:.1f} ms", slowdown, f"{whole['own']:.2%}", f"{whole['disk']:.0f} B", whole["verdict"])


def worker(rounds: int) -> None:
    added = in_turns(["gpuflow"], "worker", 300, 20, rounds)[1]
    print("\nAdded to a sample in a worker:", interval(scaled(added["gpuflow"], 1e6), "µs", 2))


def million(_: int) -> None:
    result = measure("gpuflow", "cpu", 1_000_000)
    print(
        f"\nOver a million steps: the job grew by {result['growth'] / MIB:.1f} MiB, "
        f"and wrote {result['disk']:.0f} B a step"
    )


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
    parts = {part.__name__: part for part in (cpu, edges, gpu, worker, memory, million, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("parts", nargs="*", metavar="PART")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in options.parts or parts:
        parts[name](options.rounds)
