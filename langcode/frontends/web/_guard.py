"""Which host names and which other sites may reach the app."""

from __future__ import annotations

from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PROBES = ("/health", "/ready")
"""Load balancers ask for these by the server's IP address."""


class AddressGuard:
    """Refuses other sites' pages (by Origin), and their names when pointed at this server (by Host)."""

    def __init__(self, app: ASGIApp, hosts: Collection[str], origins: Collection[str]) -> None:
        self._app, self._origins = app, origins
        self._hosts = {*_LOOPBACK, *(_name_in(host) for host in hosts)} - {None}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = (
            scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) not in _PROBES
        )
        refusal = self._refusal(Headers(scope=scope)) if is_guarded else None
        app = JSONResponse({"detail": refusal}, 403) if refusal else self._app
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if _name_in(host) not in self._hosts:
            return f"The host {host!r} is not allowed. Add it with allowed_hosts or --allow-host."
        if origin is not None and origin not in (f"http://{host}", f"https://{host}", *self._origins):
            return f"The origin {origin!r} is not allowed. Add it with allowed_origins or --allow-origin."
        return None


def _name_in(host: str) -> str | None:
    """A host's name, without its port."""
    is_bare_ipv6 = host.count(":") > 1 and not host.startswith("[")
    try:
        return urlsplit(f"//[{host}]" if is_bare_ipv6 else f"//{host}").hostname
    except ValueError:
        return None
