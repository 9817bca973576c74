"""A kernel on a server, and how we learn what became of it and of a cell.

A server says little: a deleted kernel's socket stays open, and what was in flight at a break is gone. So while
an answer is due and nothing is heard, we ask. The server knows whether the kernel exists. The kernel gets a
probe, which it answers in turn: the answer shows whether it is still the same process, and that every earlier
request is done with.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import anyio
from websockets.asyncio.client import ClientConnection

from langcode._kernel.transfer.wire import CALL_TAG
from langcode._support.arguments import describe
from langcode._support.loops import core
from langcode.errors import RemoteError
from langcode.jupyter._backends.interface import Channel, Kernel, KernelListener, Loss, Message
from langcode.jupyter._backends.remote.api import Api, NotFoundError, UnreachableError
from langcode.jupyter._backends.remote.socket import Socket

_OUTAGE_SECONDS = 30.0
"""How long a cell waits for a broken connection to come back. Later cells wait only for one more attempt."""
_FIRST_PROBE_SECONDS = 0.25
_LONGEST_PROBE_SECONDS = 60.0
_UNREAD_SECONDS = 0.5
_POLL_SECONDS = 1.0
_INTERRUPT_SECONDS = 2.0
_UNREACHED_SECONDS = 4.0
_STOCK_FRAME_BYTES = 10 << 20
_SLOT_CHARS = 2

_RATE_NOTICE = re.compile(r"IOPub (data|message) rate exceeded")
_RESTARTED = "The kernel was restarted on the server"
_GONE = "The kernel was shut down on the server"


@dataclass
class _Request:
    """The request whose answers are due, and what has been heard of it."""

    message: Message
    was_heard: bool = False
    has_reply: bool = False
    met_break: bool = False
    """Whether the connection broke after it was written."""
    probes: dict[str, set[str]] = field(default_factory=dict)
    """Those sent after it, each with the kinds of answer that it still lacks."""
    questions: set[str] = field(default_factory=set)
    """The ids of the input requests that it has made."""
    answers: dict[str, Message] = field(default_factory=dict)
    """The last answer to each call of an exposed function, by the slot that starts the call's ticket."""


