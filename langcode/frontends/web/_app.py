"""Putting the app together."""

import contextlib
import json
import math
import os
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from langcode._support.arguments import Duration, to_seconds
from langcode.agent import CodeAgent
from langcode.errors import CheckpointError, LangcodeError, SessionClosedError, UsageError, WorkspaceError
from langcode.frontends.web._events import event_schema
from langcode.frontends.web._guard import AddressGuard
from langcode.frontends.web._limits import WebLimits
from langcode.frontends.web._options import ServedSettings
from langcode.frontends.web._routes import files, page, server, sessions, work
from langcode.frontends.web._sessions.registry import Registry
from langcode.jupyter import KernelPool
from langcode.models import ModelLike

_STATUSES = {UsageError: 422, WorkspaceError: 422, SessionClosedError: 404, CheckpointError: 409}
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
    state_dir: str | os.PathLike[str] | None = None,
    allowed_models: Sequence[str] | Mapping[str, ModelLike] = (),
    jupyter_token: str | None = None,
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
        state_dir: Where sessions are parked when idle and at shutdown. Workers may share it. Without one,
            sessions are closed then.
        allowed_models: The models that a session may choose instead of `model`: names, or models by name.
        jupyter_token: With `url`, the token of that Jupyter server.
        **kernel_options: Keywords of `Jupyter.local` or, with `url`, of `Jupyter.remote`.

    Returns:
        The app. Its lifespan ends with `drain`.

    Raises:
        UsageError: If an argument cannot be right, or `state_dir` cannot be made.
    """
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{16,}", token):
        raise UsageError(
            "The token must be at least 16 ASCII characters without spaces, as from secrets.token_urlsafe()."
        )
    hosts = _checked("allowed_hosts", allowed_hosts, r"[\w.:\[\]-]+", "app.example.com")
    origins = _checked(
        "allowed_origins", allowed_origins, r"\w[\w+.-]*://[\w.:\[\]-]+", "https://example.com"
    )
    if not isinstance(allowed_models, Mapping):
        names = [allowed_models] if isinstance(allowed_models, str) else allowed_models
        allowed_models = {name: name for name in names}
    if jupyter_token is not None:
        kernel_options["token"] = jupyter_token
    cwd = kernel_options.get("cwd")
    if cwd is not None and state_dir is not None and _full(state_dir).is_relative_to(_full(cwd)):
        raise UsageError(
            "The state folder cannot be inside the working folder, where cells could read it. Choose another."
        )
    agent_options = {"timeout": timeout, **(agent_options or {})}
    # Bad options fail here, and not at the first session.
    CodeAgent(model, **agent_options)
    KernelPool(size=0, **kernel_options)
    settings = ServedSettings(
        model, allowed_models, to_seconds(timeout) or math.inf, agent_options, kernel_options
    )
    registry = Registry(settings, web_limits, None if state_dir is None else _made(_full(state_dir)))

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        registry.is_draining = False
        try:
            yield
        finally:
            await drain(app)

    app = FastAPI(
        title="langcode",
        summary="Kernel sessions and their agents, as Server-Sent Events.",
        version=version("langcode"),
        lifespan=lifespan,
        max_body_size=web_limits.request_bytes,
        docs_url=None,  # Both of FastAPI's viewers load their scripts from other sites.
        redoc_url=None,
        exception_handlers={
            LangcodeError: _explain_error,
            OSError: _explain_os_error,
            RequestValidationError: _explain_request,
            ClientDisconnect: _explain_disconnection,
        },
    )
    app.state.token, app.state.sessions = token, registry
    for router in (
        sessions.router,
        work.router,
        files.router,
        server.router,
        server.probe_router,
        page.router,
    ):
        app.include_router(router)
    app.include_router(files.upload_router, max_body_size=web_limits.file_bytes)
    _publish_event_schema(app)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST", "PUT", "DELETE"],
        allow_headers=["Authorization", "Last-Event-ID", "Cache-Control"],
    )
    app.add_middleware(AddressGuard, hosts=hosts, origins=origins)
    return app


async def drain(app: FastAPI, *, wait: bool = True) -> None:
    """Stop taking work, let what runs finish, and then park every session, or close it if there is no `state_dir`.

    Call it before your server stops listening, so that `/ready` says 503 and open streams get their last events.

    Args:
        app: What `create_app` returned.
        wait: Give running cells and questions `WebLimits.grace` to finish. Otherwise they are stopped at once.
    """
    registry: Registry = app.state.sessions
    await registry.drain((to_seconds(registry.limits.grace) or math.inf) if wait else 0)


def _full(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()


def _made(state_dir: Path) -> Path:
    try:
        state_dir.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"The state folder {str(state_dir)!r} cannot be made: {error.strerror}.") from error
    return state_dir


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


async def _explain_os_error(_: Request, error: OSError) -> Response:
    return _problem(503, f"The server could not read or write one of its files: {error.strerror}.")


async def _explain_disconnection(*_: object) -> Response:
    return _problem(400, "The request's body was cut short.")


async def _explain_request(_: Request, error: RequestValidationError) -> Response:
    """In the shape of every other error, and without FastAPI's copy of the input."""
    faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}." for fault in error.errors()[:5]]
    if isinstance(error.body, bytes):
        faults = ["Send the body as JSON, with the header 'Content-Type: application/json'."]
    return _problem(422, " ".join(faults))


def _problem(status: int, detail: str) -> Response:
    # Not JSONResponse, which cannot encode the lone surrogates that a request may hold.
    return Response(json.dumps({"detail": detail}), status, media_type="application/json")
