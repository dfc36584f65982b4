"""Measures the dashboard in Chromium, on synthetic runs that look live: first view, zoom, update, memory and CPU.

    python scripts/bench_dashboard.py [--keep FOLDER] [RANKSxSTEPS ...]

The default sizes need 3 GB of disk and several minutes, most of it spent waiting for a large run's next update.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import Browser, Page, sync_playwright

from gpuflow.record import schema

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from synthetic import write_run

ZOOMS, WATCH_SECONDS, PATIENCE_MS = 7, 30, 600_000
PLOT = "#timeline-figure"
# Notes each request for a tab or the header, and when the figure that answers it has been painted.
RECORDER = """
window.bench = {asked: [], drawn: [], released: 0};
const realFetch = window.fetch;
window.fetch = (url, ...rest) => {
  if (String(url).includes("_dash-update")) bench.asked.push(performance.now());
  return realFetch(url, ...rest);
};
addEventListener("mouseup", () => (bench.released = performance.now()), true);
const hook = setInterval(() => {
  if (!window.Plotly) return;
  clearInterval(hook);
  const react = Plotly.react;
  let last = null;
  Plotly.react = (plot, figure) => react(plot, figure).then((result) => {
    if (figure.data?.length && figure.data !== last) {
      last = figure.data;
      requestAnimationFrame(() => setTimeout(() => bench.drawn.push(performance.now())));
    }
    return result;
  });
}, 1);
"""
BYTES = """() => performance.getEntriesByType("resource").filter((entry) => entry.name.includes("_dash-update"))
    .reduce((sum, entry) => sum + entry.transferSize, 0)"""


def make_run(folder: Path, ranks: int, steps: int) -> Path:
    def data(rank: int, numbers: np.ndarray) -> np.ndarray:
        return np.random.default_rng(rank).exponential(0.004 if rank == ranks // 2 else 0.0005, len(numbers))

    return folder if folder.exists() else write_run(folder, ranks, steps, data=data, status=None)


@contextlib.contextmanager
def kept_alive(run: Path) -> Iterator[None]:
    """A run counts as live for as long as its files are written to."""
    stop, file = threading.Event(), next(run.glob(f"{schema.NODES}/*/{schema.EVENTS}"))

    def touch() -> None:
        while not stop.wait(1):
            file.touch()

    file.touch()
    threading.Thread(target=touch, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def redraw(page: Page, cause: Callable[[], object], began: str) -> tuple[float, int]:
    """Milliseconds from the moment named by `began` until the figure is painted, and the bytes that it took."""
    page.evaluate("bench.asked = []; bench.drawn = []; performance.clearResourceTimings()")
    cause()
    page.wait_for_function("() => bench.asked.length && bench.drawn.at(-1) > bench.asked[0]", polling=250)
    page.wait_for_timeout(400)
    return page.evaluate(f"bench.drawn.at(-1) - {began}"), page.evaluate(BYTES)


def drag(page: Page) -> None:
    box = page.locator(f"{PLOT} .nsewdrag").first.bounding_box()
    assert box
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 20, steps=3)
    page.mouse.up()


def measure(browser: Browser, run: Path) -> dict[str, float]:
    page = browser.new_page(viewport={"width": 1400, "height": 1100})
    page.set_default_timeout(PATIENCE_MS)
    page.add_init_script(RECORDER)
    started = time.perf_counter()
    command = [sys.executable, "-m", "gpuflow", "dashboard", str(run)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            page.goto(re.findall(r"http\S+", server.stderr.readline())[0], wait_until="commit")
            page.wait_for_function("() => window.bench?.drawn.length", polling=25)
            first_view = time.perf_counter() - started
            page.wait_for_selector("#verdict")
            verdict = time.perf_counter() - started
            page.wait_for_timeout(1000)
            process = psutil.Process(server.pid)
            cpu, began, updates = sum(process.cpu_times()[:2]), time.perf_counter(), []
            while time.perf_counter() - began < WATCH_SECONDS:
                updates.append(redraw(page, lambda: None, "bench.asked[0]"))
            share = (sum(process.cpu_times()[:2]) - cpu) / (time.perf_counter() - began)
            zooms = [redraw(page, lambda: drag(page), "bench.released") for _ in range(ZOOMS)]
            resident = process.memory_info().rss
        finally:
            page.close()
            server.terminate()
    return {
        "first view, s": round(first_view, 2),
        "verdict, s": round(verdict, 2),
        "zoom, median ms": round(statistics.median(ms for ms, _ in zooms)),
        "zoom, worst ms": round(max(ms for ms, _ in zooms)),
        "zoom, most kB": round(max(size for _, size in zooms) / 1e3),
        "update, median ms": round(statistics.median(ms for ms, _ in updates)),
        "update, most kB": round(max(size for _, size in updates) / 1e3),
        "updates seen": len(updates),
        "server CPU, %": round(100 * share, 2),
        "server RSS, MB": round(resident / 1e6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=["1x2000", "8x1000000", "1024x10000"], metavar="RANKSxSTEPS")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write the runs here, and reuse them next time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for size in arguments.sizes:
            ranks, steps = map(int, size.split("x"))
            run = make_run((arguments.keep or Path(scratch)) / size, ranks, steps)
            with kept_alive(run):
                print(json.dumps({"run": size, **measure(browser, run)}), flush=True)


if __name__ == "__main__":
    main()
