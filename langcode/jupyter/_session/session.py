"""A session: the state that lasts while its kernels are replaced, and the operations that `Jupyter` offers.

Apart from `close`, its async methods are called one at a time, by the caller that has the turn (see `queue.py`).
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

import anyio

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import core
from langcode._support.telemetry import log, trace_cell
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._backends.interface import Backend
from langcode.jupyter._checkpoints import copied
from langcode.jupyter._checkpoints.journaled import SessionFiles
from langcode.jupyter._output.events import ExecutionResult, Status
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._session.cell import GRACE_SECONDS, Cell, run_to_end
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.checkpoints import Checkpoints
from langcode.jupyter._session.kernels import Kernels, Settings
from langcode.jupyter._session.literals import as_assignment
from langcode.jupyter._session.query import call_in, query_cell
from langcode.jupyter._session.recovery import Recovery, RecoveryState
from langcode.jupyter._session.transcript import RESEEDED, Spool, Transcript, TranscriptEntry
from langcode.jupyter._session.trial import TrialGuard
from langcode.jupyter._workspace import values

T = TypeVar("T")

_UNDO_SECONDS = 30
_ABOUT_SUDO = (
    "sudo does not work in a kernel whose writes are watched for an undo. Restart the kernel, "
    "and run it before any preview, attempt or checkpoint that covers files."
)
_ATTACHED = "The session attached to a running kernel. What other clients ran in that kernel is not known."


class Session:
    """Ties together a session's kernel, checkpoints, files and recovery.

    A session made by `fork` has a `parent`, with which it shares the backend and the stores of copies and cells.

    Attributes:
        version: Goes up whenever the variables may have changed. A preview can be committed only if it has not.
        side_cells: The running cells of `evaluate`, `preview` and `map`. The queue does not know them, so they are
            listed here for `stop_execution`.
        on_going_back: Called when the variables have been replaced, as by a restore or after a crash.
    """

    def __init__(self, backend: Backend, settings: Settings, parent: Session | None = None) -> None:
        self.backend, self.settings = backend, settings
        self.kernels = kernels = Kernels(backend, settings, self._on_loss, is_fork=parent is not None)
        self.files: SessionFiles = SessionFiles(
            kernels, backend, settings.tracking, parent.files if parent else None, kernels.notes.add_lasting
        )
        self.checkpoints: Checkpoints = Checkpoints(
            kernels, backend, self.files, parent.checkpoints if parent else None
        )
        self.recovery = Recovery(kernels, self.checkpoints, is_enabled=settings.recover)
        self.guard = TrialGuard(kernels, self.files)
        self.transcript: Transcript = Transcript(parent.transcript.spool if parent else Spool())
        self.version = 0
        self.side_cells: set[Cell] = set()
        self.on_going_back: Callable[[], None] = lambda: None
        self._live_entries: tuple[TranscriptEntry, ...] = ()
        self._calls_before_cell: Counter[str] = Counter()
        self._unfinished: set[asyncio.Future[None]] = set()
        self._closing: asyncio.Future[None] | None = None
        backend.sessions += 1

    async def start(self) -> None:
        await self.files.recover_killed_sessions()
        if not (await self.kernels.ready()).is_ours:  # We attached to a kernel that may have variables.
            self.recovery.on_change()
            self.record(TranscriptEntry("gap", text=_ATTACHED))

    # Running

    async def run(self, cell: Cell) -> None:
        """Run a cell from the queue, and put the result in its mailbox. Then prepare for the next cell."""
        cell.mailbox.finish(result := await self._run(cell))
        self._add_to_transcript(cell, result)
        await self.prepare_for_next_cell()

    async def prepare_for_next_cell(self) -> None:
        """Start a kernel if there is none, and take the recovery checkpoint, so that the next cell need not wait."""
        if not self.kernels.is_closed:
            with contextlib.suppress(KernelError):  # The next cell tries again, and raises.
                await self._get_ready()

    async def run_now(self, cell: Cell) -> ExecutionResult:
        """Run a cell for a caller that has the turn. If that caller is cancelled, the cell is stopped."""
        with self._stoppable(cell):
            result = await run_to_end(cell, self._run(cell))
        self._add_to_transcript(cell, result)
        return result

    async def pass_on(self, request: Cell, *, may_change: bool) -> ExecutionResult:
        """Send a front end's request that is not a cell, such as a completion or a widget's event.

        A slider sends dozens of those in a second, so no checkpoint is taken for one.
        """
        with self._stoppable(request):
            await self.kernels.execute(request)
            request.lost_its_kernel = await self.kernels.settle(request)
        if may_change and not request.lost_its_kernel:
            self._on_change()
        if request.lost_its_kernel:
            return self.kernels.notes.conclude(request)
        return request.conclude([], state_lost=False)

    def _add_to_transcript(self, cell: Cell, result: ExecutionResult) -> None:
        if not self.kernels.is_closed and cell.was_heard and not cell.lost_its_kernel:
            entry = TranscriptEntry.of_cell(cell.code, result, self._called(), had_stdin=cell.has_stdin)
            before, self.transcript = self.transcript, self.transcript.with_entry(entry, result.events)
            if cell.changed_nothing:
                self.recovery.on_unchanged(before, self.transcript)

    def _called(self) -> tuple[str, ...]:
        """The exposed functions that the last cell called."""
        return tuple(self.kernels.functions.calls_made - self._calls_before_cell)

    async def _get_ready(self) -> None:
        await self.kernels.ready()
        await self.recovery.protect(self.transcript)

    async def _run(self, cell: Cell) -> ExecutionResult:
        with trace_cell(self.kernels.session_id, cell.id) as span:
            await self._get_ready()
            async with self._for_cell(cell):
                await self.kernels.execute(cell)
                # If the very first cell crashes, its loss is reported too.
                if self.recovery.state is RecoveryState.EMPTY:
                    self.recovery.on_change()
                cell.lost_its_kernel = await self.kernels.settle(cell)
            if cell.changed_nothing:
                # The transcript changes, and committing an older preview would drop the cell.
                self.version += 1
            elif not cell.lost_its_kernel:
                self._on_change()
            if "sudo" in cell.code and self.files.is_watched and cell.fold.has_shown("no new privileges"):
                self.kernels.notes.add(_ABOUT_SUDO)
            result = self.kernels.notes.conclude(cell)
            span.cell_ended(cell.code, result)
        log.debug("Session %s ended cell %s with status %s.", self.kernels.session_id, cell.id, result.status)
        return result

    @contextlib.asynccontextmanager
    async def _for_cell(self, cell: Cell) -> AsyncIterator[None]:
        if self.guard.state is not None and self.guard.state not in self.checkpoints.open:
            await self.guard.stop()
        self._calls_before_cell = self.kernels.functions.calls_made.copy()
        async with self.files.turn(cell.waiting()), self.checkpoints.around_cells():
            yield

    @contextlib.contextmanager
    def _stoppable(self, cell: Cell) -> Iterator[None]:
        self.side_cells.add(cell)
        try:
            yield
        finally:
            self.side_cells.discard(cell)

    async def evaluate(self, source: str, seconds: float | None) -> Any:
        """Return the value of a user's expression. It is treated as a cell, since it may change variables and
        files.
        """
        with self._stoppable(cell := query_cell(source, seconds=seconds)):
            async with self._for_cell(cell):
                try:
                    return await self._change(lambda: self.kernels.query(cell))
                finally:
                    self._record_expression(source, cell)

    def _record_expression(self, source: str, cell: Cell) -> None:
        """Add an expression to the transcript if it may have changed a variable, as `rows.pop()` does.

        Agents make their calls of kernel-side functions through `evaluate` too. Those name the package `_langcode`.
        """
        may_change = ("(" in source or ":=" in source) and "_langcode" not in source
        if may_change and cell.reply is not None and not self.kernels.is_closed:
            answer = (cell.reply.get("user_expressions") or {}).get("result") or cell.reply
            status: Status = cell.stopping or ("ok" if answer.get("status") == "ok" else "error")
            code = source.strip() if "\n" not in source and ":=" not in source else f"({source}\n)"
            self.record(TranscriptEntry("expression", code, names=self._called(), status=status))

    async def set_variable(self, name: str, value: Any) -> None:
        await self._change(lambda: values.put(self.kernels, name, value))
        self.record(TranscriptEntry("set", as_assignment(name, value), names=(name,)))

    async def _change(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do work that is not a cell but may change the variables, such as `set`."""
        try:
            return await work()
        finally:
            if not self.kernels.notes.state_lost or self.recovery.state is not RecoveryState.EMPTY:
                self._on_change()

    def _on_change(self) -> None:
        self.version += 1
        self.recovery.on_change()

    async def _on_loss(self, cause: str, was_idle: bool) -> None:
        in_cell, before = self.files.are_cells_running and not was_idle, self.recovery.state
        self.on_going_back()
        async with self.checkpoints.changing_kernel(cells_follow=was_idle):
            if (point := await self.recovery.after_loss(cause, in_cell=in_cell)) is not None:
                self.transcript = point.transcript
                self._record_leftovers(RestoreReport(self.kernels.notes.missing))
                return
        self.version += 1
        if before not in (RecoveryState.EMPTY, RecoveryState.DEFERRED):
            self.record(TranscriptEntry("restart", text="The kernel's state was lost here."))

    # Replacing the variables

    async def restart(self) -> None:
        async with self.checkpoints.changing_kernel():
            self.record(TranscriptEntry("restart", text="The kernel was restarted here."))
            self._start_over(self.transcript, is_empty=True)
            await self.kernels.restart()

    async def restore(self, state: CheckpointState) -> RestoreReport:
        await self.guard.stop()
        try:
            with self.recovery.deferred():
                report = await self.checkpoints.restore(state)
        except (CheckpointError, KernelError):
            if self.recovery.has_deferred_loss:
                await self._on_loss("The kernel was lost, and the checkpoint could not be restored", False)
            raise
        self._start_over(state.transcript)
        self._record_leftovers(report)
        log.info("Session %s restored a checkpoint.", self.kernels.session_id)
        with contextlib.suppress(KernelError):
            await self.recovery.protect(self.transcript)
        return report

    async def save(self, path: str | os.PathLike[str]) -> dict[str, str]:
        async with self.files.for_host():
            return await copied.save(self.kernels, path)

    async def load(self, path: str | os.PathLike[str]) -> dict[str, str]:
        await self.kernels.functions.before_cell(self.kernels)
        async with self.files.turn():
            missing = await copied.load(self.kernels, path)
        self.record(TranscriptEntry("load", text="A saved state was loaded here."))
        self._start_over(self.transcript)
        return missing

    def _start_over(self, transcript: Transcript, *, is_empty: bool = False) -> None:
        self.version += 1
        self.transcript = transcript
        self.recovery.start_over(is_empty=is_empty)
        self.kernels.notes.forget_losses()
        self.on_going_back()

    # The transcript

    def record(self, entry: TranscriptEntry) -> None:
        self.transcript = self.transcript.with_entry(entry)

    def _record_leftovers(self, report: RestoreReport) -> None:
        """After a restore, note how the variables and files differ from those that the transcript's cells made."""
        if left := str(RestoreReport(report.missing, report.uncopied, report.files_left)):
            self.record(TranscriptEntry("gap", text=f"A restore of a checkpoint was not complete. {left}"))

    async def live_entries(self) -> tuple[TranscriptEntry, ...]:
        """Return what has happened since the kernel was last empty, without what a restore has undone."""
        self._live_entries = self.transcript.live_entries(self._live_entries)
        return self._live_entries

    async def to_notebook(self) -> dict[str, Any]:
        return self.transcript.to_notebook(self.backend.kernelspec)

    # Trials and forks

    async def begin_trial(self, code: str, *, files: bool, force: bool) -> CheckpointState:
        """Take a checkpoint before cells that will be undone.

        Until it is restored or released, cells are refused whatever no restore could undo, unless `force` is set.
        """
        forced = await self.guard.check(code, force=force)
        state = await self.checkpoints.take(self.transcript, files=files, provisional=True, all_files=True)
        state.irreversible |= forced
        try:
            if not force:
                await self.guard.start(state)
        except BaseException:
            core.spawn(self.checkpoints.release(state))
            raise
        return state

    async def branch(self, state: CheckpointState, seed: int | None, *, recover: bool) -> Session:
        """Return a new session that starts from a checkpoint. The caller need not have this session's turn."""
        self.kernels.check_open()
        branch = Session(self.backend, dataclasses.replace(self.settings, recover=recover), self)
        branch.kernels.functions = self.kernels.functions.copy()
        try:
            report = await branch.checkpoints.restore(state)
            branch._start_over(state.transcript)
            branch.kernels.notes.add_report(RestoreReport(report.missing))
            branch._record_leftovers(RestoreReport(report.missing))
            if seed is not None:
                await branch.kernels.call(KernelCall(kernel_side.shell.seeding.reseed, seed))
                branch.record(RESEEDED)
        except BaseException:
            await branch.close()
            raise
        return branch

    async def fork(self, *, exact: bool, force: bool, seed: int | None) -> Session:
        state = await self.checkpoints.take(self.transcript, exact=exact, force=force)
        try:
            return await self.branch(state, seed, recover=self.settings.recover)
        finally:
            core.spawn(self.checkpoints.release(state))

    # The end

    @contextlib.contextmanager
    def finishing_before_close(self, cell: Cell) -> Iterator[None]:
        """Wrap work that must undo `cell`, such as a preview. `close` stops the cell, and waits for the block to
        end.
        """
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
            kernel = self.kernels.current
            if kernel is not None and not kernel.is_ours and kernel.loss is None and not self.kernels.is_busy:
                with anyio.CancelScope(shield=True):
                    await self.checkpoints.leave_attached_kernel()
        if self._closing is None:
            self.kernels.is_closed, self._closing = True, core.spawn(self._close())
        with anyio.CancelScope(shield=True):
            await asyncio.shield(self._closing)

    async def _close(self) -> None:
        async with self.kernels.closing():
            kernel, is_idle = self.kernels.current, not self.kernels.is_busy
            is_in_kernel = self.files.needs_kernel
            if is_in_kernel and (removal := await self.files.close()) and kernel is not None and is_idle:
                with contextlib.suppress(KernelError):
                    await call_in(kernel, removal, seconds=GRACE_SECONDS)
            if kernel is not None:
                await kernel.close(gently=is_idle)
            if not is_in_kernel:  # Provisional writes are undone now, when the kernel can write no more.
                await self.files.close()
            await self.checkpoints.release_all()
            await self.kernels.functions.close()
            log.info("Session %s closed.", self.kernels.session_id)
            self.backend.sessions -= 1
            if not self.backend.sessions:
                self.transcript.spool.close()
                await self.checkpoints.copies.close()
                await self.backend.close()
