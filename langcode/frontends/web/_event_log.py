"""Stores a session's events: the latest ones in memory, and a longer history in a file.

Each event is stored as a *frame*, the bytes of one Server-Sent Event. Every client reads the same frames from its own
position, so a slow client costs no memory. If there is too much output to keep, the file has a `gap` event in place of
some of it. Events other than output are always written.
"""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import json
import re
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from starlette.concurrency import iterate_in_threadpool

from langcode._support.telemetry import log
from langcode.frontends.web._events import BEGINNINGS, ENDINGS, Event, Gap
from langcode.frontends.web._settings import WebLimits

_CHUNK_BYTES = 1 << 16
_OUTPUT = ("execution_event", "model_text")
_FRAME_START = re.compile(rb'id: (\d+)\ndata: .{0,99}?"type": "(\w+)"')


class EventLog:
    """The events of one session. Their ids count up from 1."""

    def __init__(self, path: Path, limits: WebLimits) -> None:
        self.last_id = 0
        self.has_unfinished_work = False
        """Whether a cell or a question has started and has not ended."""
        self._path, self._limits = path, limits
        self._frames: dict[int, bytes] = {}
        self._bytes = 0
        self._written_id = self._written_bytes = 0
        self._endings: list[int] = []
        self._is_closed = False
        self._grown = asyncio.Event()

    def load(self) -> None:
        """Read the history file of a session that is being resumed, so that new events follow its last one."""
        for number, kind, frame in self._written():
            if kind == "gap":
                self._frames, self._bytes, self.last_id = {}, 0, number
            else:
                self.last_id = number - 1
                self._remember(kind, frame)
            self._written_id, self._written_bytes = number, self._written_bytes + len(frame)

    def append(self, event: Event) -> None:
        """Add an event, and wake the readers. Output is written to the file later, with the next other event."""
        self._remember(event.type, _frame(self.last_id + 1, event))
        if event.type not in _OUTPUT:
            self._write()
        grown, self._grown = self._grown, asyncio.Event()
        grown.set()

    def close(self, last: Event) -> None:
        """Add the last event, after which every stream ends."""
        self._is_closed = True
        self.append(last)

    async def read(self, after: int, work: int | None = None, *, full: bool = False) -> AsyncIterator[bytes]:
        """Yield frames as they come, until the log is closed.

        Args:
            after: Start with the event after this id.
            work: The id of an event of a cell or a question. The stream then stops when that work ends.
            full: Read events that are no longer in memory from the file, instead of sending a `gap`.
        """
        while True:
            ending = self._ending(work)
            last = ending or self.last_id
            if after >= last:
                if ending or self._is_closed:
                    return
                await self._grown.wait()
            elif after + 1 >= self._first_id:
                chunk = bytearray()
                while after < last and len(chunk) < _CHUNK_BYTES:
                    after += 1
                    chunk += self._frames[after]
                yield bytes(chunk)
            elif full and after < self._written_id:
                start, after = after, self._written_id
                async for frames in iterate_in_threadpool(self._written_chunks(start, after)):
                    yield frames
            else:
                missed = min(self._first_id - 1, last) - after
                after += missed
                yield _frame(after, Gap(missed=missed))

    def history(self) -> Iterator[dict[str, Any]]:
        """Yield each event in the file as JSON data. This blocks, so call it in a thread."""
        return (json.loads(frame.partition(b"data: ")[2]) for _, _, frame in self._written())

    @property
    def _first_id(self) -> int:
        return self.last_id - len(self._frames) + 1

    def _remember(self, kind: str, frame: bytes) -> None:
        # The new frame does not count towards the limit yet. Otherwise one large image would push out every
        # event that clients have not read.
        while self._frames and self._bytes - len(self._frames[self._first_id]) >= self._limits.replay_bytes:
            self._bytes -= len(self._frames.pop(self._first_id))
        self.last_id += 1
        self._frames[self.last_id] = frame
        self._bytes += len(frame)
        if kind in ENDINGS:
            self._endings.append(self.last_id)
        self.has_unfinished_work = kind in BEGINNINGS or (self.has_unfinished_work and kind not in ENDINGS)

    def _ending(self, work: int | None) -> int | None:
        """Return the id of the event that ended this work, or None if it is still running."""
        if work is None or not self._endings or self._endings[-1] < work:
            return None
        return self._endings[bisect.bisect_left(self._endings, work)]

    def _write(self) -> None:
        """Append the newest event to the file, and before it any unwritten output, unless the file is full."""
        is_full = self._written_bytes >= self._limits.history_bytes
        first = self.last_id if is_full else max(self._first_id, self._written_id + 1)
        frames = [self._frames[number] for number in range(first, self.last_id + 1)]
        if missed := first - 1 - self._written_id:
            frames.insert(0, _frame(first - 1, Gap(missed=missed)))
        try:
            with self._path.open("ab") as file:
                if file.tell() != self._written_bytes:  # A kill or a full disk cut the last write short.
                    file.truncate(self._written_bytes)
                file.writelines(frames)
        except OSError as error:
            log.warning("A session's history could not be written: %s.", error.strerror)
        else:
            self._written_id = self.last_id
            self._written_bytes += sum(map(len, frames))

    def _written(self) -> Iterator[tuple[int, str, bytes]]:
        """Yield the id, the type and the bytes of each complete frame in the file. A frame is three lines."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            for frame in map(b"".join, zip(file, file, file, strict=False)):
                if (start := _FRAME_START.match(frame)) is None:
                    return
                yield int(start[1]), start[2].decode(), frame

    def _written_chunks(self, after: int, last: int) -> Iterator[bytes]:
        chunk = bytearray()
        for number, _, frame in self._written():
            if after < number <= last:
                chunk += frame
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        if chunk:
            yield bytes(chunk)


def _frame(number: int, event: Event) -> bytes:
    """Format a Server-Sent Event. JSON escapes line breaks, so an event's text cannot end the frame early."""
    return f"id: {number}\ndata: {event.to_json()}\n\n".encode()
