"""The workspace's methods on the two facades."""

import os
from collections.abc import Callable
from typing import Any

from langcode._durations import Duration
from langcode.jupyter._cell_stream import AsyncCellStream, CellStream, EventHandler
from langcode.jupyter._events import ExecutionResult
from langcode.jupyter._handle import Handle
from langcode.jupyter.workspace import _values
from langcode.jupyter.workspace._calls import Exposed
from langcode.jupyter.workspace._files import AsyncFiles, Files
from langcode.jupyter.workspace._install import Installation
from langcode.jupyter.workspace._loops import Loop
from langcode.jupyter.workspace._records import Variable

_INSTALL_TIMEOUT = 600_000


class Workspace(Handle):
    @property
    def files(self) -> Files:
        """The session's working folder."""
        return Files(self)

    def set(self, name: str, value: Any) -> None:
        """Give the kernel a variable with a copy of `value`, which may be anything that pickles."""
        self._run(lambda session: _values.put(session, name, value))

    def get(self, name: str) -> Any:
        """A copy of a variable that holds data: plain values, dates, decimals, NumPy or pandas objects."""
        return self._run(lambda session: _values.take(session, name))

    def variables(self) -> dict[str, Variable]:
        """The kernel's variables, by name, each with its type and a short summary."""
        return self._run(_values.describe)

    def expose(self, function: Callable[..., Any], name: str | None = None) -> None:
        """Let cells call a sync or async function, or a `Tool`. It runs on the host."""
        # Not in the caller's loop, if it has one: this facade blocks that loop for as long as a cell runs.
        exposed = Exposed(function, name, loop=None)
        self._run(lambda session: session.workspace.expose(session, exposed))

    def install(
        self,
        *packages: str | os.PathLike[str],
        timeout: Duration | None = _INSTALL_TIMEOUT,
        event_handler: EventHandler | None = None,
    ) -> ExecutionResult:
        """Install packages into the kernel's environment. Output goes to this or the session's handler."""
        self._queue.check_usable()
        cell = Installation(self._session, packages, timeout)
        stream = CellStream(self._queue, cell, event_handler or self.event_handler, self._owner)
        for _ in stream:
            pass
        return cell.check(stream.result)


class AsyncWorkspace(Handle):
    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self)

    async def set(self, name: str, value: Any) -> None:
        await self._arun(lambda session: _values.put(session, name, value))

    async def get(self, name: str) -> Any:
        return await self._arun(lambda session: _values.take(session, name))

    async def variables(self) -> dict[str, Variable]:
        return await self._arun(_values.describe)

    async def expose(self, function: Callable[..., Any], name: str | None = None) -> None:
        """An async function will run in the event loop that exposes it."""
        exposed = Exposed(function, name, Loop.current())
        await self._arun(lambda session: session.workspace.expose(session, exposed))

    async def install(
        self,
        *packages: str | os.PathLike[str],
        timeout: Duration | None = _INSTALL_TIMEOUT,
        event_handler: EventHandler | None = None,
    ) -> ExecutionResult:
        self._queue.check_usable()
        cell = Installation(self._session, packages, timeout)
        stream = AsyncCellStream(self._queue, cell, event_handler or self.event_handler, self._owner)
        async for _ in stream:
            pass
        return cell.check(stream.result)
