"""Serves MCP over streamable HTTP. It checks each request's origin and token, and keeps a session for each client."""

from __future__ import annotations

import contextlib
import functools
import re
import secrets
import time
from collections.abc import AsyncIterator, Collection, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import anyio
from mcp.server.mcpserver import Context
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import INVALID_REQUEST
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from langcode._support.arguments import describe
from langcode._support.loops import Job, Loop, wait
from langcode.errors import KernelError
from langcode.frontends._mcp.server import KernelSource, build_server
from langcode.frontends._mcp.tools import KernelTools
from langcode.tools import Tool

_IDLE_CHECKS = 10
"""How often a client is checked for being idle, within one idle period."""
_MAX_EXPIRED = 1000
_LOOPBACK_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


class _Client:
    """One client's tools, and what is needed to tell when they have gone unused.

    Attributes:
        tools: Ready once the client's kernel has started.
        requests: How many of its calls are in progress.
        used_at: When it was last active, by `time.monotonic`.
        job: The task that keeps its session open. Cancelling the task closes the session.
    """

    def __init__(self) -> None:
        self.tools: Future[KernelTools] = Future()
        self.requests = 0
        self.used_at = time.monotonic()
        self.job: Job[None] | None = None


class HttpApp:
    """An ASGI app that serves MCP at /mcp. A client's kernel starts when the client first calls a tool.

    A request with an Origin header must come from a page on this machine, or from one of `origins`.
    """

    def __init__(
        self,
        kernels: KernelSource,
        exposed: Mapping[str, Tool],
        token: str,
        max_clients: int,
        idle: timedelta,
        origins: Collection[str] = (),
    ) -> None:
        self._origins = {origin.lower().removesuffix("/") for origin in origins}
        self._kernels, self._token = kernels, token
        self._max_clients, self._idle_seconds = max_clients, idle.total_seconds()
        self._clients: dict[str, _Client] = {}
        self._expired: dict[str, None] = {}
        """The clients whose kernels were closed for being idle, and who have not been told yet. Oldest first."""
        # `_refusal` checks Origin before the token. Host is not checked, since a proxy may give the server any name.
        security = TransportSecuritySettings(enable_dns_rebinding_protection=False)
        server = build_server(self._tools_for, kernels, exposed)
        self._app = server.streamable_http_app(transport_security=security)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if refusal := self._refusal(HTTPConnection(scope)):
            return await refusal(scope, receive, send)
        return await self._serve(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> JSONResponse | None:
        """Return an error response if the origin or the token is wrong, or if the client cannot be identified."""
        for origin in map(str.lower, request.headers.getlist("origin")):
            if origin not in self._origins and not _LOOPBACK_ORIGIN.fullmatch(origin):
                return _error(403, f"The origin {origin!r:.200} is not allowed. Add it with --allow-origin.")
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode(), self._token.encode()):
            return _error(401, "Send the server's token in the header `Authorization: Bearer TOKEN`.")
        version = request.headers.get("mcp-protocol-version", HANDSHAKE_PROTOCOL_VERSIONS[-1])
        if version not in HANDSHAKE_PROTOCOL_VERSIONS and not request.query_params.get("client"):
            # On this error, a client that also knows an earlier version with sessions falls back to that version.
            return _error(
                400,
                f"MCP {version} has no sessions, so the server cannot tell which kernel is yours. "
                "Add ?client=NAME to the URL.",
            )
        return None

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
        # DELETE ends an MCP session, and its kernel with it. A kernel that was named with ?client= stays.
        if scope["method"] == "DELETE":
            client = self._clients.pop(f"session {HTTPConnection(scope).headers.get('mcp-session-id')}", None)
            if client is not None and client.job is not None:
                client.job.cancel()

    @contextlib.asynccontextmanager
    async def _tools_for(self, context: Context[Any, Any]) -> AsyncIterator[KernelTools]:
        """Find the tools of the client that made this request, and start its kernel if it has none."""
        request: Any = context.request_context.request
        name = request.query_params.get("client")
        key = f"name {name}" if name else f"session {request.headers['mcp-session-id']}"
        if key in self._expired:
            del self._expired[key]
            raise KernelError(
                f"Nothing ran. This client's kernel was closed after {describe(self._idle_seconds)} without "
                "use, with its variables and checkpoints. The next call starts a new one."
            )
        if key not in self._clients:
            if len(self._clients) >= self._max_clients:
                raise KernelError(
                    f"All {self._max_clients} kernels of this server are in use. Try again later."
                )
            self._clients[key] = new = _Client()
            new.job = Job(Loop.current(), functools.partial(self._keep_session, key, new))
        client = self._clients[key]
        client.requests += 1
        try:
            yield await wait(client.tools)
        finally:
            client.requests -= 1
            client.used_at = time.monotonic()

    async def _keep_session(self, key: str, client: _Client) -> None:
        """Open a client's session, and keep it open until it has been idle for too long or this task is cancelled."""
        try:
            async with self._kernels.open() as jupyter:
                tools = KernelTools(jupyter, self._kernels.timeout, self._kernels.wait)
                client.tools.set_result(tools)
                client.used_at = time.monotonic()
                while time.monotonic() - client.used_at < self._idle_seconds:
                    await anyio.sleep(self._idle_seconds / _IDLE_CHECKS)
                    if client.requests or tools.cells.running:
                        client.used_at = time.monotonic()
                self._expired = dict.fromkeys([*self._expired, key][-_MAX_EXPIRED:])
                del self._clients[key]
        except Exception as error:
            if not client.tools.done():
                client.tools.set_exception(error)
        finally:
            if self._clients.get(key) is client:
                del self._clients[key]
            if not client.tools.done():
                client.tools.set_exception(KernelError("The client's session has ended."))


def _error(status: int, message: str) -> JSONResponse:
    body = {"jsonrpc": "2.0", "id": None, "error": {"code": INVALID_REQUEST, "message": message}}
    return JSONResponse(body, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
