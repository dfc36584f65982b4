"""Runs a library's own tests with and without gpuflow, and lists each test whose outcome differs.

    differential.py [--gpus N] -- PYTEST-ARGUMENTS...

Start it in the folder from which those tests run. It exits with 1 if any outcome differs.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from benchmarking import GPUFLOW, SIMULATOR

Outcomes = dict[str, tuple[str, str]]  # by test: what became of it, and why
NOT_RUN = ("not run", "")


def outcomes(prefix: list[str], arguments: list[str], file: Path) -> Outcomes:
    command = [*prefix, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={file}"]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, errors="replace")
    found = {}
    for case in ElementTree.parse(file).iter("testcase") if file.exists() else ():
        end = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        outcome = ("passed", "") if end is None else (end.tag, end.get("message", "").partition("\n")[0][:200])
        found[f"{case.get('classname')}::{case.get('name')}"] = outcome
    if not found:
        print(f"No test ran under {' '.join(prefix) or 'plain Python'}:\n{(result.stdout + result.stderr)[-2000:]}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=0, help="run on this many simulated GPUs")
    parser.add_argument("arguments", nargs="+")
    options = parser.parse_args()
    simulator = [*SIMULATOR[:-1], "--gpus", str(options.gpus), "--"] if options.gpus else []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        profiler = [*simulator, *GPUFLOW, "run", "--no-dashboard", "-o", f"{folder}/run", "--"]
        files = [Path(folder, name) for name in ("plain.xml", "profiled.xml")]
        plain, profiled = pool.map(outcomes, [simulator, profiler], [options.arguments] * 2, files)
        # Tests that pass because the probes had given up would prove nothing.
        records = Path(folder, "run").rglob("events.jsonl")
        notices = {line for file in records for line in file.read_text().splitlines() if "turned itself off" in line}
    pairs = {name: (plain.get(name, NOT_RUN), profiled.get(name, NOT_RUN)) for name in sorted({*plain, *profiled})}
    differing = {name: pair for name, pair in pairs.items() if pair[0][0] != pair[1][0]}
    for name, (alone, watched) in differing.items():
        print(f"{name}: {alone[0]} alone, {watched[0]} under gpuflow. {watched[1] or alone[1]}")
    for notice in sorted(notices)[:10]:
        print(notice)
    counts = ", ".join(f"{count} {kind}" for kind, count in Counter(kind for kind, _ in plain.values()).most_common())
    print(f"{len(differing)} of {len(pairs)} outcomes differ. Without gpuflow: {counts}.")
    return int(bool(differing) or not plain)


if __name__ == "__main__":
    sys.exit(main())
