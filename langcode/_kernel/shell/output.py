"""How a kernel's output reaches its host: in order, through the pipe that is also its standard output.

A write to a pipe is done when it returns. So output survives a crash in the next instruction, arrives during
a long C call, keeps its place among what subprocesses write, and waits for a busy host instead of being
dropped. ZeroMQ's iopub socket has none of those properties, and is left for other Jupyter clients.

Standard output goes as it is. Standard error, iopub messages and replies go between its bytes as frames: the
kernel's random mark, a kind, a two-byte length and the payload, in one write small enough to be atomic.
"""

from __future__ import annotations

import io
import os
import select
import threading
from collections.abc import Callable
from os import getpid, write  # Bound now, since a cell may patch `os`.
from typing import Any

MARK_BYTES = 8
HEADER_BYTES = MARK_BYTES + 3
STDERR, MESSAGE, MESSAGE_START, MESSAGE_MIDDLE, MESSAGE_END = b"e=[+]"
REPLY_START = b'{"msg_type": "execute_reply"'

_PAYLOAD_BYTES = select.PIPE_BUF - HEADER_BYTES
_ENCODE_CHARS = 1 << 20


class OutputPipe:
    """The writing end of the pipe. Until `connect`, it is plain standard output without messages."""

    def __init__(self) -> None:
        self.descriptor = 1
        self.echo: Callable[[str, bytes], None] | None = None
        """Also gets stream output, by the stream's name."""
        self._mark = b""
        self._pid = 0

    def connect(self, descriptor: int, mark: bytes) -> None:
        """Write to the host from this process, and frame messages with `mark`."""
        self.descriptor, self._mark, self._pid = descriptor, mark, getpid()
        self._lock = threading.RLock()
        self.echo = None

    def disconnect(self) -> None:
        self.descriptor, self._mark, self._pid = 1, b"", 0

    @property
    def is_ours(self) -> bool:
        """False in a process that a cell has forked."""
        return getpid() == self._pid

    def write_stream(self, name: str, data: bytes) -> None:
        if name == "stdout" or not self._mark:
            self._write(data)
        else:
            for start in range(0, len(data), _PAYLOAD_BYTES):
                self._write_frame(STDERR, data[start : start + _PAYLOAD_BYTES])
        if self.echo is not None and self.is_ours:
            self.echo(name, data)

    def write_message(self, data: bytes) -> None:
        with self._lock:
            if len(data) <= _PAYLOAD_BYTES:
                self._write_frame(MESSAGE, data)
                return
            for start in range(0, len(data), _PAYLOAD_BYTES):
                end = start + _PAYLOAD_BYTES
                kind = MESSAGE_START if start == 0 else MESSAGE_MIDDLE if end < len(data) else MESSAGE_END
                self._write_frame(kind, data[start:end])

    def _write_frame(self, kind: int, payload: bytes) -> None:
        self._write(b"%b%c%b%b" % (self._mark, kind, len(payload).to_bytes(2, "big"), payload))

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[write(self.descriptor, data) :]
            except BlockingIOError:  # A subprocess, such as Node.js, changed the mode that it shares with us.
                os.set_blocking(self.descriptor, True)


class _PipeByteStream(io.BufferedIOBase):
    def __init__(self, pipe: OutputPipe, name: str) -> None:
        self._pipe, self._name = pipe, name
        self.name = f"<{name}>"

    def write(self, data: Any) -> int:
        whole = bytes(memoryview(data))
        self._pipe.write_stream(self._name, whole)
        return len(whole)

    def fileno(self) -> int:
        return 1 if self._name == "stdout" else 2

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Later cells still need it."""


class TextStream(io.TextIOBase):
    """`sys.stdout` or `sys.stderr`: unbuffered, and the same object in every fork, as log handlers need."""

    encoding = "utf-8"
    errors = "backslashreplace"
    line_buffering = write_through = True
    mode = "w"

    def __init__(self, pipe: OutputPipe, name: str) -> None:
        self._pipe, self._name = pipe, name
        self.buffer = _PipeByteStream(pipe, name)
        self.name = self.buffer.name

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        for start in range(0, len(text), _ENCODE_CHARS):
            piece = text[start : start + _ENCODE_CHARS]
            self._pipe.write_stream(self._name, piece.encode("utf-8", "backslashreplace"))
        return len(text)

    def fileno(self) -> int:
        return self.buffer.fileno()

    def writable(self) -> bool:
        return True

    def detach(self) -> Any:
        return self.buffer

    def reconfigure(self, **_: object) -> None:
        """Scripts call this to get UTF-8 or line buffering, and have both already."""

    def close(self) -> None:
        """Later cells still need it."""
