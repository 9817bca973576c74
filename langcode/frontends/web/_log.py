"""A session's recent events. A client is only a position in them, so a slow one costs no memory."""

from __future__ import annotations

import asyncio
import bisect
from collections.abc import AsyncIterator

from langcode.frontends.web._events import Event, Gap

_CHUNK_BYTES = 1 << 16


class EventLog:
    """Ids count up from 1."""

    def __init__(self, budget: int) -> None:
        self.last_id = 0
        self._budget = budget
        self._frames: dict[int, bytes] = {}
        self._bytes = 0
        self._endings: list[int] = []
        self._is_closed = False
        self._grown = asyncio.Event()

    @property
    def _first_id(self) -> int:
        return self.last_id - len(self._frames) + 1

    def append(self, event: Event, *, ends_work: bool = False) -> None:
        # Room is made by the earlier events alone, or one large image would push out all that is unread.
        while self._frames and self._bytes - len(self._frames[self._first_id]) >= self._budget:
            self._bytes -= len(self._frames.pop(self._first_id))
        self.last_id += 1
        self._frames[self.last_id] = frame = _frame(self.last_id, event)
        self._bytes += len(frame)
        if ends_work:
            self._endings.append(self.last_id)
        grown, self._grown = self._grown, asyncio.Event()
        grown.set()

    def close(self, last: Event) -> None:
        self._is_closed = True
        self.append(last)

    async def read(self, after: int, work: int | None = None) -> AsyncIterator[bytes]:
        """Frames as they come, until the log closes or the cell or question that has the id `work` ends."""
        while True:
            ending = self._ending(work)
            last = ending or self.last_id
            if after >= last:
                if ending or self._is_closed:
                    return
                await self._grown.wait()
            elif after + 1 < self._first_id:
                missed = min(self._first_id - 1, last) - after
                after += missed
                yield _frame(after, Gap(missed=missed))
            else:
                chunk = bytearray()
                while after < last and len(chunk) < _CHUNK_BYTES:
                    after += 1
                    chunk += self._frames[after]
                yield bytes(chunk)

    def _ending(self, work: int | None) -> int | None:
        if work is None or not self._endings or self._endings[-1] < work:
            return None
        return self._endings[bisect.bisect_left(self._endings, work)]


def _frame(number: int, event: Event) -> bytes:
    """JSON has no bare line break, so nothing in an event can end its frame."""
    return f"id: {number}\ndata: {event.to_json()}\n\n".encode()
