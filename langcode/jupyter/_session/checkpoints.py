"""Takes checkpoints and goes back to them. This file chooses whether one is a fork or a copy."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

import anyio

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._backends.interface import Backend, Kernel, KernelState
from langcode.jupyter._checkpoints.copied import Copies, Copy, OpenFiles
from langcode.jupyter._checkpoints.journaled import FilesRestored, MarkHandle, SessionFiles
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._session.cell import GRACE_SECONDS
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.kernels import Kernels
from langcode.jupyter._session.query import evaluate_in
from langcode.jupyter._session.transcript import Transcript
from langcode.jupyter._session.uncovered import UncoveredWrites

_RECOVERY_FORK_SECONDS = 5
"""The time limit for a recovery checkpoint. The next cell waits for it, and a blocked kernel would never answer."""
_RESTORE_ATTEMPTS = 3
"""How often to try restoring a copy, if the kernel dies during the restore."""
_RUNS_CODE = "__import__('IPython').get_ipython().run_cell('None').raise_error()"


class _ForkUnansweredError(CheckpointError):
    """The kernel did not answer the request to fork. It would not answer a request for a copy either."""


class Checkpoints:
    """Takes, restores and releases the checkpoints of one session.

    Attributes:
        copies: The store of copied variables, which the session's forks share.
        open: The checkpoints that have not been released.
    """

    def __init__(
        self, kernels: Kernels, backend: Backend, files: SessionFiles, parent: Checkpoints | None
    ) -> None:
        self._kernels, self._backend, self._files = kernels, backend, files
        self.copies: Copies = parent.copies if parent else Copies()
        self.open: set[CheckpointState] = set()
        self._uncovered = UncoveredWrites(kernels, backend)
        self._is_around_cells = self._has_run_cells = self._follows_every_cell = False

    @contextlib.asynccontextmanager
    async def around_cells(self) -> AsyncIterator[None]:
        """Wrap the running of user code, so that its writes are recorded. The caller must hold `files.turn()`."""
        if not self._follows_every_cell:  # Otherwise the next copy tells the kernel, which saves a request.
            with contextlib.suppress(CheckpointError):
                await self.copies.release_values(self._kernels)
        await self._uncovered.before_cells()
        self._is_around_cells = self._has_run_cells = True
        try:
            async with self._files.cells():
                yield
        finally:
            self._is_around_cells = False

    @contextlib.asynccontextmanager
    async def changing_kernel(self, *, cells_follow: bool = False) -> AsyncIterator[None]:
        """Wrap the replacement of the kernel, so that what the old one knows of written files is collected first.

        With `cells_follow`, a cell was about to run, so recording starts again in the new kernel.
        """
        await self._files.end_cells()
        await self._uncovered.collect()
        yield
        if cells_follow and self._is_around_cells:
            await self._uncovered.before_cells()
            await self._files.begin_cells()

    async def take(
        self,
        transcript: Transcript,
        *,
        exact: bool = False,
        force: bool = False,
        files: bool | None = None,
        provisional: bool = False,
        all_files: bool = False,
        for_recovery: bool = False,
        for_undo: bool = False,
    ) -> CheckpointState:
        """Take a checkpoint: a fork of the kernel where that is safe, and otherwise a copy of the variables.

        Args:
            transcript: The session's transcript.
            exact: Raise if a fork is not possible, instead of making a copy.
            force: Fork even if threads or open files make that unsafe.
            files: Whether to cover files. Default: whether the session has `track_files`.
            provisional: If the host is killed before the checkpoint is released, put the files back to it.
            all_files: Raise if some files cannot be covered. `exact` implies this.
            for_recovery: The checkpoint will be restored only after a crash.
            for_undo: With `for_recovery`, it may be restored in a living kernel too.

        Raises:
            CheckpointError: If no checkpoint can be taken.
        """
        await self._kernels.ready()
        self._follows_every_cell |= for_undo
        mark, is_for_crash_only = None, for_recovery and not for_undo
        seconds = _RECOVERY_FORK_SECONDS if for_recovery else None
        async with contextlib.AsyncExitStack() as stack:
            if covers_files := self._files.is_tracked if files is None else files:
                await stack.enter_async_context(self._files.turn())
            # Taking the variables flushes open files. The mark must come after that, or a restore would remove the
            # flushed bytes.
            async with self._files.flushing():
                variables = await self._take_variables(
                    seconds, exact=exact, force=force, files=covers_files, hold=not is_for_crash_only
                )
            try:
                if covers_files:
                    mark = await self._files.mark(provisional=provisional, strict=exact or all_files)
            except BaseException:
                await variables.close()
                raise
            calls = Counter(self._kernels.functions.writes_made)
            self.open.add(
                state := CheckpointState(self._backend, variables, mark, transcript, calls, provisional)
            )
        if mark is None and not is_for_crash_only:
            self._uncovered.add(state)
        return state

    async def _take_variables(
        self, seconds: float | None, *, exact: bool, force: bool, files: bool, hold: bool
    ) -> KernelState | Copy:
        kernel = await self._kernels.ready()
        try:
            async with self._kernels.changing_processes(_ForkUnansweredError, "The checkpoint", seconds):
                fork = await kernel.checkpoint(force=force)
        except CheckpointError as refusal:
            if exact or not kernel.is_python or isinstance(refusal, _ForkUnansweredError):
                raise
            return await self.copies.take(self._kernels, hold=hold, files=files)
        return fork

    def share(self, state: CheckpointState) -> CheckpointState:
        """Add a user to a checkpoint, and return the checkpoint. Each user must release it once."""
        state.users += 1
        return state

    async def release(self, state: CheckpointState) -> None:
        """Free what a checkpoint holds, unless it has another user. The caller need not have the session's turn."""
        state.users -= 1
        if state.users <= 0:
            await self._free(state)

    async def _free(self, state: CheckpointState) -> None:
        if state in self.open:
            self._uncovered.remove(state)
            await self.release_files(state)
            await state.variables.close()
            self.open.discard(state)

    async def release_files(self, state: CheckpointState) -> None:
        """The first step of `release`. Once it has ended, files no longer go back if the host is killed."""
        mark, state.files = state.files, None
        if mark is not None:
            await self._files.drop(mark)

    async def release_all(self) -> None:
        await asyncio.gather(*map(self._free, list(self.open)))

    async def leave_attached_kernel(self) -> None:
        """Before detaching from someone else's kernel, make it drop what it holds for our copies, such as
        connections.
        """
        for state in list(self.open):
            if isinstance(state.variables, Copy):
                await state.variables.close()
        with anyio.move_on_after(GRACE_SECONDS), contextlib.suppress(CheckpointError, KernelError):
            await self.copies.release_values(self._kernels)

    async def restore(
        self, state: CheckpointState, *, files: bool = True, is_suspect: bool = False
    ) -> RestoreReport:
        """Restore a checkpoint, and report what could not be undone.

        Args:
            state: The checkpoint.
            files: False leaves the files as they are.
            is_suspect: The checkpoint may hold whatever killed the last kernel, so check that it can run a cell.
        """
        if state.backend is not self._backend:
            raise CheckpointError(
                "This checkpoint is of another session, and not of one related to it by fork()."
            )
        mark = state.files if files else None
        await self._uncovered.collect()
        async with self._files.turn() if files else contextlib.nullcontext():
            if isinstance(state.variables, Copy):
                with anyio.CancelScope(shield=True):  # Never stop halfway through a restore.
                    report = await self._restore_copy(state.variables, mark)
            else:
                report = await self._restore_fork(state.variables, mark, state.is_provisional, is_suspect)
        calls = self._kernels.functions.writes_made - state.tool_calls
        told = tuple(f"The cells called {name}(), which may write, and cannot be undone." for name in calls)
        if self._has_run_cells and state not in self.open and not (mark and self._files.has_journal_of(mark)):
            told += ("This checkpoint is another session's, and does not cover what this one's cells wrote.",)
        return report | state.irreversible | RestoreReport(remaining=told)

    async def _restore_fork(
        self, fork: KernelState, mark: MarkHandle | None, is_provisional: bool, is_suspect: bool
    ) -> RestoreReport:
        try:
            await self._kernels.replace((lambda: _start_checked(fork)) if is_suspect else fork.start_kernel)
        except (CheckpointError, KernelError) as error:
            if mark is None or not is_provisional or self._kernels.is_closed:
                raise
            # The variables cannot be restored, but the files that a preview or attempt wrote must still go back.
            with anyio.CancelScope(shield=True):
                report = (await self._files.restore(mark, OpenFiles())).report
            outcome = f"Files have gone back. {report}" if report.complete else str(report)
            raise CheckpointError(f"{error} {outcome}".strip()) from error
        if mark is None:
            return RestoreReport()
        with anyio.CancelScope(shield=True):
            done = await self._files.restore(mark, None)
            if done.remade:
                with contextlib.suppress(KernelError):  # A kernel that has died has nothing open.
                    await self._kernels.call(KernelCall(kernel_side.files.reopening.reopen, [*done.remade]))
        return done.report

    async def _restore_copy(self, copy: Copy, mark: MarkHandle | None) -> RestoreReport:
        kept = RestoreReport()
        for attempts_left in reversed(range(_RESTORE_ATTEMPTS)):
            await self._kernels.ready()
            losses = self._kernels.losses
            try:
                await self._kernels.functions.before_cell(self._kernels)
                async with self._files.flushing() if mark else contextlib.nullcontext():
                    open_files = await copy.prepare_restore(self._kernels)
                done = (
                    FilesRestored(RestoreReport())
                    if mark is None
                    else await self._files.restore(mark, open_files)
                )
                kept |= RestoreReport(kept=done.report.kept)
                async with self._files.cells() if mark and open_files.databases else contextlib.nullcontext():
                    report = await copy.restore(self._kernels, done.shared)
                await self._kernels.ready()
                if self._kernels.losses == losses:
                    return kept | done.report | report
            except CheckpointError:
                await self._kernels.ready()
                if self._kernels.losses == losses or not attempts_left:
                    raise
        raise CheckpointError(
            f"The kernel died while the variables were put back, {_RESTORE_ATTEMPTS} times."
        )


async def _start_checked(state: KernelState) -> Kernel:
    kernel = await state.start_kernel()
    try:
        await evaluate_in(kernel, _RUNS_CODE, seconds=GRACE_SECONDS)
    except BaseException as error:
        await kernel.close()
        if isinstance(error, KernelError):
            raise CheckpointError(
                "A kernel that was started from the checkpoint cannot run code either."
            ) from error
        raise
    return kernel
