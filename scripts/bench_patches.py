"""Runs `gpuflow tune` on projects of your choice, applies each patch with git, and times it without gpuflow.

Each folder holds a project and a `benchmark.json`:

    {"command": ["python", "train.py"], "options": ["--numerics"], "simulated": true, "env": {}, "steps": [20, 220],
     "by_hand": [{"patch": "best.patch", "words": ["--workers", "2"]}]}

`steps` are the two steps of the optimizer between which a run is timed. They should be whole epochs apart.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import time
from pathlib import Path

from benchmarking import GPUFLOW, ROOT, SIMULATOR, header, output_of, row


@contextlib.contextmanager
def applied(patch: str | None, folder: Path):
    if patch:
        subprocess.run(["git", "apply"], input=patch.encode(), cwd=folder, check=True)
    try:
        yield
    finally:
        if patch:
            subprocess.run(["git", "apply", "-R"], input=patch.encode(), cwd=folder, check=True)


def seconds_of(folder: Path, project: dict, patch: str | None, command: list[str]) -> float:
    env = {**os.environ, **project["env"], "TIMED_STEPS": "{} {}".format(*project["steps"])}
    path = os.pathsep.join(filter(None, [str(ROOT / "scripts" / "step_clock"), env.get("PYTHONPATH")]))
    words = [*SIMULATOR * project["simulated"], "env", f"PYTHONPATH={path}", "setsid", "-w", *command]
    with applied(patch, folder):
        result = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
    if not (found := re.search(r"^SECONDS (\S+)", result.stdout, re.M)):
        raise SystemExit(f"{command} did not reach its last step:\n{result.stderr[-2000:]}")
    return float(found[1])


def measure(folder: Path, rounds: int) -> None:
    project, started = json.loads((folder / "benchmark.json").read_text()), time.monotonic()
    tune = [*SIMULATOR * project["simulated"], *GPUFLOW, "tune", "--yes", "--json", *project["options"], "--"]
    tuning = json.loads(output_of(*tune, *project["command"], cwd=folder, env=project["env"]))
    took = time.monotonic() - started
    (folder / "tuning.json").write_text(json.dumps(tuning, indent=1))
    versions = [(None, project["command"]), (tuning["patch"], tuning["command"])]
    for hand in project["by_hand"]:
        patch = (folder / hand["patch"]).read_text() if "patch" in hand else None
        versions.append((patch, [*project["command"], *hand.get("words", [])]))
    times = [[seconds_of(folder, project, *version) for version in versions] for _ in range(rounds)]
    gain, *by_hand = (statistics.median(one[0] / one[at] for one in times) for at in range(1, len(versions)))
    low, high = tuning["speedup_range"] or (tuning["speedup"],) * 2
    row(
        folder.name, "simulator" if project["simulated"] else "CPU", f"{took:.0f} s",
        ", ".join(tuning["settings"]) or "none", f"{tuning['speedup']:.2f}x ({low:.2f} to {high:.2f})", f"{gain:.2f}x",
        f"{max(by_hand, default=1):.2f}x",
    )  # fmt: skip


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    header("Project", "On", "Search", "Changes", "Claimed", "Patched", "By hand")
    for one in options.folders:
        measure(one.resolve(), options.rounds)
