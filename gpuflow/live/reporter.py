"""Runs beside a job. It prints the verdict once that has settled, and keeps the figures for trackers up to date."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import time
from pathlib import Path

import numpy as np

from gpuflow import units
from gpuflow.analysis.analyse import measure
from gpuflow.analysis.facts.status import run_info
from gpuflow.analysis.over_time.choosing import telling_processes
from gpuflow.lifeline import when_told
from gpuflow.live.reading import UNSETTLED, Reader
from gpuflow.record import schema
from gpuflow.record.excerpt import Excerpt
from gpuflow.record.reader import Run
from gpuflow.report.finding import first_finding
from gpuflow.report.view import ReportView
from gpuflow.results import Report, plain

SHORTEST_INTERVAL, USUAL_INTERVAL = 2.0, 30.0
SHARE_OF_A_CORE = 0.005  # that working out the figures may take
_NOT_OF_A_STRETCH = ("findings", "steps")


class Settling:
    """A verdict has settled when it is the same as it was when the job had half as many steps."""

    def __init__(self, folder: Path) -> None:
        self._reader, self._earlier = Reader(folder), "inconclusive"

    def line(self) -> str | None:
        for snapshot in list(self._reader.snapshots())[-1:]:
            earlier, self._earlier = self._earlier, snapshot.report.verdict
            if earlier == snapshot.report.verdict != "inconclusive":
                return settled_line(snapshot.report)
        return None


def settled_line(report: Report) -> str:
    more = " `gpuflow top` shows what to change." * bool(first_finding(report))
    return units.printable(f"{report.verdict.upper()} so far. {report.headline}{more}")


class Stretches:
    """Each set of figures is for the steps since the last, so that a chart shows when the job changed."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._since, self._steps = folder, 0.0, 0
        self._run: Run | None = None

    def figures(self, age: float) -> dict[str, object] | None:
        """`age` is the time since the first step. None where too few steps have ended since the last figures."""
        run = self._run = Run(self._folder, earlier=self._run)
        window = self._since, run_info(run).seconds - min(UNSETTLED, age / 2)
        if window[1] <= window[0]:
            return None
        analysis = measure(Excerpt(run, window, window, telling_processes(run, [])))
        report = plain(analysis.figures)
        if not report.step_ms or (analysis.doubt and analysis.doubt.kind == "short range"):
            return None
        self._since, self._steps = window[1], self._steps + report.steps
        flat = ReportView(report).to_flat_dict().items()
        unsure = "/breakdown/" if analysis.doubt else None
        values = {
            name: value
            for name, value in flat
            if math.isfinite(value) and not name.endswith(_NOT_OF_A_STRETCH) and not (unsure and unsure in name)
        }
        return {"values": values, "verdict": report.verdict, "step": self._steps, "time": run.started + window[1]}


def _publish(figures: dict[str, object], node_folder: str) -> None:
    path = os.path.join(node_folder, schema.FIGURES)
    Path(f"{path}.new").write_text(json.dumps(figures))
    os.replace(f"{path}.new", path)


def main(run: str, figures_in: str, first_look: str, age: str) -> None:
    when_told(lambda: os._exit(0))
    if sys.platform != "win32":
        os.nice(10)  # the job gets the cores first
    first_step = time.monotonic() - float(age)
    settling, stretches = Settling(Path(run)), Stretches(Path(run))
    verdict_due, figures_due = float(first_look), 0.0 if figures_in else math.inf
    while (due := min(verdict_due, figures_due)) < math.inf:
        time.sleep(max(0.0, first_step + due - time.monotonic()))
        now, used = time.monotonic() - first_step, time.process_time()
        # A record that cannot be read now may be readable later, and the job's summary will say what is wrong.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            if due == verdict_due:
                verdict_due = 2 * now
                if line := settling.line():
                    verdict_due = math.inf
                    sys.stdout.buffer.write(f"{line}\n".encode(errors="replace"))
                    sys.stdout.buffer.flush()
            else:
                figures_due = now + min(USUAL_INTERVAL, max(SHORTEST_INTERVAL, now / 2))
                if figures := stretches.figures(now):
                    _publish(figures, figures_in)
                if now > USUAL_INTERVAL:
                    figures_due = max(figures_due, now + (time.process_time() - used) / SHARE_OF_A_CORE)


if __name__ == "__main__":
    main(*sys.argv[1:])
