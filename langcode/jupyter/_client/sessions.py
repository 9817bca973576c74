"""`Jupyter` and `AsyncJupyter`: the blocking and the async way to drive a session. Neither has logic of its own."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import anyio

from langcode._support.arguments import Duration
from langcode._support.loops import Loop, callers, core, wait
from langcode.errors import UsageError
from langcode.jupyter._backends.interface import Backend
from langcode.jupyter._changes import Changes
from langcode.jupyter._client.cell_stream import AsyncCellStream, CellStream, EventHandler
from langcode.jupyter._client.checkpoint import Checkpoint
from langcode.jupyter._client.files import AsyncFiles, Files
from langcode.jupyter._client.handle import Handle, caller_of
from langcode.jupyter._client.map import map_cells
from langcode.jupyter._client.preview import AsyncPreview, Preview, run_async_preview, run_preview
from langcode.jupyter._output.events import ExecutionResult
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._session.cell import Cell
from langcode.jupyter._session.install import INSTALL_TIMEOUT, Installation
from langcode.jupyter._session.kernels import Settings
from langcode.jupyter._session.session import Session
from langcode.jupyter._snapshot import Snapshot, changes_since
from langcode.jupyter._workspace import values
from langcode.jupyter._workspace.exposed_calls import Exposed
from langcode.jupyter._workspace.exposed_functions import expose_mcp
from langcode.jupyter._workspace.records import Variable
from langcode.jupyter.display import write_notebook

if TYPE_CHECKING:
    from langcode.tools import Approver, Tool


class Jupyter(Handle):
    """A session with a kernel, for blocking code. Open one with `Jupyter.local()` or `Jupyter.remote(url)`.

    Any thread may use it, and concurrent calls queue in order. After `close`, every call raises
    `SessionClosedError`. A call that needs a kernel raises `KernelError` if none can be started.
    """

    @classmethod
    def _open(cls, backend: Backend, settings: Settings, event_handler: EventHandler | None) -> Self:
        if inspect.iscoroutinefunction(event_handler):
            raise UsageError("An async event_handler needs AsyncJupyter.")
        jupyter = super()._open(backend, settings, event_handler)
        core.run(jupyter._start)
        return jupyter

    # Cells

    def run_cell(
        self, code: str, timeout: Duration | None = None, stdin: str | None = None
    ) -> ExecutionResult:
        """Run code to its end.

        Args:
            code: The cell's source. It may use IPython's magics and top-level `await`.
            timeout: Milliseconds or a timedelta. Default: the session's.
            stdin: Text for `input()` and `sys.stdin`.

        Returns:
            The cell's output and how it ended. An exception in the code, or a crash, is a result too.

        Raises:
            CellTimeoutError: If the cell ran past its timeout and was stopped.
        """
        cell = self._cell(code, timeout, stdin, streamed=self.event_handler is not None)
        return self._finish(cell, self.event_handler)

    def stream_cell(self, code: str, timeout: Duration | None = None, stdin: str | None = None) -> CellStream:
        """Submit code at once, and return a stream of its events. The arguments are those of `run_cell`."""
        cell = self._cell(code, timeout, stdin, streamed=True)
        return CellStream(self._queue, cell, self.event_handler, self._owner)

    def evaluate(self, expression: str, timeout: Duration | None = None) -> Any:
        """Evaluate a Python expression silently: it makes no events and is not kept as a cell.

        Args:
            expression: Its value must be something that `json.dumps` takes.
            timeout: Milliseconds or a timedelta. Default: the session's.

        Returns:
            The value, as JSON data.

        Raises:
            EvaluationError: If the expression raised an exception.
            NoAnswerError: If it ran past the timeout, or the kernel died.
        """
        return self._run(self._evaluation(expression, timeout))

    @contextlib.contextmanager
    def hold(self, timeout: Duration | None = None) -> Iterator[Self]:
        """Have the session to yourself for a `with` block, while every other caller waits.

        Args:
            timeout: The default for cells that are run through the hold.

        Yields:
            The same session. Make your calls through this object: calls through the original wait too.
        """
        with self._requesting_hold(timeout) as (granted, kept):
            yield granted.result()
        kept.result()

    def restart(self) -> None:
        """Stop the running cell, and replace the kernel with a fresh one. Checkpoints stay valid."""
        self.stop_execution()
        self._run(Session.restart)

    def to_notebook(self, path: str | os.PathLike[str]) -> Path:
        """Write the session's cells and outputs to a notebook file, and return its path.

        Cells that were rolled back are left out. Those that failed are tagged, so that the notebook runs to its end.
        """
        return write_notebook(self._run(Session.to_notebook), path)

    # Time travel

    def checkpoint(
        self, *, force: bool = False, exact: bool = True, files: bool | None = None, provisional: bool = False
    ) -> Checkpoint:
        """Keep the present state, to go back to with `restore`.

        Args:
            force: Fork although threads, connections or open files make that unsafe.
            exact: Keep the whole live interpreter, by forking it. With False, a copy of the variables is
                taken wherever a fork cannot be had.
            files: Cover files too. Default: whether the session has `track_files`.
            provisional: If the host is killed before the checkpoint is closed, undo what cells wrote since.

        Returns:
            The checkpoint. Close it, or use it in a `with` block, to free what it holds.

        Raises:
            CheckpointError: If it is to be exact and cannot be, or the folder is past its limits.
        """
        return self._run(lambda session: self._checkpoint(session, exact, force, files, provisional))

    def restore(self, point: Checkpoint) -> RestoreReport:
        """Go back to a checkpoint, which can be used again.

        Returns:
            A report, whose `complete` is true if everything that the cells did since was undone.

        Raises:
            CheckpointError: If the checkpoint is closed or is of an unrelated session, or if someone else's
                cell has run in the kernel since.
        """
        return self._run(self._restoring(point))

    def fork(self, *, force: bool = False, exact: bool = True, seed: int | None = None) -> Self:
        """Open an independent session with the same state, options and working folder.

        Args:
            force: As for `checkpoint`.
            exact: As for `checkpoint`. The fork's first result names what could not be copied.
            seed: Reseeds `random`, NumPy and PyTorch. Without it, the fork draws its parent's next numbers.

        Returns:
            The new session, which the caller closes. With `track_files`, it has its own version of the files.

        Raises:
            CheckpointError: As for `checkpoint`.
        """
        return self._run(lambda session: self._branch(session, exact=exact, force=force, seed=seed))

    def preview(
        self,
        code: str,
        timeout: Duration | None = None,
        stdin: str | None = None,
        *,
        files: bool = True,
        force: bool = False,
        event_handler: EventHandler | None = None,
    ) -> Preview:
        """Run code on the live state, see what it changed, and leave the session as it was.

        The cell really runs. Actions that cannot be undone are refused, if langcode can detect them in time.

        Args:
            code: As for `run_cell`.
            timeout: As for `run_cell`.
            stdin: As for `run_cell`.
            files: Undo and list changes to files, with or without `track_files`.
            force: Let the cell call tools that may write, and use connections to servers. If it does,
                the preview's `report` is not complete.
            event_handler: Gets the cell's output as it comes. The session's own handler is not called.

        Returns:
            The result and the changes. Its `commit` makes them the session's own.

        Raises:
            CheckpointError: If the state cannot be kept first, or the code can reach a connection to a server.
                The code has then not run.
        """
        cell = self._cell(code, timeout, stdin, streamed=event_handler is not None)
        return run_preview(self, cell, event_handler, files=files, force=force)

    def begin_trial(self, code: str, *, force: bool = False) -> Checkpoint:
        """Take a provisional checkpoint, with files, before cells that you will undo.

        This is `preview` for several cells. Until you restore or close the checkpoint,
        cells are refused what a preview refuses.

        Args:
            code: The source of all the cells. It is checked for connections to servers, and is not run.
            force: As for `preview`.

        Raises:
            CheckpointError: As for `preview`.
        """
        return self._run(lambda session: self._begin_trial(session, code, force))

    def take_snapshot(
        self, code: str = "", point: Checkpoint | None = None, *, along: Any = None
    ) -> Snapshot:
        """Note the present state, so that `changes_since` can later list what changed. It cannot be restored.

        Args:
            code: The code that will run. Large values that it cannot reach are compared only by a sample.
                Without it, every value is read whole.
            point: A checkpoint of the present state that covers files. Without one, files are not compared.
            along: For agents: their other look-ups, to be sent in the same request. See `Comparing`.
        """
        return self._run(lambda session: self._take_snapshot(session, code, point, along))

    def changes_since(self, snapshot: Snapshot, *, along: Any = None) -> Changes:
        """Return what has changed since the snapshot. Its `unknown` names whatever could not be compared."""
        return self._run(lambda session: changes_since(snapshot, caller_of(session, along), session))

    def map(
        self,
        cells: Iterable[str],
        max_active: int | None = None,
        *,
        timeout: Duration | None = None,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> list[ExecutionResult]:
        """Run each cell on a fork of its own. The session keeps its state.

        Args:
            cells: Up to 100,000 sources.
            max_active: How many forks there may be at once. Default: the number of processors.
            timeout: For each cell. Default: the session's.
            seed: Each fork gets different random numbers. With a seed, they are the same in every run.
            progress: Whether to show a bar. Default: in a terminal or notebook, once a second has passed.

        Returns:
            A result for each cell, in order. One cell's crash or timeout is that cell's result.

        Raises:
            CheckpointError: If the state cannot be kept.
        """
        return callers.run(map_cells, self, cells, max_active, timeout, seed, progress)

    def save(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """Write the variables to a file on the host, for `load`. A failure leaves an earlier file whole.

        Returns:
            The variables that were left out, each with the reason.

        Raises:
            WorkspaceError: If the file cannot be written.
        """
        return self._run(lambda session: session.save(path))

    def load(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """Set the variables that `save` wrote. Others stay. This runs code of the file's author.

        Returns:
            The variables that the saved session had and this one lacks, each with the reason.

        Raises:
            DataError: If the file is damaged, or is from an incompatible Python. The session stays as it was.
        """
        return self._run(lambda session: session.load(path))

    # The workspace

    @property
    def files(self) -> Files:
        """The session's working folder."""
        return Files(self)

    def set(self, name: str, value: Any) -> None:
        """Give the kernel a variable called `name`, with a copy of `value`.

        Raises:
            WorkspaceError: If the value does not pickle, or the kernel cannot load it.
        """
        self._run(lambda session: session.set_variable(name, value))

    def get(self, name: str) -> Any:
        """Return a copy of a variable that holds data: plain values, dates, decimals, NumPy or pandas objects.

        Raises:
            WorkspaceError: If there is no such variable, or its value is not data.
        """
        return self._run(lambda session: values.take(session.kernels, name))

    def variables(self, *, along: Any = None) -> dict[str, Variable]:
        """Return the kernel's variables, by name, each with its type and a short summary."""
        return self._run(lambda session: values.describe(caller_of(session, along)))

    def expose(
        self,
        function: object,
        name: str | None = None,
        *,
        approve: Approver | None = None,
        read_only: bool | None = None,
    ) -> None:
        """Let cells call a function, which runs on the host.

        Args:
            function: A sync or async function, a `Tool`, or a tool of LangChain, smolagents or pydantic-ai.
            name: What cells call it. Default: its own name.
            approve: Sees each call's validated arguments first. If its answer is false, the call never runs.
            read_only: True says that a call changes nothing, so that a preview may make it. Default: what a `Tool`
                says of itself. Anything else may write.

        Raises:
            ToolError: If the function cannot serve as a tool.
        """
        # An async function must not run in the caller's event loop, since this class blocks that loop during a
        # cell.
        exposed = Exposed(function, name, None, approve, read_only)
        self._run(lambda session: session.kernels.functions.expose(session.kernels, exposed))

    def expose_mcp(
        self,
        server: object,
        name: str | None = None,
        *,
        approve: Approver | None = None,
        environ: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> dict[str, Tool]:
        """Let cells call an MCP server's tools, as in `shop.stock(item="tea")`. The host makes the calls.

        Args:
            server: A command as a list, a URL, or the SDK's `StdioServerParameters` or `MCPServer`.
                `AsyncJupyter` also takes a connected client.
            name: What cells call the server. Default: the name that it gives itself.
            approve: As for `expose`, for each of its tools.
            environ: Variables for a command, such as its credentials.
            headers: HTTP headers for a URL.

        Returns:
            The tools, by what cells call them.

        Raises:
            ToolError: If the server cannot be started or reached.
        """
        return callers.run(expose_mcp, self._with_kernels, server, name, None, approve, environ, headers)

    def withdraw(self, name: str) -> None:
        """Take back an exposed function, an MCP server or one of its tools. An unknown name is ignored."""
        self._run(lambda session: session.kernels.functions.withdraw(session.kernels, name))

    def install(
        self,
        *packages: str | os.PathLike[str],
        timeout: Duration | None = INSTALL_TIMEOUT,
        event_handler: EventHandler | None = None,
    ) -> ExecutionResult:
        """Install packages into the kernel's environment, and return the installer's output.

        Args:
            packages: One requirement, or one path, in each argument.
            timeout: Milliseconds or a timedelta.
            event_handler: Gets the output as it comes. Default: the session's handler.

        Raises:
            WorkspaceError: If the installer fails.
        """
        self._queue.check_usable()
        cell = Installation(self._session, packages, timeout)
        return cell.check(self._finish(cell, event_handler or self.event_handler))

    def as_async(self) -> AsyncJupyter:
        """Return an `AsyncJupyter` on this same session. Closing either closes both."""
        return AsyncJupyter._sharing(self)

    def as_sync(self) -> Jupyter:
        """Return this object, so that code can take a session of either kind."""
        return self

    # The end

    def close(self) -> None:
        """End the kernel, all that it started, and the session's checkpoints."""
        if not self._session.kernels.is_inherited:
            core.run(self._session.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish(self, cell: Cell, handler: EventHandler | None) -> ExecutionResult:
        stream = CellStream(self._queue, cell, handler, self._owner)
        for _ in stream:
            pass
        return stream.result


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
        with self._requesting_hold(timeout) as (granted, kept):
            yield await wait(granted)
        await wait(kept)

    async def restart(self) -> None:
        """Stop the running cell, and replace the kernel with a fresh one."""
        self.stop_execution()
        await self._arun(Session.restart)

    async def to_notebook(self, path: str | os.PathLike[str]) -> Path:
        """Write the session's cells and outputs to a notebook file, and return its path."""
        return await anyio.to_thread.run_sync(write_notebook, await self._arun(Session.to_notebook), path)

    async def checkpoint(
        self, *, force: bool = False, exact: bool = True, files: bool | None = None, provisional: bool = False
    ) -> Checkpoint:
        """Keep the present state, to go back to with `restore`."""
        return await self._arun(lambda session: self._checkpoint(session, exact, force, files, provisional))

    async def restore(self, point: Checkpoint) -> RestoreReport:
        """Go back to a checkpoint, and return a report of anything that was not undone."""
        return await self._arun(self._restoring(point))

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
        event_handler: EventHandler | None = None,
    ) -> AsyncPreview:
        """Run code on the live state, return what it changed, and leave the session as it was."""
        cell = self._cell(code, timeout, stdin, streamed=event_handler is not None)
        return await run_async_preview(self, cell, event_handler, files=files, force=force)

    async def begin_trial(self, code: str, *, force: bool = False) -> Checkpoint:
        """Take a provisional checkpoint, with files, before cells that you will undo."""
        return await self._arun(lambda session: self._begin_trial(session, code, force))

    async def take_snapshot(
        self, code: str = "", point: Checkpoint | None = None, *, along: Any = None
    ) -> Snapshot:
        """Note the present state, so that `changes_since` can later list what changed. It cannot be restored."""
        return await self._arun(lambda session: self._take_snapshot(session, code, point, along))

    async def changes_since(self, snapshot: Snapshot, *, along: Any = None) -> Changes:
        """Return what has changed since the snapshot. Its `unknown` names whatever could not be compared."""
        return await self._arun(lambda session: changes_since(snapshot, caller_of(session, along), session))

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
        await self._arun(lambda session: session.set_variable(name, value))

    async def get(self, name: str) -> Any:
        """Return a copy of a variable that holds data."""
        return await self._arun(lambda session: values.take(session.kernels, name))

    async def variables(self, *, along: Any = None) -> dict[str, Variable]:
        """Return the kernel's variables, by name, each with its type and a short summary."""
        return await self._arun(lambda session: values.describe(caller_of(session, along)))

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

    def as_sync(self) -> Jupyter:
        """Return a blocking `Jupyter` on this same session, for use in another thread. Closing either closes both."""
        return Jupyter._sharing(self)

    def as_async(self) -> AsyncJupyter:
        """Return this object, so that code can take a session of either kind."""
        return self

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
            except BaseException:  # The kernel may have started just as the caller was cancelled.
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
