"""Sends a stock ipykernel's printed output in order, under the right cell, and in chunks of bounded size.

ipykernel's own streams hold text for 0.2 s and then send it all at once, and a separate thread reads what
subprocesses write. So output can arrive out of order, or after its cell has ended. Here all text joins one
queue, which is sent before any other message.

A Jupyter server buffers whatever its client has not yet read. After a flood of output, the reply to an
interrupt would wait behind it all. So each chunk is followed by a *mark*, which says how much has been sent.
The host sends each mark back as a *receipt*, and `print` waits while the kernel is too far ahead.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from typing import Any

from ..transfer.wire import CALL_TAG
from . import stdio

_CHUNK_CHARS = 1 << 18
_GATHER_SECONDS = 0.01
"""During a burst of output, text is gathered for this long before it is sent."""
_IMMEDIATE_MESSAGES = 20
"""This many messages of a cell are sent before `print` returns, so that a crash does not lose them."""
_ORDERED_MESSAGES = 1000
"""After this many messages, a cell's stdout and stderr are grouped, as servers limit the rate of messages."""
_MESSAGE_CHARS = 2048
"""What each message counts for in flow control, in addition to its text."""
_WINDOW_CHARS = 1 << 20
"""How far the kernel may be ahead of the host's last receipt."""
_RECEIPT_SECONDS = 5.0
_EXIT_SECONDS = 0.1
_SLOT_CHARS = len(CALL_TAG) + 2
"""A call of an exposed function is an input request. This much of its prompt tells concurrent calls apart."""

_RECEIPT, _REPEAT = "langcode_receipt", "langcode_repeat"
"""The types of the two control messages that the host sends to the relay."""


