"""The host's private line to a supervisor, template, kernel or checkpoint: JSON and descriptors."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

_MAX_MESSAGE_BYTES = 8 << 20


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Link:
    """One end of a Unix socket pair."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.socket = socket.socket(fileno=descriptor)
        self._buffer = b""
        self._descriptors: list[int] = []

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        data = encode({**message, "descriptors": len(descriptors)})
        sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
        if sent < len(data):
            self.socket.sendall(data[sent:])

    def receive(self, max_descriptors: int = 8) -> list[dict[str, Any]]:
        """Read once, and give the messages that are now whole. Raises EOFError once the other end is gone."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, max_descriptors)
        except ConnectionError as error:
            raise EOFError from error
        if not data or len(self._buffer) > _MAX_MESSAGE_BYTES:
            raise EOFError
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors += descriptors
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        messages = [json.loads(line) for line in lines]
        for message in messages:
            count = message.get("descriptors", 0)
            message["descriptors"], self._descriptors = self._descriptors[:count], self._descriptors[count:]
        return messages

    def close(self) -> None:
        self.socket.close()
