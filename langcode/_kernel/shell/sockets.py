"""A forked kernel's five ZeroMQ sockets of the Jupyter protocol. The kernel's main thread serves them all.

The host normally sends cells over its link instead. It asks for these sockets only for a cell that may call an exposed
function.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
from typing import Any

import zmq

from ..forking import descriptors

_KINDS = {"shell": zmq.ROUTER, "control": zmq.ROUTER, "stdin": zmq.ROUTER, "iopub": zmq.XPUB, "hb": zmq.REP}
_DESCRIPTORS_NEEDED = 24
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


def _check_resources() -> None:
    """Raise an exception if there is no room for ZeroMQ's descriptors and two threads. ZeroMQ itself would abort."""
    with contextlib.ExitStack() as stack:
        for _ in range(_DESCRIPTORS_NEEDED):
            stack.callback(os.close, os.dup(1))
        done = threading.Event()
        for _ in range(2):
            thread = threading.Thread(target=done.wait)
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)


class Sockets:
    """Binds the five sockets at the addresses in a connection file, or raises an exception.

    Attributes:
        key: The key with which messages are signed.
        lock: Held while a socket is used, since any of a cell's threads may send output on iopub.
        by_name: The sockets, by the names of their channels.
        signals: The descriptors to wait on for the next message. They are edge-triggered, so wait only after
            `receive` has returned None.
    """

    def __init__(self, connection_file: str) -> None:
        _check_resources()
        with open(connection_file) as file:
            info = json.load(file)
        self.key: bytes = info["key"].encode()
        self.lock = threading.RLock()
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
        self._descriptors = descriptors.list_open() - before
        self._served = [(name, self.by_name[name]) for name in ("shell", "control", "iopub", "hb")]
        self.signals: list[int] = [channel.getsockopt(zmq.FD) for _, channel in self._served]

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
        """Return a waiting message as its channel's name and its frames, or None if no message is waiting."""
        with self.lock:
            for name, channel in self._served:
                if channel.get(_EVENTS) & _POLLIN:
                    return name, channel.recv_multipart()
        return None

    def holds(self, descriptor: int) -> bool:
        """Whether this descriptor belongs to the sockets.

        ZeroMQ opens another whenever a client connects, so descriptors are also recognized by their address.
        """
        if descriptor in self._descriptors:
            return True
        with contextlib.suppress(OSError), descriptors.as_socket(descriptor) as view:
            return view.getsockname() in self._addresses
        return False

    def abandon(self) -> None:
        """Close the sockets in a fork. ZeroMQ's own clean-up would hang, waiting for threads that the fork lacks."""
        for descriptor in filter(self.holds, descriptors.list_open()):
            os.close(descriptor)
        for channel in self.by_name.values():
            channel.close()  # pyzmq notices the fork, and only marks the socket as closed.
        self._context.term()
