"""Reads a forked kernel's standard output and error, and turns them into Jupyter messages.

The kernel's standard output carries plain text, such as what a subprocess prints. Between the text come *frames*,
which start with a random mark. A frame holds part of a Jupyter message, or text that Python wrote to `sys.stderr`.
One pipe for all of these keeps them in order. `_kernel/shell/output.py` writes the frames. The second pipe has
only what C code and subprocesses write to descriptor 2.
"""

from __future__ import annotations

import asyncio
import base64
import codecs
import contextlib
import json
import math
import os
import time
from collections.abc import Callable
from typing import Any

from langcode._kernel.shell import output
from langcode._support.loops import core
from langcode.jupyter._backends.interface import Message

_READ_BYTES = 1 << 16
_BURST_SECONDS = 0.002
"""After a stream message, further text is collected for this long. A line that comes alone is not delayed."""
_LINE_SECONDS = 0.02
"""How long an unfinished line waits for the rest. `print` writes the text and the newline separately."""
_BATCH_CHARS = 1 << 16
"""This much text is delivered without waiting for more."""
_MIN_MESSAGE_BYTES = 1 << 20
"""A message of up to this size gets through, however low `Limits.output_bytes` is."""
_MAX_REPLY_BYTES = 1 << 30
"""`Limits.output_bytes` does not apply to an `execute_reply`, which may hold the value of an expression."""
_UNPACED_SECONDS = 0.1
"""With `Limits.output_share`, a kernel that has been quiet may take this much of the host's time without waiting."""
_LONGEST_PAUSE_SECONDS = 1

# Where text comes from. Each source has its own decoder, since a read may end in the middle of a character.
_STDERR_FRAME, _STDOUT_PIPE, _STDERR_PIPE = _SOURCES = range(3)

_decode_json = json.JSONDecoder(parse_constant=lambda name: None).decode
"""Reads NaN and Infinity as None, since a browser would refuse them when the message is passed on."""


