"""Putting the app together."""

import contextlib
import functools
import json
import math
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import timedelta
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.middleware.cors import CORSMiddleware

from langcode._durations import Duration, to_seconds
from langcode.agent import CodeAgent
from langcode.errors import CheckpointError, LangcodeError, SessionClosedError, UsageError
from langcode.frontends.web import _page, _routes
from langcode.frontends.web._events import event_schema
from langcode.frontends.web._guard import AddressGuard
from langcode.frontends.web._limits import WebLimits
from langcode.frontends.web._sessions import Sessions
from langcode.jupyter import KernelPool
from langcode.models import ModelLike

_STATUSES = {UsageError: 422, SessionClosedError: 404, CheckpointError: 409}
_DEFAULT_LIMITS = WebLimits()


def create_app(
    token: str,
    *,
    model: ModelLike | None = None,
    agent_options: Mapping[str, Any] | None = None,
    timeout: Duration = timedelta(minutes=10),
    allowed_hosts: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    web_limits: WebLimits = _DEFAULT_LIMITS,
    **kernel_options: Any,
) -> FastAPI:
    """An app that serves kernel sessions. Run it with an asyncio server, or mount it in another app.

    Args:
        token: The secret that clients must send. Whoever has it can run any code.
        model: The model of each session's agent.
        agent_options: Further keywords for `CodeAgent`.
        timeout: The longest that a cell may run.
        allowed_hosts: Names by which the server may be reached, besides loopback's.
        allowed_origins: Other sites whose pages may call it, such as "https://app.example.com".
        web_limits: Bounds on sessions, requests and streams.
        kernel_options: Keywords of `Jupyter.local` or, with `url`, of `Jupyter.remote`.
    """
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{16,}", token):
        raise UsageError(
            "The token must be at least 16 ASCII characters without spaces, as from secrets.token_urlsafe()."
        )
    hosts = _checked("allowed_hosts", allowed_hosts, r"[\w.:\[\]-]+", "app.example.com")
    origins = _checked(
        "allowed_origins", allowed_origins, r"\w[\w+.-]*://[\w.:\[\]-]+", "https://example.com"
    )
    make_agent = functools.partial(CodeAgent, model, **{"timeout": timeout, **(agent_options or {})})
    make_agent()  # Bad options fail here.
    sessions = Sessions(KernelPool(size=0, **kernel_options), make_agent, web_limits)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await sessions.close_all()

    app = FastAPI(
        title="langcode",
        summary="Kernel sessions and their agents, as Server-Sent Events.",
        version=version("langcode"),
        lifespan=lifespan,
        max_body_size=web_limits.request_bytes,
        docs_url=None,  # Both of FastAPI's viewers load their scripts from other sites.
        redoc_url=None,
        exception_handlers={LangcodeError: _explain_error, RequestValidationError: _explain_request},
    )
    app.state.token, app.state.sessions = token, sessions
    app.state.cell_seconds = to_seconds(timeout) or math.inf
    app.include_router(_routes.router)
    app.include_router(_page.router)
    _publish_event_schema(app)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["Authorization", "Last-Event-ID", "Cache-Control"],
    )
    app.add_middleware(AddressGuard, hosts=hosts, origins=origins)
    return app


def _checked(name: str, values: Sequence[str], pattern: str, example: str) -> list[str]:
    cleaned = [value.lower().rstrip("/") for value in ([values] if isinstance(values, str) else values)]
    for value in cleaned:
        if not re.fullmatch(pattern, value):
            raise UsageError(f"Each of {name} is written in full, like {example!r}, and {value!r} is not.")
    return cleaned


def _publish_event_schema(app: FastAPI) -> None:
    @app.get("/events.schema.json")
    def read_event_schema() -> dict[str, Any]:
        """The JSON Schema of every event."""
        return {"$schema": "https://json-schema.org/draft/2020-12/schema", **event_schema()}

    describe_routes = app.openapi

    def openapi() -> dict[str, Any]:
        description, event = describe_routes(), event_schema("#/components/schemas/{model}")
        description["components"]["schemas"] |= event.pop("$defs") | {"Event": event}
        return description

    app.openapi = openapi  # type: ignore[method-assign]


async def _explain_error(_: Request, error: LangcodeError) -> Response:
    return _problem(
        next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 503), str(error)
    )


async def _explain_request(_: Request, error: RequestValidationError) -> Response:
    """In the shape of every other error, and without FastAPI's copy of the input."""
    faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}." for fault in error.errors()[:5]]
    if isinstance(error.body, bytes):
        faults = ["Send the body as JSON, with the header 'Content-Type: application/json'."]
    return _problem(422, " ".join(faults))


def _problem(status: int, detail: str) -> Response:
    # Not JSONResponse, which cannot encode the lone surrogates that a request may hold.
    return Response(json.dumps({"detail": detail}), status, media_type="application/json")
