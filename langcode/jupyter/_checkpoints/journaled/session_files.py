"""Connects a session to its journal: marks, restores, and the turns that forks take in the working folder.

With `track_files`, a session and its forks each have their own version of the files. They all use the same working
folder, so that absolute paths in variables stay valid, and so they share one journal and take turns. Before a fork's
cell runs, the fork's files are put in place. Afterwards, the first session's files are put back.

Without `track_files`, each session has its own journal, and treats the writes of its forks as someone else's.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, cast

import anyio

from langcode._support.kernel_calls import KernelCall
from langcode._support.telemetry import log
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._backends.interface import Backend, Kernel
from langcode.jupyter._changes import Change
from langcode.jupyter._checkpoints.copied import OpenFiles
from langcode.jupyter._checkpoints.journaled.journals import (
    FileTracking,
    JournalClient,
    JournalKernels,
    MarkHandle,
    open_journal,
    recover_killed_sessions,
)
from langcode.jupyter._report import RestoreReport


@dataclass(frozen=True)
class FilesRestored:
    """The outcome of restoring a mark.

    Attributes:
        report: The files that did not go back, and the versions that were kept for the user.
        remade: The files and folders that were created anew. A kernel that has one open must open it again.
        shared: The kernel's open databases that another program may have written.
    """

    report: RestoreReport
    remade: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()


class _SharedJournal:
    """The journal of a session and the forks that take turns with it, and the lock that gives them their turns."""

    def __init__(self) -> None:
        self.journal: JournalClient[Any] | None = None
        self.turn = asyncio.Lock()
        self.users: list[SessionFiles] = []
        self.dropped: list[MarkHandle] = []
        """Marks that are to be dropped in the next turn, because the tracker runs in a kernel that may be busy."""


class SessionFiles:
    """Covers one session's files. It must be used on the core loop. No journal is opened until the first mark.

    Attributes:
        are_cells_running: Whether the journal has marks, and code is running whose writes count as the cells'.
        is_for_notebook: Whether the cells are a notebook's. Set it before the first mark. `_kernel/files/notebooks.py`
            says what it changes.
    """

    def __init__(
        self,
        kernels: JournalKernels,
        backend: Backend,
        options: FileTracking | None,
        parent: SessionFiles | None,
        tell: Callable[[str], None],
    ) -> None:
        """`parent` belongs to the session that this one was forked from. `tell` takes a note for the next result."""
        self._kernels, self._backend, self._options, self._tell = kernels, backend, options, tell
        self._is_tracked_fork = parent is not None and self.is_tracked
        self._shared: _SharedJournal = (
            parent._shared if parent and self._is_tracked_fork else _SharedJournal()
        )
        self._shared.users.append(self)
        self._own_files: MarkHandle | None = None
        """For a fork that takes turns, the mark of its files as they were at the end of its last turn."""
        self._in_turn = self.are_cells_running = self.is_for_notebook = False
        self._kernel: Kernel | None = None

    @property
    def is_tracked(self) -> bool:
        """Whether every checkpoint covers files."""
        return self._options is not None

    @property
    def _journal(self) -> JournalClient[Any] | None:
        """The journal, or None if it has no marks and so nothing needs to be recorded."""
        journal = self._shared.journal
        return journal if journal is not None and journal.marks else None

    def takes_turns_with(self, kernels: object) -> bool:
        """Whether the session that has these `Kernels` shares this session's journal and turns."""
        return self.is_tracked and any(user._kernels is kernels for user in self._shared.users)

    def has_journal_of(self, mark: MarkHandle) -> bool:
        """Whether the mark is in this session's journal, so that restoring it undoes this session's writes."""
        return mark.journal is self._shared.journal

    @property
    def is_watched(self) -> bool:
        """Whether the session's kernels have loaded the seccomp filter that pauses their writes."""
        return self._shared.journal is not None and self._shared.journal.is_watched

    @property
    def needs_kernel(self) -> bool:
        """Whether the journal's tracker runs in the kernel, as it does on a Jupyter server."""
        return self._shared.journal is not None and self._shared.journal.needs_turn

    async def recover_killed_sessions(self) -> None:
        """Undo the unfinished work of killed sessions in the working folder. Call this before a kernel starts."""
        if self._backend.given_folder is not None:
            for notice in await recover_killed_sessions(self._backend.given_folder):
                log.warning("%s", notice)
                self._tell(notice)

    # Turns

    @contextlib.asynccontextmanager
    async def turn(self, waiting: anyio.CancelScope | None = None) -> AsyncIterator[None]:
        """Have the working folder, with this session's version of the files in it, for a block. Blocks may nest.

        `waiting` is a scope that can cancel the wait for the turn. The block then runs without the turn, and must
        do nothing.
        """
        shared = self._shared
        async with contextlib.AsyncExitStack() as stack:
            starts_turn = not self._in_turn
            if starts_turn and self.is_tracked:
                starts_turn = False  # It stays False if `waiting` is cancelled before the lock is free.
                with waiting or contextlib.nullcontext():
                    if self._is_tracked_fork and shared.journal is not None:
                        await stack.enter_async_context(shared.journal.reserved())
                    await stack.enter_async_context(shared.turn)
                    starts_turn = True
            if starts_turn:
                self._in_turn = True
                stack.callback(setattr, self, "_in_turn", False)
                await self.drop_waiting_marks()
                if self._is_tracked_fork and shared.journal is not None:
                    stack.push_async_callback(
                        self._end_forks_turn, await self.mark(provisional=True, strict=False)
                    )
                    if self._own_files is not None:
                        await self.restore(self._own_files, OpenFiles(), for_other_session=True)
            yield

    async def _end_forks_turn(self, before: MarkHandle) -> None:
        """Mark the fork's files for its next turn, and restore `before`, the mark of the first session's files."""
        with anyio.CancelScope(shield=True), contextlib.suppress(CheckpointError, KernelError):
            if self._shared.journal is None:
                return
            earlier, self._own_files = self._own_files, await self.mark(provisional=False, strict=False)
            report = (await self.restore(before, OpenFiles(), for_other_session=True)).report
            for mark in filter(None, (before, earlier)):
                await self.drop(mark)
            await self.drop_waiting_marks()
            if report.files_left:
                self._tell(
                    f"Other sessions see this fork's changes. {RestoreReport(files_left=report.files_left)}"
                )
            self._tell(str(RestoreReport(kept=report.kept)))

    # Telling the tracker whose writes these are

    @contextlib.asynccontextmanager
    async def cells(self) -> AsyncIterator[None]:
        """Count the writes in a block as the cells', so that a restore undoes them. Use this inside `turn`."""
        if self.are_cells_running:
            yield
            return
        await self.begin_cells()
        try:
            yield
        finally:
            await self.end_cells()

    async def begin_cells(self) -> None:
        """Start what `cells` does. If the tracker fails, the cells still run, and later restores are incomplete."""
        journal = self._journal if self._in_turn else None
        if journal is None:
            return
        for is_last in (
            False,
            True,
        ):  # If the kernel turns out to have died, try once more with its successor.
            kernel = await self._kernels.ready()
            try:
                await journal.before_cells(self._kernels)
                if kernel is self._kernels.current and kernel.loss is None:
                    break
            except (CheckpointError, KernelError) as error:
                if is_last or kernel.loss is None:
                    journal.note_failure(error)
                    break
        self.are_cells_running, self._kernel = True, kernel

    async def end_cells(self) -> None:
        """End what `cells` does. Call this early if the kernel is about to be replaced in the middle of the block."""
        journal, kernel = self._shared.journal, self._kernel
        was_running, self.are_cells_running, self._kernel = self.are_cells_running, False, None
        if was_running and journal is not None:
            with anyio.CancelScope(shield=True):
                try:
                    await journal.after_cells(
                        self._kernels, kernel if kernel and kernel.loss is None else None
                    )
                except (CheckpointError, KernelError) as error:
                    journal.note_failure(error)

    @contextlib.asynccontextmanager
    async def flushing(self) -> AsyncIterator[None]:
        """Surround work that flushes the kernel's open files, so that a scan counts those bytes as the cells'."""
        journal, kernel = self._journal, self._kernels.current
        async with contextlib.AsyncExitStack() as stack:
            if journal is not None and kernel is not None and journal.has_open_files(kernel):
                await stack.enter_async_context(self.turn())
                await stack.enter_async_context(self.cells())
            yield

    @contextlib.asynccontextmanager
    async def for_host(self) -> AsyncIterator[None]:
        """Surround work that the kernel does for the host, such as an upload, so that no restore undoes its writes.

        A fork that takes turns is the exception. Its uploads are recorded, or the other sessions would see them.
        """
        async with self.turn(), contextlib.AsyncExitStack() as stack:
            if self._is_tracked_fork:
                await stack.enter_async_context(self.cells())
                if self._journal is not None:
                    await self._journal.claim_changes(self._kernels)
            elif (journal := self._journal) is not None:
                await journal.pause(self._kernels, True)
                stack.push_async_callback(journal.pause, self._kernels, False)
            yield

    async def refuse_connections(self, refuses: bool) -> bool:
        """Start or stop refusing connections, if `is_watched`. Returns whether any was refused since the last call."""
        journal = self._shared.journal
        return journal is not None and await journal.refuse_connections(self._kernels, refuses)

    # Marks

    async def mark(self, *, provisional: bool, strict: bool) -> MarkHandle:
        """Add a mark for the files as they are now. Use this inside `turn`.

        Args:
            provisional: Files go back to this mark if the host is killed before the mark is dropped.
            strict: Raise `CheckpointError` if some file cannot be stored. Otherwise a restore reports that file.
        """
        try:
            return await self._mark(provisional, strict)
        except KernelError:  # The kernel was lost during the request. Try once more with its successor.
            return await self._mark(provisional, strict)

    async def _mark(self, provisional: bool, strict: bool) -> MarkHandle:
        journal = await self.opened_journal(self._kernels)
        return await journal.mark(self._kernels, provisional=provisional, strict=strict)

    async def opened_journal(self, kernels: JournalKernels) -> JournalClient[Any]:
        """Return the journal, which is opened through these `kernels` if there is none yet."""
        shared, options = self._shared, self._options or FileTracking()
        if shared.journal is None:
            shared.journal = await open_journal(
                kernels,
                self._backend,
                options,
                self._tell_whoever_runs,
                is_for_notebook=self.is_for_notebook,
            )
        return shared.journal

    def _tell_whoever_runs(self, note: str) -> None:
        next((user for user in self._shared.users if user._in_turn), self)._tell(note)

    async def drop(self, mark: MarkHandle) -> None:
        """Forget a mark. This needs no turn: a tracker in a kernel is told at the start of the next turn."""
        if mark.journal.needs_turn:
            self._shared.dropped.append(mark)
        else:
            await mark.journal.drop(self._kernels, mark)

    async def drop_waiting_marks(self) -> None:
        """Drop the marks that `drop` had to put off. The caller must be at the head of the session's queue."""
        while self._shared.dropped:
            mark = self._shared.dropped.pop()
            await mark.journal.drop(self._kernels, mark)

    async def restore(
        self, mark: MarkHandle, open_files: OpenFiles | None, *, for_other_session: bool = False
    ) -> FilesRestored:
        """Undo what cells did to files since the mark. Use this inside `turn`. Failures go in the report.

        Args:
            mark: The mark to go back to.
            open_files: The open files that the kernel rewinds or restores itself. None lets every open file go back,
                which suits the new kernel of an exact checkpoint, since that has only logs open.
            for_other_session: The restore only swaps a fork's files in or out. An open file is then left even if the
                cells created it.
        """
        journal, files = mark.journal, open_files or OpenFiles()
        try:
            if self.has_journal_of(mark):
                with contextlib.suppress(KernelError):  # A kernel that has died has nothing open.
                    await journal.before_restoring(self._kernels)
            plain = None if open_files is None else list(files.plain)
            done = await journal.restore(self._kernels, mark, plain, files.databases, for_other_session)
            remaining = tuple(_with_failure(done["remaining"], mark))
            report = RestoreReport(
                files_left=_texts(done["files_left"]), kept=_texts(done["kept"]), remaining=remaining
            )
            return FilesRestored(report, tuple(done["remade"]), tuple(done["shared"]))
        except (CheckpointError, KernelError) as error:
            return FilesRestored(
                RestoreReport(remaining=(f"Files were not put back. {error}",)), shared=files.databases
            )

    async def changes(self, mark: MarkHandle) -> tuple[list[Change], list[str]]:
        """Return the changes to files since the mark, and sentences about what that list may be missing.

        Use this inside `turn`. Raises `CheckpointError` if the tracker fails.
        """
        rows, unknown = await mark.journal.changes(self._kernels, mark)
        changes = [Change(name, cast(Any, kind), summary, diff) for name, kind, summary, diff in rows]
        return changes, _with_failure(unknown, mark)

    async def close(self) -> KernelCall[object] | None:
        """Stop using the journal, and delete it if no other session uses it.

        If the tracker runs in the kernel, this returns the call that deletes the journal, for the caller to make.
        """
        shared = self._shared
        shared.users.remove(self)
        if self._own_files is not None:
            await self.drop(self._own_files)
        if shared.users or (journal := shared.journal) is None:
            return None
        await self.end_cells()
        shared.journal = None
        return await journal.close(self._kernels, shared.dropped)


def _with_failure(sentences: list[str], mark: MarkHandle) -> list[str]:
    """Add to the tracker's sentences the host's own, if the journal has missed a cell since the mark."""
    found = [str(sentence) for sentence in sentences]
    if mark.number in mark.journal.failures:
        found.append(mark.journal.failures[mark.number])
    return found


def _texts(data: Any) -> dict[str, str]:
    return {str(name): str(text) for name, text in dict(data).items()}
