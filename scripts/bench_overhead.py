"""Measures what gpuflow costs with its default settings, interleaved with the plain run and with TraceML.

bench_overhead.py [--rounds N] [PART ...], where the parts are cpu, gpu, worker, memory, million and commands.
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
from pathlib import Path

import psutil
from benchmarking import ENV, GPUFLOW, ROOT, SIMULATOR, header, interval, output_of, row

JOB = str(ROOT / "scripts" / "overhead_job.py")
TRACEML = Path(tempfile.gettempdir()) / "gpuflow-bench-traceml"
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
        output_of(*command, cwd=folder, env={**env, "TIMINGS": f"{folder}/timings"})
        exited, result = time.time(), json.loads(Path(folder, "timings").read_text())
        result |= {"launch": result["started"] - launched, "exit": exited - result["ended"]}
        result["start"] = result.get("first_step", launched) - launched
        if tool == "gpuflow" and kind != "worker":
            report = json.loads(output_of(*GPUFLOW, "report", "run", "--json", cwd=folder))
            size = sum(file.stat().st_size for file in Path(folder, "run").rglob("*") if file.is_file())
            result |= {"own": report["overhead"], "verdict": report["verdict"], "disk": size / report["steps"]}
    return result


def interleaved(tools: list[str], kind: str, steps: int, rounds: int) -> dict[str, list[dict[str, float]]]:
    results: dict[str, list[dict[str, float]]] = {tool: [] for tool in tools}
    for _ in range(rounds):
        for tool in random.sample(tools, len(tools)):
            results[tool].append(measure(tool, kind, steps))
    return results


def added(results: dict[str, list[dict[str, float]]], tool: str, key: str, scale: float = 1.0) -> list[float]:
    return [scale * (profiled[key] - plain[key]) for profiled, plain in zip(results[tool], results["plain"])]


def mean(results: list[dict[str, float]], key: str) -> float:
    return statistics.mean(result[key] for result in results)


def cpu(rounds: int) -> None:
    results = interleaved(["plain", "gpuflow", "traceml"], "cpu", 12_000, rounds)
    header(f"On a CPU step of {1e3 * mean(results['plain'], 'step'):.2f} ms", "gpuflow", "TraceML")
    measures = [
        ("Added to a step", "step", 1e6, "µs", 1),
        ("Added before the script's first line", "launch", 1, "s", 2),
    ]
    measures += [
        ("Added before the first step", "start", 1, "s", 2),
        ("Added to the first 400 steps", "opening", 1, "s", 2),
    ]
    for name, key, scale, unit, digits in [*measures, ("Added at exit", "exit", 1, "s", 2)]:
        row(name, *(interval(added(results, tool, key, scale), unit, digits) for tool in ("gpuflow", "traceml")))
    row("Disk for each step", f"{mean(results['gpuflow'], 'disk'):.0f} B", "")


def gpu(rounds: int) -> None:
    header("Simulated GPU", "Step", "Slowdown", "Probes' own time", "Disk for each step", "Verdict")
    for kind in ("compute-bound", "launch-bound", "data-bound"):
        results = interleaved(["plain", "gpuflow"], kind, 1600, rounds)
        step, profiled = mean(results["plain"], "step"), results["gpuflow"]
        verdicts = ", ".join(sorted({str(result["verdict"]) for result in profiled}))
        slowdown = interval(added(results, "gpuflow", "step", 100 / step), "%")
        row(
            kind,
            f"{1e3 * step:.1f} ms",
            slowdown,
            f"{mean(profiled, 'own'):.2%}",
            f"{mean(profiled, 'disk'):.0f} B",
            verdicts,
        )


def worker(rounds: int) -> None:
    results = interleaved(["plain", "gpuflow"], "worker", 8000, rounds)
    print("\nAdded to a sample in a worker:", interval(added(results, "gpuflow", "step", 1e6), "µs", 2))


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
        environment = {**ENV, "TIMINGS": f"{folder}/timings"}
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
    parts = {part.__name__: part for part in (cpu, gpu, worker, memory, million, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("parts", nargs="*", metavar="PART")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in options.parts or parts:
        parts[name](options.rounds)
