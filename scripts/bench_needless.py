"""Follows the first advice on twelve jobs of real libraries, on the simulator, and times what it gains.

python scripts/bench_needless.py [--rounds N] [NAME...]

It needs the extra `libraries`. Each job's `fixed` version makes the change that gpuflow leads with.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORKLOADS = Path(__file__).resolve().parents[1] / "tests" / "workloads"
sys.path.append(str(WORKLOADS))

import score  # noqa: E402

from gpuflow.advice.advise import advise  # noqa: E402
from gpuflow.report.finding import first_finding  # noqa: E402
from gpuflow.results import Report  # noqa: E402

JOBS = WORKLOADS / "libraries.py"
TOLERANCE = 0.15


def report_of(name: str, label: score.Json, *extra: str) -> Report:
    with tempfile.TemporaryDirectory() as scratch:
        profiler = (score.GPUFLOW, "run", "--no-dashboard", "-o", f"{scratch}/run", "--")
        score.seconds(score.launch(JOBS, name, label, *extra, wrapper=profiler))
        return advise(Path(scratch, "run")).report


def judge(name: str, label: score.Json, rounds: int) -> bool:
    waste, lead = label.get("cause") or label["efficiency"][0], first_finding(report_of(name, label))
    if not (lead and lead.cause == waste and lead.predicted_speedup):
        print(f"MISS {name}: leads with {lead and lead.cause}, and predicts {lead and lead.predicted_speedup}")
        return False
    pairs = (
        [score.seconds(score.launch(JOBS, name, label, *extra)) for extra in ((), ("--fixed",))] for _ in range(rounds)
    )
    gain, fixed = statistics.median(before / after for before, after in pairs), report_of(name, label, "--fixed")
    # One exchange for each update is still a wait, but no longer a needless one.
    again = [one for one in (*fixed.findings, *fixed.efficiency.findings) if one.cause == waste]
    is_silent = not any(waste != "gradient-sync" or "exchange-once" in one.remedies for one in again)
    passes = is_silent and abs(gain / lead.predicted_speedup - 1) <= TOLERANCE
    figures = f"predicted {lead.predicted_speedup:.2f}x, measured {gain:.2f}x"
    print(f"{'ok  ' if passes else 'MISS'} {name}: {waste}, {figures}{'' if is_silent else ', and again when fixed'}")
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    labels = json.loads(subprocess.check_output([sys.executable, JOBS], env=score.ENV))
    results = [judge(name, labels[name], arguments.rounds) for name in arguments.names or labels]
    print(f"{sum(results)} of {len(results)}")


if __name__ == "__main__":
    main()
