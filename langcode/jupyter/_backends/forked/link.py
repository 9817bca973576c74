"""The host's ends of links and output pipes. The core loop reads and writes them without ever blocking.

A link is a private connection to a supervisor, a template, a kernel or a checkpoint (`_kernel/process/link.py`).
"""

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
from langcode.jupyter._backends.local.process import OUTPUT_TAIL_BYTES

_MAX_MESSAGE_BYTES = 8 << 20


class HostLink:
    """A new link, seen from the host. The other process may run untrusted code, so any fault just closes the link.

    Args:
        first_descriptors: How many descriptors the other process may send with its first message. It may send
            none after that.
        near: The host's end of a link whose other end has been handed out already. Default: a new link is made.

    Attributes:
        far_end: The descriptor to give to the other process.
        first: A future of the other process's first message. Its result is None if the link closed without one.
        on_message: Called with each message, and with None when the link closes.
    """

    def __init__(self, first_descriptors: int = 0, near: socket.socket | None = None) -> None:
        self.far_end = -1
        if near is None:
            near, far = socket.socketpair()
            self.far_end = far.detach()
        self._link = Link(near.detach(), _MAX_MESSAGE_BYTES)
        self._link.socket.setblocking(False)
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()
        """What did not fit in the socket yet: the rest of each message, and copies of its unsent descriptors."""
        self._max_descriptors = first_descriptors
        self.first: asyncio.Future[dict[str, Any] | None] = core.loop.create_future()
        self.on_message: Callable[[dict[str, Any] | None], None] = lambda message: None
        self.is_open = True
        core.loop.add_reader(self._link.fileno(), self._read)

    def close_far_end(self) -> None:
        """Close the host's copy of `far_end`. Call this once it has been sent to the other process."""
        if self.far_end >= 0:
            os.close(self.far_end)
            self.far_end = -1

    def send(self, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        """Send a message. This never blocks or raises: a failure closes the link.

        The caller may close its `descriptors` as soon as this returns.
        """
        data, sent = memoryview(encode(message, descriptors)), 0
        try:
            if not self._unsent:
                sent = self._send_some(data, descriptors)
            if sent < len(data):
                copies: list[int] = []
                self._unsent.append((data[sent:], copies))
                if not sent:  # Descriptors travel with a message's first byte.
                    copies.extend(map(os.dup, descriptors))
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
            self._read()  # The other process may have sent an error message before it closed its end.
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
            self._deliver(message)

    def _deliver(self, message: dict[str, Any] | None) -> None:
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
            self._deliver(None)

    def close_unclaimed(self) -> None:
        """Close the descriptors that are still listed in the first message, as when its reader was cancelled."""
        descriptors = ((self.first.done() and self.first.result()) or {}).get("descriptors", [])
        while descriptors:
            os.close(descriptors.pop())

    def close_in_fork(self) -> None:
        """Close the copy of the link that a fork of the host has inherited, without using the parent's core loop."""
        self._link.close()

    def hang_up(self) -> None:
        """Shut the socket down, so that the other process acts as if the host had ended. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RDWR)


class OutputTail:
    """A pipe for a process's standard output and error. It keeps the end of the output, to explain a failed start.

    Args:
        on_output: Called with each piece of the output as it arrives.

    Attributes:
        far_end: The descriptor to give to the process. The caller closes it.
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
                self._tail = (self._tail + data)[-OUTPUT_TAIL_BYTES:]
                if self._on_output is not None:
                    self._on_output(self._decoder.decode(data))
            else:
                self.close()

    def text(self) -> str:
        """Read what is waiting in the pipe, and return the end of the output."""
        if self._reader >= 0:
            self._read()
        return self._tail.decode(errors="replace").strip()

    def close(self) -> None:
        if self._reader >= 0:
            core.loop.remove_reader(self._reader)
            os.close(self._reader)
            self._reader = -1
