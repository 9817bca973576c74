"""How a stock ipykernel's printed output reaches its client: in order, in its own cell, and in bounded chunks.

ipykernel's own streams hold text for 0.2 s and then send it whole, and it reads what subprocesses write
whenever a thread gets round to it. Here all text joins one queue, which is sent before any other message.

A server keeps whatever its client is too slow for, and a flood would bury the answer to an interrupt. So every
chunk is followed by a mark, the host sends each mark back as a receipt, and a writer that is far ahead waits.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import threading
import time
from typing import Any

from ..transfer.wire import CALL_TAG
from . import pipes

_CHUNK_CHARS = 1 << 18
_GATHER_SECONDS = 0.01
_PROMPT_MESSAGES = 20
"""A cell's first lines are sent before `print` returns, so that a crash does not take them along."""
_ORDERED_MESSAGES = 1000
"""Past this, a cell's two streams are no longer interleaved line by line: servers limit the rate of messages."""
_MESSAGE_CHARS = 2048
"""What a message costs, apart from its text."""
_WINDOW_CHARS = 1 << 20
_RECEIPT_SECONDS = 5.0
_EXIT_SECONDS = 0.1
_SLOT_CHARS = len(CALL_TAG) + 2
"""Several calls of the host's functions may be under way. This much of a prompt tells them apart."""