class RemoteKernel(Kernel):
    """One kernel on a server, reached through one WebSocket."""

    before_gentle_close: Callable[[], Awaitable[None]] | None = None

    def __init__(
        self,
        api: Api,
        kernel_id: str,
        max_bytes: int,
        delete: Callable[[], asyncio.Future[None]] | None = None,
    ) -> None:
        """`delete` is for a kernel that we started."""
        super().__init__()
        self.id, self.is_ours = kernel_id, delete is not None
        self.is_ipykernel = False
        self._api, self._max_bytes, self._delete = api, max_bytes, delete
        self._socket = Socket(self._open_socket, self._receive, self._on_break)
        self._request: _Request | None = None
        self._identity: str | None = None
        self._quiet_since = self._reached_at = 0.0
        self._probe_after = _FIRST_PROBE_SECONDS
        self._is_wanted = asyncio.Event()
        self._checking: asyncio.Future[None] | None = None

    async def connect(self, patience: float | None) -> None:
        """Return once the kernel has answered, or has had `patience` seconds to: it may be busy for another."""
        greeting = _ConnectionProbe()
        self._checking = core.spawn(self._check_during_silence())
        self.watch(self.compose("kernel_info_request", {}), greeting)
        opening: asyncio.Future[Any] = core.spawn(self._socket.open())
        try:
            # The server holds the handshake while the kernel starts, even if it never will.
            await asyncio.wait([opening, greeting.over], return_when=asyncio.FIRST_COMPLETED)
            if self.loss is None:
                opening.result()
                self.carries_buffers = self._socket.is_binary
                self._quiet_since = core.loop.time()
                self._probe()
                await asyncio.wait([greeting.over], timeout=patience)
        finally:
            opening.cancel()
            self.unwatch()
        if greeting.over.done() and (loss := greeting.over.result()):
            raise RemoteError(f"{loss.cause} before it was ready. The server's log should say why.")

    def watch(self, request: Message, watcher: KernelListener) -> None:
        super().watch(request, watcher)
        self._request = _Request(request)
        self._quiet_since, self._probe_after = core.loop.time(), _FIRST_PROBE_SECONDS
        self._socket.largest_frame = 0
        self._is_wanted.set()

    def unwatch(self) -> None:
        super().unwatch()
        self._request = None
        self._socket.outbox.clear()  # A cell that has been given up must not run when the connection is back.

    def send(self, channel: Channel, message: Message) -> None:
        if channel == "stdin" and self._request is not None:
            self._request.answers[message["content"]["value"][:_SLOT_CHARS]] = message
        self._socket.send(channel, message)

    async def interrupt(self) -> None:
        request, trouble = self._request, f"The server did not answer in {describe(_INTERRUPT_SECONDS)}."
        with anyio.move_on_after(_INTERRUPT_SECONDS):
            if not self.is_ours and request is not None and request.met_break:
                # Our cell may have ended unheard, and another client's be running. A probe shows that.
                await self._await_connection()
                self._probe()
                await asyncio.sleep(_POLL_SECONDS)
                if request.has_reply or not request.probes:
                    return
            try:
                await self._api.interrupt(self.id)
            except NotFoundError:
                await self._check_existence()
                return
            except RemoteError as error:
                trouble = str(error)
            else:
                self._reached_at = core.loop.time()
                self._probe()  # ipykernel does not notice an interrupt during `await` until its loop wakes.
                return
        self.report(Loss(f"It could not be interrupted, and may still be running. {trouble[:-1]}", "unknown"))

    def report(self, loss: Loss) -> None:
        if loss.status == "died" and self.loss is None:
            self.loses_nothing = self._request is not None and not self._was_written(self._request)
            core.spawn(self._socket.close())
        super().report(loss)

    def explain_silence(self) -> Loss | None:
        request = self._request
        if request is None:
            return None
        recently = max(self._quiet_since, core.loop.time() - _UNREACHED_SECONDS)
        if self._socket.broken_at is not None or self._reached_at < recently:
            return self._outage(request)
        if not request.was_heard and not self.is_ours:
            cause = (
                "It had not begun, as the kernel is busy with another cell, and will run when its turn comes"
            )
            return Loss(cause, "unknown")
        return None

    async def close(self, *, gently: bool = False) -> None:
        try:
            if gently and self.loss is None and self.before_gentle_close is not None:
                await self.before_gentle_close()
        finally:
            await self._close(gently)

    async def _close(self, gently: bool) -> None:
        self.report(Loss("The session was closed"))
        delete, self._delete = self._delete, None
        deleting = delete() if delete else None
        if self._checking is not None:
            self._checking.cancel()
        with anyio.CancelScope(shield=True):
            await self._socket.close()
        if gently and deleting is not None:  # Otherwise not: a server takes seconds over a stuck kernel.
            await asyncio.shield(deleting)

    # Messages from the server

    def _receive(self, message: Message) -> None:
        kind, content, parent = message["msg_type"], message["content"], message["parent_header"]
        if self.loss is not None:
            return
        if cause := self._cause_of_death(message):
            self.report(Loss(cause))
        elif kind == "status" and "langcode_sent" in content:
            self._socket.send(
                "control", self.compose("langcode_receipt", content)
            )  # See kernel/shell/relay.py.
        elif (request := self._request) is None:
            return
        elif parent.get("msg_id") in request.probes:
            self.is_ipykernel |= content.get("implementation") == "ipython"
            lacking = request.probes[parent["msg_id"]]
            lacking.discard(content.get("execution_state", kind))
            if not lacking:
                self._on_probe_answered(request)
        elif parent.get("msg_id") == request.message["header"]["msg_id"]:
            self._on_answer(request, message)

    def _on_answer(self, request: _Request, message: Message) -> None:
        kind, header = message["msg_type"], message["header"]
        self._quiet_since = self._reached_at = core.loop.time()
        request.was_heard = True
        request.has_reply |= kind == "execute_reply"
        if kind == "input_request":
            if header["msg_id"] in request.questions:
                # A repeat, after a break. A call's answer names the call, so a second copy does no harm.
                slot = message["content"]["prompt"].removeprefix(CALL_TAG)[:_SLOT_CHARS]
                if slot in request.answers:
                    self._socket.send("stdin", request.answers[slot])
                return
            request.questions.add(header["msg_id"])
        # The server's own notice poses as the cell's standard error, and the cell still ends well.
        is_from_server = kind == "stream" and header.get("session") != self._identity
        if is_from_server and (notice := _RATE_NOTICE.match(message["content"]["text"])):
            self._mark_gap(
                f"The server dropped output here, over its {notice[1]} rate limit. To lift that, start it "
                "with --ZMQChannelsWebsocketConnection.limit_rate=False."
            )
        else:
            self.deliver(message)

    def _cause_of_death(self, message: Message) -> str | None:
        kind, content = message["msg_type"], message["content"]
        if kind == "shutdown_reply":
            return _RESTARTED if content.get("restart") else _GONE
        if kind == "status" and content.get("execution_state") in ("restarting", "dead"):
            return "The kernel died, and the server does not say why"
        is_answer = kind == "status" or kind.endswith("_reply")
        if is_answer and message["parent_header"].get("session") == self.session_id:
            identity = message["header"].get("session")  # Each kernel process makes up its own.
            self._identity = self._identity or identity
            return _RESTARTED if identity != self._identity else None
        return None

    def _mark_gap(self, reason: str) -> None:
        if self._request is not None:
            header = self._request.message["header"]
            self.deliver(
                {"msg_type": "output_dropped", "parent_header": header, "content": {"reason": reason}}
            )

    def _was_written(self, request: _Request) -> bool:
        return not any(waiting is request.message for _, waiting in self._socket.outbox)

    def _outage(self, request: _Request) -> Loss:
        fate = "may have run, or still be running" if self._was_written(request) else "was not sent"
        trouble = self._socket.trouble if self._socket.broken_at else "The server does not answer."
        return Loss(f"The connection is down, and the cell {fate}. {trouble[:-1]}", "unknown")

    def _on_break(self) -> None:
        request = self._request
        if request is not None and self._was_written(request):
            request.met_break = True
            self._mark_gap("The connection to the server broke here. Output in transit may be missing.")
            if self.setup is not None:
                self._socket.send("control", self.compose("langcode_repeat", {}))
        self._probe()  # The kernel may be restarted before we are back.

    def _on_probe_answered(self, request: _Request) -> None:
        request.probes.clear()
        if self._watched is not None and isinstance(greeting := self._watched[1], _ConnectionProbe):
            greeting.on_loss(None)
        elif request.has_reply:
            return
        elif request.met_break:
            cause = "The connection broke, and the cell's end was not heard. It has not been sent again"
            if self._socket.largest_frame > _STOCK_FRAME_BYTES:
                cause += (
                    f". A message had {self._socket.largest_frame:,} bytes, and a server refuses those over "
                    "10 MiB unless websocket_max_message_size is raised in its tornado_settings"
                )
            self.report(Loss(cause, "unknown"))
        elif self.is_ipykernel:  # Others may answer a probe in mid-cell.
            # Without our additions, it sends no reply when an interrupt lands in its own code.
            self.report(Loss("The kernel has moved on without saying how the cell ended", "unknown"))

    # Finding out what silence means

    def _probe(self) -> None:
        probe = self.compose("kernel_info_request", {})
        if self._request is not None:
            self._request.probes[probe["header"]["msg_id"]] = {"kernel_info_reply", "idle"}
        self._socket.send("shell", probe)

    async def _check_during_silence(self) -> None:
        polled = 0.0
        while self.loss is None:
            await self._is_wanted.wait()
            await asyncio.sleep(_FIRST_PROBE_SECONDS)
            if self._request is None:
                self._is_wanted.clear()
                continue
            now, broken_at = core.loop.time(), self._socket.broken_at
            quiet = now - self._quiet_since
            if self._socket.is_open and quiet >= self._probe_after:
                self._probe_after = quiet + min(quiet, _LONGEST_PROBE_SECONDS)
                self._probe()
                if not self._request.was_heard and quiet >= _UNREAD_SECONDS:
                    core.spawn(self._connect_briefly())
            if broken_at is not None and now - broken_at >= _OUTAGE_SECONDS and quiet >= _UNREACHED_SECONDS:
                self.report(self._outage(self._request))
            elif min(quiet, now - polled) >= _POLL_SECONDS:
                await self._check_existence()
                polled = core.loop.time()

    async def _connect_briefly(self) -> None:
        """ipykernel 7.2 can miss a request, and all that follow it, until another client connects."""
        with contextlib.suppress(RemoteError), anyio.move_on_after(_OUTAGE_SECONDS):
            await (await self._api.open_socket(self.id, uuid.uuid4().hex, self._max_bytes)).close()

    async def _open_socket(self) -> ClientConnection:
        try:
            return await self._api.open_socket(self.id, self.session_id, self._max_bytes)
        except RemoteError as error:
            if not isinstance(error, UnreachableError):
                await self._check_existence()
            raise

    async def _check_existence(self) -> None:
        with contextlib.suppress(RemoteError), anyio.move_on_after(_INTERRUPT_SECONDS):
            try:
                if (await self._api.describe(self.id)).get("execution_state") == "dead":
                    self.report(Loss("The kernel died"))
                self._reached_at = core.loop.time()
            except NotFoundError:
                self.report(Loss(_GONE))

    async def _await_connection(self) -> None:
        while not self._socket.is_open:
            await asyncio.sleep(0.05)


class _ConnectionProbe:
    """Stands in for a cell while we connect. `over` gets None once the kernel has answered, or else its loss."""

    def __init__(self) -> None:
        self.over: asyncio.Future[Loss | None] = core.loop.create_future()

    def on_message(self, message: Message) -> None:
        """Only probes are sent."""

    def on_loss(self, loss: Loss | None) -> None:
        if not self.over.done():
            self.over.set_result(loss)
