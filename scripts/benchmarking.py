"""What the benchmarks share: running the workloads, and intervals."""

import compileall
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = ROOT / "tests" / "workloads"
GPUFLOW = [str(Path(sys.executable).with_name("gpuflow"))]
SIMULATOR = [sys.executable, str(ROOT / "tests" / "simgpu" / "simgpu"), "--"]
ENV = {**os.environ, "PYTHONPATH": str(WORKLOADS)}
# Student's t at 95%, by degrees of freedom.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05}

# As pip does on installing, so that no timing includes compiling gpuflow's source.
for _package in ("gpuflow", "dashboards"):
    compileall.compile_dir(ROOT / _package, quiet=1)


def output_of(*command: object, cwd: str | Path | None = None, env: dict[str, str] | None = None) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, cwd=cwd, env={**ENV, **(env or {})}, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def loader_workload(name: str, settings: dict[str, int | bool]) -> list[str]:
    return [sys.executable, str(WORKLOADS / "loader_cases.py"), name, "--loader", json.dumps(settings)]


def seconds_of(name: str, settings: dict[str, int | bool]) -> float:
    """From the first step to the last, without gpuflow."""
    return json.loads(output_of(*SIMULATOR, *loader_workload(name, settings)))["seconds"]


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / len(values) ** 0.5


def interval(values: list[float], unit: str, digits: int = 1) -> str:
    """The mean, and half the width of its 95% interval."""
    if len(values) < 2:
        return f"{values[0]:.{digits}f} {unit}"
    t = _T[max(freedom for freedom in _T if freedom < len(values))]
    return f"{statistics.mean(values):.{digits}f} ± {t * standard_error(values):.{digits}f} {unit}"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
