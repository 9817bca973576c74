"""The queue of a session's callers. A session does one thing at a time, and the caller being served "has the turn".

Calls are served in order. A request to stop a cell does not wait in the queue.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import anyio

from langcode._support.clear_errors import naming_shortage
from langcode._support.loops import core
from langcode.errors import UsageError
from langcode.jupyter._session.cell import Cell
from langcode.jupyter._session.session import Session
from langcode.jupyter._workspace.exposed_functions import called_by

T = TypeVar("T")

lent: contextvars.ContextVar[Queue | None] = contextvars.ContextVar("lent", default=None)
"""The hold that this context's calls should join, even if they are made through another handle. See `Jupyter.lend`."""


class Queue:
    """Gives callers their turns on a session, in order."""

    def __init__(self, session: Session, outer: Queue | None = None) -> None:
        """A queue with an `outer` queue is a hold: it keeps the outer queue's turn until it is released."""
        self.session = session
        self._outer = outer
        self._inner: Queue | None = None
        self._lock = asyncio.Lock()
        self._waiting: dict[Cell, None] = {}
        self._running: Cell | None = None

    def check_usable(self) -> None:
        """Raise if the session is closed, or if the call would deadlock. Call this in the caller's own thread or
        task.
        """
        self.session.kernels.check_open()
        if any(map(self._waits_for, called_by.get())):
            raise UsageError(
                "A session cannot be used from its own event handler or exposed function, since the call "
                "would wait for the cell that is waiting for it. Use another session."
            )

    def _waits_for(self, other: object) -> bool:
        return other is self.session.kernels or self.session.files.takes_turns_with(other)

    @property
    def _current(self) -> Queue:
        """The queue that a call should join: a lent hold, this queue, or the outer one if this hold has been
        released.
        """
        hold = lent.get()
        if hold is not None and hold._is_open_inside(self):
            return hold
        return self._outer._current if self._outer is not None and self._outer._inner is not self else self

    def _is_open_inside(self, other: Queue) -> bool:
        outer = self._outer
        return outer is not None and outer._inner is self and (outer is other or outer._is_open_inside(other))

    async def in_turn(self, work: Callable[[Session], Awaitable[T]]) -> T:
        async with self._current._lock:
            self.session.kernels.check_open()
            with naming_shortage():
                return await work(self.session)

    @contextlib.asynccontextmanager
    async def hold(self) -> AsyncIterator[Queue]:
        queue = self._current
        async with queue._lock:
            queue._inner = inner = Queue(self.session, queue)
            try:
                yield inner
            finally:
                queue._inner = None
                with anyio.CancelScope(shield=True):
                    async with inner._lock:  # Let the hold's running call end first.
                        pass

    def submit(self, cell: Cell) -> None:
        queue = self._current
        queue._waiting[cell] = None
        core.spawn(queue._run(cell))

    async def _run(self, cell: Cell) -> None:
        async with self._lock:
            if cell not in self._waiting:
                return
            del self._waiting[cell]
            self._running = cell
            try:
                with naming_shortage():
                    await self.session.run(cell)
            except Exception as error:
                cell.mailbox.finish(error)
            finally:
                self._running = None

    def stop(self, cell: Cell) -> None:
        cell.stop()
        if cell in self._waiting:
            del self._waiting[cell]
            cell.mailbox.finish(cell.conclude(["The cell was stopped before it began."], state_lost=False))

    def stop_current(self) -> None:
        """Stop the running cell. If there is none, stop the cell that has been submitted and is about to run."""
        for cell in list(self.session.side_cells):
            cell.stop()
        queue = self
        while queue._outer is not None:
            queue = queue._outer
        while queue._inner is not None:
            queue = queue._inner
        if queue._running is not None and queue._running.mailbox.outcome is None:
            queue._running.stop()
        elif queue._waiting:
            queue.stop(next(iter(queue._waiting)))
