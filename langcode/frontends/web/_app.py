"""Creates the web app from its routes and middleware."""

import contextlib
import functools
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
from langcode.frontends.web import _page
from langcode.frontends.web._access import AddressGuard, Authenticate
from langcode.frontends.web._api import cells, chats, checkpoints, files, questions, server, sessions, streams
from langcode.frontends.web._events import event_schema
from langcode.frontends.web._registry import Registry
from langcode.frontends.web._separation import kept_apart
from langcode.frontends.web._session_setup import SetupFor, setup_for
from langcode.frontends.web._settings import ServedSettings, WebLimits
from langcode.frontends.web._shutdown import drain
from langcode.frontends.web._user_limits import with_fair_limits
from langcode.jupyter import KernelPool
from langcode.models import ModelLike

_STATUSES = {UsageError: 422, WorkspaceError: 422, SessionClosedError: 404, CheckpointError: 409}
_DEFAULT_LIMITS = WebLimits()


def create_app(
    token: str,
    *,
    authenticate: Authenticate | None = None,
    setup: SetupFor | None = None,
    model: ModelLike | None = None,
    agent_options: Mapping[str, Any] | None = None,
    timeout: Duration = timedelta(minutes=10),
    allowed_hosts: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    web_limits: WebLimits = _DEFAULT_LIMITS,
    state_dir: str | os.PathLike[str] | None = None,
    allowed_models: Sequence[str] | Mapping[str, ModelLike] = (),
    jupyter_token: str | None = None,
    worker_host: str | None = None,
    **kernel_options: Any,
) -> FastAPI:
    """Create the web app. Run it with an asyncio server such as uvicorn, or mount it in another app.

    Args:
        token: The secret that clients must send. Whoever has it can run any code, and use any session.
        authenticate: To serve many users: a function, sync or async, that takes a request and returns the id of its
            user, or None to answer 401. Each user then has their own sessions, and every kernel is sandboxed.
        setup: A function, sync or async, that takes a user's id and returns the `SessionSetup` for that user's
            kernels, or None. It is called whenever a session starts or resumes. Without `authenticate`, the id is None.
        model: The model of each session's agent.
        agent_options: More keyword arguments for `CodeAgent`.
        timeout: The longest that a cell may run.
        allowed_hosts: Host names that clients may use for the server, besides localhost and its addresses.
        allowed_origins: Other sites whose pages may call the API, such as "https://app.example.com".
        web_limits: Limits on sessions, requests and streams.
        state_dir: A folder in which sessions are saved ("parked") when they are idle and at shutdown, so that
            they can be resumed. Several workers may share it. Without it, such sessions are closed.
        allowed_models: The models that a session may choose instead of `model`. Either a list of names, or a
            dict from names to models.
        jupyter_token: With `url`, the token of that Jupyter server.
        worker_host: If workers on several machines share `state_dir`, this machine's address on their private
            network. The workers pass requests to each other there, unencrypted. On one machine, leave it out.
        **kernel_options: Keyword arguments for `Jupyter.local`. If they include `url`, they go to `Jupyter.remote`.

    Returns:
        The app. When its ASGI lifespan ends, it calls `drain`.

    Raises:
        UsageError: If an argument is invalid, if `state_dir` cannot be created, or if `authenticate` comes with
            options that would let users share files or read the server's secrets.
    """
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{16,}", token):
        raise UsageError(
            "The token must be at least 16 ASCII characters without spaces. secrets.token_urlsafe() makes one."
        )
    hosts = _check_addresses("allowed_hosts", allowed_hosts, r"[\w.:\[\]-]+", "app.example.com")
    origins = _check_addresses(
        "allowed_origins", allowed_origins, r"\w[\w+.-]*://[\w.:\[\]-]+", "https://example.com"
    )
    if not isinstance(allowed_models, Mapping):
        names = [allowed_models] if isinstance(allowed_models, str) else allowed_models
        allowed_models = {name: name for name in names}
    if jupyter_token is not None:
        kernel_options["token"] = jupyter_token
    for name, function in {"authenticate": authenticate, "setup": setup}.items():
        if function is not None and not callable(function):
            raise UsageError(f"{name} must be a function, not a {type(function).__name__}.")
    state_dir = None if state_dir is None else _absolute(state_dir)
    if authenticate is not None:
        kernel_options = kept_apart(kernel_options, state_dir)
    cwd = kernel_options.get("cwd")
    if cwd is not None and state_dir is not None and state_dir.is_relative_to(_absolute(cwd)):
        raise UsageError(
            f"The state folder {str(state_dir)!r} cannot be inside the working folder, where cells could read it. "
            "Choose another with state_dir or --state-dir."
        )
    agent_options = {"timeout": timeout, **(agent_options or {})}
    # These two are made only to check the options now, and not when the first session starts.
    CodeAgent(model, **agent_options)
    KernelPool(size=0, **kernel_options)
    if authenticate is not None:
        kernel_options["limits"] = with_fair_limits(kernel_options.get("limits"), web_limits)
    settings = ServedSettings(
        model, allowed_models, to_seconds(timeout) or math.inf, agent_options, kernel_options
    )
    registry = Registry(
        settings,
        web_limits,
        None if state_dir is None else _make_state_dir(state_dir),
        functools.partial(setup_for, setup, has_users=authenticate is not None),
        worker_host,
    )

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        registry.is_draining = False
        registry.start_expiring()
        try:
            yield
        finally:
            await drain(app)

    app = FastAPI(
        title="langcode",
        summary="Run Python in Jupyter kernels, or have an agent write it. Output streams as Server-Sent Events.",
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
    app.state.token, app.state.authenticate, app.state.sessions = token, authenticate, registry
    registry.workers.app = app
    app.state.origins = origins
    for routes in (sessions, checkpoints, cells, questions, streams, files, server, _page):
        app.include_router(routes.router)
    app.include_router(server.probe_router)
    app.include_router(chats.router, max_body_size=max(chats.BODY_BYTES, web_limits.request_bytes))
    app.include_router(files.upload_router, max_body_size=web_limits.file_bytes)
    _publish_event_schema(app)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST", "PUT", "PATCH", "DELETE"],
        # `authenticate` may know a user by a cookie, or by any header.
        allow_headers=["*"],
        allow_credentials=authenticate is not None,
    )
    app.add_middleware(AddressGuard, hosts=hosts, origins=origins)
    return app


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()


