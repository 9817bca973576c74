"""The host's private connection to a supervisor, template, kernel or checkpoint. It carries JSON and descriptors."""

from __future__ import annotations

import json
import math
import os
import select
import socket
from collections.abc import Sequence
from typing import Any


def encode(message: dict[str, Any], descriptors: Sequence[int] = ()) -> bytes:
    """Return a message as it is sent."""
    return json.dumps({**message, "descriptors": len(descriptors)}).encode() + b"\n"


class Link:
    """One end of a Unix socket pair. A message of more than `max_bytes` counts as the end."""

    def __init__(self, descriptor: int, max_bytes: float = math.inf) -> None:
        self._max_bytes = max_bytes
        os.set_inheritable(descriptor, False)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        self._buffer = bytearray()
        self._descriptors: list[int] = []

    def fileno(self) -> int:
        return self.socket.fileno()

    def is_readable(self, seconds: float = 0) -> bool:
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
        """Read once, and return the messages that are now whole. Raises EOFError once the other end is gone.

        A process that has run out of descriptors gets fewer than were sent.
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
        """Wait for a message, when the other end sends no second one until this one is answered."""
        while not (messages := self.receive()):
            pass
        return messages[0]

    def close(self) -> None:
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())
