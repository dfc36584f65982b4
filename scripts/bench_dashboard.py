"""Measures the dashboard in Chromium, on synthetic runs that grow in real time.

    python scripts/bench_dashboard.py [--keep FOLDER] [RANKSxSTEPS ...]
    python scripts/bench_dashboard.py --watching [ROUNDS]

The first form gives the first view, zooms, updates and the server's size. The default sizes need 4 GB of disk.
The second gives how much an open page slows a real job that keeps every core busy.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from playwright.sync_api import Browser, Page, sync_playwright

from gpuflow.record import schema
from gpuflow.record.reader import dtype_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from growing import Growing
from synthetic import write_run

DESCENTS, ZOOMS, WATCH_SECONDS, PATIENCE_MS = 5, 7, 30, 600_000
HELD_STEPS, HELD_SECONDS = 12_000, 180  # beyond the size asked for. They arrive while the page is open.
PLOT = "#timeline-figure"
# Notes when each figure has been painted.
RECORDER = """
window.bench = {drawn: [], released: 0, zoomed: 0};
addEventListener("pointerup", (event) => Object.assign(bench, {released: event.timeStamp, zoomed: 0}), true);
const hook = setInterval(() => {
  if (!window.Plotly) return;
  clearInterval(hook);
  const react = Plotly.react;
  Plotly.react = (...given) => react(...given).then((result) => {
    const selected = new URLSearchParams(location.hash.slice(1)).get("from");
    const isSelected = selected !== null && Number(selected) === given[2].xaxis?.range[0];
    requestAnimationFrame(() => setTimeout(() => {
      bench.drawn.push(performance.now());
      if (isSelected) bench.zoomed ||= performance.now();
    }));
    return result;
  });
}, 1);
"""
WATCHED_JOB = """
import time, torch
class Samples:
    def __len__(self): return 10**7
    def __getitem__(self, index): return torch.full((64,), float(sum(range(20_000))))
