"""The iterators that `stream_cell` returns. `run_cell` uses them too, and reads them to the end."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import anyio
import anyio.lowlevel

from langcode._support.loops import WAIT_SECONDS, core, waker
from langcode.errors import CellTimeoutError, UsageError
from langcode.jupyter._output.events import ExecutionEvent, ExecutionResult
from langcode.jupyter._session.cell import Cell, Outcome
from langcode.jupyter._session.queue import Queue
from langcode.jupyter._workspace.exposed_functions import called_by

EventHandler = Callable[[ExecutionEvent], object]


class _Consumer:
    """What the two streams share. Creating one submits the cell, unless a preview runs it."""

    def __init__(
        self,
        queue: Queue,
        cell: Cell,
        handler: EventHandler | None,
        owner: object,
        *,
        is_preview: bool = False,
    ) -> None:
        self._queue, self._cell, self._handler = queue, cell, handler
        self._owner = owner  # Keeps the session open while the stream is in use.
        self._is_closed, self._is_preview = False, is_preview
        if not is_preview:
            core.call_soon(queue.submit, cell)
        self._stop = weakref.finalize(self, _stop, queue, cell)
        self._stop.atexit = False

    @property
    def result(self) -> ExecutionResult:
        """The cell's result. Raises `UsageError` until the cell has ended."""
        outcome = self._cell.mailbox.outcome
        if outcome is None:
            raise UsageError("The cell has not ended. Read its stream to the end, or close it, first.")
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def stop(self) -> None:
        """Interrupt this cell alone. Its remaining events can still be read."""
        self._stop()

    def _abandon(self) -> None:
        self._is_closed = True
        self._cell.mailbox.discard_events()
        self._stop()

    def _take(self, wake: Callable[[], None]) -> ExecutionEvent | Outcome | None:
        if self._queue.session.kernels.is_inherited:
            self._queue.session.kernels.check_open()
        return self._cell.mailbox.take(wake)

    def _end(self) -> None:
        self._stop.detach()
        was_closed, self._is_closed = self._is_closed, True
        if not was_closed and self.result.status == "timeout" and not self._is_preview:
            raise CellTimeoutError(f"{self._cell.trouble}.", self.result)

    @contextmanager
    def _handling(self) -> Iterator[None]:
        token = called_by.set(called_by.get() | {self._queue.session.kernels})
        try:
            yield
        finally:
            called_by.reset(token)


def _stop(queue: Queue, cell: Cell) -> None:
    if cell.mailbox.outcome is None and not queue.session.kernels.is_inherited:
        core.call_soon(queue.stop, cell)


class CellStream(_Consumer):
    """Iterate for the cell's events. Closing the stream, or dropping it before its end, stops the cell."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ExecutionEvent:
        try:
            item = self._wait()
            if isinstance(item, ExecutionEvent):
                if self._handler is not None:
                    with self._handling():
                        self._handler(item)
                return item
        except BaseException:
            self._abandon()
            raise
        self._end()
        raise StopIteration

    def _wait(self) -> ExecutionEvent | Outcome:
        while True:
            arrived = threading.Lock()
            arrived.acquire()
            if (item := self._take(arrived.release)) is not None:
                return item
            while not arrived.acquire(timeout=WAIT_SECONDS):
                pass

    def close(self) -> None:
        """Stop the cell if it is still running, and wait for its `result`."""
        self._abandon()
        self._wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncCellStream(_Consumer):
    """`CellStream` for asyncio and trio. Cancelling the task that reads it stops the cell."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ExecutionEvent:
        try:
            item = await self._wait()
            if isinstance(item, ExecutionEvent):
                if self._handler is not None:
                    with self._handling():
                        if inspect.isawaitable(pending := self._handler(item)):
                            await pending
                return item
        except BaseException:
            self._abandon()
            raise
        self._end()
        raise StopAsyncIteration

    async def _wait(self) -> ExecutionEvent | Outcome:
        await anyio.lowlevel.checkpoint()  # Let the caller's other tasks run, even if events never pause.
        while True:
            arrived = anyio.Event()
            if (item := self._take(waker(arrived))) is not None:
                return item
            await arrived.wait()

    async def aclose(self) -> None:
        """Stop the cell if it is still running, and wait for its `result`."""
        self._abandon()
        await self._wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
