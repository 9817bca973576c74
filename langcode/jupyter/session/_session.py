"""A session: one kernel after another, and what carries over between them. It lives on the core loop.

Apart from `close`, its async methods are called one at a time, by whoever has the turn (see `_queue.py`).
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anyio

from langcode._concurrency import core
from langcode._durations import describe
from langcode._log import log
from langcode.errors import CheckpointError, KernelError, SessionClosedError
from langcode.jupyter._inject import call, expression
from langcode.jupyter._limits import Limits
from langcode.jupyter.backends._interface import Backend, Kernel
from langcode.jupyter.session._cell import Cell
from langcode.jupyter.session._query import QUERY_SECONDS, evaluate_in, query_cell, read_answer
from langcode.jupyter.session._recovery import Recovery
from langcode.jupyter.session._saved import SavedState
from langcode.jupyter.session._transcript import Spool, Transcript
from langcode.jupyter.workspace._state import ExposedFunctions


@dataclass(frozen=True)
class Settings:
    timeout: float | None
    startup_seconds: float
    limits: Limits
    recover: bool = False


class Session:
    def __init__(self, backend: Backend, settings: Settings, spool: Spool | None = None) -> None:
        self.id = uuid.uuid4().hex
        self.backend = backend
        self.settings = settings
        self.kernel: Kernel | None = None
        self.transcript = Transcript(spool or Spool())
        self.functions = ExposedFunctions()
        self.saved: set[SavedState] = set()
        self._pid = os.getpid()
        self._has_state = self._state_lost = self._is_busy = False
        self._cell_id: str | None = None
        """Of the last cell that was sent to a kernel."""
        self._notes: list[str] = []
        """For the next result to tell."""
        self._recovery = Recovery(self, is_on=settings.recover)
        self._changing = asyncio.Lock()
        self._change: anyio.CancelScope | None = None
        self._closing: asyncio.Future[None] | None = None
        backend.sessions += 1

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def check_open(self) -> None:
        if self.is_inherited:
            raise SessionClosedError(
                "This session belongs to the process that this one was forked from. Open a new one."
            )
        if self._closing is not None:
            raise SessionClosedError("This session is closed. Open a new one with Jupyter.local().")

    # Having a kernel

    async def ready(self) -> Kernel:
        self.check_open()
        if self.kernel is not None and self.kernel.loss is not None:
            cause = f"{self.kernel.loss.cause} before this cell"
            await self._give_up(cause, recovery_is_behind=self._recovery.is_stale)
        return self.kernel or await self._replace_kernel(self.backend.start)

    @contextlib.asynccontextmanager
    async def _changing_processes(self, error: type[Exception], what: str) -> AsyncIterator[None]:
        """Bounded in time, and cut short by `close`, which then waits for it."""
        seconds = self.settings.startup_seconds
        async with self._changing:
            self.check_open()
            with anyio.move_on_after(seconds) as self._change:
                yield
        self.check_open()
        if self._change.cancelled_caught:
            raise error(f"{what} took longer than startup_timeout ({describe(seconds)}).")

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
            self._recovery.is_stale = True
            self._has_state |= not kernel.is_ours
            if old is not None:
                await old.close()
        log.info("Session %s started a kernel.", self.id)
        return kernel

    async def _give_up(self, cause: str, *, recovery_is_behind: bool = False) -> None:
        """Leave a dead or stuck kernel for the recovery point, if there is one."""
        kernel, self.kernel = self.kernel, None
        log.warning("Session %s lost its kernel, at cell %s. %s.", self.id, self._cell_id, cause)
        if kernel is not None:
            await kernel.close()
        point, refusal = self._recovery.point, self._recovery.refusal
        if point is not None and not self._closing:
            try:
                await self._replace_kernel(self._recovery.start_kernel)
            except (CheckpointError, KernelError) as error:
                self._recovery.drop()
                refusal = str(error)
            else:
                self.transcript, self._recovery.is_stale = point.transcript, False
                log.info("Session %s recovered its variables.", self.id)
                self._state_lost |= recovery_is_behind
                when = "the latest changes to them" if recovery_is_behind else "this cell"
                self._notes.append(
                    f"{cause}. Variables are as they were before {when}; files are not rolled back."
                )
                return
        if self._has_state:
            self._has_state, self._state_lost = False, True
            why = f" They could not be recovered. {refusal}" if refusal else ""
            self._notes.append(
                f"{cause}. The kernel's state is lost: all variables and imports are gone.{why}"
            )
            self.transcript = self.transcript.with_note("The kernel's state was lost here.")

    async def restart(self) -> None:
        self._recovery.drop()
        kernel, self.kernel = self.kernel, None
        self._has_state, self._state_lost, self._notes = False, False, []
        self.transcript = self.transcript.with_note("The kernel was restarted here.")
        await self._replace_kernel(
            self.backend.start if kernel is None else lambda: self.backend.restart(kernel)
        )

    # Running

    async def run(self, cell: Cell) -> None:
        """Put the result in the cell's mailbox, then get ready for the next one."""
        await self._execute(cell, is_query=False)
        before = self.transcript
        gave_up = await self._settle(cell)
        result = cell.conclude(self._notes, state_lost=self._state_lost)
        self._notes, self._state_lost = [], False
        log.debug("Session %s ended cell %s with status %s.", self.id, cell.id, result.status)
        cell.mailbox.finish(result)
        if self._closing is None:
            if not gave_up and cell.was_heard:
                self.transcript = before.with_cell(cell.code, result.events)
            with contextlib.suppress(KernelError):  # The next cell tries again, and raises.
                await self.ready()
                await self._keep_recovery_point()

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
        return await call(lambda source: self.evaluate(source, seconds, buffers), target, arguments, uses)

    async def evaluate(self, source: str, seconds: float | None, buffers: list[bytes] | None = None) -> Any:
        """The value of an expression, as JSON data. If the caller is cancelled, it is interrupted."""
        if not (await self.ready()).is_python:
            raise KernelError("This needs a Python kernel.")
        cell = query_cell(source, seconds=seconds)
        cell.buffers = [] if buffers is None else buffers
        running = core.spawn(self._execute(cell, is_query=True))
        try:
            await asyncio.shield(running)
        finally:
            cell.stop()
            with anyio.CancelScope(shield=True):
                await running
                if cell.is_stuck or cell.loss:
                    await self._settle(cell)
        self.check_open()
        return read_answer(cell, state_lost=self._state_lost)

    async def _execute(self, cell: Cell, *, is_query: bool) -> None:
        for _ in range(2):
            await self.ready()
            if not is_query:
                await self.functions.before_cell(self)
                await self._keep_recovery_point()
            kernel = await self.ready()
            self._is_busy, self._cell_id = True, cell.id
            try:
                await cell.run(kernel, self.functions.answerer(self))
            finally:
                self._is_busy = False
            if cell.loss is None or cell.was_heard or not kernel.loses_nothing or self._closing:
                break  # Otherwise the kernel was dead already, and the cell has not run.
        self._has_state = self._recovery.is_stale = True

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

    async def to_notebook(self) -> dict[str, Any]:
        return self.transcript.to_notebook(dict(self.backend.kernelspec))

    # Time travel

    async def checkpoint(self, *, force: bool = False) -> SavedState:
        kernel = await self.ready()
        async with self._changing_processes(CheckpointError, "The checkpoint"):
            state = SavedState(self.backend, await kernel.checkpoint(force=force), self.transcript)
            self.saved.add(state)
        return state

    async def release(self, state: SavedState) -> None:
        if state in self.saved:
            await state.variables.close()
            self.saved.discard(state)

    async def restore(self, state: SavedState) -> None:
        if state.backend is not self.backend:
            raise CheckpointError(
                "This checkpoint is of another session, and not of one related to it by fork()."
            )
        await self._replace_kernel(state.variables.start_kernel)
        self._recovery.drop()
        self.transcript, self._has_state, self._state_lost, self._notes = state.transcript, True, False, []
        log.info("Session %s restored a checkpoint.", self.id)

    async def fork(self, *, force: bool = False) -> Session:
        state = await self.checkpoint(force=force)
        branch = Session(self.backend, self.settings, self.transcript.spool)
        branch.functions = self.functions.copy()
        try:
            await branch.restore(state)
        except BaseException:
            await branch.close()
            raise
        finally:
            core.spawn(self.release(state))
        return branch

    async def _keep_recovery_point(self) -> None:
        if note := await self._recovery.save():
            self._notes.append(note)

    # The end

    async def close(self) -> None:
        self._closing = self._closing or core.spawn(self._close())
        with anyio.CancelScope(shield=True):
            await asyncio.shield(self._closing)

    async def _close(self) -> None:
        if self._change is not None:
            self._change.cancel()
        async with self._changing:
            await asyncio.gather(*map(self.release, list(self.saved)))
            if self.kernel is not None:
                await self.kernel.close(gently=not self._is_busy)
            log.info("Session %s closed.", self.id)
            self.backend.sessions -= 1
            if not self.backend.sessions:
                self.transcript.spool.close()
                await self.backend.close()
