"""What a session remembers of a chat's messages. A *turn* is a person's message with its answer.

Turns are not stored by themselves. When a session is resumed, they are read from its events.
"""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from langcode.frontends.web._chat.attendance import Attendance
from langcode.frontends.web._chat.outputs import Record
from langcode.frontends.web._event_log import EventLog
from langcode.frontends.web._events import ChatMessage

_FRAME = re.compile(rb"^id: (\d+)\ndata: (.*)$", re.MULTILINE)
_ABOUT_TURNS = re.compile(rb'"type": "(?:question_started|approval_requested|messages_dropped|resumed)"')


@dataclass(eq=False)
class ChatTurn:
    """One message and its answer. A resumed session has only the first three fields of its earlier turns.

    Attributes:
        first_event: The id of its `question_started` event.
        approvals: The ids of the approvals that it has asked for.
        checkpoint: The number of the checkpoint from just before it.
        attachments: The files that came with the message, and that no client has replaced since.
        is_delivered: Whether a page has been sent the answer to its end.
    """

    message: ChatMessage
    first_event: int
    approvals: set[str] = field(default_factory=set)
    checkpoint: int | None = None
    attachments: list[str] = field(default_factory=list)
    attendance: Attendance | None = None
    is_delivered: bool = False

    @property
    def is_running(self) -> bool:
        return self.attendance is not None and self.attendance.is_running


class ChatTurns:
    """The turns of one session.

    Attributes:
        all: The turns that are still part of the chat, in order.
        untold: Warnings for the start of the next answer.
        lock: Held while a request changes the turns.
    """

    def __init__(self, log: EventLog) -> None:
        self.all: list[ChatTurn] = []
        self.untold: list[str] = []
        self.lock = asyncio.Lock()
        self._log = log
        self._is_loaded = False

    async def load(self) -> None:
        """Read the turns from before the session was resumed, once. Hold `lock` for this."""
        if self._is_loaded:
            return
        self.all, self.untold, last = [], [], self._log.last_id
        chunks, read = self._log.read(0, full=True), 0
        while read < last:
            found = _FRAME.findall(await anext(chunks))
            for number, data in found:
                if _ABOUT_TURNS.search(data, 0, 100):
                    self._replay(int(number), json.loads(data))
            read = int(found[-1][0])
        self._is_loaded = True

    def position(self, message_id: str) -> int | None:
        return next((at for at, turn in enumerate(self.all) if turn.message.id == message_id), None)

    def withdraw_approval(self) -> None:
        """A stop takes a moment to reach the agent. An approval that comes meanwhile must not keep the cell."""
        if self.all and (attendance := self.all[-1].attendance) is not None:
            attendance.approval_id = None

    def disown(self, path: str) -> None:
        """Note that a file is no longer the one that came with a message, so that going back leaves it alone."""
        for turn in self.all:
            turn.attachments = [each for each in turn.attachments if each != path]

    def _replay(self, number: int, event: Record) -> None:
        match event:
            case {"type": "question_started", "message": dict(message)}:
                self.all.append(ChatTurn(ChatMessage(**message), number))
                self.untold = []
            case {"type": "approval_requested"} if self.all:
                self.all[-1].approvals.add(event["approval"])
            case {"type": "messages_dropped"}:
                del self.all[event["kept"] :]
            case {"type": "resumed"}:
                self.untold += event["problems"]
                if names := ", ".join(event["missing"]):
                    self.untold.append(f"These variables were lost while the chat was put away: {names}.")


def events_in(frames: bytes) -> Iterator[Record]:
    """Yield the events in what `EventLog.read` gave."""
    return (json.loads(line[6:]) for line in frames.split(b"\n") if line.startswith(b"data: "))
