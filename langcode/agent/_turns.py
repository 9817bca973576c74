"""A queue of runs that any thread or event loop can join, and that any thread can stop."""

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

_inside: ContextVar[tuple[object, ...]] = ContextVar("langcode_agent_turns", default=())


class Turns:
    """Lets one run of an agent go at a time, in the order that they were asked for."""

    def __init__(self) -> None:
        self._queue = Lock()
        self._current: object = None
        self._lock = threading.Lock()
        self._signals: weakref.WeakSet[Future[None]] = weakref.WeakSet()

    def signal(self) -> Future[None]:
        """A future that the next `stop` completes. It is taken at the call, so that no stop is missed."""
        signal: Future[None] = Future()
        with self._lock:
            self._signals.add(signal)
        return signal

    def stop(self) -> None:
        """Complete the signal of every run that has been asked for."""
        with self._lock:
            signals = list(self._signals)
        for signal in signals:
            with contextlib.suppress(InvalidStateError):
                signal.set_result(None)

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        """Wait for the earlier runs, and keep later ones waiting until the block ends."""
        if self._current in _inside.get():
            raise UsageError("An agent was called from inside its own run, and would wait for itself.")
        async with self._queue:
            self._current = object()
            token = _inside.set((*_inside.get(), self._current))
            try:
                yield
            finally:
                self._current = None
                _inside.reset(token)


async def together(works: Iterable[Work], *, until_first: bool = False) -> None:
    """Run several at once. An exception ends them all, and is raised as itself rather than in a group."""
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
