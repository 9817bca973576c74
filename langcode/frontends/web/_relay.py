"""Carries one HTTP request from one worker to another, and its response back, as ASGI messages on a connection.

A message is two lengths, then its fields in JSON, and then its body. `_forwarding.py` decides what to send where.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import struct
from collections.abc import AsyncIterator, Iterable
from typing import Any

from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from langcode._support.arguments import to_seconds
from langcode._support.telemetry import log
from langcode.frontends.web._settings import WebLimits

_LENGTHS = struct.Struct("!II")
_PLAIN_SCOPE = (
    "type",
    "http_version",
    "method",
    "scheme",
    "path",
    "root_path",
    "app_root_path",
    "client",
    "server",
)


class WorkerConnection:
    """One end of a connection between two workers. It is used for one request."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def send(self, fields: dict[str, Any], body: bytes = b"") -> None:
        """Send a message, and wait while the other end is behind. If it has gone, `receive` is what says so."""
        if not self.writer.is_closing():
            text = json.dumps(fields).encode()
            self.writer.write(_LENGTHS.pack(len(text), len(body)) + text + body)
            with contextlib.suppress(OSError):
                await self.writer.drain()

    async def receive(self) -> Message | None:
        """Return the next message with its `body`, or None if the other end has gone."""
        try:
            text_bytes, body_bytes = _LENGTHS.unpack(await self.reader.readexactly(_LENGTHS.size))
            data = await self.reader.readexactly(text_bytes + body_bytes)
        except (EOFError, OSError):
            return None
        return {**json.loads(data[:text_bytes]), "body": data[text_bytes:]}

    def close(self) -> None:
        if not self.writer.is_closing():
            self.writer.transport.abort()  # An ordinary close would wait for a stalled worker to read.


def _as_text(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


def _as_bytes(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


# The worker that the client reached


async def pass_on(
    request: Request, more_scope: dict[str, Any], connection: WorkerConnection, limits: WebLimits
) -> RelayedResponse:
    """Send a request to the other worker, and return its response, whose body is still to come.

    The route may have read the request's body whole, or not at all. `more_scope` is added to the ASGI scope.
    """
    scope = {name: request.scope[name] for name in _PLAIN_SCOPE if name in request.scope} | more_scope
    # This worker has checked the origin, and adds the CORS headers to the response.
    scope["headers"] = _as_text(header for header in request.headers.raw if header[0] != b"origin")
    await connection.send({"scope": scope}, request.scope["query_string"])

    async def send_body() -> None:
        async for chunk in request.stream():
            await connection.send({"type": "http.request", "more_body": True}, chunk)
        await connection.send({"type": "http.request"})

    # The other worker may refuse an upload without reading it, so its answer is awaited meanwhile.
    sending, answering = asyncio.create_task(send_body()), asyncio.create_task(connection.receive())
    try:
        await asyncio.wait([sending, answering], return_when=asyncio.FIRST_COMPLETED)
        if sending.done():
            sending.result()
        start = await answering
    finally:
        sending.cancel()
        answering.cancel()
    if start is None:
        raise HTTPException(
            502,
            "The worker that ran this session ended before it answered. The request may have taken effect, "
            "so it was not sent again. The session's events show what happened.",
        )
    return RelayedResponse(request, start, connection, limits)


class RelayedResponse(EventSourceResponse):
    """The other worker's response, of any type.

    The base class sends bytes as they are. It also ends a stream at shutdown, and if its client stalls.

    Attributes:
        is_endless: Whether it follows a session's events, so that a shutdown need not wait for it.
        ended: Is done once the response has been sent, or has failed.
    """

    def __init__(
        self, request: Request, start: Message, connection: WorkerConnection, limits: WebLimits
    ) -> None:
        is_stream = dict(start["headers"]).get("content-type", "").startswith(self.media_type)
        self.is_endless = is_stream and request.method == "GET"
        super().__init__(
            self._chunks(),
            start["status"],
            ping=0,  # The other worker sends those.
            send_timeout=to_seconds(limits.stall),
            shutdown_grace_period=0 if self.is_endless else to_seconds(limits.grace) or 0,
        )
        self.raw_headers = _as_bytes(start["headers"])
        self.ended = asyncio.Future[None]()
        self._connection = connection

    async def _chunks(self) -> AsyncIterator[bytes]:
        while message := await self._connection.receive():
            if message["body"]:
                yield message["body"]
            if not message.get("more_body"):
                return
        raise EOFError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # The server drops the connection of an unfinished response, so the client knows that it was cut short.
            with contextlib.suppress(SendTimeoutError, EOFError):
                await super().__call__(scope, receive, send)
        finally:
            self._connection.close()
            self.ended.set_result(None)


# The worker that runs the session


async def answer_passed_on(app: ASGIApp, first: Message, connection: WorkerConnection) -> None:
    """Have the app answer a request. `first` is the message with which `pass_on` began."""
    scope = first["scope"] | {"headers": _as_bytes(first["scope"]["headers"]), "query_string": first["body"]}
    is_complete = False

    async def receive() -> Message:
        return await connection.receive() or {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        nonlocal is_complete
        if message["type"] == "http.response.start":
            await connection.send({"status": message["status"], "headers": _as_text(message["headers"])})
        else:
            await connection.send({"more_body": message.get("more_body")}, message.get("body", b""))
            is_complete = not message.get("more_body")

    try:
        await app(scope, receive, send)
    except Exception:
        log.getChild("web").exception("A request that another worker had passed on failed.")
    # Closing with some of the request unread would reset the connection, and could lose the response.
    with contextlib.suppress(OSError):
        while is_complete and await connection.reader.read(1 << 16):
            pass
