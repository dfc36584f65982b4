"""Times `gpuflow report` on large synthetic runs, with its peak memory. About 2 minutes, and 3 GB of disk."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarking import GPUFLOW, ROOT, header, interval, row

SIZES = ((8, 250_000), (8, 1_000_000), (256, 10_000), (1024, 10_000))
ROUNDS = 3
WRITE = (
    "import sys, pathlib, synthetic; synthetic.write_run(pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]),"
    " data=lambda rank, step: 0.002 + 0.03 * (rank == 5) * (step % 4 == 0))"
)


def report(folder: str) -> tuple[float, float]:
    started = time.perf_counter()
    with subprocess.Popen([*GPUFLOW, "report", folder, "--json"], stdout=subprocess.PIPE) as process:
        result, (_, _, usage) = json.load(process.stdout), os.wait4(process.pid, 0)
    if (result["verdict"], result["straggler_rank"]) != ("data-bound", 5):
        sys.exit(f"wrong answer: {result['verdict']}, rank {result['straggler_rank']}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    header("Ranks", "Steps", "Report", "Peak memory", "On disk")
    for ranks, steps in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            # In another process, because a child's peak memory starts from its parent's.
            subprocess.run(
                [sys.executable, "-c", WRITE, folder, str(ranks), str(steps)], cwd=ROOT / "tests", check=True
            )
            seconds, memory = zip(*(report(folder) for _ in range(ROUNDS)))
            size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
            row(ranks, f"{steps:,}", interval(list(seconds), "s"), f"{max(memory):.0f} MiB", f"{size / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
