"""Driving a session under asyncio or trio. `_sync.py` documents each method."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Generator, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import anyio

from langcode._concurrency import Loop, core, wait
from langcode._durations import Duration
from langcode.jupyter._report import RestoreReport
from langcode.jupyter.client._cell_stream import AsyncCellStream, EventHandler
from langcode.jupyter.client._checkpoint import Checkpoint, state_of, take_checkpoint
from langcode.jupyter.client._files import AsyncFiles
from langcode.jupyter.client._handle import Handle
from langcode.jupyter.client._map import map_cells
from langcode.jupyter.client._preview import AsyncPreview, try_cell
from langcode.jupyter.output._events import ExecutionResult
from langcode.jupyter.output.notebook import write_notebook
from langcode.jupyter.session._cell import Cell
from langcode.jupyter.session._install import INSTALL_TIMEOUT, Installation
from langcode.jupyter.session._session import Session
from langcode.jupyter.workspace import _values
from langcode.jupyter.workspace._calls import Exposed
from langcode.jupyter.workspace._records import Variable
from langcode.jupyter.workspace._state import expose_mcp

if TYPE_CHECKING:
    from langcode.tools import Approver, Tool


class AsyncJupyter(Handle):
    """`Jupyter` for asyncio and trio. Await `local()` or `remote(url)`, or use either in `async with`.

    Each method takes, returns and raises what its namesake on `Jupyter` does.
    """

    async def run_cell(
        self, code: str, timeout: Duration | None = None, stdin: str | None = None
    ) -> ExecutionResult:
        """Run code to its end, and return its result. Cancelling this call stops the cell."""
        cell = self._cell(code, timeout, stdin, streamed=self.event_handler is not None)
        return await self._finish(cell, self.event_handler)

    def stream_cell(
        self, code: str, timeout: Duration | None = None, stdin: str | None = None
    ) -> AsyncCellStream:
        """Submit code at once, and return a stream of its events for `async for`."""
        cell = self._cell(code, timeout, stdin, streamed=True)
        return AsyncCellStream(self._queue, cell, self.event_handler, self._owner)

    async def evaluate(self, expression: str, timeout: Duration | None = None) -> Any:
        """Evaluate a Python expression silently, and return its value as JSON data."""
        return await self._arun(self._evaluation(expression, timeout))

    @contextlib.asynccontextmanager
    async def hold(self, timeout: Duration | None = None) -> AsyncIterator[Self]:
        """Have the session to yourself for an `async with` block, while every other caller waits."""
        with self._requesting_hold(timeout) as granted:
            yield await wait(granted)

    async def restart(self) -> None:
        """Stop the running cell, and replace the kernel with a fresh one."""
        self.stop_execution()
        await self._arun(Session.restart)

    async def to_notebook(self, path: str | os.PathLike[str]) -> Path:
        """Write the session's cells and outputs to a notebook file, and return its path."""
        return await anyio.to_thread.run_sync(write_notebook, await self._arun(Session.to_notebook), path)

    async def checkpoint(
        self, *, force: bool = False, exact: bool = True, files: bool | None = None
    ) -> Checkpoint:
        """Keep the present state, to go back to with `restore`."""
        return await self._arun(
            lambda session: take_checkpoint(session, exact=exact, force=force, files=files)
        )

    async def restore(self, point: Checkpoint) -> RestoreReport:
        """Go back to a checkpoint, and return what did not go back."""
        return await self._arun(lambda session: session.restore(state_of(point)))

    async def fork(self, *, force: bool = False, exact: bool = True, seed: int | None = None) -> Self:
        """Open an independent session with the same state and options."""
        return await self._arun(lambda session: self._branch(session, exact=exact, force=force, seed=seed))

    async def preview(
        self,
        code: str,
        timeout: Duration | None = None,
        stdin: str | None = None,
        *,
        files: bool = True,
        force: bool = False,
    ) -> AsyncPreview:
        """Run code on the live state, return what it changed, and leave the session as it was."""
        cell = self._cell(code, timeout, stdin, streamed=False)
        return AsyncPreview(
            self, await self._arun(lambda session: try_cell(session, cell, files=files, force=force))
        )

    async def map(
        self,
        cells: Iterable[str],
        max_active: int | None = None,
        *,
        timeout: Duration | None = None,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> list[ExecutionResult]:
        """Run each cell on a fork of its own, and return the results in order."""
        return await map_cells(self, cells, max_active, timeout, seed, progress)

    async def save(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """Write the variables to a file on the host, and return those that were left out."""
        return await self._arun(lambda session: session.save(path))

    async def load(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """Set the variables that `save` wrote, and return those that are missing."""
        return await self._arun(lambda session: session.load(path))

    @property
    def files(self) -> AsyncFiles:
        """The session's working folder."""
        return AsyncFiles(self)

    async def set(self, name: str, value: Any) -> None:
        """Give the kernel a variable called `name`, with a copy of `value`."""
        await self._arun(lambda session: session.change(lambda: _values.put(session.kernels, name, value)))

    async def get(self, name: str) -> Any:
        """Return a copy of a variable that holds data."""
        return await self._arun(lambda session: _values.take(session.kernels, name))

    async def variables(self) -> dict[str, Variable]:
        """Return the kernel's variables, by name, each with its type and a short summary."""
        return await self._arun(lambda session: _values.describe(session.kernels))

    async def expose(
        self,
        function: object,
        name: str | None = None,
        *,
        approve: Approver | None = None,
        read_only: bool | None = None,
    ) -> None:
        """Let cells call a function on the host. An async one runs in the event loop that exposes it."""
        exposed = Exposed(function, name, Loop.current(), approve, read_only)
        await self._arun(lambda session: session.kernels.functions.expose(session.kernels, exposed))

    async def expose_mcp(
        self,
        server: object,
        name: str | None = None,
        *,
        approve: Approver | None = None,
        environ: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> dict[str, Tool]:
        """Let cells call an MCP server's tools. A client that is connected already stays yours to close."""
        return await expose_mcp(self._with_kernels, server, name, Loop.current(), approve, environ, headers)

    async def withdraw(self, name: str) -> None:
        """Take back an exposed function, an MCP server or one of its tools."""
        await self._arun(lambda session: session.kernels.functions.withdraw(session.kernels, name))

    async def install(
        self,
        *packages: str | os.PathLike[str],
        timeout: Duration | None = INSTALL_TIMEOUT,
        event_handler: EventHandler | None = None,
    ) -> ExecutionResult:
        """Install packages into the kernel's environment, and return the installer's output."""
        self._queue.check_usable()
        cell = Installation(self._session, packages, timeout)
        return cell.check(await self._finish(cell, event_handler or self.event_handler))

    async def aclose(self) -> None:
        """End the kernel, all that it started, and the session's checkpoints. Cancelling does not prevent it."""
        if not self._session.kernels.is_inherited:
            await core.finish(self._session.close)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._queue.check_usable()
        if self._session.kernels.current is None:
            try:
                await core.arun(self._start)
            except BaseException:  # A cancellation may have come just as the kernel was ready.
                core.start_task(self._session.close)
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _finish(self, cell: Cell, handler: EventHandler | None) -> ExecutionResult:
        stream = AsyncCellStream(self._queue, cell, handler, self._owner)
        async for _ in stream:
            pass
        return stream.result


def as_async(jupyter: Handle) -> AsyncJupyter:
    """An async handle on the same session."""
    return jupyter if isinstance(jupyter, AsyncJupyter) else AsyncJupyter._sharing(jupyter)
