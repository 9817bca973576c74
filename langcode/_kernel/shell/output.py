"""Sends all output of langcode's own kernel to the host, through the pipe that is also its standard output.

Once a write to a pipe returns, the data has left the process. So output survives a crash in the next
instruction, arrives during a long call into C, and stays in order with what subprocesses write. If the host is
busy, the writer waits and nothing is dropped. ZeroMQ's iopub socket does none of that, so it is used only for
other Jupyter clients.

Standard output is written as it is. Standard error, iopub messages and replies are written in between as
frames. A frame is the kernel's mark (random bytes that the host chose), one byte for its kind, two for its
length, and the payload. Each is small enough to be written atomically, so a long message takes several frames.
"""

from __future__ import annotations

import io
import os
import select
import threading
from collections.abc import Callable
from os import getpid, write  # Imported by name, so that a cell that patches `os` cannot break output.
from typing import Any

from .stdio import ByteStream

MARK_BYTES = 8
HEADER_BYTES = MARK_BYTES + 3
STDERR, MESSAGE, MESSAGE_START, MESSAGE_MIDDLE, MESSAGE_END = b"e=[+]"
"""The kinds of frame: standard error, a whole message, and the first, a middle and the last part of a message."""
REPLY_START = b'{"msg_type": "execute_reply"'
"""How the JSON of a reply begins, so that the host can recognise a reply without parsing it."""

_PAYLOAD_BYTES = select.PIPE_BUF - HEADER_BYTES
_ENCODE_CHARS = 1 << 20


class OutputPipe:
    """The kernel's end of the pipe. Before `connect`, both streams go to standard output, without frames."""

    def __init__(self) -> None:
        self.descriptor = 1
        self.echo: Callable[[str, bytes], None] | None = None
        """If set, this is also called with the stream's name and the bytes, for other Jupyter clients."""
        self._mark = b""
        self._pid = 0

    def connect(self, descriptor: int, mark: bytes) -> None:
        """Write to `descriptor` from now on, and start each frame with `mark`."""
        self.descriptor, self._mark, self._pid = descriptor, mark, getpid()
        self._lock = threading.RLock()
        self.echo = None

    def disconnect(self) -> None:
        self.descriptor, self._mark, self._pid = 1, b"", 0

    @property
    def is_ours(self) -> bool:
        """Whether this is the process that connected. False in a child that a cell has forked."""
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
            except BlockingIOError:  # A subprocess, such as Node.js, made the shared pipe non-blocking.
                os.set_blocking(self.descriptor, True)


class TextStream(io.TextIOBase):
    """The kernel's `sys.stdout` or `sys.stderr`, which is unbuffered.

    The same object is kept in every fork, because logging handlers hold a reference to it.
    """

    encoding = "utf-8"
    errors = "backslashreplace"
    line_buffering = write_through = True
    mode = "w"

    def __init__(self, pipe: OutputPipe, name: str) -> None:
        self._pipe, self._name = pipe, name
        self.buffer = ByteStream(name, pipe.write_stream)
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
        """Do nothing. Scripts call this to get UTF-8 or line buffering, and the stream already has both."""

    def close(self) -> None:
        """Do nothing, because later cells need the stream."""
