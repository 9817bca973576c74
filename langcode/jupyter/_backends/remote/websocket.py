"""Carries one kernel's messages over a WebSocket, and reconnects after a break.

jupyter_client knows only ZeroMQ, so the frames are encoded here. jupyter_server has an encoder, but a client
should not need the server installed, and that encoder leaves out binary buffers.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import socket
import struct
import sys
from collections import deque
from collections.abc import Awaitable, Callable

import anyio
from websockets import ConnectionClosed, State
from websockets.asyncio.client import ClientConnection

from langcode._support.loops import core
from langcode.errors import RemoteError
from langcode.jupyter._backends.interface import Message

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0
_ATTEMPT_SECONDS = 10

BINARY_PROTOCOL = "v1.kernel.websocket.jupyter.org"

_PARTS = ("header", "parent_header", "metadata", "content")
_NUMBER = struct.Struct("<Q")
"""The type of the numbers at the start of a binary frame.

The first says how many offsets follow. The offsets say where the channel's name, each of `_PARTS` and each
buffer begin, and where the frame ends.
"""


class KernelWebSocket:
    """A connection that writes each message at most once, so that no cell can run twice.

    During a break, messages that have not been written yet wait in `outbox`.
    """

    def __init__(
        self,
        connect: Callable[[], Awaitable[ClientConnection]],
        on_message: Callable[[Message], None],
        on_break: Callable[[], None],
    ) -> None:
        self._connect, self._on_message, self._on_break = connect, on_message, on_break
        self.outbox: deque[tuple[str, Message]] = deque()
        self.broken_at: float | None = None
        """When the connection broke, on the event loop's clock. None once it is back."""
        self.last_error = ""
        """Why the connection, or the last attempt to reconnect, failed. It is a whole sentence."""
        self.largest_frame = 0
        """The size of the largest frame written since this was set to 0. A server disconnects if one is too large."""
        self._has_waiting = asyncio.Event()
        self._connection: ClientConnection | None = None
        self._reading: asyncio.Future[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._connection is not None and self.broken_at is None

    @property
    def is_binary(self) -> bool:
        return self._connection is not None and self._connection.subprotocol == BINARY_PROTOCOL

    async def open(self) -> None:
        self._connection = await self._connect()
        self._reading = core.spawn(self._read_and_reconnect(self._connection))

    def send(self, channel: str, message: Message) -> None:
        self.outbox.append((channel, message))
        self._has_waiting.set()

    async def close(self) -> None:
        if self._reading is not None:
            self._reading.cancel()
            await asyncio.wait([self._reading])
        if self._connection is not None:
            await self._connection.close()

    async def _read_and_reconnect(self, connection: ClientConnection) -> None:
        while True:
            binary = self.is_binary
            writing = core.spawn(self._write(connection, binary))
            try:
                while True:
                    frame = await connection.recv(decode=False)
                    _acknowledge(connection)
                    if message := _decode(frame, binary=binary):
                        # A message with malformed content is skipped.
                        with contextlib.suppress(KeyError, TypeError, AttributeError):
                            self._on_message(message)
            except ConnectionClosed as error:
                self.broken_at, self.last_error = core.loop.time(), f"The connection ended: {error}."
            finally:
                writing.cancel()
            self._on_break()
            connection = self._connection = await self._reconnect()
            self.broken_at = None

    async def _write(self, connection: ClientConnection, binary: bool) -> None:
        with contextlib.suppress(ConnectionClosed):
            while connection.state is State.OPEN:
                if self.outbox:
                    frame = _encode(*self.outbox.popleft(), binary=binary)
                    self.largest_frame = max(self.largest_frame, len(frame))
                    await connection.send(frame, text=not binary)
                else:
                    self._has_waiting.clear()
                    await self._has_waiting.wait()

    async def _reconnect(self) -> ClientConnection:
        """Try to connect until it works, with longer and longer pauses.

        There is a pause before the first attempt too. The server starts to keep messages for us only once it
        has seen us leave.
        """
        pause = _FIRST_PAUSE_SECONDS
        while True:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            try:
                with anyio.move_on_after(_ATTEMPT_SECONDS):
                    return await self._connect()
            except RemoteError as error:
                self.last_error = str(error)


def _acknowledge(connection: ClientConnection) -> None:
    """Make TCP acknowledge received data at once.

    The server holds back a small frame until the previous one is acknowledged, and Linux would delay that by 40
    ms.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):  # The connection has just closed.
            connection.transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1
            )


def _encode(channel: str, message: Message, *, binary: bool) -> bytes:
    """Return a message as a frame: in the binary protocol, or as JSON for a server or proxy that lacks it."""
    if not binary:
        return _dump({**message, "channel": channel})
    parts = [channel.encode(), *(_dump(message[part]) for part in _PARTS), *message.get("buffers", ())]
    offsets = itertools.accumulate(map(len, parts), initial=_NUMBER.size * (len(parts) + 2))
    return b"".join([*map(_NUMBER.pack, (len(parts) + 1, *offsets)), *parts])


def _decode(frame: bytes, *, binary: bool) -> Message | None:
    """Return the message in a frame, or None if the frame is malformed.

    Without the binary protocol, a frame with buffers also gives None. Only widgets send those.
    """
    try:
        if binary:
            offsets = sorted(struct.unpack_from(f"<{_NUMBER.unpack_from(frame)[0]}Q", frame, _NUMBER.size))
            pieces = (frame[start:end] for start, end in itertools.pairwise(offsets[1:]))
            message = {part: json.loads(next(pieces, b"").decode(errors="replace")) for part in _PARTS}
            message["buffers"] = list(pieces)
        else:
            message = json.loads(frame.decode(errors="replace"))
        message["msg_type"] = message["header"]["msg_type"]
        message["parent_header"] = message.get("parent_header") or {}
        is_valid = isinstance(message["parent_header"], dict) and isinstance(message["content"], dict)
    except (ValueError, TypeError, KeyError, RecursionError, struct.error):
        return None
    return message if is_valid else None


def _dump(value: object) -> bytes:
    # Servers limit a frame's size, and \u escapes would triple the size of some languages' text. So only lone
    # surrogates, which UTF-8 cannot encode, are escaped.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
