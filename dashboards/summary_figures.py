"""The figures that have no time axis: ranks by step, predicted throughput, two runs, and the trials of tune."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gpuflow import units
from gpuflow.analysis.compare import Comparison
from gpuflow.analysis.over_time.timeline import Timeline
from gpuflow.analysis.tuning import Tuning, added_by, step_name
from gpuflow.analysis.whatif import WhatIf
from gpuflow.record.reader import Window
from gpuflow.results import Report

from . import plotting
from .plotting import (
    BLUE,
    CLASS_COLOURS,
    GREEN,
    GREY,
    ORANGE,
    PLAIN_NUMBERS,
    RED,
    Figure,
    axis,
    faded,
    label,
    line,
    numbers,
)


def stall_figure(timeline: Timeline, window: Window) -> Figure | None:
    stalls = timeline.stall_map(window)
    if stalls is None:
        return None
    count = len(timeline.bands)
    trace = {
        "type": "heatmap",
        "x": np.round(stalls.steps - 0.5, 6),
        "y": [band.label for band in timeline.bands],
        "z": numbers(1e3 * stalls.stall),
        "zmin": 0,
        "zmax": max(1e3 * float(np.nan_to_num(stalls.stall).max()), 0.01),
        "colorscale": [[0, "rgba(133,144,162,0.12)"], [0.5, ORANGE], [1, RED]],
        "colorbar": {"ticksuffix": " ms", "thickness": 10, "outlinewidth": 0, "nticks": 4, "ypad": 0} | PLAIN_NUMBERS,
        "ygap": 2,
        "hoverongaps": False,
        "hovertemplate": "%{y}, step %{x:,.0f}: %{z:,.2f} ms<extra></extra>",
    }
    return plotting.figure(
        [trace],
        56 + max(90, min(40 * count, 448)),
        xaxis=axis("Step", showgrid=False),
        yaxis=axis(type="category", autorange="reversed", showgrid=False),
        margin={"l": 76, "r": 12, "t": 10, "b": 46},
    )


def what_if_figure(report: Report, varies: str, answers: Mapping[float, WhatIf], recorded: float) -> Figure:
    rate = report.samples_per_second or 1e3 / (report.step_ms or np.inf)
    unit = "samples" if report.samples_per_second else "steps"
    values = list(answers)
    speedups = np.array([answer.predicted_speedup for answer in answers.values()], float)
    low, high = np.array([answer.speedup_range for answer in answers.values()], float).T
    hover = f"%{{x}}: %{{y:,.1f}} {unit} a second"
    band = {"fill": "toself", "fillcolor": faded(BLUE, 0.16), "hoverinfo": "skip", "hovertemplate": None}
    labels = {
        "mode": "lines+markers+text",
        "text": [units.ratio(gain, 1) for gain in speedups],
        "textposition": "top center",
        "cliponaxis": False,
    }
    marker = {"mode": "markers", "marker": {"size": 13, "symbol": "diamond", "color": ORANGE}}
    traces = [
        line("likely range", values + values[::-1], rate * np.r_[high, low[::-1]], BLUE, "", width=0) | band,
        line("predicted", values, rate * speedups, BLUE, hover, width=2.5) | labels,
        line("this run", [recorded], [rate], ORANGE, hover) | marker,
    ]
    return plotting.figure(
        traces,
        360,
        xaxis=axis(varies, type="category", categoryorder="array", categoryarray=values),
        yaxis=axis(f"{unit.capitalize()} a second", range=[0, 1.12 * rate * max(1.0, float(high.max()))]),
    )


def comparison_figure(comparison: Comparison) -> Figure:
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": change.name,
            "y": ["A: the other run", "B: this run"],
            "x": [change.before_ms, change.after_ms],
            "marker": {"color": colour},
            "hovertemplate": "%{x:,.2f} ms",
        }
        for change, colour in zip(comparison.classes, CLASS_COLOURS)
    ]
    return plotting.figure(
        traces, 190, barmode="stack", xaxis=axis("Mean step", ticksuffix=" ms"), yaxis=axis(autorange="reversed")
    )


def trials_figure(tuning: Tuning) -> Figure:
    trials, traces = tuning.trials, []
    added = [added_by(trial, trials[:row]) for row, trial in enumerate(trials)]
    names = [label(step_name(trial, trials[:row])).replace(", ", ",<br>") for row, trial in enumerate(trials)]
    for title, colour, chosen in (("tried", GREY, False), ("chosen", GREEN, True)):
        rows = [row for row, trial in enumerate(trials) if (trial.settings == tuning.settings) == chosen]
        gains = np.array([trials[row].measured_speedup for row in rows])
        ranges = np.array([trials[row].speedup_range or (np.nan, np.nan) for row in rows]).reshape(-1, 2)
        bars = {"array": ranges[:, 1] - gains, "arrayminus": gains - ranges[:, 0], "color": colour, "thickness": 2}
        points = {"mode": "markers", "marker": {"size": 11, "color": colour}, "error_x": bars}
        traces.append(line(title, gains, rows, colour, "%{x:.2f}x<extra></extra>") | points)
    tallest = max(map(len, added), default=1)
    return plotting.figure(
        traces,
        90 + len(trials) * (14 + 16 * max(1, tallest)),
        xaxis=axis("Speed-up", ticksuffix="x", rangemode="tozero"),
        yaxis=axis(tickvals=list(range(len(trials))), ticktext=names, range=[len(trials) - 0.5, -0.5]),
        shapes=[plotting.rule("x", 1, "")],
    )
