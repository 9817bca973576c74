"""A session's current kernel: starting it, replacing it when it dies, and sending it one request at a time."""

from __future__ import annotations

import asyncio
import contextlib
import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio

from langcode._support.arguments import describe
from langcode._support.kernel_calls import KernelCall, Route
from langcode._support.telemetry import log
from langcode.errors import KernelError, SessionClosedError
from langcode.jupyter._backends.interface import Backend, Kernel, Onlooker
from langcode.jupyter._checkpoints.journaled import FileTracking
from langcode.jupyter._limits import Limits
from langcode.jupyter._output.events import ExecutionResult
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._session.cell import Cell, run_to_end
from langcode.jupyter._session.query import QUERY_SECONDS, call_in, query_cell, read_answer
from langcode.jupyter._workspace.exposed_functions import ExposedFunctions

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """A session's options. Durations are in seconds."""

    timeout: float | None
    startup_seconds: float
    limits: Limits
    recover: bool = False
    tracking: FileTracking | None = None
    attempts_cover_files: bool = True


class Kernels:
    """The kernels of one session, which has one at a time.

    Attributes:
        current: The kernel, if there is one. It may have died: `ready` returns one that is alive.
        functions: The host's functions that cells can call. Each new kernel is told of them.
        notes: What to tell the user in the next result.
        losses: How many kernels have died or been killed.
        is_busy: Whether a request is running.
        onlooker: Given to each kernel when it becomes the current one.
    """

    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        on_loss: Callable[[str, bool], Awaitable[None]],
        *,
        is_fork: bool,
    ) -> None:
        """`on_loss(cause, was_idle)` is awaited after a kernel is lost, and may start another."""
        self.session_id = uuid.uuid4().hex
        self.current: Kernel | None = None
        self.functions = ExposedFunctions()
        self.notes = Notes()
        self.losses = 0
        self.onlooker: Onlooker | None = None
        self.is_busy = self.is_closed = False
        self._backend, self._settings, self._on_loss, self._is_fork = backend, settings, on_loss, is_fork
        self._pid = os.getpid()
        self._cell_id: str | None = None
        """The id of the last cell that was sent to a kernel, for the log."""
        self._changing = asyncio.Lock()
        self._change: anyio.CancelScope | None = None

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the session."""
        return os.getpid() != self._pid

    def check_open(self) -> None:
        if self.is_inherited:
            raise SessionClosedError(
                "This session belongs to the process that this one was forked from. Open a new one."
            )
        if self.is_closed:
            raise SessionClosedError("This session is closed. Open a new one with Jupyter.local().")

    # Starting and ending

    async def ready(self) -> Kernel:
        """Return a live kernel. If there is none, or it has died, start one."""
        self.check_open()
        if self.current is not None and self.current.loss is not None:
            await self._give_up(f"{self.current.loss.cause} before this cell", was_idle=True)
        return self.current or await self.replace(
            self._backend.start_own if self._is_fork else self._backend.start
        )

    async def _give_up(self, cause: str, *, was_idle: bool = False) -> None:
        """Close a dead or stuck kernel, and let the session recover."""
        kernel, self.current, self.losses = self.current, None, self.losses + 1
        log.warning("Session %s lost its kernel, at cell %s. %s.", self.session_id, self._cell_id, cause)
        with anyio.CancelScope(shield=True):
            if kernel is not None:
                await kernel.close()
            await self._on_loss(cause, was_idle)

    @contextlib.asynccontextmanager
    async def changing_processes(
        self, error: type[Exception], what: str, seconds: float | None = None
    ) -> AsyncIterator[None]:
        """Wrap the start or fork of a kernel. Raises `error` if `what` takes too long.

        Closing the session cancels the block and waits for it, so that no process is left behind.
        """
        limit = seconds or self._settings.startup_seconds
        async with self._changing:
            self.check_open()
            with anyio.move_on_after(limit) as self._change:
                yield
        self.check_open()
        if self._change.cancelled_caught:
            named = describe(limit) if seconds else f"startup_timeout ({describe(limit)})"
            raise error(f"{what} took longer than {named}.")

    async def replace(self, start: Callable[[], Awaitable[Kernel]]) -> Kernel:
        """Make the kernel that `start` returns the current one, and close the old one. If `start` fails, the old
        one stays.
        """
        async with self.changing_processes(KernelError, "Starting the kernel"):
            kernel = await start()
            try:
                if kernel.setup is not None:
                    await call_in(kernel, kernel.setup, seconds=None)
            except BaseException:
                await kernel.close()
                raise
            old, self.current, kernel.onlooker = self.current, kernel, self.onlooker
            if old is not None:
                await old.close()
        log.info("Session %s started a kernel.", self.session_id)
        return kernel

    async def restart(self) -> None:
        kernel, self.current = self.current, None
        if kernel is not None and not self._is_fork:
            await self.replace(lambda: self._backend.restart(kernel))
            return
        if kernel is not None:
            await kernel.close(gently=True)
        await self.ready()

    @contextlib.asynccontextmanager
    async def closing(self) -> AsyncIterator[None]:
        """Cancel any start or fork of a kernel, and allow no other during the block. Set `is_closed` first."""
        if self._change is not None:
            self._change.cancel()
        async with self._changing:
            yield

    # Requests

    async def call(
        self, call: KernelCall[T], route: Route | None = None, *, seconds: float = QUERY_SECONDS
    ) -> T:
        """Call a kernel-side function."""

        async def evaluate(source: str) -> Any:
            cell = query_cell(source, seconds=seconds)
            cell.buffers = route.buffers if route else []
            return await self.query(cell)

        return await call.run(evaluate, route)

    async def query(self, cell: Cell) -> Any:
        """Run a query and return its value, as JSON data. If the caller is cancelled, the query is interrupted."""
        if not (await self.ready()).is_python:
            raise KernelError("This needs a Python kernel.")
        try:
            await run_to_end(cell, self.execute(cell))
        finally:
            if cell.is_stuck or cell.loss:
                await self.settle(cell)
        self.check_open()
        return read_answer(cell, state_lost=self.notes.state_lost)

    async def execute(self, cell: Cell) -> None:
        for _ in range(2):
            await self.ready()
            if not cell.is_query:
                await self.functions.before_cell(self)
                self._cell_id = cell.id
            kernel = await self.ready()
            self.is_busy = True
            try:
                await cell.run(kernel, self.functions.answerer(self))
            finally:
                self.is_busy = False
            if cell.loss is None or cell.was_heard or not kernel.loses_nothing or self.is_closed:
                # Go round again only if the kernel had died before the cell reached it, so that the cell never ran.
                break

    async def settle(self, cell: Cell) -> bool:
        """After a cell that timed out, was stopped or crashed, add a note and drop the kernel if it is dead or
        stuck.

        Returns whether the kernel was lost.
        """
        trouble, kernel = cell.trouble, self.current
        if trouble is None:
            return False
        if self.is_closed or kernel is None:
            cell.stopping, cell.loss, self.notes.state_lost = "stopped", None, True
            self.notes.add("The cell was stopped because its session was closed.")
            return True
        if kernel.loss is not None or (cell.is_stuck and kernel.is_ours):
            await self._give_up(f"{trouble}, so its kernel was killed" if cell.is_stuck else trouble)
            return True
        if cell.is_stuck:
            trouble += (
                ". It may still run: this session did not start the kernel, and restarts it only if asked"
            )
        self.notes.add(f"{trouble}." if cell.is_stuck or cell.loss else f"{trouble}. Variables are kept.")
        return False


_MOST = 20


class Notes:
    """What happened between or around cells, such as the loss of a kernel, to be told in the next result.

    Attributes:
        missing: Variables that a restore could not bring back, with the reasons.
        state_lost: Whether the kernel has lost its variables since the last result.
    """

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._lasting: list[str] = []
        self.missing: dict[str, str] = {}
        self.state_lost = False

    def add(self, text: str) -> None:
        if text and text not in self._texts and len(self._texts) < _MOST:
            self._texts.append(text)

    def add_lasting(self, text: str) -> None:
        """Add a note that `forget_losses` keeps, because it is not about the variables."""
        if text and text not in self._lasting and len(self._lasting) < _MOST:
            self._lasting.append(text)

    def add_report(self, report: RestoreReport) -> None:
        self.missing |= report.missing
        self.add(str(report))

    def forget_losses(self) -> None:
        """Drop the notes about lost variables. They no longer hold once a restore or restart has replaced the
        variables.
        """
        self._texts, self.missing, self.state_lost = [], {}, False

    def conclude(self, cell: Cell) -> ExecutionResult:
        """Return the result of a cell that has ended, with the notes added to it. Each note is told only once."""
        result = cell.conclude(self._lasting + self._texts, state_lost=self.state_lost)
        result.missing, self._lasting = self.missing, []
        self.forget_losses()
        return result
