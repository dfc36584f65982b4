"""The report as one offline HTML file: the verdict, the figures and the full text."""

from __future__ import annotations

import html
from pathlib import Path

import numpy as np
from plotly.io.json import to_json_plotly

from gpuflow.advice.advise import AdvisedRun
from gpuflow.live.snapshots import Latest, Snapshot

from .choices import Choices
from .header import header, run_line
from .markup import Element, as_html, tag
from .plotting import PLOTLY_JS, Figure
from .tabs import TABS

_ASSETS = Path(__file__).with_name("assets")
_CARDS = ("timeline", "flame", "stalls", "workers", "device-memory", "host-memory", "batch", "trials", "report")
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_DRAW = """for (const [id, figure] of Object.entries(JSON.parse(document.getElementById("figures").textContent)))
  window.dash_clientside.figures.show(document.getElementById(id), figure);"""


def html_report(analysis: AdvisedRun) -> str:
    with np.errstate(all="ignore"):  # a damaged record may hold any numbers
        snapshot = Snapshot(analysis)
        cards, figures = _cards(snapshot)
    run = tag("div", "", *run_line(analysis.report), id="run-line")
    bar = tag("header", "bar", tag("span", "brand", "gpuflow"), run, tag("button", "", "Theme", id="theme"))
    top = tag("div", "", *header(Latest(snapshot=snapshot)), id="header")
    data = to_json_plotly(figures)  # it escapes "<", so no string in it can end the script
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">
<title>gpuflow: {html.escape(analysis.report.verdict)}</title>
<style>{_read(_ASSETS / "style.css")}</style><script>{_read(_ASSETS / "buttons.js")}</script></head>
<body>{as_html(tag("div", "page", bar, top, tag("div", "cards", *cards)))}
<script type="application/json" id="figures">{data}</script>
<script>{_read(PLOTLY_JS)}</script><script>{_read(_ASSETS / "ranges.js")}</script>
<script>{_read(_ASSETS / "flame.js")}</script><script>{_read(_ASSETS / "figures.js")}{_DRAW}</script></body></html>
"""


def _cards(snapshot: Snapshot) -> tuple[list[Element], dict[str, Figure]]:
    cards, figures = [], {}
    for tab in TABS:
        wanted = [card for card in tab.cards if card.name in _CARDS]
        contents = tab.contents(snapshot, Choices({})) if wanted else {}
        for card in wanted:
            content = contents.get(card.name)
            if content and (content.figure or not card.has_figure):
                title, plot = tag("h2", "", card.title) if card.title else None, None
                if content.figure:
                    figures[f"{card.name}-figure"], plot = (
                        content.figure,
                        tag("div", "figure", id=f"{card.name}-figure"),
                    )
                cards.append(tag("section", "card", title, content.text, plot))
    return cards, figures


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8")
