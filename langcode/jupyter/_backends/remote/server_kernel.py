"""One kernel on a Jupyter server: passes its messages on, and works out what happened when they stop coming.

A server tells us little. The WebSocket of a deleted kernel stays open, and messages that were in transit when
the connection broke are lost. So when a cell has been silent for a while, we check in two ways:

- We ask the server whether the kernel still exists.
- We send the kernel a *probe*, which is a `kernel_info_request`. A kernel handles requests in order, so an
  answer means that our cell is over. The answer's header also shows whether the kernel is still the same
  process.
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
from langcode.jupyter._backends.control_stream import REPLY, REQUEST, Packet
from langcode.jupyter._backends.interface import Channel, Kernel, KernelListener, Loss, Message
from langcode.jupyter._backends.remote.api import Api, NotFoundError, UnreachableError
from langcode.jupyter._backends.remote.websocket import KernelWebSocket

_OUTAGE_SECONDS = 30.0
"""How long after a break a cell gives up waiting. A cell that starts later than that waits for one more attempt."""
_FIRST_PROBE_SECONDS = 0.25
_LONGEST_PROBE_SECONDS = 60.0
_UNREAD_SECONDS = 0.5
"""If a request has had no answer at all for this long, the kernel may have missed it. See `_connect_briefly`."""
_POLL_SECONDS = 1.0
_INTERRUPT_SECONDS = 2.0
_UNREACHED_SECONDS = 4.0
"""After this long without an answer from the kernel or the server, the network counts as down."""
_STOCK_FRAME_BYTES = 10 << 20
"""The largest message that a server accepts by default."""
_SLOT_CHARS = 2
"""A call of an exposed function and its answer both start with a slot of this length, which pairs them."""

_RATE_NOTICE = re.compile(r"IOPub (data|message) rate exceeded")
_RESTARTED = "The kernel was restarted on the server"
_GONE = "The kernel was shut down on the server"


@dataclass
class _PendingRequest:
    """The request that we are waiting on, usually a cell, and what we know of it so far."""

    message: Message
    has_begun: bool = False
    """Whether the kernel has sent any message for the request."""
    has_reply: bool = False
    connection_broke: bool = False
    """Whether the connection broke after the request was written."""
    probes: dict[str, set[str]] = field(default_factory=dict)
    """The probes sent after the request, by id. Each maps to the answers that are still to come."""
    input_requests: set[str] = field(default_factory=set)
    """The ids of the input requests that the cell has made."""
    answers: dict[str, Message] = field(default_factory=dict)
    """The last answer that we sent in each slot, in case the kernel repeats a call of an exposed function."""


class RemoteKernel(Kernel):
    """One kernel on a server, reached through one WebSocket."""

    before_gentle_close: Callable[[], Awaitable[None]] | None = None
    """If set, this is awaited before a live kernel is shut down, while it can still run code."""
    on_packet: Callable[[Packet], None] | None = None
    on_break: Callable[[], None] | None = None
    on_death: Callable[[Loss], None] | None = None
    """These three are for the `Loan` of a langcode kernel, which sends no cells through this object."""

    def __init__(
        self,
        api: Api,
        kernel_id: str,
        max_bytes: int,
        delete: Callable[[], asyncio.Future[None]] | None = None,
    ) -> None:
        """`delete` starts the kernel's deletion on the server. It is None for a kernel that we attached to."""
        super().__init__()
        self.id, self.is_ours = kernel_id, delete is not None
        self._implementation: asyncio.Future[object] = core.loop.create_future()
        self._api, self._max_bytes, self._delete = api, max_bytes, delete
        self._socket = KernelWebSocket(self._open_socket, self._receive, self._on_break)
        self._request: _PendingRequest | None = None
        self._kernel_session: str | None = None
        self._quiet_since = self._reached_at = 0.0
        self._probe_after = _FIRST_PROBE_SECONDS
        self._has_request = asyncio.Event()
        self._checking: asyncio.Future[None] | None = None

    @property
    def implementation(self) -> object:
        """What the kernel calls itself, such as "ipython" or "langcode". None until it has said."""
        return self._implementation.result() if self._implementation.done() else None

    @property
    def is_connected(self) -> bool:
        return self._socket.is_open

    @property
    def connection_trouble(self) -> str:
        """Why nothing is heard, as a whole sentence."""
        return self._socket.last_error if self._socket.broken_at else "The server does not answer."

    async def connect(self, patience: float | None) -> None:
        """Open the WebSocket, and wait until the kernel answers a probe.

        Stop waiting after `patience` seconds, if that is given: an attached kernel may be running another
        client's cell.
        """
        listener = _FirstAnswerListener()
        self._checking = core.spawn(self._check_during_silence())
        self.watch(self.compose("kernel_info_request", {}), listener)
        opening: asyncio.Future[Any] = core.spawn(self._socket.open())
        try:
            # The server does not finish the handshake until the kernel has started, which may be never. So we
            # also stop waiting if the kernel is reported dead.
            await asyncio.wait([opening, listener.ended], return_when=asyncio.FIRST_COMPLETED)
            if self.loss is None:
                opening.result()
                self.carries_buffers = self._socket.is_binary
                self._quiet_since = core.loop.time()
                self._probe()
                await asyncio.wait([listener.ended], timeout=patience)
                if not listener.ended.done():  # A busy kernel can still say on this channel what it is.
                    self._socket.send("control", self.compose("kernel_info_request", {}))
                    answers: list[asyncio.Future[Any]] = [listener.ended, self._implementation]
                    await asyncio.wait(
                        answers, timeout=_UNREACHED_SECONDS, return_when=asyncio.FIRST_COMPLETED
                    )
        finally:
            opening.cancel()
            self.unwatch()
        if listener.ended.done() and (loss := listener.ended.result()):
            raise RemoteError(f"{loss.cause} before it was ready. The server's log should say why.")

    def watch(self, request: Message, watcher: KernelListener) -> None:
        super().watch(request, watcher)
        self._request = _PendingRequest(request)
        self._quiet_since, self._probe_after = core.loop.time(), _FIRST_PROBE_SECONDS
        self._socket.largest_frame = 0
        self._has_request.set()

    def unwatch(self) -> None:
        super().unwatch()
        self._request = None
        self._socket.outbox.clear()  # A cell that we gave up on must not run when the connection is back.

    def send(self, channel: Channel, message: Message) -> None:
        if channel == "stdin" and self._request is not None:
            self._request.answers[message["content"]["value"][:_SLOT_CHARS]] = message
        self._socket.send(channel, message)

    def send_packet(self, packet: Packet) -> None:
        self._socket.send("control", self.compose(REQUEST, packet))

    async def interrupt(self) -> None:
        request, trouble = self._request, f"The server did not answer in {describe(_INTERRUPT_SECONDS)}."
        with anyio.move_on_after(_INTERRUPT_SECONDS):
            if not self.is_ours and request is not None and request.connection_broke:
                # Our cell may have ended during the break, and we must not interrupt another client's cell.
                # If the kernel answers a probe, ours is over.
                await self._await_connection()
                self._probe()
                await asyncio.sleep(_POLL_SECONDS)
                if request.has_reply or not request.probes:
                    return
            try:
                await self._api.interrupt(self.id)
            except NotFoundError:
                await self.check_existence()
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
        if self.loss is not None and self.on_death is not None:
            self.on_death(self.loss)

    def explain_silence(self) -> Loss | None:
        request = self._request
        if request is None:
            return None
        recently = max(self._quiet_since, core.loop.time() - _UNREACHED_SECONDS)
        if self._socket.broken_at is not None or self._reached_at < recently:
            return self._loss_from_outage(request)
        if not request.has_begun and not self.is_ours:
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
        # Only a gentle close waits for the deletion, because a server takes seconds to delete a stuck kernel.
        if gently and deleting is not None:
            await asyncio.shield(deleting)

    # Messages from the server

    def _receive(self, message: Message) -> None:
        kind, content, parent = message["msg_type"], message["content"], message["parent_header"]
        if self.loss is not None:
            return
        if kind == "kernel_info_reply" and not self._implementation.done():
            self._implementation.set_result(content.get("implementation"))
        if cause := self._cause_of_death(message):
            self.report(Loss(cause))
        elif kind == REPLY and self.on_packet is not None:
            self.on_packet(content)
        elif kind == "status" and "langcode_sent" in content:
            # The kernel waits for these receipts before it sends more. See `_kernel/shell/relay.py`.
            self._socket.send("control", self.compose("langcode_receipt", content))
        elif (request := self._request) is None:
            return
        elif parent.get("msg_id") in request.probes:
            lacking = request.probes[parent["msg_id"]]
            lacking.discard(content.get("execution_state", kind))
            if not lacking:
                self._on_probe_answered(request)
        elif parent.get("msg_id") == request.message["header"]["msg_id"]:
            self._on_answer(request, message)

    def _on_answer(self, request: _PendingRequest, message: Message) -> None:
        """Handle a message that the kernel, or the server, sent for the pending request."""
        kind, header = message["msg_type"], message["header"]
        self._quiet_since = self._reached_at = core.loop.time()
        request.has_begun = True
        request.has_reply |= kind == "execute_reply"
        if kind == "input_request":
            if header["msg_id"] in request.input_requests:
                # The kernel is repeating this request after a break, so our answer may have been lost. An answer
                # names the call that it is for, so sending it twice does no harm.
                slot = message["content"]["prompt"].removeprefix(CALL_TAG)[:_SLOT_CHARS]
                if slot in request.answers:
                    self._socket.send("stdin", request.answers[slot])
                return
            request.input_requests.add(header["msg_id"])
        # When a server drops output, it sends a notice that looks like the cell's standard error, and the cell's
        # status is still "ok". Only the session in the header shows who sent it.
        is_from_server = kind == "stream" and header.get("session") != self._kernel_session
        if is_from_server and (notice := _RATE_NOTICE.match(message["content"]["text"])):
            self._note_lost_output(
                f"The server dropped output here, over its {notice[1]} rate limit. To lift that, start it "
                "with --ZMQChannelsWebsocketConnection.limit_rate=False."
            )
        else:
            self.deliver(message)

    def _cause_of_death(self, message: Message) -> str | None:
        """If a message shows that the kernel died, was shut down or was restarted, return a sentence that says so."""
        kind, content = message["msg_type"], message["content"]
        if kind == "shutdown_reply":
            return _RESTARTED if content.get("restart") else _GONE
        if kind == "status" and content.get("execution_state") in ("restarting", "dead"):
            return "The kernel died, and the server does not say why"
        is_answer = kind == "status" or kind.endswith("_reply")
        if is_answer and message["parent_header"].get("session") == self.session_id:
            kernel_session = message["header"].get("session")  # Each kernel process picks a new one.
            self._kernel_session = self._kernel_session or kernel_session
            return _RESTARTED if kernel_session != self._kernel_session else None
        return None

    def _note_lost_output(self, reason: str) -> None:
        if self._request is not None:
            header = self._request.message["header"]
            self.deliver(
                {"msg_type": "output_dropped", "parent_header": header, "content": {"reason": reason}}
            )

    def _was_written(self, request: _PendingRequest) -> bool:
        return not any(waiting is request.message for _, waiting in self._socket.outbox)

    def _loss_from_outage(self, request: _PendingRequest) -> Loss:
        fate = "may have run, or still be running" if self._was_written(request) else "was not sent"
        return Loss(f"The connection is down, and the cell {fate}. {self.connection_trouble[:-1]}", "unknown")

    def _on_break(self) -> None:
        request = self._request
        if request is not None and self._was_written(request):
            request.connection_broke = True
            self._note_lost_output(
                "The connection to the server broke here. Output in transit may be missing."
            )
            if self.setup is not None:
                self._socket.send("control", self.compose("langcode_repeat", {}))
        self._probe()  # Its answer will show whether the kernel was restarted during the break.
        if self.on_break is not None:
            self.on_break()

    def _on_probe_answered(self, request: _PendingRequest) -> None:
        """Note that the pending request is over. If its reply never came, report that its outcome is unknown."""
        request.probes.clear()
        if self._watched is not None and isinstance(listener := self._watched[1], _FirstAnswerListener):
            listener.on_loss(None)
        elif request.has_reply:
            return
        elif request.connection_broke:
            cause = "The connection broke, and the cell's end was not heard. It has not been sent again"
            if self._socket.largest_frame > _STOCK_FRAME_BYTES:
                cause += (
                    f". A message had {self._socket.largest_frame:,} bytes, and a server refuses those over "
                    "10 MiB unless websocket_max_message_size is raised in its tornado_settings"
                )
            self.report(Loss(cause, "unknown"))
        elif self.implementation == "ipython":  # Others may answer a probe while a cell is still running.
            # An ipykernel that we have not patched sends no reply if an interrupt hits its own code.
            self.report(Loss("The kernel has moved on without saying how the cell ended", "unknown"))

    # Checking on a kernel that has gone quiet

    def _probe(self) -> None:
        probe = self.compose("kernel_info_request", {})
        if self._request is not None:
            self._request.probes[probe["header"]["msg_id"]] = {"kernel_info_reply", "idle"}
        self._socket.send("shell", probe)

    async def _check_during_silence(self) -> None:
        """While a request is pending and nothing arrives, poll the server, and send probes at growing intervals."""
        polled = 0.0
        while self.loss is None:
            await self._has_request.wait()
            await asyncio.sleep(_FIRST_PROBE_SECONDS)
            if self._request is None:
                self._has_request.clear()
                continue
            now, broken_at = core.loop.time(), self._socket.broken_at
            quiet = now - self._quiet_since
            if self._socket.is_open and quiet >= self._probe_after:
                self._probe_after = quiet + min(quiet, _LONGEST_PROBE_SECONDS)
                self._probe()
                if not self._request.has_begun and quiet >= _UNREAD_SECONDS:
                    core.spawn(self._connect_briefly())
            if broken_at is not None and now - broken_at >= _OUTAGE_SECONDS and quiet >= _UNREACHED_SECONDS:
                self.report(self._loss_from_outage(self._request))
            elif min(quiet, now - polled) >= _POLL_SECONDS:
                await self.check_existence()
                polled = core.loop.time()

    async def _connect_briefly(self) -> None:
        """Open a second WebSocket and close it again.

        ipykernel 7.2 can miss a request, and all that follow it, until another client connects.
        """
        with contextlib.suppress(RemoteError), anyio.move_on_after(_OUTAGE_SECONDS):
            await (await self._api.open_socket(self.id, uuid.uuid4().hex, self._max_bytes)).close()

    async def _open_socket(self) -> ClientConnection:
        try:
            return await self._api.open_socket(self.id, self.session_id, self._max_bytes)
        except RemoteError as error:
            if not isinstance(error, UnreachableError):
                await self.check_existence()
            raise

    async def check_existence(self) -> None:
        """Ask the server about the kernel, and report a loss if the kernel is dead or deleted."""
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


class _FirstAnswerListener:
    """Takes the place of a cell while we connect. `ended` gets None when the kernel answers, or else the loss."""

    def __init__(self) -> None:
        self.ended: asyncio.Future[Loss | None] = core.loop.create_future()

    def on_message(self, message: Message) -> None:
        """Do nothing. Only probes are sent while connecting, and `RemoteKernel` handles their answers."""

    def on_loss(self, loss: Loss | None) -> None:
        if not self.ended.done():
            self.ended.set_result(loss)
