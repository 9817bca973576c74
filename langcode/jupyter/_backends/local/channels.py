"""The host's ZeroMQ sockets to one local kernel, with jupyter_client's connection file and message signing.

Importing jupyter_client and pyzmq is slow, so this module is imported only when a kernel needs sockets. A forked
kernel needs them only for a cell that may call an exposed function.
"""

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
from jupyter_client.connect import port_names, write_connection_file
from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session, json_unpacker

from langcode._support.loops import core
from langcode._support.telemetry import log
from langcode.jupyter._backends.interface import Message

# Plain integers, because arithmetic on pyzmq's enums is slow.
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
_MESSAGES_PER_TURN = 100
"""After this many messages from one socket, the core loop gets a turn, so that a flood cannot stall it."""


@functools.cache
def _context(pid: int) -> zmq.Context[Any]:
    """Return this process's ZeroMQ context. `pid` is the cache's key: a fork cannot use its parent's context."""
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    return context


def has_ipc() -> bool:
    """Whether ZeroMQ can use Unix sockets here. Those can be kept in a private folder, unlike TCP ports."""
    return sys.platform != "win32" and zmq.has("ipc")


def _write_ipc_file(path: str, stem: str, key: bytes) -> dict[str, Any]:
    """Write a connection file for Unix sockets whose paths start with `stem`, and return its content.

    A sandbox's cells can write the folder, so the file must be a new one. `write_connection_file` does not ensure that.
    """
    info: dict[str, Any] = {name: number for number, name in enumerate(port_names, 1)}
    info |= {"transport": "ipc", "ip": stem, "key": key.decode(), "signature_scheme": "hmac-sha256"}
    with open(path, "x", encoding="ascii", opener=functools.partial(os.open, mode=0o600)) as file:
        json.dump(info, file)
    return info


def _tcp_settings(can_encrypt: bool) -> dict[str, Any]:
    """Return the arguments of `write_connection_file` for loopback TCP."""
    settings: dict[str, Any] = {"transport": "tcp", "ip": "127.0.0.1"}
    if can_encrypt:
        settings["curve_publickey"], settings["curve_secretkey"] = zmq.curve_keypair()
    else:
        log.warning(
            "This kernel cannot encrypt its TCP connections, so other users of this machine could read its output."
        )
    return settings


def _new_signer(key: bytes) -> Session:
    """Return a jupyter_client `Session`, which turns messages into signed frames."""
    signer = Session(key=key)
    # Its default packer fails on a lone surrogate.
    signer.pack = lambda value: json.dumps(value, default=json_default).encode()
    return signer


class Channels:
    """Writes the connection file that tells a kernel where to listen, and connects to that kernel.

    The sockets are Unix sockets in `folder`. On Windows they are loopback TCP, encrypted if `can_encrypt`.

    Attributes:
        file: The path of the connection file.
    """

    def __init__(self, folder: str, deliver: Callable[[Message], None], *, can_encrypt: bool = True) -> None:
        self._deliver = deliver
        self._signer = _new_signer(secrets.token_hex(16).encode())
        self._sockets: dict[str, Any] = {}
        stem = os.path.join(folder, secrets.token_hex(6))
        self.file = f"{stem}.json"
        if has_ipc():
            self._info = _write_ipc_file(self.file, stem, self._signer.key)
        else:
            self._info = dict(
                write_connection_file(self.file, key=self._signer.key, **_tcp_settings(can_encrypt))[1]
            )
        self._files = [self.file, *(f"{stem}-{self._info[port]}" for port in port_names)]

    def connect(self, names: Iterable[str], identity: str) -> None:
        """Open the named channels, such as "shell", and deliver what arrives on them from now on."""
        for name in names:
            kind = zmq.SUB if name == "iopub" else zmq.DEALER
            socket = self._sockets[name] = _context(os.getpid()).socket(kind)
            socket.set(zmq.LINGER, 0)
            socket.set(zmq.RECONNECT_IVL, 10)
            if name == "iopub":
                socket.set(zmq.RCVHWM, 0)  # With a bounded queue, the kernel would drop output silently.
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
        """Send a message on the named channel, without blocking. It is dropped if that channel is not open."""
        if (socket := self._sockets.get(name)) is not None:
            with contextlib.suppress(zmq.Again):
                socket.send_multipart(
                    [*self._signer.serialize(message), *message.get("buffers", ())], _NOBLOCK
                )
            # ZeroMQ's descriptor is edge-triggered, and a send can consume the signal that a message has arrived.
            core.loop.call_soon(self._read, socket)

    def _read(self, socket: Any) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if socket.closed or not socket.get(_EVENTS) & _POLLIN:
                return
            frames = socket.recv_multipart(_NOBLOCK)
            # A cell can send anything, so a message that is malformed or wrongly signed is dropped.
            with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
                self._deliver(self._unpack(frames))
        core.loop.call_soon(self._read, socket)

    def _unpack(self, frames: list[bytes]) -> Message:
        """Check a message's signature, and parse the parts that the host reads.

        `Session.deserialize` takes four times as long, mostly to parse dates, and every line of output comes here.
        """
        signed_frames: Any = self._signer.feed_identities(frames)[1]
        signature, header, parent, metadata, content, *buffers = signed_frames
        if not secrets.compare_digest(signature, self._signer.sign([header, parent, metadata, content])):
            raise ValueError("The message's signature is wrong.")
        header, parent, content = (json_unpacker(part) for part in (header, parent, content))
        return {
            "header": header,
            "msg_type": header["msg_type"],
            "parent_header": parent,
            "content": content,
            "metadata": json_unpacker(metadata) if header["msg_type"].startswith("comm_") else {},
            "buffers": buffers,
        }

    def close(self) -> None:
        """Deliver the messages that have already arrived, then close the sockets and remove their files."""
        while self._sockets:
            _, socket = self._sockets.popitem()
            self._read(socket)
            core.loop.remove_reader(socket.get(zmq.FD))
            socket.close()
        while self._files:
            with contextlib.suppress(OSError):
                os.unlink(self._files.pop())
