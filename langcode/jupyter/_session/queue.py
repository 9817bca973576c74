"""The queue of a session's callers. A session does one thing at a time, and the caller being served "has the turn".

Calls are served in order. A request to stop a cell does not wait in the queue.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal, TypeVar

import anyio

from langcode._support.clear_errors import naming_shortage
from langcode._support.loops import core
from langcode.errors import KernelError, UsageError
from langcode.jupyter._session.cell import Cell
from langcode.jupyter._session.session import Session
from langcode.jupyter._session.sharing import Sharing
from langcode.jupyter._workspace.exposed_functions import called_by

T = TypeVar("T")

_NOT_BEGUN = {
    "stopped": "The cell was stopped before it began.",
    "timeout": "The cell timed out before it began, as the kernel was busy with someone else's. It will not run.",
}

lent: contextvars.ContextVar[Queue | None] = contextvars.ContextVar("lent", default=None)
"""The hold that this context's calls should join, even if they are made through another handle. See `Jupyter.lend`."""


class Queue:
    """Gives callers their turns on a session, in order."""

    def __init__(self, session: Session, outer: Queue | None = None) -> None:
        """A queue with an `outer` queue is a hold: it keeps the outer queue's turn until it is released."""
        self.session = session
        self.sharing: Sharing | None = Sharing.of(session) if outer is None else outer.sharing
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

    @property
    def _shares_kernel(self) -> bool:
        """Whether each turn must be a turn on someone else's kernel too. A hold has that turn already."""
        return self._outer is None and self.sharing is not None and self.sharing.is_attached

    def _kernels_turn(self) -> contextlib.AbstractAsyncContextManager[None]:
        is_needed = self._shares_kernel and not self.session.kernels.is_closed
        return self.sharing.turn() if self.sharing is not None and is_needed else contextlib.nullcontext()

    async def in_turn(self, work: Callable[[Session], Awaitable[T]]) -> T:
        queue = self._current
        async with queue._lock, queue._kernels_turn():
            self.session.kernels.check_open()
            with naming_shortage():
                return await work(self.session)

    @contextlib.asynccontextmanager
    async def hold(self) -> AsyncIterator[Queue]:
        queue = self._current
        async with queue._lock, queue._kernels_turn():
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
            try:
                with naming_shortage():
                    if self._shares_kernel:
                        await self._run_in_shared_kernel(cell)
                    else:
                        self._begin(cell)
                        await self.session.run(cell)
            except Exception as error:
                self._waiting.pop(cell, None)
                cell.mailbox.finish(error)
            finally:
                self._running = None

    def _begin(self, cell: Cell) -> None:
        del self._waiting[cell]
        self._running = cell

    async def _run_in_shared_kernel(self, cell: Cell) -> None:
        """Wait for the kernel, within the cell's timeout. Give the result once the kernel has kept the work."""
        result = None
        try:
            async with contextlib.AsyncExitStack() as stack:
                with cell.waiting(), anyio.move_on_after(cell._timeout):
                    await stack.enter_async_context(self._kernels_turn())
                    if cell in self._waiting:
                        self._begin(cell)
                if self._running is not cell:
                    self.stop(cell, "timeout")
                    return
                result = await self.session.run_now(cell)
        except KernelError:
            if result is None or result.status not in ("stopped", "unknown"):  # Those say what happened.
                raise
        assert result is not None
        cell.mailbox.finish(result)

    def stop(self, cell: Cell, reason: Literal["stopped", "timeout"] = "stopped") -> None:
        cell.stop(reason)
        if cell in self._waiting:
            del self._waiting[cell]
            cell.mailbox.finish(cell.conclude([_NOT_BEGUN[reason]], state_lost=False))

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
