"""A session: one kernel after another, and the state that carries over between them. It lives on the core loop.

Apart from `close`, its async methods are called one at a time, by whoever has the turn (see `_queue.py`).
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import anyio

from langcode._concurrency import core
from langcode._log import log
from langcode._tracing import trace_cell
from langcode.errors import CheckpointError, KernelError, LangcodeError
from langcode.jupyter._report import RestoreReport
from langcode.jupyter.backends._interface import Backend, Kernel, KernelState
from langcode.jupyter.checkpoints import copied
from langcode.jupyter.checkpoints.copied import Copies, Copy
from langcode.jupyter.checkpoints.folder import SessionFolder
from langcode.jupyter.output._events import ExecutionResult
from langcode.jupyter.session._cell import GRACE_SECONDS, Cell, run_to_end
from langcode.jupyter.session._kernels import KernelHolder, Settings
from langcode.jupyter.session._query import evaluate_in, query_cell
from langcode.jupyter.session._saved import SavedState
from langcode.jupyter.session._transcript import Spool, Transcript

T = TypeVar("T")

_RECOVERY_FORK_SECONDS = 5
"""The next cell waits for this, and a kernel that a background task is blocking never answers."""
_UNDO_SECONDS = 30
_RUNS_CODE = "__import__('IPython').get_ipython().run_cell('None').raise_error()"


class _NoAnswerError(CheckpointError):
    """The kernel did not react when asked to fork, so it would not make a copy either."""


class Session(KernelHolder):
    """A fork has a `parent`, with which it shares its backend and its stores."""

    def __init__(self, backend: Backend, settings: Settings, parent: Session | None = None) -> None:
        super().__init__(backend, settings, is_fork=parent is not None)
        self.transcript: Transcript = Transcript(parent.transcript.spool if parent else Spool())
        self.folder: SessionFolder = SessionFolder(
            self,
            settings.tracking,
            parent.folder if parent else None,
            is_hidden=settings.limits.disk_bytes is not None,
        )
        self.saved: set[SavedState] = set()
        self.version = 0
        """Goes up with everything that may change the variables."""
        self.undo_point: SavedState | None = None
        """While it is set, a lost kernel goes back to this, and not to the recovery point."""
        self.is_disposable = False
        """Whether it is closed after one cell, so that losing its kernel loses nothing."""
        self._unfinished: set[asyncio.Future[None]] = set()
        self._copies: Copies = parent._copies if parent else Copies()
        self._recovery_point: SavedState | None = None
        self._recovery_version = -1
        self._recovery_refusal: str | None = None
        self._recovered: SavedState | None = None
        """What the running cell's loss was made good from."""
        self._missing: dict[str, str] = {}
        """Variables that did not come back, for the next result to name."""
        backend.sessions += 1

    # Running

    async def run(self, cell: Cell) -> None:
        """Put the result in the cell's mailbox, then get ready for the next one."""
        cell.mailbox.finish(result := await self._run(cell))
        self._add_to_transcript(cell, result)
        if self._closing is None:
            with contextlib.suppress(KernelError):  # The next cell tries again, and raises.
                await self.ready()
                await self._keep_recovery_point()

    async def run_now(self, cell: Cell) -> ExecutionResult:
        """Run a cell for a caller that has the turn. If that caller is cancelled, the cell is stopped."""
        with self._stoppable(cell):
            result = await run_to_end(cell, self._run(cell))
        self._add_to_transcript(cell, result)
        return result

    def _add_to_transcript(self, cell: Cell, result: ExecutionResult) -> None:
        if self._closing is None and cell.was_heard and not cell.lost_its_kernel:
            self.transcript = self.transcript.with_cell(cell.code, result.events)

    async def _run(self, cell: Cell) -> ExecutionResult:
        with trace_cell(self.id, cell.id) as span:
            result = await self._run_untraced(cell)
            span.cell_ended(cell.code, result)
        return result

    async def _run_untraced(self, cell: Cell) -> ExecutionResult:
        await self.ready()
        await self._keep_recovery_point()
        async with self.folder.turn(cell.waiting()):
            await self.folder.before_cells()
            with contextlib.suppress(CheckpointError):
                await self._copies.release_values(self)
            await self._execute(cell)
            self._has_state, self._recovered = True, None
            cell.lost_its_kernel = await self._settle(cell)
            if self._recovered is None:
                self.version += 1
            elif self._recovered.files is not None and self.undo_point is None:
                self._tell(RestoreReport(files_left=await self.folder.restore(self._recovered.files)))
        if self.folder.shared_files:
            self._notes.append(
                f"Other sessions see this fork's changes. {RestoreReport(files_left=self.folder.shared_files)}"
            )
        result = cell.conclude(self._notes, state_lost=self._state_lost)
        result.missing = self._missing
        self._notes, self._missing, self._state_lost = [], {}, False
        log.debug("Session %s ended cell %s with status %s.", self.id, cell.id, result.status)
        return result

    async def evaluate(self, source: str, seconds: float | None) -> Any:
        """The value of a caller's expression, which may do whatever a cell may."""
        with self._stoppable(cell := query_cell(source, seconds=seconds)):
            async with self.folder.turn(cell.waiting()):
                await self.folder.before_cells()
                return await self.change(lambda: self._query(cell))

    async def change(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do something other than a cell that may change the variables."""
        try:
            return await work()
        finally:
            self.version += 1
            self._has_state = self._has_state or not self._state_lost

    async def restart(self) -> None:
        kernel, self.kernel = self.kernel, None
        self._start_over(self.transcript.with_note("The kernel was restarted here."))
        self._has_state = False
        if kernel is not None and not self._is_fork:
            await self._replace_kernel(lambda: self.backend.restart(kernel))
            return
        if kernel is not None:
            await kernel.close(gently=True)
        await self.ready()

    async def to_notebook(self) -> dict[str, Any]:
        return self.transcript.to_notebook(dict(self.backend.kernelspec))

    def _start_over(self, transcript: Transcript) -> None:
        """The variables have been replaced, so what was known of the old ones no longer holds."""
        self._drop_recovery_point()
        self.version += 1
        self.transcript, self._has_state, self._state_lost = transcript, True, False
        self._notes, self._missing = [], {}

    def _tell(self, report: RestoreReport) -> None:
        self._missing |= report.missing
        self._notes += [str(report)] * bool(str(report))

    # Checkpoints

    async def checkpoint(
        self,
        *,
        exact: bool = True,
        force: bool = False,
        files: bool | None = None,
        for_recovery: bool = False,
    ) -> SavedState:
        """`files` defaults to whether they are tracked."""
        seconds = _RECOVERY_FORK_SECONDS if for_recovery else None
        kernel, mark = await self.ready(), None
        if self.folder.is_tracked if files is None else files:
            async with self.folder.turn():
                mark = await self.folder.mark()
        try:
            async with self._changing_processes(_NoAnswerError, "The checkpoint", seconds):
                self.saved.add(
                    state := SavedState(
                        self.backend, await kernel.checkpoint(force=force), mark, self.transcript
                    )
                )
        except CheckpointError as refusal:
            if exact or not kernel.is_python or isinstance(refusal, _NoAnswerError):
                raise
            variables = await self._copies.take(self, hold=not for_recovery, files=mark is not None)
            self.saved.add(state := SavedState(self.backend, variables, mark, self.transcript))
        return state

    async def release(self, state: SavedState) -> None:
        if state in self.saved:
            state.files = None
            await state.variables.close()
            self.saved.discard(state)

    async def restore(self, state: SavedState) -> RestoreReport:
        if state.backend is not self.backend:
            raise CheckpointError(
                "This checkpoint is of another session, and not of one related to it by fork()."
            )
        mark, report = state.files, RestoreReport()
        async with self.folder.turn():
            if isinstance(state.variables, Copy):
                self._drop_recovery_point()
                await self.folder.before_cells()  # A file that goes with its variable is flushed.
                report = await self._restore_copy(state.variables)
            else:
                await self._replace_kernel(state.variables.start_kernel)
            self._start_over(state.transcript)
            if mark is not None:
                with anyio.CancelScope(shield=True):
                    report = report | RestoreReport(
                        files_left=await self.folder.restore(mark, let_go=isinstance(state.variables, Copy)),
                    )
        log.info("Session %s restored a checkpoint.", self.id)
        return report

    async def _restore_copy(self, copy: Copy) -> RestoreReport:
        with anyio.CancelScope(shield=True):  # Half a restore would be neither state.
            await self.functions.before_cell(self)
            await copy.let_go(self)
            return await copy.restore(self)

    async def branch(self, state: SavedState, seed: int | None, *, recover: bool) -> Session:
        """A new session that starts from a checkpoint. This needs no turn of the present one."""
        self.check_open()
        branch = Session(self.backend, dataclasses.replace(self.settings, recover=recover), self)
        branch.functions = self.functions.copy()
        try:
            branch._tell(RestoreReport((await branch.restore(state)).missing))
            if seed is not None:
                await branch.call("jupyter.kernel.shell.seeding:reseed", {"seed": seed})
        except BaseException:
            await branch.close()
            raise
        return branch

    async def branching_point(self, *, exact: bool, force: bool = False) -> SavedState:
        """A checkpoint for `branch`."""
        state = await self.checkpoint(exact=exact, force=force)
        if self.folder.is_tracked:
            await self.folder.note_open_files()
        return state

    async def fork(self, *, exact: bool, force: bool, seed: int | None) -> Session:
        state = await self.branching_point(exact=exact, force=force)
        try:
            return await self.branch(state, seed, recover=self.settings.recover)
        finally:
            core.spawn(self.release(state))

    async def save(self, path: str | os.PathLike[str]) -> dict[str, str]:
        return await copied.save(self, path)

    async def load(self, path: str | os.PathLike[str]) -> dict[str, str]:
        await self.functions.before_cell(self)
        missing = await copied.load(self, path)
        self._start_over(self.transcript.with_note("A saved state was loaded here."))
        return missing

    # Recovery

    async def _keep_recovery_point(self) -> None:
        if not self.settings.recover or self._recovery_version == self.version or self.undo_point is not None:
            return
        try:
            point = await self.checkpoint(exact=False, for_recovery=True)
        except (CheckpointError, KernelError) as error:
            self.check_open()
            if self._recovery_refusal is None:
                self._notes.append(f"A crash cannot be undone for now. {error}")
            # The last good point is kept: its variables are better than none.
            self._recovery_refusal = str(error)
        else:
            self._drop_recovery_point()
            self._recovery_point, self._recovery_refusal = point, None
        self._recovery_version = self.version

    def _drop_recovery_point(self) -> None:
        if self._recovery_point is not None:
            core.spawn(self.release(self._recovery_point))
        self._recovery_point, self._recovery_version = None, -1

    async def _after_loss(self, cause: str) -> None:
        if self.is_disposable:
            self._notes.append(f"{cause}.")
            return
        point, refusal = self.undo_point or self._recovery_point, self._recovery_refusal
        if point is not None and not self._closing:
            is_behind = point is self._recovery_point and (refusal or self._recovery_version != self.version)
            try:
                report = await self._recover(point)
            except LangcodeError as error:
                self._drop_recovery_point()
                refusal = str(error)
            else:
                log.info("Session %s recovered its variables.", self.id)
                self.transcript, self._has_state = point.transcript, True
                self._state_lost |= bool(is_behind)
                # The files of cells that ended well are never undone.
                self._recovered = None if is_behind else point
                when = "the latest changes to them" if is_behind else "this cell"
                if point.files is None or is_behind:
                    self._notes.append(
                        f"{cause}. Variables are as they were before {when}; files are not rolled back."
                    )
                else:
                    self._notes.append(f"{cause}. Variables and files are as they were before {when}.")
                self._tell(report)
                return
        self.version += 1
        if self._has_state:
            self._has_state, self._state_lost = False, True
            why = f" They could not be recovered. {refusal}" if refusal else ""
            self._notes.append(
                f"{cause}. The kernel's state is lost: all variables and imports are gone.{why}"
            )
            self.transcript = self.transcript.with_note("The kernel's state was lost here.")

    async def _recover(self, point: SavedState) -> RestoreReport:
        """The saved state may itself be what broke the last kernel, and would then break every later one."""
        variables = point.variables
        if not isinstance(variables, Copy):
            await self._replace_kernel(lambda: _start_checked(variables))
            return RestoreReport()
        points, self.undo_point, self._recovery_point = (self.undo_point, self._recovery_point), None, None
        try:
            return await self._restore_copy(variables)
        finally:
            self.undo_point, self._recovery_point = points

    # The end

    @contextlib.contextmanager
    def finishing_before_close(self, cell: Cell) -> Iterator[None]:
        """For work that has to undo `cell`. `close` stops the cell, and gives the block a moment to end."""
        self._unfinished.add(ended := core.loop.create_future())
        try:
            with self._stoppable(cell):
                yield
        finally:
            self._unfinished.discard(ended)
            ended.set_result(None)

    async def close(self) -> None:
        if self._closing is None:
            for cell in list(self.side_cells):
                cell.stop()
            if self._unfinished:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait(self._unfinished, timeout=_UNDO_SECONDS)
        if self._closing is None:
            self._closing = core.spawn(self._close())
        with anyio.CancelScope(shield=True):
            await asyncio.shield(self._closing)

    async def _close(self) -> None:
        if self._change is not None:
            self._change.cancel()
        async with self._changing:
            await asyncio.gather(*map(self.release, list(self.saved)))
            if (removal := self.folder.close()) and self.kernel is not None and not self._is_busy:
                with contextlib.suppress(KernelError):
                    await evaluate_in(self.kernel, removal, seconds=GRACE_SECONDS)
            if self.kernel is not None:
                await self.kernel.close(gently=not self._is_busy)
            await self.functions.close()
            log.info("Session %s closed.", self.id)
            self.backend.sessions -= 1
            if not self.backend.sessions:
                self.transcript.spool.close()
                await self._copies.close()
                await self.backend.close()


async def _start_checked(state: KernelState) -> Kernel:
    kernel = await state.start_kernel()
    try:
        await evaluate_in(kernel, _RUNS_CODE, seconds=GRACE_SECONDS)
    except BaseException as error:
        await kernel.close()
        if isinstance(error, KernelError):
            raise CheckpointError("The saved state does not run code either.") from error
        raise
    return kernel
