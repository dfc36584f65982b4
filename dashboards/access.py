"""Who may see the dashboard: a GPU server is shared, and a run holds source lines and a command line."""

from __future__ import annotations

import hmac
import re

from flask import Flask, Response, request

# Any port, because an SSH tunnel may end on another one. Any other name could be a rebound DNS record.
_LOOPBACK = re.compile(r"(?:localhost|127\.0\.0\.1|\[::1\])(?::([0-9]{1,5}))?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data: blob:; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def require_token(server: Flask, token: str) -> None:
    def matches(offered: str | None) -> bool:
        return bool(offered) and hmac.compare_digest(str(offered).encode(errors="replace"), token.encode())

    @server.before_request
    def admit() -> Response | None:
        cookie = _cookie_name()
        if cookie is None:
            return _refusal("This dashboard answers only as localhost or 127.0.0.1. Use an SSH tunnel.", 403)
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offers = (request.args.get("token"), request.cookies.get(cookie), bearer if scheme.lower() == "bearer" else "")
        if not any(map(matches, offers)):
            refusal = _refusal("This dashboard needs its token. Open the whole address that gpuflow printed.", 401)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        return None

    @server.after_request
    def remember(response: Response) -> Response:
        if (cookie := _cookie_name()) and matches(request.args.get("token")):
            response.set_cookie(cookie, token, httponly=True, samesite="Lax")
        response.headers.update(_HEADERS)
        return response


def _cookie_name() -> str | None:
    """None for a foreign host. Cookies ignore ports, so two dashboards would otherwise overwrite each other's."""
    host = _LOOPBACK.fullmatch(request.headers.get("Host", ""))
    return f"gpuflow-{host[1] or 80}" if host else None


def _refusal(text: str, status: int) -> Response:
    return Response(text + "\n", status, mimetype="text/plain")
