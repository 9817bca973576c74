"""A session's use of its journal.

With `track_files`, a session and its forks share one, and take turns in the one folder, so that absolute paths
stay right. A fork's files are put in place for each of its cells, and the first session's are put back afterwards.
Otherwise each has its own, and another's writes are someone else's.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, cast

import anyio

from langcode._support.kernel_calls import Call
from langcode._support.log import log
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._backends.interface import Backend, Kernel
from langcode.jupyter._changes import Change
from langcode.jupyter._checkpoints.copied import OpenFiles
from langcode.jupyter._checkpoints.journaled.journals import (
    FileTracking,
    JournalClient,
    JournalKernels,
    MarkHandle,
    ScannedJournal,
    WatchedJournal,
    open_journal,
    recover_killed_sessions,
)
from langcode.jupyter._report import RestoreReport


@dataclass(frozen=True)
class FilesRestored:
    """How the files went back.

    Attributes:
        report: What did not, and what was kept.
        remade: The paths that are new files or folders now, which a kernel that has one open must open again.
        shared: The open databases that something outside the cells may have written.
    """

    report: RestoreReport
    remade: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()


class _Shared:
    """What the sessions that take turns have in common."""

    def __init__(self) -> None:
        self.journal: JournalClient[Any] | None = None
        self.turn = asyncio.Lock()
        self.users: list[SessionFiles] = []
        self.dropped: list[MarkHandle] = []
        """Marks that wait for a session's turn to be dropped."""