class OutputPipes:
    """Makes one kernel's two pipes, and passes each message that arrives through them to `deliver`.

    If that takes more than `share` of the time, the pipes are left unread for a while, which makes the kernel wait.

    Attributes:
        mark: The bytes that start a frame. They are random, so no output contains them by chance.
        far_ends: The descriptors to send to the kernel, for its standard output and error.
    """

    def __init__(
        self, deliver: Callable[[Message], None], output_bytes: int, share: float | None = None
    ) -> None:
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
        """The frames of the message that is arriving."""
        self._piece_bytes = 0
        self._decoders = {source: codecs.getincrementaldecoder("utf-8")("replace") for source in _SOURCES}
        self._parent: dict[str, Any] = {}
        """The header of the running cell's request. It is empty between cells."""
        self._stream_name, self._text = "stdout", ""
        """The text that is waiting to be delivered, and its stream."""
        self._timer: asyncio.TimerHandle | None = None
        self._burst_ends_at = 0.0
        self._share = share
        self._next_turn = -math.inf
        """When the time that reading has taken so far will be within the share."""
        self._pause: asyncio.TimerHandle | None = None
        for descriptor in (self._out, self._err):
            os.set_blocking(descriptor, False)
        self._listen()

    def _listen(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
            self._pause = None
        for descriptor, read in ((self._out, self._read_out), (self._err, self._read_err)):
            if self._share is None:
                core.loop.add_reader(descriptor, read)
            else:
                core.loop.add_reader(descriptor, self._read_in_turn, read, self._share)

    def _read_in_turn(self, read: Callable[[], object], share: float) -> None:
        began = time.thread_time()
        read()
        now, seconds = core.loop.time(), time.thread_time() - began
        due = max(self._next_turn, now - _UNPACED_SECONDS / share) + seconds / share
        self._next_turn = min(due, now + _LONGEST_PAUSE_SECONDS)
        if due > now and self._out >= 0:
            for descriptor in (self._out, self._err):
                core.loop.remove_reader(descriptor)
            self._pause = core.loop.call_at(self._next_turn, self._listen)

    def catch_up(self) -> None:
        """Read on at once, as if the kernel had been quiet."""
        self._next_turn = -math.inf
        if self._pause is not None:
            self._listen()

    def close_far_ends(self) -> None:
        """Close the host's copies of `far_ends`. Call this once they have been sent to the kernel."""
        while self.far_ends:
            os.close(self.far_ends.pop())

    def close(self) -> None:
        """Deliver what is still in the pipes, then close them."""
        self.close_far_ends()
        if self._out >= 0:
            self.catch_up()  # This cancels any pause's timer.
            for _ in range(16):  # A pipe holds at most 1 MiB, which is 16 reads.
                if not self._read_out():
                    break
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
        if not self._parent:  # The message that a cell has begun may still be waiting in the other pipe.
            self._read_out()
        self._add_text(_STDERR_PIPE, self._read(self._err))
        self._flush_when_due()

    def _read_out(self) -> bool:
        """Take what is waiting in the pipe of standard output, and return whether there was anything."""
        new = self._read(self._out)
        data, position = self._unparsed + new, 0
        while (start := data.find(self.mark, position)) >= 0:
            self._add_text(_STDOUT_PIPE, data[position:start])
            # A frame's header is the mark, one byte for the kind of frame, and two for the length of its body.
            body = start + output.HEADER_BYTES
            end = body + int.from_bytes(data[body - 2 : body])
            if end > len(data):
                self._unparsed = data[start:]
                break
            self._take_frame(data[body - 3], data[body:end])
            position = end
        else:
            # The data may end with the first bytes of a mark. Those are held back until the next read.
            rest = data[position:]
            held = 0
            if b"\xff" in rest[-output.MARK_BYTES :]:
                held = max(n for n in range(output.MARK_BYTES) if rest.endswith(self.mark[:n]))
            self._add_text(_STDOUT_PIPE, rest[: len(rest) - held])
            self._unparsed = rest[len(rest) - held :]
        self._flush_when_due()
        return bool(new)

    def _take_frame(self, kind: int, payload: bytes) -> None:
        if kind == output.STDERR:
            self._add_text(_STDERR_FRAME, payload)
            return
        if kind in (output.MESSAGE, output.MESSAGE_START):
            # Any earlier pieces are dropped: an interrupt kept the kernel from finishing that message.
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
        if self._parent:  # What the cell has already written to descriptor 2 comes before this message.
            self._add_text(_STDERR_PIPE, self._read(self._err))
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
            elif "buffers" in message:
                message["buffers"] = [base64.b64decode(buffer) for buffer in message["buffers"]]
            self._flush()
            if message["msg_type"] == "status":
                is_busy = message["content"]["execution_state"] == "busy"
                self._parent = dict(message["parent_header"]) if is_busy else {}
                self._burst_ends_at = 0
            self._deliver(message)

    def _add_text(self, source: int, data: bytes, *, final: bool = False) -> None:
        """Add to the waiting text. With `final`, an incomplete character is replaced, and not kept for later."""
        if (data or final) and (text := self._decoders[source].decode(data, final)):
            name = "stdout" if source == _STDOUT_PIPE else "stderr"
            if name != self._stream_name:
                self._flush()
            self._stream_name, self._text = name, self._text + text

    def _flush_when_due(self) -> None:
        """Deliver the waiting text now, or set a timer if more text is likely to follow."""
        if not self._text:
            return
        ends_line, now = self._text.endswith("\n"), core.loop.time()
        if len(self._text) >= _BATCH_CHARS or (ends_line and now >= self._burst_ends_at):
            self._flush()
            return
        due = self._burst_ends_at if ends_line else now + _LINE_SECONDS
        if self._timer is None or due < self._timer.when():
            if self._timer is not None:
                self._timer.cancel()
            self._timer = core.loop.call_at(due, self._flush)

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._text:
            content, self._text = {"name": self._stream_name, "text": self._text}, ""
            self._burst_ends_at = core.loop.time() + _BURST_SECONDS
            self._deliver({"msg_type": "stream", "parent_header": self._parent, "content": content})
