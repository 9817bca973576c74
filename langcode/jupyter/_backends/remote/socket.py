"""One kernel's WebSocket, which comes back by itself after a break."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import sys
from collections import deque
from collections.abc import Awaitable, Callable

import anyio
from websockets import ConnectionClosed, State
from websockets.asyncio.client import ClientConnection

from langcode._support.loops import core
from langcode.errors import RemoteError
from langcode.jupyter._backends.interface import Message
from langcode.jupyter._backends.remote import frames as _frames

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0
_ATTEMPT_SECONDS = 10


class Socket:
    """Writes each message at most once. During a break, those not yet written wait in `outbox`."""

    def __init__(
        self,
        connect: Callable[[], Awaitable[ClientConnection]],
        on_message: Callable[[Message], None],
        on_break: Callable[[], None],
    ) -> None:
        self._connect, self._on_message, self._on_break = connect, on_message, on_break
        self.outbox: deque[tuple[str, Message]] = deque()
        self.broken_at: float | None = None
        """On the loop's clock, while there is no connection."""
        self.trouble = ""
        """Why the last connection, or attempt at one, failed."""
        self.largest_frame = 0
        """Of those written since this was last reset."""
        self._has_waiting = asyncio.Event()
        self._connection: ClientConnection | None = None
        self._reading: asyncio.Future[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._connection is not None and self.broken_at is None

    @property
    def is_binary(self) -> bool:
        return self._connection is not None and self._connection.subprotocol == _frames.BINARY_PROTOCOL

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
                    if message := _frames.decode(frame, binary=binary):
                        with contextlib.suppress(KeyError, TypeError, AttributeError):  # A malformed content.
                            self._on_message(message)
            except ConnectionClosed as error:
                self.broken_at, self.trouble = core.loop.time(), f"The connection ended: {error}."
            finally:
                writing.cancel()
            self._on_break()
            connection = self._connection = await self._reconnect()
            self.broken_at = None

    async def _write(self, connection: ClientConnection, binary: bool) -> None:
        with contextlib.suppress(ConnectionClosed):
            while connection.state is State.OPEN:
                if self.outbox:
                    frame = _frames.encode(*self.outbox.popleft(), binary=binary)
                    self.largest_frame = max(self.largest_frame, len(frame))
                    await connection.send(frame, text=not binary)
                else:
                    self._has_waiting.clear()
                    await self._has_waiting.wait()

    async def _reconnect(self) -> ClientConnection:
        """The first pause lets the server see us leave, since only then does it keep messages for us."""
        pause = _FIRST_PAUSE_SECONDS
        while True:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            try:
                with anyio.move_on_after(_ATTEMPT_SECONDS):
                    return await self._connect()
            except RemoteError as error:
                self.trouble = str(error)


def _acknowledge(connection: ClientConnection) -> None:
    """The server holds small frames until the last is acknowledged, which Linux would put off for 40 ms."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):  # It is closed by now.
            connection.transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1
            )
