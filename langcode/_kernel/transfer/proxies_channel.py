"""How a proxy reaches the host: by input requests, since only those are answered in the middle of a cell."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .wire import CALL_TAG

MAX_CALLS = 32
"""How many of one cell's calls run at once. Further ones wait in the kernel."""
_POLL_MILLISECONDS = 10


class Channel:
    """The stdin socket, shared by the threads of one cell or query."""

    def __init__(self, kernel: Any, request: dict[str, Any], source: str | None) -> None:
        self.request_id, self.source = request["header"]["msg_id"], source
        self._kernel, self._header, self._ident = kernel, request["header"], kernel._parent_ident["shell"]
        self._is_open = "langcode" in request["metadata"] and bool(request["content"].get("allow_stdin"))
        self._pid = os.getpid()
        self._socket_use = threading.Condition()
        self._is_watched = False
        self._answers: dict[str, str | None] = {}
        """By ticket, for each request that a thread waits for."""
        self._slots: queue.LifoQueue[int] = queue.LifoQueue()
        self._slots.queue.extend(range(MAX_CALLS))

    @functools.cached_property
    def threads(self) -> ThreadPoolExecutor:
        """For calls that are awaited. asyncio's own pool has too few threads on a small machine."""
        return ThreadPoolExecutor(MAX_CALLS, "exposed-call")

    def close(self) -> None:
        self._is_open = False
        if "threads" in vars(self):  # A thread that was left would stand in the way of a checkpoint.
            self.threads.shutdown()

    def check(self, name: str) -> None:
        if not self._is_open or os.getpid() != self._pid:
            raise RuntimeError(
                f"{name}() runs on the host, and can be called only while a cell of the session that "
                "exposed it is running, and not from a child process."
            )

    @contextlib.contextmanager
    def slot(self, name: str) -> Iterator[Callable[..., dict[str, Any]]]:
        """Wait for a free slot, and give a function that sends the host a request and returns its answer."""
        self.check(name)
        number = self._slots.get()
        try:
            yield lambda **fields: self._ask(name, {"slot": number, **fields})
        finally:
            self._slots.put(number)

    def _ask(self, name: str, fields: dict[str, Any]) -> dict[str, Any]:
        # A remote kernel repeats each slot's last request after a broken connection, and tells them by this.
        ticket = f"{fields['slot']:02x}{os.urandom(7).hex()}"
        content = {"prompt": f"{CALL_TAG}{ticket} {json.dumps(fields)}", "password": False}
        is_sent, text = False, None
        try:
            self._answers[ticket] = None
            while text is None:
                is_sent = is_sent or self._send(name, content)
                text = self._receive(name, ticket)
            return dict(json.loads(text))
        finally:
            self._answers.pop(ticket, None)

    def _send(self, name: str, content: dict[str, Any]) -> bool:
        """Return False if the host has not connected to this socket yet. Its cell came by another one."""
        import zmq

        socket = self._kernel.stdin_socket
        with self._socket_use, _uninterrupted():
            self.check(name)
            socket.set(zmq.ROUTER_MANDATORY, 1)  # Otherwise ZeroMQ drops the request without a word.
            try:
                self._kernel.session.send(socket, "input_request", content, self._header, ident=self._ident)
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                return False
            finally:
                socket.set(zmq.ROUTER_MANDATORY, 0)
        return True

    def _receive(self, name: str, ticket: str) -> str | None:
        """Return the answer, or wait a moment. One thread watches the socket's descriptor for all of them."""
        import zmq

        socket = self._kernel.stdin_socket
        with self._socket_use:
            self.check(name)
            while socket.poll(0):
                with _uninterrupted():
                    _, reply = self._kernel.session.recv(socket)
                answered, _, text = (reply["content"]["value"] if reply else "").partition(" ")
                if answered in self._answers:  # Any other is for a call that was interrupted.
                    self._answers[answered] = text
                    self._socket_use.notify_all()
                elif answered == "\x04":
                    raise RuntimeError("The session that is running this cell has exposed no functions.")
            if self._answers[ticket] is not None:
                self._socket_use.notify_all()  # Another thread must watch now.
                return self._answers[ticket]
            if self._is_watched:
                self._socket_use.wait(0.1)
                return None
            self._is_watched, descriptor = True, socket.getsockopt(zmq.FD)
        try:
            # Briefly, since another thread's use of the socket can take the descriptor's signal away.
            zmq.zmq_poll([(descriptor, zmq.POLLIN)], _POLL_MILLISECONDS)
        finally:
            self._is_watched = False
        return None


class CallChannels:
    """Opens a channel for each cell or query of the shell. `current` is the latest."""

    def __init__(self, shell: Any) -> None:
        self._kernel = shell.kernel
        self.current = Channel(self._kernel, self._kernel.get_parent("shell"), None)
        self.current.close()
        shell.events.register("pre_run_cell", lambda info: self._open(info.raw_cell))
        shell.events.register("post_run_cell", lambda result: self._close(result and result.info.raw_cell))
        shell.user_expressions = functools.partial(self._evaluate, shell.user_expressions)

    def _evaluate(self, evaluate: Callable[[Any], Any], expressions: Any) -> Any:
        """An agent's tests run in queries, for which IPython has no event."""
        self._open(None)
        try:
            return evaluate(expressions)
        finally:
            self._close(None)

    def _open(self, source: str | None) -> None:
        request = self._kernel.get_parent("shell")
        if request["header"]["msg_id"] != self.current.request_id:  # A magic can run a cell within the cell.
            self.current.close()
            self.current = Channel(self._kernel, request, source)

    def _close(self, source: str | None) -> None:
        if source in (None, self.current.source):
            self.current.close()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """An interrupt between the frames of a message would garble the next one too, so it waits."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            signal.raise_signal(signal.SIGINT)
