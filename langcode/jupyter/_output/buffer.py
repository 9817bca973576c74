"""A queue of events that uses a bounded amount of memory."""

import sys
from collections import deque

from langcode.jupyter._output.events import ExecutionEvent

EVENT_BYTES = 500
"""The memory that an event takes, not counting its content."""


class EventBuffer:
    """A queue of events whose sizes add up to at most `budget` bytes.

    When there is too much, the first and the latest events are kept, and those in the middle are dropped. The
    reader gets a note in their place.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._head: deque[tuple[ExecutionEvent, int]] = deque()
        self._tail: deque[tuple[ExecutionEvent, int]] = deque()
        self._bytes = self._dropped_bytes = 0
        self._cell_id: str | None = None
        self.truncated = False

    def append(self, event: ExecutionEvent, size: int) -> None:
        """Add an event that takes `size` bytes, including `EVENT_BYTES`."""
        self._bytes += size
        if not self._tail and not self._dropped_bytes and self._bytes <= self._budget // 2:
            self._head.append((event, size))
            return
        self._tail.append((event, size))
        while self._bytes > self._budget:
            # An event that is larger than the whole budget is dropped itself, so that the others can stay.
            _, size = self._tail.pop() if size > self._budget else self._tail.popleft()
            self._bytes -= size
            self._dropped_bytes += size - EVENT_BYTES
            self._cell_id, self.truncated = event.cell_id, True

    def pop(self) -> ExecutionEvent | None:
        """Remove and return the oldest event, or return None if there is none."""
        if not self._head and self._dropped_bytes:
            note = f"\n[... about {self._dropped_bytes:,} bytes of output left out: see Limits.output_bytes ...]\n"
            self._dropped_bytes = 0
            return ExecutionEvent("stream", "console", "output", note, "stderr", cell_id=self._cell_id)
        if not self._head and not self._tail:
            return None
        event, size = (self._head or self._tail).popleft()
        self._bytes -= size
        return event


def size_of(value: object) -> int:
    """Estimate the bytes of memory that a value parsed from JSON takes, with everything inside it."""
    total, pending = 0, [value]
    while pending:
        item = pending.pop()
        total += sys.getsizeof(item)
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
    return total
