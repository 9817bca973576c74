"""`NotebookRequest`: one cell that a notebook has asked to run, as the front and its commands see it."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from langcode._support.loops import core
from langcode.errors import UsageError
from langcode.jupyter._client.sessions import AsyncJupyter
from langcode.jupyter._served.history import InputHistory
from langcode.jupyter._served.publishing import Publisher
from langcode.jupyter._served.relayed import RelayedCell
from langcode.jupyter._served.sockets import FrontSockets, Incoming
from langcode.jupyter._served.steps import Steps


@dataclasses.dataclass(eq=False)
class NotebookRequest:
    """A shell request that is being answered. Use it on the core loop only.

    Attributes:
        jupyter: The session, which is held until the request has been answered.
        steps: The notebook's steps.
        count: The cell's number.
        payloads: What to add to the reply, such as the code of a new cell.
        was_stopped: Whether the stop button has been pressed.
        command_scope: What the stop button cancels, unless a cell from `new_cell` is running.
    """

    incoming: Incoming
    jupyter: AsyncJupyter
    steps: Steps
    count: int
    _sockets: FrontSockets
    _publisher: Publisher
    _history: InputHistory
    payloads: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    was_stopped: bool = False
    command_scope: anyio.CancelScope = dataclasses.field(default_factory=anyio.CancelScope)
    _cell: RelayedCell | None = None
    _input: asyncio.Future[str] | None = None

    @property
    def code(self) -> str:
        return str(self.incoming.content.get("code", ""))

    @property
    def is_silent(self) -> bool:
        return bool(self.incoming.content.get("silent"))

    @property
    def stores_history(self) -> bool:
        return not self.is_silent and bool(self.incoming.content.get("store_history", True))

    def publish(self, kind: str, content: dict[str, Any]) -> None:
        """Send an iopub message, such as "stream", as this cell's output."""
        self._publisher.publish(kind, content, self.incoming.header)

    def display(self, bundle: dict[str, Any]) -> None:
        self.publish("display_data", {"data": bundle, "metadata": {}, "transient": {}})

    def write(self, text: str, stream: str = "stdout") -> None:
        """Print text as this cell's output. Many small pieces are sent as one message."""
        self._publisher.gather(stream, text)

    def warn(self, text: str) -> None:
        self.publish("stream", {"name": "stderr", "text": f"{text}\n"})

    async def ask_input(self, prompt: str) -> str:
        """Ask the person for a line, as `input()` does. Raises `UsageError` if their front end cannot be asked."""
        if not self.incoming.content.get("allow_stdin"):
            raise UsageError("This needs an answer from you, and this front end cannot ask for one.")
        self._input = core.loop.create_future()
        self._ask({"prompt": prompt, "password": False})
        try:
            return await self._input
        finally:
            self._input = None

    def _ask(self, content: dict[str, Any]) -> None:
        self._publisher.flush()
        self._sockets.ask_for_input(self.incoming, content)

    def answer_input(self, value: str) -> None:
        if self._input is not None and not self._input.done():
            self._input.set_result(value)
        elif self._cell is not None:
            self._cell.answer_input(value)

    def new_cell(self, code: str) -> RelayedCell:
        """Return a cell for the session to run, whose output goes to the notebook as it comes."""
        asked = self.incoming.content
        content = {
            "code": code,
            "silent": self.is_silent,
            "store_history": self.stores_history,
            "user_expressions": asked.get("user_expressions") or {},
            "allow_stdin": bool(asked.get("allow_stdin")),
            "stop_on_error": False,
        }
        return self._relay(content, self._history.details())

    def as_it_is(self) -> RelayedCell:
        """Return a request that is not a cell, such as a completion, for the session to pass on."""
        return self._relay(self.incoming.content, {})

    def _relay(self, content: dict[str, Any], details: dict[str, Any]) -> RelayedCell:
        self._cell = RelayedCell(self.incoming, content, details, ask_for_input=self._ask, warn=self.warn)
        if self.command_scope.cancel_called:  # The stop came before there was a cell.
            self._cell.stop()
        return self._cell

    def stop(self) -> None:
        """Act on the stop button."""
        self.was_stopped = True
        if self._cell is not None and self._cell.reply is None and self._cell.loss is None:
            self._cell.stop()
        else:
            self.command_scope.cancel()


Command = Callable[[NotebookRequest, str, str], Awaitable[str | None]]
"""Carries out a command. It gets the request, the rest of the command's line, and for a `%%` command the lines below.

A `LangcodeError` fails the cell, with that message. The stop button cancels the call. If it returns code, that
runs as an ordinary cell.
"""
