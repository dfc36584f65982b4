"""The dashboard's web server: the page, its stream of updates, and the addresses for other programs."""

from __future__ import annotations

import gc
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from flask import Flask, Response, send_file
from werkzeug.serving import WSGIRequestHandler, make_server

from gpuflow.report.view import ReportView
from gpuflow.results import Report

from .access import require_token
from .app import add_dashboard
from .plotting import PLOTLY_JS
from .snapshots import Follower

HEARTBEAT = 5.0  # only a write shows that a browser has left
SCRAPE_TIMEOUT = 60.0


class _QuietHandler(WSGIRequestHandler):
    # Without chunks, a server that is killed ends its stream cleanly, and the page can say so without an error.
    protocol_version = "HTTP/1.0"

    def log(self, type: str, message: str, *args: object) -> None:
        """An address holds the token."""


def serve(run: Path, listener: socket.socket, token: str, compare: Path | None = None) -> None:
    """Serves until interrupted."""
    for name in [name for name in os.environ if name.startswith("DASH_")]:
        del os.environ[name]  # they are meant for the user's own Dash apps, and would move or add routes
    gc.freeze()  # so that collecting after each analysis does not walk the libraries
    server = create_server(run, token, compare)
    host, port = listener.getsockname()[:2]
    make_server(host, port, server, threaded=True, request_handler=_QuietHandler, fd=listener.fileno()).serve_forever(5)


def create_server(run: Path, token: str, compare: Path | None = None) -> Flask:
    follower, server = Follower(run), Flask(__name__, static_folder=None)
    server.debug = False
    require_token(server, token)

    def from_report(write: Callable[[Report], str], content_type: str) -> Response:
        latest = follower.for_scraper(SCRAPE_TIMEOUT)
        if latest.problem or not latest.whole:
            return Response(f"{latest.problem or 'The run is still being read.'}\n", 503, mimetype="text/plain")
        return Response(write(latest.whole.report), content_type=content_type, headers={"Cache-Control": "no-store"})

    @server.get("/report.json")
    def report() -> Response:
        return from_report(lambda report: ReportView(report).to_json(), "application/json")

    @server.get("/metrics")
    def metrics() -> Response:
        from gpuflow.report.exports.prometheus_metrics import prometheus_metrics

        return from_report(prometheus_metrics, "text/plain; version=0.0.4; charset=utf-8")

    @server.get("/updates")
    def updates() -> Response:
        return Response(_versions(follower), mimetype="text/event-stream", headers={"Cache-Control": "no-store"})

    @server.get("/plotly.min.js")
    def plotly() -> Response:
        return send_file(PLOTLY_JS, mimetype="text/javascript")

    add_dashboard(server, follower, compare)
    return server


def _versions(follower: Follower) -> Iterator[str]:
    version = -1
    with follower.watching():
        while True:
            version = follower.newer_than(version, HEARTBEAT).version
            yield f"data: {version}\n\n"
