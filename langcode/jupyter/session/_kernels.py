"""The kernel that a session has at present: starting it, replacing it, and running one request on it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import anyio

from langcode._durations import describe
from langcode._log import log
from langcode.errors import KernelError, SessionClosedError
from langcode.jupyter._inject import call, expression
from langcode.jupyter._limits import Limits
from langcode.jupyter.backends._interface import Backend, Kernel
from langcode.jupyter.checkpoints.folder import FileTracking
from langcode.jupyter.session._cell import Cell, run_to_end
from langcode.jupyter.session._query import QUERY_SECONDS, evaluate_in, query_cell, read_answer
from langcode.jupyter.workspace._state import ExposedFunctions


@dataclass(frozen=True)
class Settings:
    """A session's options. Durations are in seconds."""

    timeout: float | None
    startup_seconds: float
    limits: Limits
    recover: bool = False
    tracking: FileTracking | None = None
    attempts_cover_files: bool = True


class KernelHolder(ABC):
    """The half of a session that deals with kernels. `Session` adds what carries over between them."""

    def __init__(self, backend: Backend, settings: Settings, *, is_fork: bool) -> None:
        self.id = uuid.uuid4().hex
        self.backend = backend
        self.settings = settings
        self.kernel: Kernel | None = None
        self.functions = ExposedFunctions()
        self.side_cells: set[Cell] = set()
        """Those of `evaluate`, `preview` and `map`. They are in no queue, and `stop_execution` stops them all."""
        self._is_fork = is_fork
        self._pid = os.getpid()
        self._has_state = self._state_lost = self._is_busy = False
        self._cell_id: str | None = None
        """Of the last cell that was sent to a kernel."""
        self._notes: list[str] = []
        """For the next result to tell."""
        self._changing = asyncio.Lock()
        self._change: anyio.CancelScope | None = None
        self._closing: asyncio.Future[None] | None = None

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the session."""
        return os.getpid() != self._pid

    def check_open(self) -> None:
        if self.is_inherited:
            raise SessionClosedError(
                "This session belongs to the process that this one was forked from. Open a new one."
            )
        if self._closing is not None:
            raise SessionClosedError("This session is closed. Open a new one with Jupyter.local().")

    async def ready(self) -> Kernel:
        """The kernel, after replacing one that has died."""
        self.check_open()
        if self.kernel is not None and self.kernel.loss is not None:
            await self._give_up(f"{self.kernel.loss.cause} before this cell")
        return self.kernel or await self._replace_kernel(
            self.backend.start_own if self._is_fork else self.backend.start
        )

    @abstractmethod
    async def _after_loss(self, cause: str) -> None:
        """The kernel is gone. Get back what can be got back, and leave a note."""

    async def _give_up(self, cause: str) -> None:
        """Leave a dead or stuck kernel."""
        kernel, self.kernel = self.kernel, None
        log.warning("Session %s lost its kernel, at cell %s. %s.", self.id, self._cell_id, cause)
        with anyio.CancelScope(shield=True):
            if kernel is not None:
                await kernel.close()
            await self._after_loss(cause)

    @contextlib.asynccontextmanager
    async def _changing_processes(
        self, error: type[Exception], what: str, seconds: float | None = None
    ) -> AsyncIterator[None]:
        """Bounded in time, and cut short by `close`, which then waits for it."""
        limit = seconds or self.settings.startup_seconds
        async with self._changing:
            self.check_open()
            with anyio.move_on_after(limit) as self._change:
                yield
        self.check_open()
        if self._change.cancelled_caught:
            named = describe(limit) if seconds else f"startup_timeout ({describe(limit)})"
            raise error(f"{what} took longer than {named}.")

    async def _replace_kernel(self, start: Callable[[], Awaitable[Kernel]]) -> Kernel:
        """If `start` fails, the kernel that there was stays."""
        async with self._changing_processes(KernelError, "Starting the kernel"):
            kernel = await start()
            try:
                if kernel.setup is not None:
                    await evaluate_in(kernel, expression(*kernel.setup, with_sources=True), seconds=None)
            except BaseException:
                await kernel.close()
                raise
            old, self.kernel = self.kernel, kernel
            self._has_state |= not kernel.is_ours
            if old is not None:
                await old.close()
        log.info("Session %s started a kernel.", self.id)
        return kernel

    async def call(
        self,
        target: str,
        arguments: dict[str, Any],
        *,
        uses: tuple[str, ...] = (),
        buffers: list[bytes] | None = None,
        seconds: float | None = QUERY_SECONDS,
    ) -> Any:
        """Call one of langcode's kernel-side functions. See `_inject.py`."""

        async def evaluate(source: str) -> Any:
            cell = query_cell(source, seconds=seconds)
            cell.buffers = [] if buffers is None else buffers
            return await self._query(cell)

        return await call(evaluate, target, arguments, uses)

    @contextlib.contextmanager
    def _stoppable(self, cell: Cell) -> Iterator[None]:
        self.side_cells.add(cell)
        try:
            yield
        finally:
            self.side_cells.discard(cell)

    async def _query(self, cell: Cell) -> Any:
        """The value of a query, as JSON data. If the caller is cancelled, it is interrupted."""
        if not (await self.ready()).is_python:
            raise KernelError("This needs a Python kernel.")
        try:
            await run_to_end(cell, self._execute(cell))
        finally:
            if cell.is_stuck or cell.loss:
                await self._settle(cell)
        self.check_open()
        return read_answer(cell, state_lost=self._state_lost)

    async def _execute(self, cell: Cell) -> None:
        for _ in range(2):
            await self.ready()
            if not cell.is_query:
                await self.functions.before_cell(self)
                self._cell_id = cell.id
            kernel = await self.ready()
            self._is_busy = True
            try:
                await cell.run(kernel, self.functions.answerer(self))
            finally:
                self._is_busy = False
            if cell.loss is None or cell.was_heard or not kernel.loses_nothing or self._closing:
                break  # Otherwise the kernel was dead already, and the cell has not run.

    async def _settle(self, cell: Cell) -> bool:
        """Deal with a cell that did not end by itself. Says whether its kernel had to be given up."""
        trouble, kernel = cell.trouble, self.kernel
        if trouble is None:
            return False
        if self._closing is not None or kernel is None:
            cell.stopping, cell.loss, self._state_lost = "stopped", None, True
            self._notes.append("The cell was stopped because its session was closed.")
            return True
        if kernel.loss is not None or (cell.is_stuck and kernel.is_ours):
            await self._give_up(f"{trouble}, so its kernel was killed" if cell.is_stuck else trouble)
            return True
        if cell.is_stuck:
            trouble += (
                ". It may still run: this session did not start the kernel, and restarts it only if asked"
            )
        self._notes.append(f"{trouble}." if cell.is_stuck or cell.loss else f"{trouble}. Variables are kept.")
        return False
