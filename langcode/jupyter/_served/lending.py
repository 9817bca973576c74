"""Lends the server's machine to langcode's own clients, such as `Jupyter.remote`.

A client that has started this kernel gets a local backend of its own, with the kernelspec's environment, sandbox and
limits. One that has attached shares the notebook's. Either way, the client's own session makes the decisions. It gives
simple orders, such as to take a checkpoint. `_backends/remote/loan.py` is the client's side.

- This file finds each packet's loan, and cleans up after a client that has gone silent.
- `orders.py` carries the orders out. It keeps the lent kernels and checkpoints, and `lent_files.py` the journals.
- `agent_turns.py` gives an attached client the notebook's kernel, for one turn at a time.

Orders come only from the control socket, signed with the kernel's key. What a lent kernel sends is passed on as data.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from importlib.metadata import version
from typing import Any

from jupyter_core.paths import jupyter_runtime_dir

from langcode._support.loops import core
from langcode._support.telemetry import log
from langcode.errors import KernelError, LangcodeError
from langcode.jupyter._backends.control_stream import REQUEST, VERSION, ControlStream, Packet
from langcode.jupyter._sandbox import secret_folders
from langcode.jupyter._served.agent_turns import SharedNotebook
from langcode.jupyter._served.orders import ORDERS, TURN_ORDERS, Orders
from langcode.jupyter._served.sockets import FrontSockets, Incoming

MAX_LOANS = 64
_TICKS = 30
"""Silence is counted in this many parts of a client's `patience`. A clock would count the machine's sleep too."""


class Lending:
    """All the loans of one kernel."""

    def __init__(self, notebook: SharedNotebook, sockets: FrontSockets) -> None:
        self._notebook, self._sockets = notebook, sockets
        self._loans: dict[str, _Lent] = {}
        # This folder has the key that orders are signed with, and the server's token. It is often in the home folder,
        # and so inside the working folder of a sandboxed notebook.
        runtime = os.path.realpath(jupyter_runtime_dir())
        if os.path.isdir(runtime) and runtime != os.path.realpath(os.curdir):
            secret_folders.add(runtime)

    def take(self, message: Incoming) -> bool:
        """Handle a message if it is for this class. Returns False for one that is not."""
        if (message.channel, message.kind) != ("control", REQUEST):
            return False
        name, packet = str(message.content.get("loan")), message.content
        if name not in self._loans:
            if packet.get("received") != 0:  # This client has had answers, from a loan that has ended.
                self._sockets.reply(message, {"loan": name, "is_unknown": True})
                return True
            self._loans[name] = _Lent(self._notebook, self._sockets, message, self._loans)
        with contextlib.suppress(TypeError, LookupError, AttributeError):  # The packet is malformed.
            self._loans[name].receive(message)
        return True

    def stop(self) -> bool:
        """Act on the notebook's stop button. Returns whether that ended an attached client's turn."""
        ended = [loan.orders.stop() for loan in self._loans.values() if loan.orders is not None]
        return any(ended)

    async def close(self) -> None:
        """Free what clients still hold, since the kernel is shutting down."""
        await asyncio.gather(*(loan.end("The kernel was shut down") for loan in list(self._loans.values())))


class _Lent:
    """One client's loan: its stream, and the watch on its silence."""

    def __init__(
        self, notebook: SharedNotebook, sockets: FrontSockets, first: Incoming, loans: dict[str, _Lent]
    ) -> None:
        self.orders: Orders | None = None
        self._notebook, self._sockets, self._loans = notebook, sockets, loans
        self._latest, self._name = first, str(first.content.get("loan"))
        self._stream = ControlStream(self._transmit, self._on_order)
        self._is_flush_due = False
        self._patience = self._keeping = 30.0
        self._silent_ticks = 0
        self._watching = core.spawn(self._watch_silence())

    def receive(self, message: Incoming) -> None:
        self._latest, self._silent_ticks = message, 0
        self._stream.receive(message.content)
        self._stream.flush()

    def _transmit(self, packet: Packet) -> None:
        self._sockets.reply(self._latest, {"loan": self._name, **packet})

    def send(self, value: object, instead: object = None) -> None:
        """Send a value with the others of this round of the loop. `instead` is as for `ControlStream.add`."""
        self._stream.add(value, instead)
        if not self._is_flush_due:
            self._is_flush_due = True
            core.loop.call_soon(self._flush)

    def shorten(self, chars: int) -> None:
        """If more than twice `chars` wait to be sent, drop the oldest output."""
        if self._stream.waiting_chars > 2 * chars:
            self._stream.shorten(chars)

    def announce(self, state: str) -> None:
        """Tell the server that the kernel is "busy" or "idle". It culls a kernel that shows no activity."""
        self._notebook.publisher.publish("status", {"execution_state": state}, self._latest.header)

    def _flush(self) -> None:
        self._is_flush_due = False
        self._stream.flush()

    def _on_order(self, order: dict[str, Any]) -> None:
        """Start an order. Each runs up to its first wait before the next begins."""
        core.spawn(self._answer(order.get("number"), order))

    async def _carry_out(self, order: dict[str, Any]) -> object:
        name, arguments = order["order"], order["arguments"]
        if name == "open" and self.orders is None:
            return self._open(**arguments)
        if name == "end":
            await self.end("The session was closed")
            return None
        if name not in (*ORDERS, *TURN_ORDERS) or self.orders is None:
            raise KernelError(f"The langcode kernel cannot carry out the order {name!r}.")
        try:
            return await self.orders.carry_out(name, arguments)
        finally:
            self.orders.tell_losses()

    async def _answer(self, number: object, order: dict[str, Any]) -> None:
        answer: dict[str, Any]
        try:
            answer = {"value": await self._carry_out(order)}
        except Exception as error:
            if not isinstance(error, LangcodeError):
                log.exception("An order of a client failed.")
            hazards = [(each.kind, each.description) for each in getattr(error, "hazards", ())]
            message = (
                str(error) if isinstance(error, LangcodeError) else f"The langcode kernel failed: {error!r}"
            )
            answer = {"error": type(error).__name__, "message": message, "hazards": hazards}
        if number is not None:
            self.send({"number": number, **answer})

    def _open(self, **arguments: Any) -> dict[str, bool]:
        if arguments.pop("version") != VERSION:
            raise KernelError(
                f"The server has langcode {version('langcode')}, whose kernel cannot work with this program's "
                "langcode. Install the same version on both machines."
            )
        if len(self._loans) > MAX_LOANS:
            raise KernelError(f"{MAX_LOANS} sessions are using this kernel already. Close one of them first.")
        self._patience, self._keeping = float(arguments.pop("patience")), float(arguments.pop("keeping"))
        self._watching.cancel()
        self._watching = core.spawn(self._watch_silence())
        self.orders = Orders(self._notebook, self, **arguments)
        sandbox = self._notebook.options.get("sandbox")
        return {"has_sandbox": sandbox is not None, "has_network": sandbox is None or bool(sandbox.network)}

    async def _watch_silence(self) -> None:
        """Clean up after a silent client, in two stages, since it may only have lost its network for a while.

        What others would notice goes first. A client's own variables stay, as they would in any kernel.
        """
        tick = self._patience / _TICKS
        while True:
            await asyncio.sleep(tick)
            self._silent_ticks += 1
            cause = f"The kernel heard nothing from this session for {self._silent_ticks * tick:.0f} s"
            if self._silent_ticks < _TICKS:
                if self.orders is not None:
                    self.orders.tell_losses()
            elif self.orders is None or self.orders.is_attached:
                core.spawn(self.end(cause))
                return
            elif self._silent_ticks == _TICKS:
                await self.orders.undo_unfinished_work(cause)
            elif self._silent_ticks == round(self._keeping / tick):
                await self.orders.free_checkpoints(cause)

    async def end(self, cause: str) -> None:
        self._watching.cancel()
        try:
            if self.orders is not None:
                await self.orders.end(cause)
        finally:
            self._loans.pop(self._name, None)
