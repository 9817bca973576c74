"""Reading a kernel's output pipes (see `_kernel/shell/output.py`) back into Jupyter messages."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

from langcode._kernel.shell import output
from langcode._support.loops import core
from langcode.jupyter._backends.interface import Message

_READ_BYTES = 1 << 16
_BURST_SECONDS = 0.002
"""After one stream message, more text is gathered for this long. An isolated line goes at once."""
_LINE_SECONDS = 0.02
"""How long the start of a line waits for its end. `print` writes them apart."""
_BATCH_CHARS = 1 << 16
_MIN_MESSAGE_BYTES = 1 << 20
_MAX_REPLY_BYTES = 1 << 30
"""A reply is no output, and may hold the value of an expression."""


class Pipes:
    """The reader of one kernel's two pipes. `far_ends` are to be the kernel's standard output and error."""

    def __init__(self, deliver: Callable[[Message], None], output_bytes: int) -> None:
        self.mark = b"\xff" + os.urandom(output.MARK_BYTES - 1)
        self._deliver = deliver
        self._max_output = self._max_message = max(output_bytes, _MIN_MESSAGE_BYTES)
        self._out, out = os.pipe()
        try:
            self._err, err = os.pipe()
        except OSError:
            os.close(self._out)
            os.close(out)
            raise
        self.far_ends = [out, err]
        self._unparsed = b""
        self._pieces: list[bytes] = []
        self._piece_bytes = 0
        self._decoders = {source: codecs.getincrementaldecoder("utf-8")("replace") for source in (0, 1, 2)}
        self._parent: dict[str, Any] = {}
        self._name, self._text = "stdout", ""
        self._timer: asyncio.TimerHandle | None = None
        self._quiet_at = 0.0
        for descriptor, reader in ((self._out, self._read_out), (self._err, self._read_err)):
            os.set_blocking(descriptor, False)
            core.loop.add_reader(descriptor, reader)

    def close_far_ends(self) -> None:
        """Call this once they have been sent to the kernel."""
        while self.far_ends:
            os.close(self.far_ends.pop())

    def close(self) -> None:
        """Deliver what is left, then stop."""
        self.close_far_ends()
        if self._out >= 0:
            for _ in range(16):  # The most that a pipe holds.
                self._read_out()
            self._read_err()
            self._flush()
            for descriptor in (self._out, self._err):
                core.loop.remove_reader(descriptor)
                os.close(descriptor)
            self._out = self._err = -1

    def _read(self, descriptor: int) -> bytes:
        try:
            data = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return b""
        if not data:
            core.loop.remove_reader(descriptor)
        return data

    def _read_err(self) -> None:
        if not self._parent:  # Word of the cell that wrote this may still be waiting in the other pipe.
            self._read_out()
        self._add_text(2, self._read(self._err))
        self._schedule()

    def _read_out(self) -> None:
        data, position = self._unparsed + self._read(self._out), 0
        while (start := data.find(self.mark, position)) >= 0:
            self._add_text(1, data[position:start])
            body = start + output.HEADER_BYTES
            end = body + int.from_bytes(data[body - 2 : body])
            if end > len(data):
                self._unparsed = data[start:]
                break
            self._take_frame(data[body - 3], data[body:end])
            position = end
        else:
            rest = data[position:]
            held = 0
            if b"\xff" in rest[-output.MARK_BYTES :]:
                held = max(n for n in range(output.MARK_BYTES) if rest.endswith(self.mark[:n]))
            self._add_text(1, rest[: len(rest) - held])
            self._unparsed = rest[len(rest) - held :]
        self._schedule()

    def _take_frame(self, kind: int, payload: bytes) -> None:
        if kind == output.STDERR:
            self._add_text(0, payload)
            return
        if kind in (output.MESSAGE, output.MESSAGE_START):  # An interrupt may have cut the last one short.
            self._pieces, self._piece_bytes = [], 0
            self._max_message = (
                _MAX_REPLY_BYTES if payload.startswith(output.REPLY_START) else self._max_output
            )
        self._piece_bytes += len(payload)
        if self._piece_bytes <= self._max_message:
            self._pieces.append(payload)
        else:
            self._pieces = []
        if kind in (output.MESSAGE, output.MESSAGE_END):
            self._take_message()

    def _take_message(self) -> None:
        if self._parent:  # What the cell wrote there before this message belongs before it.
            self._add_text(2, self._read(self._err))
        if self._piece_bytes > self._max_message:
            reason = f"An output of {self._piece_bytes:,} bytes was left out: see Limits.output_bytes."
            self._flush()
            self._deliver(
                {"msg_type": "output_dropped", "parent_header": self._parent, "content": {"reason": reason}}
            )
            return
        data, self._pieces = b"".join(self._pieces).decode(errors="replace"), []
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            message = _decode_json(data)
            if message["msg_type"] == "status":
                for source in self._decoders:
                    self._add_text(source, b"", final=True)
            self._flush()
            if message["msg_type"] == "status":
                is_busy = message["content"]["execution_state"] == "busy"
                self._parent = dict(message["parent_header"]) if is_busy else {}
                self._quiet_at = 0
            self._deliver(message)

    def _add_text(self, source: int, data: bytes, *, final: bool = False) -> None:
        """`source` is the descriptor, or 0 for frames of standard error."""
        if (data or final) and (text := self._decoders[source].decode(data, final)):
            name = "stdout" if source == 1 else "stderr"
            if name != self._name:
                self._flush()
            self._name, self._text = name, self._text + text

    def _schedule(self) -> None:
        if not self._text:
            return
        is_whole, now = self._text.endswith("\n"), core.loop.time()
        if len(self._text) >= _BATCH_CHARS or (is_whole and now >= self._quiet_at):
            self._flush()
            return
        due = self._quiet_at if is_whole else now + _LINE_SECONDS
        if self._timer is None or due < self._timer.when():
            if self._timer is not None:
                self._timer.cancel()
            self._timer = core.loop.call_at(due, self._flush)

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._text:
            content, self._text = {"name": self._name, "text": self._text}, ""
            self._quiet_at = core.loop.time() + _BURST_SECONDS
            self._deliver({"msg_type": "stream", "parent_header": self._parent, "content": content})


_decode_json = json.JSONDecoder(parse_constant=lambda name: None).decode  # NaN is not JSON to a browser.
