"""The two ways to drive a session: blocking, and under asyncio or trio. Neither has logic of its own."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import AsyncIterator, Generator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import anyio

from langcode._durations import Duration
from langcode._loop import Job, core, wait
from langcode.errors import UsageError
from langcode.jupyter._cell_stream import AsyncCellStream, CellStream, EventHandler
from langcode.jupyter._checkpoint import Checkpoint, state_of
from langcode.jupyter._events import ExecutionResult
from langcode.jupyter._notebook import write_notebook
from langcode.jupyter._queue import Queue
from langcode.jupyter._session import Session, Settings
from langcode.jupyter.backends._interface import Backend
from langcode.jupyter.workspace._methods import AsyncWorkspace, Workspace


class Jupyter(Workspace):
    """A kernel session for blocking code. Any thread may use it; concurrent calls queue in order."""

    @classmethod
    def _open(cls, backend: Backend, settings: Settings, event_handler: EventHandler | None) -> Self:
        if inspect.iscoroutinefunction(event_handler):
            raise UsageError("An async event_handler needs AsyncJupyter.")
        jupyter = super()._open(backend, settings, event_handler)
        core.run(jupyter._start)
        return jupyter

    def run_cell(
        self, code: str, timeout: Duration | None = None, stdin: str | None = None
    ) -> ExecutionResult:
        """Run code to its end. A failure of the code is in the result; a timeout raises `CellTimeoutError`.

        `stdin` is text for `input()` and `sys.stdin`.
        """
        cell = self._cell(code, timeout, stdin, streamed=self.event_handler is not None)
        stream = CellStream(self._queue, cell, self.event_handler, self._owner)
        for _ in stream:
            pass
        return stream.result

    def stream_cell(self, code: str, timeout: Duration | None = None, stdin: str | None = None) -> CellStream:
        """Submit code at once, and give its events as they happen."""
        cell = self._cell(code, timeout, stdin, streamed=True)
        return CellStream(self._queue, cell, self.event_handler, self._owner)

    def restart(self) -> None:
        """Stop the running cell, and replace the kernel with a fresh one. Checkpoints stay valid."""
        self.stop_execution()
        self._run(Session.restart)

    def checkpoint(self, *, force: bool = False) -> Checkpoint:
        """Save the whole live interpreter. Raises `CheckpointError` where that is unsafe, unless forced."""
        return self._run(lambda session: _checkpoint(session, force))

    def restore(self, point: Checkpoint) -> None:
        """Go back to a checkpoint, which can be used again. Files are not rolled back."""
        self._run(lambda session: session.restore(state_of(point)))

    def fork(self, *, force: bool = False) -> Self:
        """An independent session with the same state, options and working folder."""
        return self._run(lambda session: self._branch(session, force))

    def to_notebook(self, path: str | os.PathLike[str]) -> Path:
        """Write the session's cells and outputs as a notebook, without those that were rolled back."""
        return write_notebook(self._run(_notebook), path)

    def close(self) -> None:
        """End the kernel, all that it started, and the session's checkpoints."""
        if not self._session.is_inherited:
            core.run(self._session.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncJupyter(AsyncWorkspace):
    """`Jupyter` for asyncio and trio. Await `local()` or `remote()`, or use it in `async with`."""

    async def run_cell(
        self, code: str, timeout: Duration | None = None, stdin: str | None = None
    ) -> ExecutionResult:
        cell = self._cell(code, timeout, stdin, streamed=self.event_handler is not None)
        stream = AsyncCellStream(self._queue, cell, self.event_handler, self._owner)
        async for _ in stream:
            pass
        return stream.result

    def stream_cell(
        self, code: str, timeout: Duration | None = None, stdin: str | None = None
    ) -> AsyncCellStream:
        cell = self._cell(code, timeout, stdin, streamed=True)
        return AsyncCellStream(self._queue, cell, self.event_handler, self._owner)

    async def restart(self) -> None:
        self.stop_execution()
        await self._arun(Session.restart)

    async def checkpoint(self, *, force: bool = False) -> Checkpoint:
        return await self._arun(lambda session: _checkpoint(session, force))

    async def restore(self, point: Checkpoint) -> None:
        await self._arun(lambda session: session.restore(state_of(point)))

    async def fork(self, *, force: bool = False) -> Self:
        return await self._arun(lambda session: self._branch(session, force))

    async def to_notebook(self, path: str | os.PathLike[str]) -> Path:
        return await anyio.to_thread.run_sync(write_notebook, await self._arun(_notebook), path)

    async def aclose(self) -> None:
        if not self._session.is_inherited:
            with anyio.CancelScope(shield=True):
                await core.arun(self._session.close)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._queue.check_usable()
        if self._session.kernel is None:
            await core.arun(self._start)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _query(self, source: str, /, **arguments: Any) -> Any:
        """Run langcode's own Python silently in the kernel. See `_query.py`."""
        return await self._arun(lambda session: session.query(source, arguments))

    @contextlib.asynccontextmanager
    async def _hold(self) -> AsyncIterator[AsyncJupyter]:
        """Give a handle whose calls go ahead, while everyone else's wait for the block to end."""
        self._queue.check_usable()
        granted: Future[Queue] = Future()

        async def keep() -> None:
            async with self._queue.hold() as inner:
                granted.set_result(inner)
                await anyio.sleep_forever()

        job = Job(core, keep)
        try:
            yield AsyncJupyter._on(await wait(granted), self.event_handler, self._owner)
        finally:
            job.cancel()


def as_async(jupyter: Jupyter | AsyncJupyter) -> AsyncJupyter:
    """An async handle on the same session."""
    if isinstance(jupyter, AsyncJupyter):
        return jupyter
    return AsyncJupyter._sharing(jupyter)


async def _checkpoint(session: Session, force: bool) -> Checkpoint:
    return Checkpoint(session, await session.checkpoint(force=force))


async def _notebook(session: Session) -> dict[str, Any]:
    return session.transcript.to_notebook(dict(session.backend.kernelspec))
