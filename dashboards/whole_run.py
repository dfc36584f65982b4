"""The cards that divide the whole run: by stage, by GPU and by cost. No range changes them."""

from __future__ import annotations

from msgspec.structs import asdict

from gpuflow import units
from gpuflow.report import phrases
from gpuflow.report.full import MAX_ROWS, stage_blocks
from gpuflow.results import Cost, Report

from .markup import Element, facts, from_blocks, note, shares_bar, tag
from .plotting import BLUE, GREEN, GREY, ORANGE, PINK, SKY, faded

COLOURS = {
    "training": GREEN,
    "evaluation": SKY,
    "inference": BLUE,
    "generation": ORANGE,
    "checkpoints": PINK,
    "start-up": GREY,
}


# This gives the label and the colour for each field of `CardTime`.
_USES = {
    "computing": ("computes", GREEN),
    "stalled": ("stalls", ORANGE),
    "waiting_for_others": ("waits for others", BLUE),
    "start_up": ("start-up", GREY),
    "after_the_last_step": ("after the last step", faded(GREY, 0.45)),
    "unused": ("unused", PINK),
}


def whole_run_cards(report: Report | None) -> list[Element]:
    if report is None:
        return []
    return [*filter(None, [_stages(report), _each_gpu(report), _cost(report.cost) if report.cost else None])]


def _each_gpu(report: Report) -> Element | None:
    cards = [(device, asdict(device.time)) for device in report.devices if device.time]
    chosen = sorted(cards, key=lambda card: card[1]["computing"])[:MAX_ROWS]
    rows = []
    for device, seconds in (card for card in cards if card in chosen):
        shares = ((*_USES[use], seconds[use] / (sum(seconds.values()) or 1)) for use in _USES)
        parts = ((f"{name} {units.percent(share)}", share, colour) for name, colour, share in shares if round(share, 2))
        name = f"{device.host} " * (len(report.hosts) > 1) + f"GPU {device.index}"
        about = [device.name, f"{units.size(peak)} at most" if (peak := device.peak_memory_used) else None]
        heading = tag("p", "", tag("b", "", name), " ", ", ".join(filter(None, about)))
        rows.append(tag("div", "stack tight", heading, *shares_bar(parts)))
    title = "Each GPU" if len(chosen) == len(cards) else f"The {len(chosen)} least busy GPUs, of {len(cards):,}"
    return tag("section", "card stack half", tag("h2", "", title), *rows, id="each-gpu") if rows else None


def _cost(cost: Cost) -> Element:
    hours = {"GPU-hours held": cost.gpu_hours, "GPU-hours lost": cost.lost_gpu_hours}
    hours |= {"lost in a day of the same steps": cost.lost_gpu_hours_a_day, "kWh": cost.energy_kwh}
    money = {"cost of the lost hours": cost.lost_money, "cost in a day of the same steps": cost.lost_money_a_day}
    figures = {name: units.number(value) for name, value in hours.items() if value is not None}
    figures |= {name: phrases.money(value) for name, value in money.items() if value is not None}
    price = (
        "To see it in money, give `--gpu-price` to `gpuflow run` or `gpuflow report`."
        if cost.price is None
        else f"One GPU costs {phrases.money(cost.price)} an hour."
    )
    text = f"A GPU's time is lost while it does not compute. A day counts the steps alone, without start-up. {price}"
    return tag("section", "card stack half", tag("h2", "", "Cost"), facts(figures), note(text), id="cost")


def _stages(report: Report) -> Element | None:
    if not report.stages:
        return None
    parts = (
        (f"{stage.name} {units.percent(stage.share)}", stage.share, COLOURS.get(stage.name, faded(GREY, 0.45)))
        for stage in report.stages
    )
    _, *blocks = stage_blocks(report)
    title = tag("h2", "", "Stages of the whole run")
    return tag("section", "card stack", title, *shares_bar(parts), from_blocks(blocks))
