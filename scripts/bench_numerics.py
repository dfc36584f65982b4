"""`gpuflow tune --numerics` against an exhaustive search, and its claim against its pasted answer, on the simulator."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarking import GPUFLOW, ROOT, SIMULATOR, header, output_of, row

sys.path.insert(0, str(ROOT / "tests"))
from pasting import apply_edits

JOBS = ROOT / "tests" / "jobs"
NETWORKS, ROUNDS, STEPS = ("vit", "gpt", "resnet"), 3, 20


def step_ms(script: Path, name: str) -> float:
    return json.loads(output_of(*SIMULATOR, sys.executable, script, name, STEPS))["step_ms"]


def compare(name: str, seconds: float, folder: Path) -> None:
    script, started = shutil.copy(JOBS / "networks.py", folder), time.monotonic()
    tune = ("tune", "--yes", "--json", "--numerics", "--seconds", seconds)
    tuning = json.loads(output_of(*SIMULATOR, *GPUFLOW, *tune, script, name, cwd=folder))
    took = time.monotonic() - started
    apply_edits(tuning, [])
    pairs = [[step_ms(one, name) for one in (JOBS / "networks.py", script)] for _ in range(ROUNDS)]
    gap = float(output_of(*SIMULATOR, sys.executable, JOBS / "every_speedup.py", name, *tuning["settings"]))
    claimed = f"{tuning['speedup']:.2f}x ({tuning['speedup_range'][0]:.2f} to {tuning['speedup_range'][1]:.2f})"
    gain = statistics.median(before / after for before, after in pairs)
    row(name, f"{took:.0f} s", ", ".join(tuning["settings"]), claimed, f"{gain:.2f}x", f"{gap:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NETWORK", help=", ".join(NETWORKS))
    parser.add_argument("--seconds", type=float, default=10, help="of each trial")
    options = parser.parse_args()
    header("Network", "Search", "Chosen", "Claimed", "Pasted", "Slower than the best of 32")
    for network in options.names or NETWORKS:
        with tempfile.TemporaryDirectory() as scratch:
            compare(network, options.seconds, Path(scratch))
