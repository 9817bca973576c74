"""Where the core loop leaves a cell's events and outcome for a consumer in any thread or event loop."""

import threading
from collections.abc import Callable

from langcode.jupyter._output.buffer import EventBuffer
from langcode.jupyter._output.events import ExecutionEvent, ExecutionResult

Outcome = ExecutionResult | BaseException


class Mailbox:
    """Where the core loop leaves a cell's events and outcome, for a reader in any thread or event loop."""

    def __init__(self, budget: int | None) -> None:
        """`budget` is how many bytes of events may wait. With None, events are not kept, and only the outcome is."""
        self._lock = threading.Lock()
        self._events = None if budget is None else EventBuffer(budget)
        self._wakers: list[Callable[[], None]] = []
        self.outcome: Outcome | None = None

    @property
    def truncated(self) -> bool:
        return self._events is not None and self._events.truncated

    def put(self, event: ExecutionEvent, size: int) -> None:
        if (events := self._events) is not None:
            with self._lock:
                events.append(event, size)
            self._wake()

    def finish(self, outcome: Outcome) -> None:
        with self._lock:
            self.outcome = self.outcome or outcome
        self._wake()

    def discard_events(self) -> None:
        self._events = None

    def _wake(self) -> None:
        with self._lock:
            wakers, self._wakers = self._wakers, []
        for wake in wakers:
            wake()

    def take(self, wake: Callable[[], None]) -> ExecutionEvent | Outcome | None:
        """Return the next event, or the outcome after the last. If there is nothing yet, call `wake` when there is."""
        with self._lock:
            events = self._events
            item = (events.pop() if events is not None else None) or self.outcome
            if item is None:
                self._wakers.append(wake)
            return item
