"""What the API's routes share: the check of the token, and finding a request's session."""

import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict

from langcode.frontends.web._sessions.registry import Registry
from langcode.frontends.web._sessions.session import ServedSession


class Body(BaseModel):
    """A request's JSON. A misspelt field is refused."""

    model_config = ConfigDict(extra="forbid")


class Problem(BaseModel):
    detail: str


class _GuardedRoute(APIRoute):
    """The token is checked here, since FastAPI reads and parses a body before it runs dependencies."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            is_owner = scheme.lower() == "bearer" and _is_same(token.strip(), request.app.state.token)
            if not is_owner and not (self.name == "follow_events" and _is_reader(request)):
                detail = "Send the server's token in the header 'Authorization: Bearer TOKEN'."
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
            return await handle(request)

        return guarded


def guarded_router(prefix: str = "") -> APIRouter:
    """A router whose routes all need the token."""
    return APIRouter(
        prefix=prefix,
        route_class=_GuardedRoute,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # For OpenAPI to tell of.
        responses={"4XX": {"model": Problem}, 503: {"model": Problem}},
        generate_unique_id_function=lambda route: route.name,
    )


def _is_reader(request: Request) -> bool:
    manifest = registry(request).manifest(request.path_params["session_id"])
    return manifest is not None and _is_same(request.query_params.get("read_token", ""), manifest.read_token)


def _is_same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def registry(request: Request) -> Registry:
    sessions: Registry = request.app.state.sessions
    return sessions


async def find_session(request: Request, session_id: str) -> ServedSession:
    session = await registry(request).get(session_id)
    session.last_used = time.monotonic()
    return session


async def _session_for_work(request: Request, session_id: str) -> ServedSession:
    session = await find_session(request, session_id)
    registry(request).refuse_draining()
    return session


Session = Annotated[ServedSession, Depends(find_session)]
SessionForWork = Annotated[ServedSession, Depends(_session_for_work)]
"""Refused once the server has begun to shut down."""
