"""The five ZeroMQ sockets of the Jupyter protocol, all served from the main thread."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from typing import Any

import zmq

from ..forking import descriptors

_KINDS = {"shell": zmq.ROUTER, "control": zmq.ROUTER, "stdin": zmq.ROUTER, "iopub": zmq.XPUB, "hb": zmq.REP}
_DESCRIPTORS = 24
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


def _check_room() -> None:
    """ZeroMQ aborts the process if it cannot have its descriptors or its two threads."""
    with contextlib.ExitStack() as stack:
        for _ in range(_DESCRIPTORS):
            stack.callback(os.close, os.dup(1))
        done = threading.Event()
        for _ in range(2):
            thread = threading.Thread(target=done.wait)
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)


class Sockets:
    """Binds them as a connection file says. Raises if they cannot be had."""

    def __init__(self, connection_file: str) -> None:
        _check_room()
        with open(connection_file) as file:
            info = json.load(file)
        self.key: bytes = info["key"].encode()
        self.lock = threading.RLock()
        """Any thread may publish."""
        self.by_name: dict[str, Any] = {}
        self._addresses: set[object] = set()
        before = descriptors.list_open()
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 8)
        try:
            for name, kind in _KINDS.items():
                self._bind(name, kind, info)
        except BaseException:
            self._context.destroy(linger=0)
            raise
        self._made = descriptors.list_open() - before
        self._served = [(name, self.by_name[name]) for name in ("shell", "control", "iopub", "hb")]
        self.signals: list[int] = [channel.getsockopt(zmq.FD) for _, channel in self._served]
        """Descriptors to wait on once `receive` has given nothing."""

    def _bind(self, name: str, kind: int, info: dict[str, Any]) -> None:
        channel = self.by_name[name] = self._context.socket(kind)
        if info.get("curve_secretkey"):
            channel.curve_secretkey = info["curve_secretkey"].encode()
            channel.curve_server = True
        ip, port = info["ip"], info[f"{name}_port"]
        is_ipc = info["transport"] == "ipc"
        channel.bind(f"ipc://{ip}-{port}" if is_ipc else f"tcp://{ip}:{port}")
        self._addresses.add(f"{ip}-{port}" if is_ipc else (ip, port))

    def receive(self) -> tuple[str, list[bytes]] | None:
        """Return a channel's name and a message that is waiting on it, if there is one."""
        with self.lock:
            for name, channel in self._served:
                if channel.get(_EVENTS) & _POLLIN:
                    return name, channel.recv_multipart()
        return None

    def holds(self, descriptor: int) -> bool:
        """Whether ZeroMQ has this descriptor for these sockets. It may accept a connection at any time."""
        if descriptor in self._made:
            return True
        with contextlib.suppress(OSError), descriptors.as_socket(descriptor) as view:
            return view.getsockname() in self._addresses
        return False

    def abandon(self) -> None:
        """In a fork, where ZeroMQ's threads are gone and its own clean-up would wait for them."""
        for descriptor in filter(self.holds, descriptors.list_open()):
            os.close(descriptor)
        for channel in self.by_name.values():
            channel.close()  # pyzmq sees the new pid, and only marks it as closed.
        self._context.term()
