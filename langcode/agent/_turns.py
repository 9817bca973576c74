"""Making an agent's runs take turns, whichever threads or event loops they come from, and stopping them."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar

import anyio
from aiologic import Lock

from langcode.errors import UsageError

Work = Callable[[], Awaitable[object]]

_enclosing_turns: ContextVar[tuple[object, ...]] = ContextVar("langcode_agent_turns", default=())
"""The turns that the current code runs within. A check or a tool of one agent may call another agent."""


class Turns:
    """Lets an agent's runs go one at a time, in the order in which they were asked for."""

    def __init__(self) -> None:
        self._queue = Lock()
        self._current: object = None
        self._lock = threading.Lock()
        self._signals: weakref.WeakSet[Future[None]] = weakref.WeakSet()

    def stop_signal(self) -> Future[None]:
        """Return a future that the next `stop` completes. A run gets it before it queues, so that it misses no stop."""
        signal: Future[None] = Future()
        with self._lock:
            self._signals.add(signal)
        return signal

    def stop(self) -> None:
        """Complete the stop signal of the current run, and of every run that waits."""
        with self._lock:
            signals = list(self._signals)
        for signal in signals:
            with contextlib.suppress(InvalidStateError):
                signal.set_result(None)

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        """Wait for the earlier runs, and keep later ones waiting until the block ends."""
        if self._current in _enclosing_turns.get():
            raise UsageError("An agent was called from inside its own run, and would wait for itself.")
        async with self._queue:
            self._current = object()
            token = _enclosing_turns.set((*_enclosing_turns.get(), self._current))
            try:
                yield
            finally:
                self._current = None
                _enclosing_turns.reset(token)


async def together(works: Iterable[Work], *, until_first: bool = False) -> None:
    """Run async functions at the same time, until all have ended or, with `until_first`, until one has.

    An exception cancels the others, and is raised as it is rather than in an `ExceptionGroup`.
    """
    errors: list[Exception] = []

    async def run(work: Work) -> None:
        try:
            await work()
        except Exception as error:
            errors.append(error)
        if errors or until_first:
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for work in works:
            group.start_soon(run, work)
    if errors:
        raise errors[0]
