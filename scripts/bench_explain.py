"""Time `explain` on generated logs, and print its peak memory. Usage: bench_explain.py [--megabytes N] [KIND...]"""

from __future__ import annotations

import argparse
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from gpuflow.explain import explain_stream

ERROR = (
    "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {step}.00 MiB. GPU 1 has a total capacity "
    "of 23.65 GiB of which 0 bytes is free. Including non-PyTorch memory, this process has 23.60 GiB memory in use. "
    "Of the allocated memory 22.90 GiB is allocated by PyTorch, and 120.00 MiB is reserved by PyTorch but "
    "unallocated.\n"
)
PROGRESS = "2025-03-01 10:15:42,118 INFO [rank0]: epoch 3 step {step} loss=0.4312 lr=3.0e-04 memory: 20114 MiB\n"
# Each kind is a line to repeat, and the file's encoding.
KINDS = {
    "training": (PROGRESS, "utf-8"),
    "utf-16": (PROGRESS, "utf-16-le"),
    "no-newlines": (PROGRESS.replace("\n", "\r"), "utf-8"),
    "all-errors": (ERROR, "utf-8"),
    "near-misses": (
        "\x1b[32m[rank0]:\x1b[0m step {step} loss=0.4312 allocated 20114 MiB, reserved 21002 MiB\n",
        "utf-8",
    ),
}


def write_log(path: Path, kind: str, megabytes: int) -> None:
    line, encoding = KINDS[kind]
    chunk = "".join(line.format(step=step) for step in range(1, 2001)).encode(encoding)
    with path.open("wb") as log:
        while log.tell() < megabytes << 20:
            log.write(chunk)
        log.write(ERROR.format(step=512).encode(encoding))


def measure(path: Path) -> str:
    start = time.perf_counter()
    with path.open("rb") as log:
        explanation = explain_stream(log)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))
    return f"{seconds:6.1f} s {peak:5.0f} MiB peak RSS  {explanation.cause} at line {explanation.line:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"{', '.join(KINDS)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"unknown kind: {', '.join(sorted(unknown))}")
    for kind in arguments.kinds or KINDS:
        # A process for each log, so that each peak is its own.
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as process:
            path = Path(folder, "train.log")
            write_log(path, kind, arguments.megabytes)
            print(f"{kind:<12}{arguments.megabytes} MiB {process.submit(measure, path).result()}", flush=True)


if __name__ == "__main__":
    main()