class Relay:
    """Takes over a kernel's standard output and standard error, and publishes what is written to them."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._pid = kernel, os.getpid()
        self._send = kernel.session.send
        self._parent, self._state = kernel.get_parent("shell"), "idle"
        self._lock = threading.RLock()
        self._queue: list[tuple[str, list[str]]] = []
        self._queued_chars = self._messages = 0
        self._published_at = 0.0
        self._flow = _FlowControl()
        self._input_requests: dict[str, dict[str, Any]] = {}
        self._pipes = {
            _capture(descriptor): (name, stdio.PipeDecoder())
            for name, descriptor in stdio.DESCRIPTORS.items()
        }
        self._wakeup, self._waker = stdio.open_pipe()

    def install(self) -> None:
        kernel, thread = self._kernel, self._kernel.iopub_thread
        for name in stdio.DESCRIPTORS:
            self._patch_stream(name)
        stdio.unbuffer_c_stdout()
        kernel.session.send = self._send_in_order
        kernel.control_handlers[_RECEIPT] = lambda stream, ident, receipt: self._flow.take_receipt(
            receipt["content"]
        )
        kernel.control_handlers[_REPEAT] = self._repeat_input_requests
        # By default, ZeroMQ silently drops messages once a thousand are waiting to be sent.
        thread.schedule(lambda: setattr(thread.socket, "sndhwm", 0))
        os._exit = functools.partial(self._exit_after_output, os._exit)  # type: ignore[assignment]
        threading.Thread(target=self._publish_for_ever, name="langcode-relay", daemon=True).start()

    def begin_cell(self, request: dict[str, Any]) -> None:
        with self._lock:
            self._drain()
            self._parent, self._state, self._messages = request, "busy", 0

    def end_cell(self) -> None:
        with self._lock:
            self._drain()
            self._state, self._input_requests = "idle", {}

    def _patch_stream(self, name: str) -> None:
        """Patch `sys.stdout` or `sys.stderr` in place, because logging handlers and ipykernel hold the object."""
        stream = getattr(sys, name)
        stream.write, stream.flush = functools.partial(self._write, name), self._flush
        stream.buffer = stdio.ByteStream(name, _write_to_descriptor)
        stream.fileno, stream.detach = stream.buffer.fileno, lambda: stream.buffer
        stream.close = stream.reconfigure = lambda **_: None
        setattr(sys, f"__{name}__", stream)

    @property
    def _is_forked(self) -> bool:
        return os.getpid() != self._pid

    def _write(self, name: str, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if self._is_forked:
            _write_to_descriptor(name, text.encode("utf-8", "backslashreplace"))
            return len(text)
        for start in range(0, len(text), _CHUNK_CHARS):
            self._flow.wait()
            with self._lock:
                if not self._queue:
                    os.write(self._waker, b".")
                self._read_pipes()
                self._enqueue(name, text[start : start + _CHUNK_CHARS])
        if "\n" in text:
            self._flush()
        return len(text)

    def _flush(self) -> None:
        """Send the queue, and wait until it has left. In a burst, leave it to the relay's thread to send in bulk."""
        is_burst = (
            self._messages >= _IMMEDIATE_MESSAGES and time.monotonic() - self._published_at < _GATHER_SECONDS
        )
        if self._queue and not is_burst and not self._is_forked:
            self._drain()
            thread, sent = self._kernel.iopub_thread, threading.Event()
            if threading.current_thread() is not thread.thread:
                thread.schedule(sent.set)
                sent.wait(1)

    def _send_in_order(
        self, stream: Any, kind: Any, content: Any = None, parent: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Used in place of `Session.send`. It sends queued text first, and counts displays for flow control."""
        if self._is_forked:
            return self._send(stream, kind, content, parent, *args, **kwargs)
        if parent and parent.get("msg_type") in (_RECEIPT, _REPEAT):
            # ipykernel reports "idle" after each control request, and the server would think that the cell ended.
            return None
        data = ((kind.get("content") if isinstance(kind, dict) else content) or {}).get("data")
        self._drain()
        message = self._send(stream, kind, content, parent, *args, **kwargs)
        if kind == "input_request":
            self._input_requests[message["content"]["prompt"][:_SLOT_CHARS]] = message
        elif isinstance(data, dict):
            with self._lock:
                self._count(sum(len(form) for form in data.values() if isinstance(form, (str, bytes))))
            self._flow.wait()
        return message

    def _repeat_input_requests(self, stream: Any, ident: Any, request: Any) -> None:
        """Send the cell's input requests again. The host asks for this after its connection broke."""
        for input_request in list(self._input_requests.values()):
            self._send(stream, input_request, ident=ident)

    def _exit_after_output(self, exit_now: Any, status: int) -> None:
        """Used in place of `os._exit`, so that text that was printed just before it is still sent."""
        with contextlib.suppress(Exception):
            if not self._is_forked:
                self._drain()
                time.sleep(_EXIT_SECONDS)
        exit_now(status)

    def _publish_for_ever(self) -> None:
        while True:
            self._flow.wait()
            ready = stdio.readable([self._wakeup, *self._pipes], _GATHER_SECONDS if self._queue else None)
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
            with self._lock:
                self._read_pipes()
                if time.monotonic() - self._published_at >= _GATHER_SECONDS:
                    self._publish()

    def _drain(self) -> None:
        with self._lock:
            self._read_pipes()
            self._publish()

    # The methods below need the lock to be held.

    def _read_pipes(self) -> None:
        """Queue what subprocesses and C code have written. One read is enough to empty a pipe."""
        for pipe in stdio.readable(list(self._pipes), 0):
            name, decoder = self._pipes[pipe]
            with contextlib.suppress(BlockingIOError):
                self._enqueue(name, decoder.decode(os.read(pipe, _CHUNK_CHARS)))

    def _enqueue(self, name: str, text: str) -> None:
        """Add text to the last entry of the queue if that is for the same stream, and otherwise start an entry.

        After `_ORDERED_MESSAGES`, the text may also join the entry before the last.
        """
        joinable = 1 if self._messages + len(self._queue) < _ORDERED_MESSAGES else 2
        for queued_name, pieces in self._queue[-joinable:]:
            if queued_name == name:
                pieces.append(text)
                break
        else:
            self._queue.append((name, [text]))
        self._queued_chars += len(text)
        if self._queued_chars >= _CHUNK_CHARS:
            self._publish()

    def _publish(self) -> None:
        queue, self._queue, self._queued_chars = self._queue, [], 0
        for name, pieces in queue:
            text = "".join(pieces)
            self._send(self._kernel.iopub_socket, "stream", {"name": name, "text": text}, self._parent)
            self._count(len(text))
            self._published_at = time.monotonic()

    def _count(self, chars: int) -> None:
        """Count a message that has been sent, and send a mark if one is due."""
        self._messages += 1
        if mark := self._flow.add(chars + _MESSAGE_CHARS):
            # The mark travels in a status message, because a server's rate limit never drops those.
            self._send(self._kernel.iopub_socket, "status", {"execution_state": self._state, **mark})


class _FlowControl:
    """Counts the characters that the kernel has sent, and those that the host has confirmed."""

    def __init__(self) -> None:
        self._sent = self._marked = self._received = 0
        self._has_marked = False
        self._receipt_arrived = threading.Event()

    def add(self, chars: int) -> dict[str, int] | None:
        """Count characters that have just been sent, and return a mark if one is due."""
        self._sent += chars
        if self._sent - self._marked < _CHUNK_CHARS:
            return None
        self._marked, self._has_marked = self._sent, True
        return {"langcode_sent": self._sent}

    def take_receipt(self, receipt: dict[str, Any]) -> None:
        self._received = max(self._received, receipt["langcode_sent"])
        self._receipt_arrived.set()

    def wait(self) -> None:
        """If a mark has just been sent, wait until the host is within the window.

        The wait has a time limit, so a client that never sends receipts slows the output but does not stop it.
        """
        if self._has_marked:
            self._has_marked = False
            self._receipt_arrived.clear()
            while self._marked - self._received > _WINDOW_CHARS:
                if not self._receipt_arrived.wait(_RECEIPT_SECONDS if self._received else _GATHER_SECONDS):
                    break
                self._receipt_arrived.clear()


def _write_to_descriptor(name: str, data: bytes) -> None:
    """Write to standard output or error as a subprocess would. The relay reads the bytes from its pipe."""
    with open(stdio.DESCRIPTORS[name], "wb", closefd=False) as pipe:
        pipe.write(data)


def _capture(descriptor: int) -> int:
    """Redirect a descriptor into a new pipe, and return the pipe's reading end.

    A second writing end is left open on purpose, so that the pipe survives a cell that closes the descriptor.
    """
    reader, writer = stdio.open_pipe()
    os.dup2(writer, descriptor)
    return reader
