"""A session's connection to a langcode kernel, which lends it a local backend on the server's machine.

The session gives *orders*, such as "start" and "execute", and gets an answer to each. Between the answers comes
*news* for the things that were lent, such as a cell's output. `_served/lending.py` carries the orders out.

A server does not tell a kernel that a client has gone. So the session greets the kernel every second, and the kernel
cleans up after a session that has gone silent.
"""

from __future__ import annotations

import asyncio
import itertools
import uuid
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from langcode._support.loops import core
from langcode.errors import CheckpointError, Hazard, KernelError, RemoteError, SandboxError
from langcode.jupyter._backends.control_stream import VERSION, ControlStream, Outgoing, Packet, TurnEndedError
from langcode.jupyter._backends.interface import Loss
from langcode.jupyter._backends.remote.server_kernel import RemoteKernel
from langcode.jupyter._sandbox import Sandbox

GREETING_SECONDS = 1.0
PATIENCE = 30
"""After this many greetings without an answer, the session stops waiting, and the kernel undoes its half-done work."""
KEEPING = 600
"""After this many, the kernel frees the session's checkpoints too."""
_SILENT = 3
"""After this many, the connection counts as down."""


class Borrowed(Protocol):
    """Something that has been lent, and that gets news."""

    def on_news(self, news: dict[str, Any]) -> None: ...

    def on_end(self, loss: Loss) -> None:
        """Note that the whole loan has ended."""


class Loan:
    """Gives orders to one langcode kernel.

    Attributes:
        front: The kernel, as the server knows it.
        borrowed: What gets news, by its name in orders.
        ending: Why the loan has ended, if it has.
        before_order: If set, this is called before each order is queued.
    """

    def __init__(self, front: RemoteKernel) -> None:
        self.front = front
        self.borrowed: weakref.WeakValueDictionary[str, Borrowed] = weakref.WeakValueDictionary()
        self.ending: Loss | None = None
        self.before_order: Callable[[], None] | None = None
        self._name = uuid.uuid4().hex
        self._stream = ControlStream(self._transmit, self._on_value)
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._unanswered_greetings = 0
        front.on_packet, front.on_break, front.on_death = self._receive, self._stream.greet, self._end
        self._greeting = core.spawn(self._greet_for_ever())

    async def open(self, *, is_attached: bool, private_cwd: bool, output_bytes: int) -> Sandbox | None:
        """Give the first order. If the kernel has a sandbox, returns one that says whether that has a network."""
        answer = await self.ask(
            "open",
            version=VERSION,
            is_attached=is_attached,
            private_cwd=private_cwd,
            output_bytes=output_bytes,
            patience=PATIENCE * GREETING_SECONDS,
            keeping=KEEPING * GREETING_SECONDS,
        )
        return Sandbox(network=bool(answer["has_network"])) if answer["has_sandbox"] else None

    @property
    def is_silent(self) -> bool:
        return self._unanswered_greetings >= _SILENT or not self.front.is_connected

    def tell(self, order: str, /, **arguments: Any) -> None:
        """Give an order, and do not wait for its answer."""
        if self.ending is None:
            self._queue({"order": order, "arguments": arguments})

    def begin(self, order: str, /, **arguments: Any) -> tuple[asyncio.Future[Any], Outgoing | None]:
        """Give an order. Returns its answer to come, and what `withdraw` takes."""
        answer, number = core.loop.create_future(), next(self._numbers)
        if self.ending is not None:
            answer.set_exception(RemoteError(f"{self.ending.cause}."))
            return answer, None
        self._pending[number] = answer
        answer.add_done_callback(lambda _: self._pending.pop(number))
        return answer, self._queue({"order": order, "arguments": arguments, "number": number})

    async def ask(self, order: str, /, **arguments: Any) -> Any:
        """Give an order and return its answer. Raises the order's own error, or `RemoteError` if no answer comes."""
        return await self.begin(order, **arguments)[0]

    def has_left(self, order: Outgoing | None) -> bool:
        return order is not None and not self._stream.is_waiting(order)

    def withdraw(self, order: Outgoing | None) -> None:
        """Take an order back, if it is still waiting for the connection."""
        if order is not None:
            self._stream.withdraw(order)

    def _queue(self, value: object) -> Outgoing:
        if self.before_order is not None:
            self.before_order()
        outgoing = self._stream.add(value)
        self._flush()
        return outgoing

    def _flush(self) -> None:
        if not self.is_silent:
            self._stream.flush()

    def _transmit(self, packet: Packet) -> None:
        self.front.send_packet({"loan": self._name, **packet})

    def _receive(self, packet: Packet) -> None:
        if packet["loan"] != self._name or self.ending is not None:
            return
        if packet.get("is_unknown"):
            self._end(Loss("The kernel heard nothing from this session for too long, and ended its work"))
            return
        self._unanswered_greetings = 0
        self._stream.receive(packet)
        self._flush()

    def _on_value(self, value: dict[str, Any]) -> None:
        if "to" in value:
            self.borrowed[value["to"]].on_news(value)
        elif not (answer := self._pending[value["number"]]).done():
            if "error" in value:
                answer.set_exception(_error_of(value))
            else:
                answer.set_result(value["value"])

    async def _greet_for_ever(self) -> None:
        while True:
            await asyncio.sleep(GREETING_SECONDS)
            self._unanswered_greetings += 1
            if self.front.is_connected:
                self._stream.greet()
            if self._unanswered_greetings > 1:
                core.spawn(self.front.check_existence())
            if self._unanswered_greetings >= PATIENCE:
                self._fail_pending(f"The connection is down. {self.front.connection_trouble}")

    def _fail_pending(self, message: str) -> None:
        for answer in self._pending.values():
            if not answer.done():
                answer.set_exception(RemoteError(message))

    def _end(self, loss: Loss) -> None:
        if self.ending is None:
            self.ending = loss
            self._greeting.cancel()
            for each in list(self.borrowed.values()):
                each.on_end(loss)
            self._fail_pending(f"{loss.cause}.")


def _error_of(answer: dict[str, Any]) -> Exception:
    message = str(answer["message"])
    if answer["error"] == "CheckpointError":
        return CheckpointError(message, hazards=[Hazard(kind, str(text)) for kind, text in answer["hazards"]])
    kinds = {"SandboxError": SandboxError, "TurnEndedError": TurnEndedError}
    return kinds.get(answer["error"], KernelError)(message)
