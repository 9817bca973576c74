"""The host's ZeroMQ sockets to one local kernel."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import secrets
import sys
from collections.abc import Callable, Iterable
from typing import Any

import zmq

from langcode._kernel.shell import wire
from langcode._support.log import log
from langcode._support.loops import core
from langcode.jupyter._backends.interface import Message

_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
_MESSAGES_A_TURN = 100
_IPC_PORTS = {"shell_port": 1, "iopub_port": 2, "stdin_port": 3, "control_port": 4, "hb_port": 5}


@functools.cache
def _context(pid: int) -> zmq.Context[Any]:
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    return context


def has_ipc() -> bool:
    """Whether kernels can be reached through sockets in a private folder."""
    return sys.platform != "win32" and zmq.has("ipc")


def _write_ipc_file(path: str, key: bytes, stem: str) -> dict[str, Any]:
    """jupyter_client could do this too, but importing it would delay the first start."""
    info = {
        "transport": "ipc",
        "ip": stem,
        "key": key.decode(),
        "signature_scheme": "hmac-sha256",
        **_IPC_PORTS,
    }
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
        json.dump(info, file)
    return info


def _write_tcp_file(path: str, key: bytes, can_encrypt: bool) -> dict[str, Any]:
    from jupyter_client.connect import write_connection_file

    keys: dict[str, Any] = {}
    if can_encrypt:
        keys["curve_publickey"], keys["curve_secretkey"] = zmq.curve_keypair()
    else:
        log.warning("A kernel cannot encrypt, so other users of this machine could read its output.")
    return dict(write_connection_file(path, key=key, transport="tcp", ip="127.0.0.1", **keys)[1])


class Channels:
    """Writes a connection file for a kernel to bind to, and connects to it.

    The sockets are ipc. On Windows they are loopback TCP, and encrypted if the kernel can do that.
    """

    def __init__(self, folder: str, deliver: Callable[[Message], None], *, can_encrypt: bool = True) -> None:
        self._deliver = deliver
        self._key = secrets.token_hex(16).encode()
        self._sockets: dict[str, Any] = {}
        stem = os.path.join(folder, secrets.token_hex(6))
        self.file = f"{stem}.json"
        if has_ipc():
            self._info = _write_ipc_file(self.file, self._key, stem)
        else:
            self._info = _write_tcp_file(self.file, self._key, can_encrypt)
        self._files = [self.file, *(f"{stem}-{port}" for port in _IPC_PORTS.values())]

    def connect(self, names: Iterable[str], identity: str) -> None:
        """Open these channels, and deliver what arrives on them from now on."""
        for name in names:
            socket = self._sockets[name] = _context(os.getpid()).socket(
                zmq.SUB if name == "iopub" else zmq.DEALER
            )
            socket.set(zmq.LINGER, 0)
            socket.set(zmq.RECONNECT_IVL, 10)
            if name == "iopub":
                socket.set(zmq.RCVHWM, 0)  # At the default mark, the kernel drops messages without a word.
                socket.set(zmq.SUBSCRIBE, b"")
            else:
                socket.set(zmq.IDENTITY, identity.encode())
            ip, port = self._info["ip"], self._info[f"{name}_port"]
            if "curve_publickey" in self._info:
                socket.curve_serverkey = self._info["curve_publickey"].encode()
                socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.connect(f"tcp://{ip}:{port}" if self._info["transport"] == "tcp" else f"ipc://{ip}-{port}")
            core.loop.add_reader(socket.get(zmq.FD), self._read, socket)
            self._read(socket)

    def send(self, name: str, message: Message) -> None:
        if (socket := self._sockets.get(name)) is not None:
            with contextlib.suppress(zmq.Again):
                socket.send_multipart(wire.pack(self._key, message), _NOBLOCK)
            core.loop.call_soon(self._read, socket)  # Sending uses up the descriptor's edge.

    def _read(self, socket: Any) -> None:
        for _ in range(_MESSAGES_A_TURN):
            if socket.closed or not socket.get(_EVENTS) & _POLLIN:
                return
            frames = socket.recv_multipart(_NOBLOCK)
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
                self._deliver(wire.unpack(self._key, frames)[1])
        core.loop.call_soon(self._read, socket)

    def close(self) -> None:
        """Deliver what has arrived, then stop."""
        while self._sockets:
            _, socket = self._sockets.popitem()
            self._read(socket)
            core.loop.remove_reader(socket.get(zmq.FD))
            socket.close()
        while self._files:
            with contextlib.suppress(OSError):
                os.unlink(self._files.pop())
