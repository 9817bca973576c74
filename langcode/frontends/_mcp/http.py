"""Streamable HTTP: a token, and a kernel for each client."""

from __future__ import annotations

import contextlib
import functools
import secrets
import time
from collections.abc import AsyncIterator, Mapping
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
from langcode.frontends._mcp.kernels import KernelSource
from langcode.frontends._mcp.server import build_server
from langcode.frontends._mcp.tools import KernelTools
from langcode.tools import Tool

_IDLE_CHECKS = 10
_REMEMBERED = 1000


class _Client:
    def __init__(self) -> None:
        self.tools: Future[KernelTools] = Future()
        self.requests = 0
        self.used_at = time.monotonic()
        self.job: Job[None] | None = None


class HttpApp:
    """An ASGI app that serves MCP at /mcp. A client's kernel starts at its first call of a tool."""

    def __init__(
        self,
        kernels: KernelSource,
        exposed: Mapping[str, Tool],
        token: str,
        max_clients: int,
        idle: timedelta,
    ) -> None:
        self._kernels, self._token = kernels, token
        self._max_clients, self._idle_seconds = max_clients, idle.total_seconds()
        self._clients: dict[str, _Client] = {}
        self._expired: dict[str, None] = {}
        # A page on another site cannot send the token, so the Host header needs no check of its own.
        security = TransportSecuritySettings(enable_dns_rebinding_protection=False)
        server = build_server(self._tools_for, kernels, exposed)
        self._app = server.streamable_http_app(transport_security=security)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        await (self._refusal(request) or self._serve)(scope, receive, send)
        return None

    def _refusal(self, request: HTTPConnection) -> JSONResponse | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode(), self._token.encode()):
            return _error(401, "Send the server's token in the header `Authorization: Bearer TOKEN`.")
        version = request.headers.get("mcp-protocol-version", HANDSHAKE_PROTOCOL_VERSIONS[-1])
        if version not in HANDSHAKE_PROTOCOL_VERSIONS and not request.query_params.get("client"):
            # Such a client then falls back to a version with sessions, if it knows one.
            return _error(
                400, f"MCP {version} has no sessions. To name your kernel, add ?client=NAME to the URL."
            )
        return None

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
        if scope["method"] == "DELETE":  # The session has ended. A named kernel outlives it.
            client = self._clients.pop(f"session {HTTPConnection(scope).headers.get('mcp-session-id')}", None)
            if client is not None and client.job is not None:
                client.job.cancel()

    @contextlib.asynccontextmanager
    async def _tools_for(self, context: Context[Any, Any]) -> AsyncIterator[KernelTools]:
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
            new.job = Job(Loop.current(), functools.partial(self._keep, key, new))
        client = self._clients[key]
        client.requests += 1
        try:
            yield await wait(client.tools)
        finally:
            client.requests -= 1
            client.used_at = time.monotonic()

    async def _keep(self, key: str, client: _Client) -> None:
        """Hold a client's kernel until it has been idle for too long, or this is cancelled."""
        try:
            async with self._kernels.open() as jupyter:
                tools = KernelTools(jupyter, self._kernels.timeout, self._kernels.wait)
                client.tools.set_result(tools)
                client.used_at = time.monotonic()
                while time.monotonic() - client.used_at < self._idle_seconds:
                    await anyio.sleep(self._idle_seconds / _IDLE_CHECKS)
                    if client.requests or tools.cells.running:
                        client.used_at = time.monotonic()
                self._expired = dict.fromkeys([*self._expired, key][-_REMEMBERED:])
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
