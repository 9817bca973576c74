"""The host's ends of its connections to other processes, read on the core loop."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from langcode._kernel.process.link import Link, encode
from langcode._support.loops import core

_MAX_MESSAGE_BYTES = 8 << 20
_TAIL_BYTES = 4000


class HostLink:
    """The host's end of a `Link`.

    Attributes:
        far_end: The descriptor to give to the other process.
        first: The other process's first message, or None if it left without one.
        on_message: Is called with each message, and with None when the link closes.
    """

    def __init__(self, first_descriptors: int = 0) -> None:
        """The other process may send as many descriptors as `first_descriptors`, with its first message only."""
        near, far = socket.socketpair()
        self.far_end = far.detach()
        self._link = Link(near.detach(), _MAX_MESSAGE_BYTES)
        self._link.socket.setblocking(False)
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()
        self._max_descriptors = first_descriptors
        self.first: asyncio.Future[dict[str, Any] | None] = core.loop.create_future()
        self.on_message: Callable[[dict[str, Any] | None], None] = lambda message: None
        self.is_open = True
        core.loop.add_reader(self._link.fileno(), self._read)

    def close_far_end(self) -> None:
        """Call this once the other process has been sent its end."""
        if self.far_end >= 0:
            os.close(self.far_end)
            self.far_end = -1

    def send(self, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        """Never blocks or raises: a failure closes the link. The caller may close the descriptors at once."""
        data, sent = memoryview(encode(message, descriptors)), 0
        try:
            if not self._unsent:
                sent = self._send_some(data, descriptors)
            if sent < len(data):
                copies: list[int] = []
                self._unsent.append((data[sent:], copies))
                copies.extend(map(os.dup, () if sent else descriptors))
                core.loop.add_writer(self._link.fileno(), self._send_more)
        except OSError:
            self._fail()

    def _send_some(self, data: memoryview, descriptors: Sequence[int]) -> int:
        try:
            if descriptors:
                return socket.send_fds(self._link.socket, [data], descriptors)
            return self._link.socket.send(data)
        except BlockingIOError:
            return 0

    def _send_more(self) -> None:
        data, descriptors = self._unsent[0]
        try:
            sent = self._send_some(data, descriptors)
        except OSError:
            self._fail()
            return
        while sent and descriptors:
            os.close(descriptors.pop())
        self._unsent[0] = data[sent:], descriptors
        if sent == len(data):
            self._unsent.popleft()
        if not self._unsent:
            core.loop.remove_writer(self._link.fileno())

    def _fail(self) -> None:
        if self.is_open and self._link.is_readable():
            self._read()  # The other process may have said why it left.
        self.close()

    def _read(self) -> None:
        try:
            messages = self._link.receive(self._max_descriptors)
        except BlockingIOError:
            return
        except (EOFError, OSError, ValueError, TypeError, AttributeError, RecursionError):
            self.close()
            return
        for message in messages:
            self._max_descriptors = 0
            self._take(message)

    def _take(self, message: dict[str, Any] | None) -> None:
        if not self.first.done():
            self.first.set_result(message)
        self.on_message(message)

    def close(self) -> None:
        self.close_far_end()
        if self.is_open:
            self.is_open = False
            core.loop.remove_reader(self._link.fileno())
            core.loop.remove_writer(self._link.fileno())
            self._link.close()
            while self._unsent:
                for descriptor in self._unsent.pop()[1]:
                    os.close(descriptor)
            self._take(None)

    def close_in_fork(self) -> None:
        """Close this process's copy, in a fork of the host, where the core loop does not run."""
        self._link.close()

    def hang_up(self) -> None:
        """Tell the other process that the host has gone. This may be called from any thread."""
        with contextlib.suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RDWR)


class OutputTail:
    """The last of what a process writes to its standard output and error, to explain a failed start.

    `on_output` is given all of it, as it comes.
    """

    def __init__(self, on_output: Callable[[str], None] | None = None) -> None:
        self._on_output, self._decoder = on_output, codecs.getincrementaldecoder("utf-8")("replace")
        self._reader, self.far_end = os.pipe()
        self._tail = b""
        os.set_blocking(self._reader, False)
        core.loop.add_reader(self._reader, self._read)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._reader, 1 << 16):
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                if self._on_output is not None:
                    self._on_output(self._decoder.decode(data))
            else:
                self.close()

    def text(self) -> str:
        if self._reader >= 0:
            self._read()
        return self._tail.decode(errors="replace").strip()

    def close(self) -> None:
        if self._reader >= 0:
            core.loop.remove_reader(self._reader)
            os.close(self._reader)
            self._reader = -1
