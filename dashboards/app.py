"""Joins the page to the run. The browser asks only for the tab that it shows: see assets/live.js."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

import numpy as np
from dash import ClientsideFunction, Dash, Input, Output
from flask import Flask

from .choices import Choices, OtherRuns
from .header import header, run_line
from .layout import CONTROLS, page
from .plotting import CONFIG
from .snapshots import Follower
from .tabs import TABS, Tab

ASSETS = Path(__file__).with_name("assets")
_INDEX = """<!DOCTYPE html>
<html lang="en"><head>{%metas%}<title>{%title%}</title><link rel="icon" href="assets/icon.svg">{%css%}
<script id="plotly" src="plotly.min.js" async></script></head>
<body>{%app_entry%}<footer>{%config%}{%scripts%}{%renderer%}</footer></body></html>"""


def add_dashboard(server: Flask, follower: Follower, compare: Path | None) -> None:
    app: Any = Dash(
        __name__,
        server=cast(Any, server),  # Dash takes a Flask app here, though its annotation says otherwise
        assets_folder=str(ASSETS),
        index_string=_INDEX,
        title="gpuflow",
        update_title="",
        add_log_handler=False,
    )
    others = OtherRuns(follower.folder, compare)
    app.layout = lambda: page(follower.folder, others)

    def fill_header(_: object) -> tuple[Any, Any]:
        latest = follower.latest
        return header(latest), run_line(latest.snapshot.report) if latest.snapshot else []

    outputs = Output("header", "children"), Output("run-line", "children")
    app.callback(*outputs, Input("header-request", "data"), prevent_initial_call=True)(fill_header)
    for tab in TABS:
        _connect(app, tab, follower, others)
    drawings = [Input(f"{card.name}-drawing", "data") for tab in TABS for card in tab.cards if card.has_figure]
    app.clientside_callback(ClientsideFunction("live", "start"), Input("started", "data"))
    app.clientside_callback(ClientsideFunction("live", "choose"), *(Input(name, "value") for name in CONTROLS))
    app.clientside_callback(ClientsideFunction("figures", "draw"), *drawings, prevent_initial_call=True)


def _connect(app: Any, tab: Tab, follower: Follower, others: OtherRuns) -> None:
    outputs = []
    for card in tab.cards:
        outputs += [Output(f"{card.name}-card", "hidden"), Output(f"{card.name}-text", "children")]
        outputs += [Output(f"{card.name}-drawing", "data")] * card.has_figure

    def fill(sent: object) -> list[Any]:
        with np.errstate(all="ignore"):  # a damaged record may hold any numbers
            contents = tab.contents(follower.latest.snapshot, Choices(sent if isinstance(sent, dict) else {}, others))
        values: list[Any] = []
        for card in tab.cards:
            content = contents.get(card.name)
            values += [content is None, content and content.text]
            if card.has_figure:
                values.append(content.figure | {"config": CONFIG} if content and content.figure else None)
        follower.shown.set()
        return values

    app.callback(outputs, Input(f"{tab.name}-request", "data"), prevent_initial_call=True)(fill)
