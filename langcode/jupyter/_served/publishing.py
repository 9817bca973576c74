"""Sends output to the notebook: under the right cell, with printed text gathered, and made safe if it must be."""

from __future__ import annotations

import asyncio
from typing import Any

from langcode._support.loops import core
from langcode.jupyter._backends.interface import KernelListener, Message
from langcode.jupyter._output.inert import inert
from langcode.jupyter._served.relayed import RelayedCell
from langcode.jupyter._served.sockets import FrontSockets, Incoming
from langcode.jupyter._session.cell import Cell

_GATHER_SECONDS = 0.1
"""Printed text is gathered for this long. Servers and pages cope badly with a message for each line."""
_GATHERED_CHARS = 1 << 20
_ORDERED_PIECES = 20
"""If standard output and error alternate more often than this in one gathering, the rest is grouped by stream."""
_REQUESTS_KEPT = 1000
_WIDGETS_KEPT = 500
_OUTPUTS = ("display_data", "update_display_data", "execute_result", "error", "clear_output")
COMMS = ("comm_open", "comm_msg", "comm_close")


class Publisher:
    """Everything that goes to the iopub socket goes through here, so that it stays in order.

    Attributes:
        changed_widgets: The ids of the comms that most recently had a message, in either direction.
        has_captured_output: Whether an `Output` widget has captured any of the running request's output.
    """

    def __init__(self, sockets: FrontSockets, *, is_confined: bool) -> None:
        """With `is_confined`, the inner kernel is in a sandbox, which a script in its output could escape from."""
        self._sockets, self._is_confined = sockets, is_confined
        self.changed_widgets: dict[str, None] = {}
        self.has_captured_output = False
        self._headers: dict[str, dict[str, Any]] = {}
        self._last_cell: dict[str, Any] = {}
        self._running: dict[str, Any] | None = None
        self._pieces: list[tuple[str, list[str]]] = []
        self._chars = 0
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, request: Incoming) -> None:
        """Announce a shell request. If it runs the user's code, printed text goes under it from now on."""
        self.publish("status", {"execution_state": "busy"}, request.header)
        self.has_captured_output = False
        if request.kind == "execute_request" or request.kind in COMMS:
            self._running = request.header
        if request.kind == "execute_request" and not request.content.get("silent"):
            self._last_cell = self._headers[request.id] = request.header
            if len(self._headers) > _REQUESTS_KEPT:
                del self._headers[next(iter(self._headers))]
        elif request.kind == "comm_msg":
            self._note_widget(request.content)

    def end(self, request: Incoming) -> None:
        self.publish("status", {"execution_state": "idle"}, request.header)
        self._running = None

    def publish(self, kind: str, content: dict[str, Any], parent: dict[str, Any]) -> None:
        """Send a message of the front's own."""
        self.flush()
        self._sockets.publish(kind, content, parent)

    def pass_on(self, message: Message, listener: KernelListener | None) -> None:
        """Send on what a notebook should see of the inner kernel's message. This is the session's `Onlooker`."""
        kind, content = message["msg_type"], message["content"]
        is_agents = (
            isinstance(listener, Cell) and not isinstance(listener, RelayedCell) and not listener.is_query
        )
        if kind in COMMS:
            if not self._is_confined:
                self._note_widget(content)
                match content:
                    case {"data": {"state": {"msg_id": str(request_id)}}} if request_id:
                        self.has_captured_output = True
                self.flush()
                metadata, buffers = message.get("metadata"), message.get("buffers", ())
                self._sockets.publish(kind, content, self._parent_of(message), metadata, buffers)
        elif is_agents:
            return
        elif kind == "stream":
            self.gather(str(content["name"]), str(content["text"]))
        elif kind == "output_dropped":
            self.gather("stderr", f"{content['reason']}\n")
        elif kind in _OUTPUTS:
            self.publish(kind, self.made_safe(content), self._parent_of(message))

    def made_safe(self, content: dict[str, Any]) -> dict[str, Any]:
        """Return a display, or a reply that has some, without scripts if they come from a sandbox."""
        if not self._is_confined:
            return content
        safe = dict(content)
        if "data" in safe:
            safe["data"] = inert(safe["data"])
        if "payload" in safe:
            safe["payload"] = [self.made_safe(each) for each in safe["payload"]]
        if "user_expressions" in safe:
            values = safe["user_expressions"].items()
            safe["user_expressions"] = {name: self.made_safe(each) for name, each in values}
        return safe

    def _parent_of(self, message: Message) -> dict[str, Any]:
        """A thread's display stays with the cell that started the thread, if the inner kernel knows which that is."""
        return self._headers.get(message["parent_header"].get("msg_id")) or self._running or self._last_cell

    def _note_widget(self, content: dict[str, Any]) -> None:
        comm_id = str(content.get("comm_id"))
        self.changed_widgets[comm_id] = self.changed_widgets.pop(comm_id, None)
        if len(self.changed_widgets) > _WIDGETS_KEPT:
            del self.changed_widgets[next(iter(self.changed_widgets))]

    def gather(self, name: str, text: str) -> None:
        """Add text that was printed to the stream `name`. It is sent within `_GATHER_SECONDS`."""
        joinable = 1 if len(self._pieces) < _ORDERED_PIECES else 2
        for gathered_name, texts in self._pieces[-joinable:]:
            if gathered_name == name:
                texts.append(text)
                break
        else:
            self._pieces.append((name, [text]))
        self._chars += len(text)
        if self._chars >= _GATHERED_CHARS:
            self.flush()
        elif self._timer is None:
            self._timer = core.loop.call_later(_GATHER_SECONDS, self.flush)

    def flush(self) -> None:
        """Send the printed text that has been gathered."""
        if self._timer is not None:
            self._timer.cancel()
        pieces, self._pieces, self._chars, self._timer = self._pieces, [], 0, None
        for name, texts in pieces:
            self._sockets.publish(
                "stream", {"name": name, "text": "".join(texts)}, self._running or self._last_cell
            )
