"""A session's use of its working folder.

With `track_files`, a session and its forks take turns in the one folder, so that absolute paths stay right.
A fork's files are put in place for each of its cells, and the first session's are put back afterwards.
"""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

import anyio

from langcode.errors import CheckpointError, KernelError
from langcode.jupyter.changes._records import Change
from langcode.jupyter.checkpoints.folder._describe import describe_changes
from langcode.jupyter.checkpoints.folder._disk import Disk
from langcode.jupyter.checkpoints.folder._history import UNTRACKED, History, Mark
from langcode.jupyter.checkpoints.folder._options import FileTracking
from langcode.jupyter.workspace._requests import Session

T = TypeVar("T")


class _Shared:
    """What a session and its forks have in common."""

    def __init__(self, options: FileTracking | None) -> None:
        self.options = options
        self.history: History | None = None
        self.turn = asyncio.Lock()
        self.step = asyncio.Lock()
        self.users: weakref.WeakSet[SessionFolder] = weakref.WeakSet()


class SessionFolder:
    """Lives on the core loop. Until a mark is made, nothing is scanned."""

    def __init__(
        self, session: Session, options: FileTracking | None, parent: SessionFolder | None, *, is_hidden: bool
    ) -> None:
        self._session, self._is_hidden = session, is_hidden
        self._shared: _Shared = parent._shared if parent else _Shared(options)
        self._shared.users.add(self)
        self._is_guest = parent is not None and self.is_tracked
        self._own: Mark | None = None
        """A fork's files, while they are not in place."""
        self._open: set[str] = set()
        """The files that the kernel had open for writing when it was last asked."""
        self._in_turn = self._is_scanned = self._cells_ran = False
        self.shared_files: dict[str, str] = {}
        """What this fork changed in its last turn that could not be taken out again, with the reasons."""

    @property
    def is_tracked(self) -> bool:
        return self._shared.options is not None

    def takes_turns_with(self, other: SessionFolder) -> bool:
        return self.is_tracked and self._shared is other._shared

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
                self._in_turn, self._is_scanned = True, False
                stack.callback(setattr, self, "_in_turn", False)
                if self._is_guest and shared.history is not None:
                    await self._catch_up()
                    stack.push_async_callback(self._move_out, shared.history.mark())
                    if self._own is not None:
                        await self.restore(self._own)
                    self._cells_ran = True  # Whatever a fork does, even through `files`, is its own.
                else:
                    stack.push_async_callback(self._end_turn)
            yield

    async def before_cells(self) -> None:
        """In a turn, before code runs that may change files."""
        if self._in_turn and self._shared.history is not None and self._shared.history.marks:
            if not self._is_scanned:
                await self._catch_up()
            self._cells_ran = True

    async def mark(self) -> Mark:
        """In a turn: the folder's present state. Raises `CheckpointError` if it is too large, or unreadable."""
        history = await self._catch_up()
        if history.refusal is not None:
            raise CheckpointError(history.refusal)
        return history.mark()

    async def restore(self, mark: Mark, *, let_go: bool = False) -> dict[str, str]:
        """In a turn: undo what cells did since the mark. Returns the reason for each path that was left.

        With `let_go`, a file that is open only because an old traceback or output refers to it is closed first.
        """
        history = await self._catch_up()
        await self.note_open_files(mark, let_go=let_go)
        # A file that cells made since the mark goes even if it is open, unless a fork is just making way.
        in_use = {path for path in self._open if mark.earlier.get(path) or self._is_guest}
        in_use.update(*(user._open for user in self._shared.users if user is not self))
        locked = history.unreadable & mark.earlier.keys()
        left = await self._whole(history.restore(self._session, mark, in_use))
        if (
            locked - left.keys()
        ):  # Only now can it be seen what cells did in those folders before they locked them.
            self._cells_ran = True
            return await self.restore(mark, let_go=let_go)
        return left

    async def changes(self, mark: Mark) -> tuple[list[Change], list[str]]:
        """In a turn: what cells did since the mark, and why that may not be all."""
        history = await self._catch_up()
        unknown = [history.refusal] if history.refusal else []
        if lost := sorted(path for path, reason in mark.left.items() if reason == UNTRACKED):
            unknown.append(
                f"These are not tracked, and were removed, moved or hidden for good: {', '.join(lost[:10])}."
            )
        return await describe_changes(self._session, history, mark), unknown

    async def note_open_files(self, mark: Mark | None = None, *, let_go: bool = False) -> None:
        """Ask the kernel which files it is writing, of those changed since the mark or else of all."""
        history = self._shared.history
        if history is not None and (
            paths := [*(history.entries if mark is None else mark.earlier), *self._open]
        ):
            arguments = {"root": history.disk.root, "paths": paths, "let_go": let_go}
            with contextlib.suppress(KernelError):
                self._open = set(
                    await self._session.call("jupyter.kernel.folder.scanning:open_for_writing", arguments)
                )

    def close(self) -> str | None:
        """Returns an expression that deletes a remote store, for the last user's kernel to evaluate."""
        self._own = None
        self._shared.users.discard(self)
        if self._shared.users or (history := self._shared.history) is None:
            return None
        self._shared.history = None
        return history.disk.close()

    async def _catch_up(self) -> History:
        shared = self._shared
        if shared.history is None:
            disk = await Disk.open(self._session, is_hidden=self._is_hidden)
            shared.history = shared.history or History(shared.options or FileTracking(), disk)
        if self._cells_ran or not self._is_scanned:
            by_cells, self._cells_ran, self._is_scanned = self._cells_ran, False, True
            await self._whole(shared.history.scan(self._session, by_cells=by_cells))
        return shared.history

    async def _end_turn(self) -> None:
        with anyio.CancelScope(shield=True):
            if self._cells_ran and self._shared.history is not None:
                await self._catch_up()
                if self.is_tracked and len(self._shared.users) > 1:
                    await self.note_open_files()

    async def _move_out(self, home: Mark) -> None:
        with anyio.CancelScope(shield=True):
            if self._shared.history is not None:
                self._own = (await self._catch_up()).mark()
                left = await self.restore(home)
                self.shared_files = {path: reason for path, reason in left.items() if path not in home.left}

    async def _whole(self, step: Coroutine[Any, Any, T]) -> T:
        """A step of the history runs to its end, or the history would no longer match the disk."""
        with anyio.CancelScope(shield=True):
            async with self._shared.step:
                outcome = await step
        return outcome
