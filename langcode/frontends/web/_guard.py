"""Who may talk to the app."""

from __future__ import annotations

import secrets
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

LOOPBACK = ("localhost", "127.0.0.1", "::1")


class AddressGuard:
    """Refuses other sites' pages (by Origin), and their names when pointed at this server (by Host)."""

    def __init__(self, app: ASGIApp, hosts: Collection[str], origins: Collection[str]) -> None:
        self._app, self._origins = app, origins
        self._hosts = {*LOOPBACK, *(name_in(host) for host in hosts)} - {None}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        app = JSONResponse({"detail": refusal}, 403) if refusal else self._app
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if name_in(host) not in self._hosts:
            return f"The host {host!r} is not allowed. Add it with allowed_hosts or --allow-host."
        if origin is not None and origin not in (f"http://{host}", f"https://{host}", *self._origins):
            return f"The origin {origin!r} is not allowed. Add it with allowed_origins or --allow-origin."
        return None


def name_in(host: str) -> str | None:
    """Without its port."""
    is_bare_ipv6 = host.count(":") > 1 and not host.startswith("[")
    try:
        return urlsplit(f"//[{host}]" if is_bare_ipv6 else f"//{host}").hostname
    except ValueError:
        return None


def is_same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())