torch.set_num_threads(1)
model = torch.nn.Linear(64, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for x in torch.utils.data.DataLoader(Samples(), 32, num_workers=%d):
    model(x).sum().backward()
    optimizer.step()
"""
TURN_SECONDS = 30  # several updates, since each turn of watching begins with one


class Turn(NamedTuple):
    step: float  # seconds
    cores: float  # that the job used. Unlike a step's time, this does not follow the speed of a shared machine.
    updates: int


def make_run(folder: Path, ranks: int, steps: int) -> Path:
    def data(rank: int, numbers: np.ndarray) -> np.ndarray:
        return np.random.default_rng(rank).exponential(0.004 if rank == ranks // 2 else 0.0005, len(numbers))

    return folder if folder.exists() else write_run(folder, ranks, steps + HELD_STEPS, data=data, status=None)


def zoom(page: Page) -> tuple[float, float]:
    """Milliseconds from letting go of the mouse until the range is painted, and until it has its verdict."""
    box = page.locator(f"{PLOT} .nsewdrag").first.bounding_box()
    assert box
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 20, steps=3)
    page.wait_for_timeout(200)
    page.evaluate("bench.scope = document.querySelector('.scope')?.textContent")
    page.mouse.up()
    judged = "document.querySelector('.scope')?.textContent !== bench.scope && performance.now() - bench.released"
    verdict = page.wait_for_function(f"() => {judged}", polling=50).json_value()
    painted = page.wait_for_function("() => bench.zoomed && bench.zoomed - bench.released", polling=50).json_value()
    page.wait_for_timeout(random.uniform(400, 1000))  # or zooms could fall into step with the live updates
    return painted, verdict


def descend(page: Page) -> list[tuple[float, float]]:
    """From the whole run down to single steps, and back."""
    zooms = [zoom(page) for _ in range(ZOOMS)]
    page.click("#whole-run")
    page.wait_for_timeout(1000)
    return zooms


def measure(browser: Browser, run: Path) -> dict[str, float]:
    page = browser.new_page(viewport={"width": 1400, "height": 1100})
    page.set_default_timeout(PATIENCE_MS)
    page.add_init_script(RECORDER)
    started = time.time()
    command = [sys.executable, "-m", "gpuflow", "dashboard", str(run)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            page.goto(re.findall(r"http\S+", server.stderr.readline())[0], wait_until="commit")
            page.wait_for_function("() => window.bench?.drawn.length", polling=50)
            paint = "performance.getEntriesByName('first-contentful-paint')[0].startTime"
            moments = page.evaluate(f"[{paint}, bench.drawn[0]].map((ms) => (performance.timeOrigin + ms) / 1e3)")
            first_view, charts = (moment - started for moment in moments)
            page.wait_for_selector("#header .verdict:not(:has(.scope))")
            verdict = time.time() - started
            page.wait_for_timeout(1000)
            process = psutil.Process(server.pid)
            cpu, began = sum(process.cpu_times()[:2]), time.perf_counter()
            page.evaluate("bench.drawn = []")
            page.wait_for_timeout(1000 * WATCH_SECONDS)
            updates = np.diff(page.evaluate("bench.drawn")) / 1e3
            share = (sum(process.cpu_times()[:2]) - cpu) / (time.perf_counter() - began)
            zooms = [one for _ in range(DESCENTS) for one in descend(page)]
            resident = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0])
        finally:
            page.close()
            server.terminate()
    return {
        "first view, s": round(first_view, 2),
        "charts, s": round(charts, 2),
        "verdict of the whole run, s": round(verdict, 2),
        "zoom, median ms": round(statistics.median(ms for ms, _ in zooms)),
        "zoom, 9 in 10 within ms": round(float(np.quantile([ms for ms, _ in zooms], 0.9))),
        "zoom, worst ms": round(max(ms for ms, _ in zooms)),
        "verdict of a range, median ms": round(statistics.median(ms for _, ms in zooms)),
        "between updates, median s": round(float(np.median(updates)), 2),
        "between updates, longest s": round(float(updates.max()), 2),
        "server CPU, %": round(100 * share, 2),
        "server's peak RSS, MB": round(resident / 1e6),
    }


def cost_of_watching(browser: Browser, scratch: Path, rounds: int) -> dict[str, str]:
    """The browser is on another machine in real use. So it only records what a page asks, which is then repeated."""
    cores = len(os.sched_getaffinity(0))
    (scratch / "train.py").write_text(WATCHED_JOB % (2 * cores))  # so that no core is ever idle
    command = [sys.executable, "-m", "gpuflow", "run", "-o", "run", "train.py"]
    with subprocess.Popen(command, cwd=scratch, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert job.stderr
            address, _, token = re.findall(r"http\S+", job.stderr.readline())[0].partition("?token=")
            page, asked = browser.new_page(), {}
            page.on(
                "request",
                lambda one: (
                    asked.update({one.post_data_json["output"]: one.post_data_buffer}) if one.post_data else None
                ),
            )
            page.goto(f"{address}?token={token}")
            page.wait_for_selector("#verdict:text('bound')", timeout=PATIENCE_MS)
            browser.close()
            trainer = next(one for one in psutil.Process(job.pid).children() if "train.py" in one.cmdline())
            trainers, version = [trainer, *trainer.children()], 0
            steps = next((scratch / "run").glob(f"{schema.PROCESSES}/*/{schema.STEPS.file}"))
            time.sleep(TURN_SECONDS)

            def fetch(path: str, body: bytes | None = None) -> bytes:
                headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
                with urllib.request.urlopen(urllib.request.Request(address + path, body, headers)) as response:
                    return response.read()

            def turn(watched: bool) -> Turn:
                nonlocal version
                first, began = steps.stat().st_size // schema.STEPS.width, time.monotonic()
                before, updates = cpu_seconds(trainers), 0
                while watched and time.monotonic() < began + TURN_SECONDS:
                    known, version = version, json.loads(fetch(f"state?visible=1&after={version}"))["version"]
                    updates += known != version
                    for body in asked.values() if known != version else ():
                        fetch("_dash-update-component", body)
                time.sleep(0 if watched else TURN_SECONDS)
                used, seconds = cpu_seconds(trainers) - before, time.monotonic() - began
                durations = np.fromfile(steps, dtype_of(schema.STEPS))["duration"][first:]
                return Turn(float(durations.mean()), used / seconds, updates)

            orders = (random.sample((True, False), 2) for _ in range(rounds))
            turns = [{watched: turn(watched) for watched in order} for order in orders]
        finally:
            job.terminate()
    return {
        "the job gets less CPU time by, %": interval([1 - one[True].cores / one[False].cores for one in turns]),
        "steps are slower by, %": interval([one[True].step / one[False].step - 1 for one in turns]),
        "updates in a turn": f"{np.mean([one[True].updates for one in turns]):.1f}",
    }


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def interval(shares: list[float]) -> str:
    percent = 100 * np.array(shares)
    return f"{percent.mean():.2f} ± {2 * percent.std(ddof=1) / len(percent) ** 0.5:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=["1x2000", "8x1000000", "1024x10000"], metavar="RANKSxSTEPS")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write the runs here, and reuse them next time")
    parser.add_argument("--watching", type=int, nargs="?", const=8, metavar="ROUNDS")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        if arguments.watching:
            print(json.dumps(cost_of_watching(browser, Path(scratch), arguments.watching)))
            return
        for size in arguments.sizes:
            ranks, steps = map(int, size.split("x"))
            run = make_run((arguments.keep or Path(scratch)) / size, ranks, steps)
            growing = Growing(run, HELD_SECONDS)
            os.sync()  # or the first view competes with the writing of gigabytes
            growing.set_clock()
            try:
                with growing.in_real_time(every=2):
                    print(json.dumps({"run": size, **measure(browser, run)}), flush=True)
            finally:
                growing.grow(HELD_SECONDS)  # so that a kept run is whole again


if __name__ == "__main__":
    main()