class SessionFiles:
    """Lives on the core loop. Until the first mark there is no journal, and nothing here costs anything.

    Attributes:
        are_cells_running: Whether code that may write is running under a mark.
    """

    def __init__(
        self,
        session: JournalKernels,
        backend: Backend,
        options: FileTracking | None,
        parent: SessionFiles | None,
        tell: Callable[[str], None],
    ) -> None:
        """`tell` takes a note for the session's next result."""
        self._session, self._backend, self._options, self._tell = session, backend, options, tell
        self._is_guest = parent is not None and self.is_tracked
        self._shared: _Shared = parent._shared if parent and self._is_guest else _Shared()
        self._shared.users.append(self)
        self._own: MarkHandle | None = None
        """A fork's files, while they are not in place."""
        self._in_turn = self.are_cells_running = False
        self._kernel: Kernel | None = None

    @property
    def is_tracked(self) -> bool:
        """Whether every checkpoint covers files."""
        return self._options is not None

    @property
    def _journal(self) -> JournalClient[Any] | None:
        """The journal, while it has marks."""
        journal = self._shared.journal
        return journal if journal is not None and journal.marks else None

    def takes_turns_with(self, session: object) -> bool:
        return self.is_tracked and any(user._session is session for user in self._shared.users)

    def has_journal_of(self, mark: MarkHandle) -> bool:
        """Whether a mark covers this session's writes."""
        return mark.journal is self._shared.journal

    @property
    def is_watched(self) -> bool:
        """Whether kernels have loaded the filter that pauses writes."""
        return isinstance(self._shared.journal, WatchedJournal)

    @property
    def needs_kernel(self) -> bool:
        """Whether only a kernel can reach the journal."""
        return self._shared.journal is not None and self._shared.journal.needs_turn

    async def recover_killed_sessions(self) -> None:
        """Before the first kernel starts."""
        if self._backend.given_folder is not None:
            for notice in await recover_killed_sessions(self._backend.given_folder):
                log.warning("%s", notice)
                self._tell(notice)

    # Turns

    @contextlib.asynccontextmanager
    async def turn(self, waiting: anyio.CancelScope | None = None) -> AsyncIterator[None]:
        """Have the folder, as this session knows it, for a block. Blocks may nest.

        If `waiting` is cancelled before the turn comes, the block runs without it and must do nothing.
        """
        shared = self._shared
        async with contextlib.AsyncExitStack() as stack:
            is_first = not self._in_turn
            if is_first and self.is_tracked:
                is_first = False
                with waiting or contextlib.nullcontext():
                    await stack.enter_async_context(shared.turn)
                    is_first = True
            if is_first:
                self._in_turn = True
                stack.callback(setattr, self, "_in_turn", False)
                await self.drop_waiting_marks()
                if self._is_guest and shared.journal is not None:
                    stack.push_async_callback(self._move_out, await self.mark(provisional=True, strict=False))
                    if self._own is not None:
                        await self.restore(self._own, OpenFiles(), making_way=True)
            yield

    async def _move_out(self, home: MarkHandle) -> None:
        with anyio.CancelScope(shield=True), contextlib.suppress(CheckpointError, KernelError):
            if self._shared.journal is None:
                return
            earlier, self._own = self._own, await self.mark(provisional=False, strict=False)
            report = (await self.restore(home, OpenFiles(), making_way=True)).report
            for mark in filter(None, (home, earlier)):
                await self.drop(mark)
            await self.drop_waiting_marks()
            if report.files_left:
                self._tell(
                    f"Other sessions see this fork's changes. {RestoreReport(files_left=report.files_left)}"
                )
            self._tell(str(RestoreReport(kept=report.kept)))

    # Who is writing

    @contextlib.asynccontextmanager
    async def cells(self) -> AsyncIterator[None]:
        """In a turn, around code whose writes a restore is to undo."""
        if self.are_cells_running:
            yield
            return
        await self.begin_cells()
        try:
            yield
        finally:
            await self.end_cells()

    async def begin_cells(self) -> None:
        journal = self._journal if self._in_turn else None
        if journal is None:
            return
        for is_last in (False, True):  # The kernel may turn out to have died.
            kernel = await self._session.ready()
            try:
                await journal.before_cells(self._session)
                if kernel is self._session.current and kernel.loss is None:
                    break
            except (CheckpointError, KernelError) as error:
                if is_last or kernel.loss is None:
                    _note_failure(journal, error)
                    break
        self.are_cells_running, self._kernel = True, kernel

    async def end_cells(self) -> None:
        """End `cells` early, as for a kernel that has been lost."""
        journal, kernel = self._shared.journal, self._kernel
        was_running, self.are_cells_running, self._kernel = self.are_cells_running, False, None
        if was_running and journal is not None:
            with anyio.CancelScope(shield=True):
                try:
                    await journal.after_cells(
                        self._session, kernel if kernel and kernel.loss is None else None
                    )
                except (CheckpointError, KernelError) as error:
                    _note_failure(journal, error)

    @contextlib.asynccontextmanager
    async def flushing(self) -> AsyncIterator[None]:
        """Around work in which the kernel writes out its files' buffers. Those bytes are the cells'."""
        journal, kernel = self._journal, self._session.current
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(journal, ScannedJournal) and kernel is not None and journal.has_open_files(kernel):
                await stack.enter_async_context(self.turn())
                await stack.enter_async_context(self.cells())
            yield

    @contextlib.asynccontextmanager
    async def for_host(self) -> AsyncIterator[None]:
        """Around work that the kernel does for the host, such as an upload. No restore undoes that.

        Whatever a fork that takes turns writes is its own, though.
        """
        async with self.turn(), contextlib.AsyncExitStack() as stack:
            if self._is_guest:
                await stack.enter_async_context(self.cells())
                if isinstance(self._journal, ScannedJournal):
                    await self._journal.claim_changes(self._session)
            elif (journal := self._journal) is not None:
                await journal.pause(self._session, True)
                stack.push_async_callback(journal.pause, self._session, False)
            yield

    async def refuse_connections(self, refuses: bool) -> bool:
        """For a session that `is_watched`. Returns whether one has been refused since the last call."""
        journal = self._shared.journal
        return isinstance(journal, WatchedJournal) and await journal.refuse_connections(
            self._session, refuses
        )

    # Marks

    async def mark(self, *, provisional: bool, strict: bool) -> MarkHandle:
        """In a turn: the files as they are. With `strict`, raises `CheckpointError` unless all can be kept."""
        try:
            return await self._mark(provisional, strict)
        except KernelError:  # The kernel was lost just then, and the next one may live.
            return await self._mark(provisional, strict)

    async def _mark(self, provisional: bool, strict: bool) -> MarkHandle:
        shared, options = self._shared, self._options or FileTracking()
        if shared.journal is None:
            shared.journal = await open_journal(
                self._session, self._backend, options, self._tell_whoever_runs
            )
        return await shared.journal.mark(self._session, provisional=provisional, strict=strict)

    def _tell_whoever_runs(self, note: str) -> None:
        next((user for user in self._shared.users if user._in_turn), self)._tell(note)

    async def drop(self, mark: MarkHandle) -> None:
        """This needs no turn. If the journal is in a kernel, the mark goes at the start of the next one."""
        if mark.journal.needs_turn:
            self._shared.dropped.append(mark)
        else:
            await mark.journal.drop(self._session, mark)

    async def drop_waiting_marks(self) -> None:
        """In the session's own turn, in its queue."""
        while self._shared.dropped:
            mark = self._shared.dropped.pop()
            await mark.journal.drop(self._session, mark)

    async def restore(
        self, mark: MarkHandle, open_files: OpenFiles | None, *, making_way: bool = False
    ) -> FilesRestored:
        """In a turn: undo what cells did since the mark.

        Args:
            mark: Where to go back to.
            open_files: Those that the kernel looks after. None if it is a new one that has only logs open.
            making_way: Whether this is for another session's turn, so that even a new file stays if it is open.
        """
        journal, files = mark.journal, open_files or OpenFiles()
        try:
            if self.has_journal_of(mark):
                with contextlib.suppress(KernelError):  # A kernel that has died has nothing open.
                    await journal.before_restoring(self._session)
            plain = None if open_files is None else list(files.plain)
            done = await journal.restore(self._session, mark, plain, files.databases, making_way)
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
        """In a turn: what cells did since the mark, and why that may not be all. Raises `CheckpointError`."""
        rows, unknown = await mark.journal.changes(self._session, mark)
        changes = [Change(name, cast(Any, kind), summary, diff) for name, kind, summary, diff in rows]
        return changes, _with_failure(unknown, mark)

    async def close(self) -> Call[object] | None:
        """Returns an expression that deletes a journal in a kernel, for the last user's kernel to evaluate."""
        shared = self._shared
        shared.users.remove(self)
        if self._own is not None:
            await self.drop(self._own)
        if shared.users or (journal := shared.journal) is None:
            return None
        await self.end_cells()
        shared.journal = None
        return await journal.close(self._session, shared.dropped)


def _note_failure(journal: JournalClient[Any], error: Exception) -> None:
    journal.failures.update(dict.fromkeys(journal.marks, f"What a cell wrote is not known. {error}"))


def _with_failure(sentences: list[str], mark: MarkHandle) -> list[str]:
    """Add to the tracker's sentences the host's own, if the journal has missed a cell since the mark."""
    found = [str(sentence) for sentence in sentences]
    if mark.number in mark.journal.failures:
        found.append(mark.journal.failures[mark.number])
    return found


def _texts(data: Any) -> dict[str, str]:
    return {str(name): str(text) for name, text in dict(data).items()}
