"""Attaches to each labelled workload on the simulator, and compares the verdict with that of `gpuflow run`.

python scripts/bench_attach.py [--seconds N] [--keep FOLDER] [--files cases.py ...] [NAME...]

Each workload repeats without probes until the attaching ends. The verdict of `run` is that of its stored recording.
With --keep, a run that is already in the folder is only read again.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarking import ROOT, WORKLOADS, header, row

sys.path.insert(0, str(ROOT / "tests"))
sys.path.insert(0, str(WORKLOADS))
import recordings
from score import listed, should_fail

from gpuflow.advice.advise import advise


def compare(name: str, folder: Path, seconds: float) -> str:
    label = recordings.labels()[name][1]
    if not (folder / "run").exists():
        folder.mkdir(parents=True, exist_ok=True)
        recordings.attach_to_workload(name, folder, seconds)
    with tempfile.TemporaryDirectory() as stored:
        recordings.unpack(name, Path(stored))
        probed = advise(Path(stored) / "run").report
    attached = advise(folder / "run").report
    is_the_same = attached.verdict in (probed.verdict, *listed(label["verdict"]))
    outcome = "same" if is_the_same else "inconclusive" if attached.verdict == "inconclusive" else "wrong"
    firsts = [
        f"{one.cause} {one.stack[0].function if one.stack else ''} {one.settings or ''}"
        for report in (probed, attached)
        for one in report.findings[:1]
    ]
    row(name, probed.verdict, attached.verdict, outcome, " / ".join(firsts))
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--files", nargs="+", default=["cases.py"])
    args = parser.parse_args()
    names = args.names or [
        name
        for name, (file, label) in recordings.labels().items()
        if file in args.files and "verdict" in label and not should_fail(label)
    ]
    header("workload", "run", "attach", "outcome", "first findings")
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = Counter(compare(name, (args.keep or Path(scratch)) / name, args.seconds) for name in names)
    print(f"Of {len(names)}:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))


if __name__ == "__main__":
    main()