def _make_state_dir(state_dir: Path) -> Path:
    try:
        state_dir.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"The state folder {str(state_dir)!r} cannot be made: {error.strerror}.") from error
    return state_dir


def _check_addresses(name: str, values: Sequence[str], pattern: str, example: str) -> list[str]:
    """Return the hosts or origins in lower case, or raise `UsageError` for one that does not match `pattern`."""
    cleaned = [value.lower().rstrip("/") for value in ([values] if isinstance(values, str) else values)]
    for value in cleaned:
        if not re.fullmatch(pattern, value):
            raise UsageError(
                f"{name} cannot include {value!r}. Write each entry like {example!r}, with no wildcards."
            )
    return cleaned


def _publish_event_schema(app: FastAPI) -> None:
    """Serve the events' schema, and add it to /openapi.json, where the streaming routes refer to it."""

    @app.get("/events.schema.json")
    def read_event_schema() -> dict[str, Any]:
        """Get the JSON Schema that every event follows."""
        return {"$schema": "https://json-schema.org/draft/2020-12/schema", **event_schema()}

    describe_routes = app.openapi

    def openapi() -> dict[str, Any]:
        description, event = describe_routes(), event_schema("#/components/schemas/{model}")
        description["components"]["schemas"] |= event.pop("$defs") | {"Event": event}
        return description

    app.openapi = openapi  # type: ignore[method-assign]


async def _explain_error(_: Request, error: LangcodeError) -> Response:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 503)
    return _problem(status, str(error))


async def _explain_os_error(_: Request, error: OSError) -> Response:
    return _problem(503, f"The server could not read or write one of its files: {error.strerror}.")


async def _explain_disconnection(*_: object) -> Response:
    return _problem(400, "The request's body was cut short.")


async def _explain_request(_: Request, error: RequestValidationError) -> Response:
    """Answer an invalid request with a `detail` string like every other error, and do not echo the request back."""
    faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}." for fault in error.errors()[:5]]
    if isinstance(error.body, bytes):
        faults = ["Send the body as JSON, with the header 'Content-Type: application/json'."]
    return _problem(422, " ".join(faults))


def _problem(status: int, detail: str) -> Response:
    # `detail` may quote a request that has lone surrogates, which JSONResponse cannot encode.
    return Response(json.dumps({"detail": detail}), status, media_type="application/json")
