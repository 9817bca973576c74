"""Events within a budget of bytes."""

import sys
from collections import deque

from langcode.jupyter._output.events import ExecutionEvent

EVENT_BYTES = 500
"""What an event costs in memory before its content."""


class EventBuffer:
    """A queue that, past its budget, drops from the middle and leaves a note where it did."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._head: deque[tuple[ExecutionEvent, int]] = deque()
        self._tail: deque[tuple[ExecutionEvent, int]] = deque()
        self._bytes = self._dropped = 0
        self._cell_id: str | None = None
        self.truncated = False

    def append(self, event: ExecutionEvent, size: int) -> None:
        self._bytes += size
        if not self._tail and not self._dropped and self._bytes <= self._budget // 2:
            self._head.append((event, size))
            return
        self._tail.append((event, size))
        while self._bytes > self._budget:
            # An event that could never fit goes alone, instead of pushing out all the others first.
            _, size = self._tail.pop() if size > self._budget else self._tail.popleft()
            self._bytes -= size
            self._dropped += size - EVENT_BYTES
            self._cell_id, self.truncated = event.cell_id, True

    def pop(self) -> ExecutionEvent | None:
        if not self._head and self._dropped:
            note = f"\n[... about {self._dropped:,} bytes of output left out: see Limits.output_bytes ...]\n"
            self._dropped = 0
            return ExecutionEvent("stream", "console", "output", note, "stderr", cell_id=self._cell_id)
        if not self._head and not self._tail:
            return None
        event, size = (self._head or self._tail).popleft()
        self._bytes -= size
        return event


def size_of(value: object) -> int:
    """The memory of a value that came from JSON."""
    total, pending = 0, [value]
    while pending:
        item = pending.pop()
        total += sys.getsizeof(item)
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
    return total
