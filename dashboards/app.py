"""Joins the page to the run. The browser asks only for the tab that it shows: see assets/live.js."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

import numpy as np
from dash import ClientsideFunction, Dash, Input, Output, no_update
from flask import Flask

from .choices import Choices, OtherRuns
from .header import header, run_line
from .layout import CONTROLS, page
from .snapshots import Follower
from .tabs import TABS, Tab

ASSETS = Path(__file__).with_name("assets")
_INDEX = """<!DOCTYPE html>
<html lang="en"><head>{%metas%}<title>{%title%}</title><link rel="icon" href="assets/icon.svg">{%css%}</head>
<body>{%app_entry%}<footer>{%config%}{%scripts%}{%renderer%}</footer></body></html>"""


def add_dashboard(server: Flask, follower: Follower, compare: Path | None) -> None:
    app: Any = Dash(
        __name__,
        server=cast(Any, server),  # Dash takes a Flask app here, though its annotation says otherwise
        assets_folder=str(ASSETS),
        external_scripts=["plotly.min.js"],  # at once, and not only when the first graph asks for it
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
    zooming = [Input(f"{card.name}-figure", "relayoutData") for tab in TABS for card in tab.cards if card.zooms]
    app.clientside_callback(ClientsideFunction("gpuflow", "start"), Input("started", "data"))
    app.clientside_callback(ClientsideFunction("gpuflow", "choose"), *(Input(name, "value") for name in CONTROLS))
    app.clientside_callback(ClientsideFunction("gpuflow", "zoom"), *zooming, prevent_initial_call=True)


def _connect(app: Any, tab: Tab, follower: Follower, others: OtherRuns) -> None:
    outputs = []
    for card in tab.cards:
        outputs += [Output(f"{card.name}-card", "hidden"), Output(f"{card.name}-text", "children")]
        outputs += [Output(f"{card.name}-figure", name) for name in ("figure", "style")] * card.has_figure

    def fill(sent: object) -> list[Any]:
        with np.errstate(all="ignore"):  # a damaged record may hold any numbers
            contents = tab.contents(follower.latest.snapshot, Choices(sent if isinstance(sent, dict) else {}, others))
        values: list[Any] = []
        for card in tab.cards:
            content = contents.get(card.name)
            values += [content is None, content and content.text]
            if content and content.figure:
                values += [content.figure, {"height": content.figure["layout"]["height"]}]
            elif card.has_figure:
                values += [no_update, {"display": "none"}]
        follower.shown.set()
        return values

    app.callback(outputs, Input(f"{tab.name}-request", "data"), prevent_initial_call=True)(fill)
