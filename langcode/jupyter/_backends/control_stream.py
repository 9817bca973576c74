"""A stream of JSON values between a remote session and a langcode kernel, inside messages on the control channel.

A Jupyter server passes that channel to one client only, in order, and with no limit on its rate. But it refuses a
large message, and loses those that are in transit when a connection breaks. So the stream is cut into numbered
*packets*, and each is kept until the other end has confirmed it. Every value arrives once, and in order.

This module does no I/O, and both ends use it. `remote/loan.py` is the session's end, and `_served/lending.py` is the
kernel's.
"""

from __future__ import annotations

import contextlib
import json
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langcode.errors import KernelError

REQUEST, REPLY = "langcode_request", "langcode_reply"
"""The types of the messages that carry packets to the kernel, and back."""
VERSION = 1
"""Goes up with any change to the packets, or to the orders in them."""

_PACKET_CHARS = 1 << 18
_WINDOW = 8
"""How many packets may be unconfirmed. So little waits in the server, however slow the reader is."""

Packet = dict[str, Any]


class TurnEndedError(KernelError):
    """The notebook has ended an attached session's turn, as when its owner pressed stop."""


@dataclass(eq=False)
class Outgoing:
    """A value that waits to be sent, as a line of JSON. `instead` is sent in its place if `shorten` drops it."""

    line: str
    instead: object = None


class ControlStream:
    """One end of the stream.

    Attributes:
        waiting_chars: The size of the values that have not begun to leave.
    """

    def __init__(self, transmit: Callable[[Packet], None], on_value: Callable[[Any], None]) -> None:
        self._transmit, self._on_value = transmit, on_value
        self.waiting_chars = 0
        self._waiting: deque[Outgoing] = deque()
        self._leaving, self._left = "", 0
        """The text that is being cut into packets, and how much of it has been."""
        self._unconfirmed: deque[str] = deque()
        self._sent = self._received = self._confirmed = 0
        self._has_asked_to_repeat = False
        self._arriving: list[str] = []

    def add(self, value: object, instead: object = None) -> Outgoing:
        """Queue a value for the next `flush`. With an `instead`, it is output that `shorten` may drop."""
        self._waiting.append(
            outgoing := Outgoing(json.dumps(value, ensure_ascii=False, default=str) + "\n", instead)
        )
        self.waiting_chars += len(outgoing.line)
        return outgoing

    def is_waiting(self, outgoing: Outgoing) -> bool:
        return outgoing in self._waiting

    def withdraw(self, outgoing: Outgoing) -> None:
        """Take a value back, unless it has begun to leave."""
        if self.is_waiting(outgoing):
            self._waiting.remove(outgoing)
            self.waiting_chars -= len(outgoing.line)

    def shorten(self, chars: int) -> None:
        """Drop the oldest output until about `chars` wait. Each run of dropped values leaves one `instead`."""
        kept: deque[Outgoing] = deque()
        for each in self._waiting:
            if each.instead is not None and self.waiting_chars > chars:
                self.waiting_chars -= len(each.line)
                each.line = json.dumps(each.instead) + "\n"
                if kept and kept[-1].line == each.line:
                    continue
                self.waiting_chars += len(each.line)
            kept.append(each)
        self._waiting = kept

    def flush(self) -> None:
        """Send as much as the window allows."""
        while len(self._unconfirmed) < _WINDOW and (text := self._next_text()):
            self._unconfirmed.append(text)
            self._sent += 1
            self._send(self._sent - 1, text=text)

    def _next_text(self) -> str:
        if self._left >= len(self._leaving):
            lines, size = [], 0
            while self._waiting and size < _PACKET_CHARS:
                lines.append(self._waiting.popleft().line)
                size += len(lines[-1])
            self._leaving, self._left = "".join(lines), 0
            self.waiting_chars -= size
        self._left += _PACKET_CHARS
        return self._leaving[self._left - _PACKET_CHARS : self._left]

    def greet(self) -> None:
        """Send a packet that the other end answers at once. Each end then learns whether it has missed any."""
        self._send(self._sent, greeting=True)

    def _send(self, number: int, **fields: object) -> None:
        self._confirmed = self._received
        self._transmit({"number": number, "received": self._received, **fields})

    def receive(self, packet: Packet) -> None:
        """Take a packet from the other end. Call `flush` afterwards, since it may have made room."""
        number, text = packet["number"], packet.get("text")
        while self._unconfirmed and self._sent - len(self._unconfirmed) < packet["received"]:
            self._unconfirmed.popleft()
        if packet.get("repeat"):
            for each, earlier in enumerate(self._unconfirmed, self._sent - len(self._unconfirmed)):
                self._send(each, text=earlier)
        elif number > self._received and not (text and self._has_asked_to_repeat):
            self._has_asked_to_repeat = True
            self._send(self._sent, repeat=True)
        elif number == self._received and text:
            self._received, self._has_asked_to_repeat = number + 1, False
            self._take(text)
        if packet.get("greeting") or self._received - self._confirmed >= _WINDOW // 2:
            self._send(self._sent)

    def _take(self, text: str) -> None:
        *ends, rest = text.split("\n")
        for end in ends:
            line, self._arriving = "".join([*self._arriving, end]), []
            # A value may hold what a cell sent. One that is malformed must not cost the values after it.
            with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
                self._on_value(json.loads(line))
        self._arriving.append(rest)
