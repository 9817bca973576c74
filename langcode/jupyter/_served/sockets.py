"""The front's five ZeroMQ sockets, to which Jupyter's front ends connect."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session

from langcode._support.loops import core
from langcode._support.telemetry import log
from langcode.errors import KernelError

_KINDS = {"shell": zmq.ROUTER, "control": zmq.ROUTER, "stdin": zmq.ROUTER, "iopub": zmq.XPUB, "hb": zmq.REP}
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_WAITING_MESSAGES = 100_000
"""How many messages may wait for a client that has stopped reading. ZeroMQ drops the later ones."""
_LINGER_MILLISECONDS = 1000
_INPUT_TRIES, _INPUT_PAUSE_SECONDS = 50, 0.1


@dataclasses.dataclass(frozen=True, eq=False)
class Incoming:
    """A message from a client.

    Attributes:
        identities: Where a reply must go.
    """

    channel: str
    identities: list[bytes]
    header: dict[str, Any]
    parent_header: dict[str, Any]
    metadata: dict[str, Any]
    content: dict[str, Any]
    buffers: list[bytes]

    @property
    def kind(self) -> str:
        return str(self.header["msg_type"])

    @property
    def id(self) -> str:
        return str(self.header["msg_id"])


class FrontSockets:
    """Binds the addresses in a connection file, and calls `receive` for each correctly signed message."""

    def __init__(self, connection_file: str, receive: Callable[[Incoming], None]) -> None:
        self._receive, self._context = receive, zmq.Context[Any]()
        self._sockets: dict[str, Any] = {}
        try:
            info = json.loads(Path(connection_file).read_bytes())
            scheme = info.get("signature_scheme", "hmac-sha256")
            self._signer = Session(key=info["key"].encode(), signature_scheme=scheme, username="kernel")
            for name, kind in _KINDS.items():
                self._bind(name, kind, info)
        except (OSError, ValueError, KeyError, zmq.ZMQError) as error:
            self._context.destroy(linger=0)
            raise KernelError(f"The connection file {connection_file} cannot be used: {error!r}") from error
        # Its default packer fails on a lone surrogate.
        self._signer.pack = lambda value: json.dumps(value, default=json_default).encode()
        for name, socket in self._sockets.items():
            core.loop.add_reader(socket.get(zmq.FD), self._read, name)
            core.loop.call_soon(self._read, name)

    def _bind(self, name: str, kind: int, info: dict[str, Any]) -> None:
        socket = self._sockets[name] = self._context.socket(kind)
        socket.set(zmq.SNDHWM, _WAITING_MESSAGES)
        if kind == zmq.ROUTER:
            socket.set(zmq.ROUTER_HANDOVER, 1)  # A client that reconnects keeps its identity.
            socket.set(zmq.ROUTER_MANDATORY, name == "stdin")
        elif kind == zmq.XPUB:
            socket.set(zmq.XPUB_VERBOSE, 1)  # Every subscriber gets its welcome.
        if info.get("curve_secretkey"):
            socket.curve_secretkey = info["curve_secretkey"].encode()
            socket.curve_server = True
        ip, port = info["ip"], info[f"{name}_port"]
        socket.bind(f"ipc://{ip}-{port}" if info["transport"] == "ipc" else f"tcp://{ip}:{port}")

    def _read(self, name: str) -> None:
        socket = self._sockets[name]
        while not socket.closed and socket.get(_EVENTS) & _POLLIN:
            frames = socket.recv_multipart()
            if name == "hb":
                socket.send_multipart(frames)
            elif name == "iopub":
                if frames[0][:1] == b"\x01":
                    topic = frames[0][1:]
                    welcome = {"subscription": topic.decode(errors="replace")}
                    self._send("iopub", [topic], "iopub_welcome", welcome, {})
            elif (message := self._unpack(name, frames)) is not None:
                self._receive(message)

    def _unpack(self, channel: str, frames: list[bytes]) -> Incoming | None:
        try:
            identities, parts = self._signer.feed_identities(frames)
            signed: Any = parts
            # This checks the signature, and refuses a replay.
            self._signer.deserialize(signed, content=False)
            header, parent, metadata, content = (dict(json.loads(part) or {}) for part in signed[1:5])
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            log.warning("A message on the %s channel was dropped: %s", channel, error)
            return None
        return Incoming(channel, identities, header, parent, metadata, content, signed[5:])

    def publish(
        self,
        kind: str,
        content: dict[str, Any],
        parent: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        buffers: Sequence[bytes] = (),
    ) -> None:
        """Send a message to all clients. `parent` is the header of the request that caused it."""
        self._send("iopub", [f"kernel.{kind}".encode()], kind, content, parent, metadata, buffers)

    def reply(self, request: Incoming, content: dict[str, Any], buffers: Sequence[bytes] = ()) -> None:
        kind = request.kind.removesuffix("_request") + "_reply"
        metadata = {"status": content.get("status")} if kind == "execute_reply" else None
        self._send(request.channel, request.identities, kind, content, request.header, metadata, buffers)

    def ask_for_input(self, request: Incoming, content: dict[str, Any], tries: int = _INPUT_TRIES) -> None:
        """Send an input request. A new client's stdin socket may connect a moment after its shell socket."""
        try:
            self._send("stdin", request.identities, "input_request", content, request.header)
        except zmq.ZMQError:
            if tries:
                core.loop.call_later(_INPUT_PAUSE_SECONDS, self.ask_for_input, request, content, tries - 1)

    def _send(
        self,
        channel: str,
        identities: list[bytes],
        kind: str,
        content: dict[str, Any],
        parent: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        buffers: Sequence[bytes] = (),
    ) -> None:
        socket = self._sockets[channel]
        if not socket.closed:
            header = self._signer.msg_header(kind)
            message = {
                "header": header,
                "parent_header": parent,
                "metadata": metadata or {},
                "content": content,
            }
            socket.send_multipart([*self._signer.serialize(message, identities), *buffers])
            # ZeroMQ's descriptor is edge-triggered, and a send can consume the signal that a message has arrived.
            core.loop.call_soon(self._read, channel)

    def close(self) -> None:
        """Close the sockets, once what has been sent has left."""
        for socket in self._sockets.values():
            core.loop.remove_reader(socket.get(zmq.FD))
        self._context.destroy(linger=_LINGER_MILLISECONDS)
