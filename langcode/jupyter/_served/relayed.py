"""A notebook's request on its way through the inner kernel, and what the stop button does to it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from langcode._kernel.shell.interactive import RELAYED
from langcode._support.loops import core
from langcode.jupyter._backends.interface import Kernel, Message
from langcode.jupyter._limits import Limits
from langcode.jupyter._output.events import ExecutionResult
from langcode.jupyter._served.sockets import Incoming
from langcode.jupyter._session.cell import Cell

WARNING_SECONDS = 2
PATIENCE_SECONDS = 10
"""How long a cell may go on after the stop button. People catch `KeyboardInterrupt` to save a model, for example."""

_REPLY_SECONDS = 1
"""How long a reply may lag behind the status "idle". A stock kernel sends none if its handler fails."""
_LIMITS = Limits(code_bytes=sys.maxsize)
_WARNING = (
    f"The cell is still running. Unless it ends within {PATIENCE_SECONDS - WARNING_SECONDS} s, it will be ended and "
    "undone.\nPress stop again to do that now."
)


class RelayedCell(Cell):
    """A cell, or another shell request, from a front end. Its output is not kept: `Publisher.pass_on` sends it on.

    Attributes:
        notes: Once it has ended, what the session has to say, such as why the kernel was lost.
    """

    def __init__(
        self,
        request: Incoming,
        content: dict[str, Any],
        details: dict[str, Any],
        *,
        ask_for_input: Callable[[dict[str, Any]], None],
        warn: Callable[[str], None],
    ) -> None:
        """`content` takes the place of the request's own. `details` are for `InteractiveAdditions.before_request`."""
        is_cell = request.kind == "execute_request"
        super().__init__(content["code"] if is_cell else "", _LIMITS, timeout=None)
        self.notes: list[str] = []
        self._incoming, self._content, self._details = request, content, details
        self._ask_for_input, self._warn = ask_for_input, warn
        self._announces_itself = is_cell and not content["silent"]
        self._input_request: Message | None = None
        self._presses = 0

    def _request(self, kernel: Kernel) -> Message:
        metadata = {name: value for name, value in self._incoming.metadata.items() if name != "langcode"}
        request = kernel.compose(self._incoming.kind, self._content, metadata | {RELAYED: self._details})
        # An `Output` widget tells the page to capture by this id.
        request["header"]["msg_id"] = self._incoming.id
        self.buffers = self._incoming.buffers
        return request

    def on_message(self, message: Message) -> None:
        kind, content = message["msg_type"], message["content"]
        self.was_heard, self._last_heard = True, core.loop.time()
        if kind == "status":
            self._is_idle = content["execution_state"] == "idle"
            self._has_begun |= not self._announces_itself
            if self._is_idle and not self._incoming.kind.endswith("_request"):
                self.reply = {}  # A comm message has no reply.
            elif self._is_idle and self.reply is None and self._incoming.kind != "execute_request":
                core.loop.call_later(_REPLY_SECONDS, self._give_up_on_reply)
        elif kind == "execute_input":
            self._has_begun = True
        elif kind == "input_request":
            self._input_request = message
            self._ask_for_input(content)
        elif kind.endswith("_reply"):
            self.reply = content
        elif kind == "stream" and "sudo" in self.code:  # The session explains why sudo failed.
            self.fold.feed(kind, content)
        if self.stopping or self.reply is not None:
            self._changed.set()

    def _give_up_on_reply(self) -> None:
        if self.reply is None:
            text = f"IPython failed to answer the {self._incoming.kind}."
            self.reply = {"status": "error", "ename": "KernelError", "evalue": text, "traceback": [text]}
            self._changed.set()

    def answer_input(self, value: str) -> None:
        if (request := self._input_request) is not None and not self._is_over:
            self._input_request = None
            reply = self._kernel.compose("input_reply", {"value": value}, {RELAYED: {}}, parent=request)
            self._kernel.send("stdin", reply)

    def stop(self, reason: Any = "stopped") -> None:
        self._presses += 1
        self._changed.set()
        super().stop(reason)

    async def _interrupt(self, kernel: Kernel) -> None:
        """Interrupt once for each press of the button, as a stock kernel does, but do not wait for ever."""
        await self._until(lambda: self._has_begun or self._has_obeyed(), WARNING_SECONDS)
        while not self._has_obeyed():
            warn_at = core.loop.time() + WARNING_SECONDS
            while not self._has_obeyed() and (left := warn_at - core.loop.time()) > 0:
                self._input_request = None
                await kernel.interrupt()
                await self._await_press(left)
                if self._input_request is not None:
                    break
            if not self._has_obeyed() and self._input_request is None:
                self._warn(_WARNING)
                await self._await_press(PATIENCE_SECONDS - WARNING_SECONDS)
                if not self._has_obeyed() and self._input_request is None:
                    self.is_stuck = True
                    return
            # The cell has ended, or asks the person something, as pdb does. It may then run until the next press.
            presses = self._presses
            await self._until(lambda: self._has_obeyed() or self._presses > presses)  # noqa: B023

    async def _await_press(self, seconds: float) -> None:
        """Wait until the button is pressed again, or the cell ends or asks for input."""
        presses = self._presses
        await self._until(
            lambda: self._has_obeyed() or self._input_request is not None or self._presses > presses, seconds
        )

    @property
    def trouble(self) -> str | None:
        if self.is_stuck:
            return "The cell did not end when it was stopped"
        return self.loss.cause if self.loss else None

    def conclude(self, notes: list[str], *, state_lost: bool) -> ExecutionResult:
        """Keep the notes for the front to show. The session gets no output, since the notebook has had it."""
        self.notes = notes
        reply = self.reply
        if self._incoming.kind != "execute_request":  # `Cell` would read any reply as that of a cell.
            self.reply = None
        try:
            return super().conclude([], state_lost=state_lost)
        finally:
            self.reply = reply
