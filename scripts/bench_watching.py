"""What watching a job costs: the processor time of `top`, and how much `attach` and `--log-to` slow the job.

python scripts/bench_watching.py [--pairs N]

The job runs on the simulator. Its loop keeps one core busy, so any time that is taken from it shows in its steps.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pexpect
import psutil
from benchmarking import ENV, GPUFLOW, ROOT, SIMULATOR, header, interval, output_of, row

sys.path.insert(0, str(ROOT / "tests"))
from growing import Growing
from synthetic import write_run

SETTLING, WATCHING, TURN = 15, 60, 5
JOB = """
import itertools, sys, time, torch
from harness import Model, on_gpu, update
from torch.utils.tensorboard import SummaryWriter

model, optimizer = on_gpu(Model(2))
writer, x = SummaryWriter("board"), torch.zeros(8, 8).cuda()
update(model, optimizer, x)
began = time.perf_counter()
for step in itertools.count(1):
    for _ in range(20):
        sum(range(100_000))
        update(model, optimizer, x)
    writer.add_scalar("loss", 1.0, step)
    print(step / (time.perf_counter() - began), time.monotonic(), flush=True)
    if time.perf_counter() > began + float(sys.argv[1]):
        break
"""


def share_of_a_core(run: Path) -> float:
    top = pexpect.spawn(GPUFLOW[0], ["top", str(run)], env={**ENV, "TERM": "xterm-256color"}, dimensions=(24, 80))
    readings = []
    for seconds in (SETTLING, WATCHING):
        top.expect(pexpect.TIMEOUT, timeout=seconds)
        readings.append(sum(psutil.Process(top.pid).cpu_times()[:2]))
    top.close()
    return 100 * (readings[1] - readings[0]) / WATCHING


def cost_of_top(folder: Path) -> None:
    header("top, on", "share of a core")
    command = [*SIMULATOR, *GPUFLOW, "run", "-o", "live", "job.py", str(SETTLING + WATCHING + 5)]
    with subprocess.Popen(command, cwd=folder, env=ENV, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        job.stdout.readline()
        row("a live job", f"{share_of_a_core(folder / 'live'):.1f}%")
        job.communicate()
    growing = Growing(write_run(folder / "large", 8, 200_000, data=0.02, status=None), 300)
    with growing.in_real_time():
        row("a synthetic run of 8 ranks and 200,000 steps", f"{share_of_a_core(growing.folder):.1f}%")


def cost_of_attach(folder: Path, pairs: int) -> list[float]:
    """One job is attached to and left alone in turn."""
    turns = "".join(
        f"date +%s.%N >> turns; sleep {TURN}; date +%s.%N >> turns; "
        f"{GPUFLOW[0]} attach --no-dashboard --seconds {TURN} $! 2>/dev/null; "
        for _ in range(pairs)
    )
    start = f"{sys.executable} job.py 1e9 > steps & until [ -s steps ]; do sleep 0.2; done; "
    output_of(*SIMULATOR, "bash", "-c", f"{start}{turns}date +%s.%N >> turns; kill $!", cwd=folder)
    edges = [float(word) - (time.time() - time.monotonic()) for word in (folder / "turns").read_text().split()]
    moments = [float(line.split()[1]) for line in (folder / "steps").read_text().splitlines()]
    steps = [[moment for moment in moments if start < moment < end] for start, end in itertools.pairwise(edges)]
    seconds = [(one[-1] - one[0]) / (len(one) - 1) for one in steps]
    return [100 * (attached / alone - 1) for alone, attached in zip(seconds[::2], seconds[1::2])]


def cost_of_logging(folder: Path, pairs: int) -> list[float]:
    def rate(*options: str) -> float:
        printed = output_of(*SIMULATOR, *GPUFLOW, "run", "--no-dashboard", *options, "job.py", 12, cwd=folder)
        return float(printed.splitlines()[-1].split()[0])

    return [100 * (rate() / rate("--log-to", "tensorboard") - 1) for _ in range(pairs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    pairs = parser.parse_args().pairs
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job.py").write_text(JOB)
        cost_of_top(folder)
        header("beside the job", "its steps are slower by")
        row("attach, against nothing", interval(cost_of_attach(folder, 2 * pairs), "%"))
        row("run --log-to tensorboard, against run", interval(cost_of_logging(folder, pairs), "%"))


if __name__ == "__main__":
    main()
