"""A journal that a client uses from afar: one of its own, or the notebook's. See `BorrowedJournal`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from langcode._support.kernel_calls import KernelCall, Route
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._backends.interface import Backend, Kernel, Loss
from langcode.jupyter._checkpoints.journaled.journals import (
    FileTracking,
    JournalClient,
    MarkHandle,
    open_journal,
)
from langcode.jupyter._session.query import QUERY_SECONDS, evaluate_in
from langcode.jupyter._session.session import Session

T = TypeVar("T")


class _GivenKernel:
    """The `JournalKernels` of a lent kernel. Only the client can replace a kernel that has died."""

    is_closed = False

    def __init__(self, kernel: Kernel | None) -> None:
        self.current = kernel if kernel is not None and kernel.loss is None else None

    async def ready(self) -> Kernel:
        if self.current is None:
            raise KernelError("The kernel has ended.")
        return self.current

    async def call(self, call: KernelCall[T], route: Route | None = None) -> T:
        return await call.run(
            functools.partial(evaluate_in, await self.ready(), seconds=QUERY_SECONDS), route
        )


class LentJournal:
    """Calls a `JournalClient` for a client, and keeps its marks under the client's numbers.

    Attributes:
        are_cells_running: Whether the client has said that its cells run.
    """

    def __init__(
        self, backend: Backend, options: dict[str, Any], tell: Callable[[str], None], notebook: Session | None
    ) -> None:
        """With a `notebook`, the journal is that session's, and `options` do not apply."""
        self._backend, self._options, self._tell, self._notebook = backend, options, tell, notebook
        self._journal: JournalClient[Any] | None = None
        self._marks: dict[int, MarkHandle] = {}
        self._kernel: Kernel | None = None
        """The kernel that most recently ran cells."""
        self._notebooks_tell: Callable[[str], None] | None = None
        self._lock = asyncio.Lock()
        self.are_cells_running = self._is_restricted = False

    @property
    def is_shared(self) -> bool:
        return self._notebook is not None

    async def answer(
        self, kernel: Kernel | None, method: str, args: list[Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """Carry out a client's call. The answer has its `value`, and what the client must know of the journal."""
        async with self._lock:
            value = None
            if method == "close":
                await self.close(kernel)
            elif method == "drop":
                await self._drop(_GivenKernel(kernel), *args)
            else:
                value = await self._call(
                    await self._opened(kernel), _GivenKernel(kernel), method, args, kwargs
                )
        journal = self._journal
        return {
            "value": value,
            "is_watched": journal is not None and journal.is_watched,
            "needs_turn": journal is not None and journal.needs_turn and not self.is_shared,
            "has_open_files": journal is not None and kernel is not None and journal.has_open_files(kernel),
        }

    async def _opened(self, kernel: Kernel | None) -> JournalClient[Any]:
        if self._journal is None and self._notebook is None:
            options, kernels = FileTracking(**self._options), _GivenKernel(kernel)
            self._journal = await open_journal(
                kernels, self._backend, options, self._tell, is_for_notebook=False
            )
        elif self._journal is None and self._notebook is not None:
            self._journal = await self._notebook.files.opened_journal(_GivenKernel(kernel))
        assert self._journal is not None
        notes = self._backend.watching.on_note if self._backend.watching else {}
        if self.is_shared and self._notebooks_tell is None and self._journal.folder in notes:
            self._notebooks_tell, notes[self._journal.folder] = notes[self._journal.folder], self._tell
        return self._journal

    async def _call(
        self,
        journal: JournalClient[Any],
        kernels: _GivenKernel,
        method: str,
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> object:
        match method:
            case "mark":
                self._marks[args[0]] = await journal.mark(kernels, **kwargs)
            case "restore":
                mark = self._mark(args[0])
                with contextlib.suppress(KernelError):  # A kernel that has died has nothing open.
                    await journal.before_restoring(kernels)
                return await journal.restore(kernels, mark, *args[1:])
            case "changes":
                return await journal.changes(kernels, self._mark(args[0]))
            case "before_cells":
                self.are_cells_running, self._kernel = True, kernels.current
                with _noting_failure(journal):
                    await journal.before_cells(kernels)
            case "after_cells":
                await self._after_cells(journal, kernels)
            case "claim_changes":
                await journal.claim_changes(kernels)
            case "pause":
                self._is_restricted = True
                await journal.pause(kernels, *args)
            case "refuse_connections":
                self._is_restricted = True
                return await journal.refuse_connections(kernels, *args)
        return None

    def _mark(self, number: int) -> MarkHandle:
        if number not in self._marks:
            raise CheckpointError("The langcode kernel no longer has this checkpoint's files.")
        return self._marks[number]

    async def _after_cells(self, journal: JournalClient[Any], kernels: _GivenKernel) -> None:
        if self.are_cells_running:
            self.are_cells_running = False
            with _noting_failure(journal):
                await journal.after_cells(kernels, kernels.current)

    @staticmethod
    @contextlib.asynccontextmanager
    async def around_cells(journal: JournalClient[Any], kernel: Kernel) -> AsyncIterator[None]:
        """Record a block's writes in the notebook's journal, for a client that does not ask for that itself."""
        with contextlib.suppress(CheckpointError, KernelError), _noting_failure(journal):
            await journal.before_cells(_GivenKernel(kernel))
        try:
            yield
        finally:
            kernels = _GivenKernel(kernel)
            with contextlib.suppress(CheckpointError, KernelError), _noting_failure(journal):
                await journal.after_cells(kernels, kernels.current)

    async def end_turn(self, kernel: Kernel | None) -> None:
        """Leave the notebook's journal as its owner needs it. A killed front must not undo the owner's later cells."""
        async with self._lock:
            if (journal := self._journal) is None:
                return
            await self._stop_recording(journal, _GivenKernel(kernel))
            for mark in self._marks.values():
                journal.marks[mark.number] = False
            if self._notebooks_tell is not None and self._backend.watching is not None:
                self._backend.watching.on_note[journal.folder], self._notebooks_tell = (
                    self._notebooks_tell,
                    None,
                )

    async def _stop_recording(self, journal: JournalClient[Any], kernels: _GivenKernel) -> None:
        with contextlib.suppress(CheckpointError, KernelError):
            await self._after_cells(journal, kernels)
        if self._is_restricted:
            self._is_restricted = False
            with contextlib.suppress(CheckpointError):
                await journal.pause(kernels, False)
                await journal.refuse_connections(kernels, False)

    async def undo_unfinished_work(self, loss: Loss) -> None:
        """If a mark is provisional, end the kernel that has run cells since, and put the files back to that mark."""
        journal, marks = self._journal, self._marks.values()
        if journal is None or not (unfinished := [mark for mark in marks if journal.marks.get(mark.number)]):
            return
        if self._kernel is not None:
            self._kernel.report(loss)
            await self._kernel.close()
        async with self._lock:
            await self._stop_recording(journal, _GivenKernel(None))
            with contextlib.suppress(CheckpointError):
                await journal.restore(_GivenKernel(None), unfinished[0], None, (), False)

    async def drop_marks(self) -> None:
        for number in list(self._marks):
            await self._drop(_GivenKernel(None), number)

    async def _drop(self, kernels: _GivenKernel, number: int) -> None:
        if (mark := self._marks.pop(number, None)) is None:
            return
        if self._notebook is not None:
            await self._notebook.files.drop(mark)
        else:
            await mark.journal.drop(kernels, mark)

    async def close(self, kernel: Kernel | None) -> None:
        """Give up the marks. A client's own journal is deleted, after going back to its oldest provisional mark."""
        if self.is_shared:
            await self.drop_marks()
        elif (journal := self._journal) is not None:
            self._journal, kernels = None, _GivenKernel(kernel)
            await self._stop_recording(journal, kernels)
            if (removal := await journal.close(kernels, [])) is not None:
                with contextlib.suppress(KernelError):
                    await kernels.call(removal)


@contextlib.contextmanager
def _noting_failure(journal: JournalClient[Any]) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, KernelError) as error:
        journal.note_failure(error)
        raise
