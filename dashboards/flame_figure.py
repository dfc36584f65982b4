"""A flame graph: the user's frames, and beneath each the library call that it makes."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping

from gpuflow import units
from gpuflow.analysis.facts import lines
from gpuflow.results import CLASSES

from . import plotting
from .plotting import CLASS_COLOURS, GREY, SKY, Figure, label

SMALLEST_SHARE, MOST_BOXES = 0.002, 500
ROW_HEIGHT = 40

Box = tuple[str, str]  # its name, and its line of source
Trail = tuple[Box, ...]


def flame_figure(title: str, by_class: Mapping[str, lines.Weights]) -> Figure | None:
    totals: dict[Trail, float] = defaultdict(float)
    for kind, weights in by_class.items():
        for stack, seconds in weights.items():
            trail = ((title, ""), (kind, ""), *_boxes(stack))
            for depth in range(1, len(trail) + 1):
                totals[trail[:depth]] += seconds
    whole = totals[((title, ""),)]
    if not whole > 0:
        return None
    # A parent is never smaller than its child, and wins a tie, so no box is left without one.
    trails = sorted(totals, key=lambda trail: (-totals[trail], len(trail)))[:MOST_BOXES]
    trails = [trail for trail in trails if totals[trail] >= SMALLEST_SHARE * whole]
    own = {trail: totals[trail] for trail in trails}
    for trail in trails[1:]:
        own[trail[:-1]] -= totals[trail]
    amounts = [f"{units.duration(totals[trail])}, {units.percent(totals[trail] / whole)}" for trail in trails]
    trace = {
        "type": "icicle",
        "ids": [str(hash(trail)) for trail in trails],  # the same in each update, so that an opened box stays open
        "parents": [str(hash(trail[:-1])) if len(trail) > 1 else "" for trail in trails],
        "values": [max(0.0, own[trail]) for trail in trails],
        "labels": [label(trail[-1][0]) for trail in trails],
        "text": amounts,
        "hovertext": [
            "<br>".join(filter(None, (*map(label, trail[-1]), amount))) for trail, amount in zip(trails, amounts)
        ],
        "hoverinfo": "text",
        "texttemplate": "<b>%{label}</b>  %{text}",
        "textposition": "middle left",
        "textfont": {"color": "#10151D", "size": 12},
        "tiling": {"orientation": "v", "pad": 1},
        "marker": {"colors": [_colour(trail) for trail in trails], "line": {"width": 0}},
        "leaf": {"opacity": 1},
        "pathbar": {"visible": False},
        "uirevision": "kept",
    }
    height, legible = ROW_HEIGHT * max(map(len, trails)), {"minsize": 11, "mode": "hide"}
    return plotting.figure([trace], height, margin=dict.fromkeys("lrtb", 0), uniformtext=legible)


def _boxes(stack: lines.Stack) -> list[Box]:
    own = [
        (f"{frame.function} ({os.path.basename(frame.file)}:{frame.line})", frame.source)
        for frame in reversed(lines.user_frames(stack))
    ]
    return own + [(call, "") for call in (lines.library_call(stack) or "").split(" > ") if call]


def _colour(trail: Trail) -> str:
    """By class, and paler for a library's frames, which have no source line."""
    colour = dict(zip(CLASSES, CLASS_COLOURS)).get(trail[1][0], SKY) if len(trail) > 1 else GREY
    return plotting.paler(colour, 0.0 if len(trail) == 2 else 0.22 if trail[-1][1] else 0.55)
