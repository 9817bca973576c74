"""A link: the host's private connection to a supervisor, a template, a kernel or a checkpoint.

It is a pair of Unix sockets. Each message is one line of JSON, and may bring open descriptors with it.
"""

from __future__ import annotations

import json
import math
import os
import select
import socket
from collections.abc import Sequence
from typing import Any


def encode(message: dict[str, Any], descriptors: Sequence[int] = ()) -> bytes:
    """Return a message's line. It includes the number of descriptors, so that the receiver can share them out."""
    return json.dumps({**message, "descriptors": len(descriptors)}).encode() + b"\n"


class Link:
    """One end of a link. A message of more than `max_bytes` is treated as if the other end had closed."""

    def __init__(self, descriptor: int, max_bytes: float = math.inf) -> None:
        self._max_bytes = max_bytes
        os.set_inheritable(descriptor, False)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        self._buffer = bytearray()
        self._descriptors: list[int] = []

    def fileno(self) -> int:
        return self.socket.fileno()

    def is_readable(self, seconds: float = 0) -> bool:
        """Whether data arrives, or the other end closes, within this many seconds."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def send(self, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        """Send a message. The receiver finds its own copies of the descriptors under the key "descriptors"."""
        data = encode(message, descriptors)
        sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
        if sent < len(data):
            self.socket.sendall(data[sent:])

    def receive(self, max_descriptors: int = 16) -> list[dict[str, Any]]:
        """Read once, and return the messages that are now complete. Raises EOFError if the other end has closed.

        If this process has run out of descriptors, a message has fewer of them than were sent.
        """
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, max_descriptors)
        except ConnectionError as error:
            raise EOFError from error
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors += descriptors
        if not data or len(self._buffer) > self._max_bytes:
            raise EOFError
        self._buffer += data
        if b"\n" not in data:
            return []
        *lines, self._buffer = self._buffer.split(b"\n")
        messages = [json.loads(line) for line in lines]
        for message in messages:
            count = message.get("descriptors", 0)
            message["descriptors"], self._descriptors = self._descriptors[:count], self._descriptors[count:]
        return messages

    def receive_one(self) -> dict[str, Any]:
        """Wait for a message. Use this only if the sender waits for an answer, since a second message would be lost."""
        while not (messages := self.receive()):
            pass
        return messages[0]

    def close(self) -> None:
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())
