"""The card that divides the whole run into its stages. No range changes it."""

from __future__ import annotations

from gpuflow import units
from gpuflow.report.full import stage_blocks
from gpuflow.results import Report

from .markup import Element, from_blocks, shares_bar, tag
from .plotting import BLUE, GREEN, GREY, ORANGE, PINK, SKY, faded

COLOURS = {
    "training": GREEN,
    "evaluation": SKY,
    "inference": BLUE,
    "generation": ORANGE,
    "checkpoints": PINK,
    "start-up": GREY,
}


def stages_card(report: Report | None) -> Element | None:
    if not (report and report.stages):
        return None
    parts = (
        (f"{stage.name} {units.percent(stage.share)}", stage.share, COLOURS.get(stage.name, faded(GREY, 0.45)))
        for stage in report.stages
    )
    _, *blocks = stage_blocks(report)
    title = tag("h2", "", "Stages of the whole run")
    return tag("section", "card stack", title, *shares_bar(parts), from_blocks(blocks))
