"""Decides whether a request may go ahead, by its Host and Origin headers and by who sent it."""

import secrets
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from langcode.frontends.web._registry import Registry
from langcode.frontends.web._session_folder import belongs_to, no_such_session
from langcode.frontends.web._settings import call_operator

UserId = str | int | UUID
Authenticate = Callable[[Request], UserId | Awaitable[UserId | None] | None]

_CALLER = "langcode.caller"
_ENDING_WORK = ("stop", "restart", "close_session")
"""How the names of the routes that end a running cell begin."""
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PROBES = ("/health", "/ready")
"""These accept any Host, because load balancers request them by the server's IP address."""


class AddressGuard:
    """ASGI middleware that keeps other web sites away from the server.

    The check of Origin refuses requests from another site's pages. The check of Host defeats DNS rebinding, in which
    a site points its own name at this server.
    """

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
    """Return a host without its port, such as "localhost" for "localhost:8765", or None if it is malformed."""
    is_bare_ipv6 = host.count(":") > 1 and not host.startswith("[")
    try:
        return urlsplit(f"//[{host}]" if is_bare_ipv6 else f"//{host}").hostname
    except ValueError:
        return None


class Problem(BaseModel):
    """An error. `detail` says what went wrong."""

    detail: str


class _GuardedRoute(APIRoute):
    """A route for the operator and for users. If its path has a `session_id`, a user must own that session.

    This is not a dependency, because FastAPI reads and parses the whole body before it runs dependencies.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_in_turn(request: Request) -> Response:
            user = request.scope.get(_CALLER)
            # Requests that wait for a running cell must not keep their user from ending it.
            if user is None or self.name.startswith(_ENDING_WORK):
                return await handle(request)
            async with registry(request).user_limits.turn_of(user):
                return await handle(request)

        async def guarded(request: Request) -> Response:
            if not (self.name == "follow_events" and _has_read_token(request)):
                if _CALLER not in request.scope:  # It is there if another worker has passed the request on.
                    request.scope[_CALLER] = await _identify(request)
                user = caller(request)
                session_id = request.path_params.get("session_id")
                if user is not None and session_id is not None and not belongs_to(session_id, user):
                    raise no_such_session()
            identity = {_CALLER: caller(request)} if _CALLER in request.scope else {}
            response = await registry(request).workers.answer(request, handle_in_turn, identity)
            # Otherwise a proxy's cache may give one user's answer to another, if they are known by cookies.
            response.headers.setdefault("Cache-Control", "no-store")
            return response

        return guarded


def caller(request: Request) -> str | None:
    """Return the id of the user who sent a request to a guarded route, or None if the operator sent it."""
    user: str | None = request.scope[_CALLER]
    return user


async def _identify(request: Request) -> str | None:
    """Return the user's id, or None for the operator's token. Anyone else gets 401."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and _is_same(token.strip(), request.app.state.token):
        return None
    authenticate: Authenticate | None = request.app.state.authenticate
    if authenticate is None:
        detail = "Send the server's token in the header 'Authorization: Bearer TOKEN'."
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
    _refuse_embedding(request)
    user = await call_operator(authenticate, request)
    if user is None or user is False or user == "":
        raise HTTPException(401, "Sign in first.", {"WWW-Authenticate": "Bearer"})
    # With True, or an object whose text is not an id, different people could become one user.
    if user is True or not isinstance(user, UserId):
        raise TypeError(
            f"authenticate must return a str, an int, a UUID or None, not a {type(user).__name__}."
        )
    return str(user)


def _refuse_embedding(request: Request) -> None:
    """Refuse what another site's page loads in a tag such as <img>. That has the user's cookies, but no Origin."""
    headers = request.headers
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and "origin" not in headers
    is_link = headers.get("sec-fetch-dest") == "document" and request.method == "GET"
    is_allowed = headers.get("referer", "").startswith(
        tuple(f"{each}/" for each in request.app.state.origins)
    )
    if is_foreign and not is_link and not is_allowed:
        raise HTTPException(
            403, "Another site may not load this. Add it with allowed_origins or --allow-origin."
        )


def guarded_router() -> APIRouter:
    """Return a router whose routes all need the token or a signed-in user."""
    return APIRouter(
        route_class=_GuardedRoute,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # Only so that OpenAPI mentions the token.
        responses={"4XX": {"model": Problem}, 503: {"model": Problem}},
        generate_unique_id_function=lambda route: route.name,
    )


def _has_read_token(request: Request) -> bool:
    if "read_token" not in request.query_params:
        return False
    manifest = registry(request).manifest(request.path_params["session_id"])
    return manifest is not None and _is_same(request.query_params["read_token"], manifest.read_token)


def _is_same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def registry(request: Request) -> Registry:
    sessions: Registry = request.app.state.sessions
    return sessions