_RECEIPT, _REPEAT = "langcode_receipt", "langcode_repeat"
_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class Relay:
    """Takes over a kernel's standard output and error, and publishes what is written to them."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._pid = kernel, os.getpid()
        self._send = kernel.session.send
        self._parent, self._state = kernel.get_parent("shell"), "idle"
        self._lock = threading.RLock()
        self._queue: list[tuple[str, list[str]]] = []
        self._queued_chars = self._messages = 0
        self._published_at = 0.0
        self._pace = _Pace()
        self._questions: dict[str, dict[str, Any]] = {}
        self._pipes = {
            _capture(descriptor): (name, pipes.PipeDecoder()) for name, descriptor in _DESCRIPTORS.items()
        }
        self._wakeup, self._waker = pipes.open_pipe()

    def install(self) -> None:
        kernel, thread = self._kernel, self._kernel.iopub_thread
        for name in _DESCRIPTORS:
            self._take_over(name)
        pipes.unbuffer_c_stdout()
        kernel.session.send = self._send_in_order
        kernel.control_handlers[_RECEIPT] = lambda stream, ident, receipt: self._pace.take_receipt(
            receipt["content"]
        )
        kernel.control_handlers[_REPEAT] = self._repeat_questions
        thread.schedule(lambda: setattr(thread.socket, "sndhwm", 0))  # At its mark, it drops without a word.
        os._exit = functools.partial(self._exit_after_output, os._exit)  # type: ignore[assignment]
        threading.Thread(target=self._publish_for_ever, name="langcode-relay", daemon=True).start()

    def begin_cell(self, request: dict[str, Any]) -> None:
        with self._lock:
            self._drain()
            self._parent, self._state, self._messages = request, "busy", 0

    def end_cell(self) -> None:
        with self._lock:
            self._drain()
            self._state, self._questions = "idle", {}

    def _take_over(self, name: str) -> None:
        """Patch `sys.stdout` or `sys.stderr` in place, since log handlers and ipykernel hold the object."""
        stream = getattr(sys, name)
        stream.write, stream.flush = functools.partial(self._write, name), self._flush
        stream.buffer = _RelayByteStream(name)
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
            _RelayByteStream(name).write(text.encode("utf-8", "backslashreplace"))
            return len(text)
        for start in range(0, len(text), _CHUNK_CHARS):
            self._pace.wait()
            with self._lock:
                if not self._queue:
                    os.write(self._waker, b".")
                self._collect()
                self._enqueue(name, text[start : start + _CHUNK_CHARS])
        if "\n" in text:
            self._flush()
        return len(text)

    def _flush(self) -> None:
        """In a burst, sending is left to the relay's thread, or each line would be a message."""
        is_burst = (
            self._messages >= _PROMPT_MESSAGES and time.monotonic() - self._published_at < _GATHER_SECONDS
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
        if self._is_forked:
            return self._send(stream, kind, content, parent, *args, **kwargs)
        if parent and parent.get("msg_type") in (_RECEIPT, _REPEAT):
            return None  # Their busy and idle would tell the server that the cell is over.
        data = ((kind.get("content") if isinstance(kind, dict) else content) or {}).get("data")
        self._drain()
        message = self._send(stream, kind, content, parent, *args, **kwargs)
        if kind == "input_request":
            self._questions[message["content"]["prompt"][:_SLOT_CHARS]] = message
        elif isinstance(data, dict):
            with self._lock:
                self._count(sum(len(form) for form in data.values() if isinstance(form, (str, bytes))))
            self._pace.wait()
        return message

    def _repeat_questions(self, stream: Any, ident: Any, request: Any) -> None:
        """The host asks this after a broken connection, which may have swallowed calls of its functions."""
        for question in list(self._questions.values()):
            self._send(stream, question, ident=ident)

    def _exit_after_output(self, exit_now: Any, status: int) -> None:
        with contextlib.suppress(Exception):
            if not self._is_forked:
                self._drain()
                time.sleep(_EXIT_SECONDS)
        exit_now(status)

    def _publish_for_ever(self) -> None:
        while True:
            self._pace.wait()
            ready = pipes.readable([self._wakeup, *self._pipes], _GATHER_SECONDS if self._queue else None)
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
            with self._lock:
                self._collect()
                if time.monotonic() - self._published_at >= _GATHER_SECONDS:
                    self._publish()

    def _drain(self) -> None:
        with self._lock:
            self._collect()
            self._publish()

    # With the lock held

    def _collect(self) -> None:
        """One read empties a pipe, so this takes all that was written before it."""
        for pipe in pipes.readable(list(self._pipes), 0):
            name, decoder = self._pipes[pipe]
            with contextlib.suppress(BlockingIOError):
                self._enqueue(name, decoder.decode(os.read(pipe, _CHUNK_CHARS)))

    def _enqueue(self, name: str, text: str) -> None:
        reach = 1 if self._messages + len(self._queue) < _ORDERED_MESSAGES else 2
        for queued_name, pieces in self._queue[-reach:]:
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
        self._messages += 1
        if mark := self._pace.add(chars + _MESSAGE_CHARS):
            # As a status, which is the kind that no rate limit drops.
            self._send(self._kernel.iopub_socket, "status", {"execution_state": self._state, **mark})


class _Pace:
    """Counts the characters that have been sent, and those that the host has received."""

    def __init__(self) -> None:
        self._sent = self._marked = self._received = 0
        self._has_marked = False
        self._news = threading.Event()

    def add(self, chars: int) -> dict[str, int] | None:
        """Count what has just been sent, and return a mark if one is due."""
        self._sent += chars
        if self._sent - self._marked < _CHUNK_CHARS:
            return None
        self._marked, self._has_marked = self._sent, True
        return {"langcode_sent": self._sent}

    def take_receipt(self, receipt: dict[str, Any]) -> None:
        self._received = max(self._received, receipt["langcode_sent"])
        self._news.set()

    def wait(self) -> None:
        """After a mark, wait for the host to catch up. A client that never sends receipts only slows us down."""
        if self._has_marked:
            self._has_marked = False
            self._news.clear()
            while self._marked - self._received > _WINDOW_CHARS:
                if not self._news.wait(_RECEIPT_SECONDS if self._received else _GATHER_SECONDS):
                    break
                self._news.clear()


class _RelayByteStream(io.BufferedIOBase):
    def __init__(self, name: str) -> None:
        self.name, self._descriptor = f"<{name}>", _DESCRIPTORS[name]

    def write(self, data: Any) -> int:
        with open(self._descriptor, "wb", closefd=False) as pipe:
            return pipe.write(data)

    def fileno(self) -> int:
        return self._descriptor

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Later cells still need it."""


def _capture(descriptor: int) -> int:
    """Point the descriptor at a new pipe, and return its reading end. A writing end stays open for good."""
    reader, writer = pipes.open_pipe()
    os.dup2(writer, descriptor)
    return reader
