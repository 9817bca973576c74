"""Where the core loop leaves a cell's events and outcome for a consumer in any thread or event loop."""

import threading
from collections.abc import Callable

from langcode.jupyter._output.buffer import EventBuffer
from langcode.jupyter._output.events import ExecutionEvent, ExecutionResult

Outcome = ExecutionResult | BaseException


class Mailbox:
    def __init__(self, budget: int | None) -> None:
        """Without a `budget`, nobody wants the events."""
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
        """The next event, or else the outcome. If there is neither, `wake` is called when there may be."""
        with self._lock:
            events = self._events
            item = (events.pop() if events is not None else None) or self.outcome
            if item is None:
                self._wakers.append(wake)
            return item
