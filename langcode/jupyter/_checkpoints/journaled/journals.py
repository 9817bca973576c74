"""The host's way to a journal: through the supervisor that watches the cells, or through a scan."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import os
import time
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import anyio

from langcode._kernel.files import places
from langcode._support.kernel_calls import Call, kernel_side
from langcode._support.loops import call_user
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._backends.interface import Backend, Kernel, Watching
from langcode.jupyter._checkpoints.journaled.options import FileTracking
from langcode.jupyter._workspace.transfer import KernelAccess

_ALIGNING = ("mark", "restore", "close")
"""These tell the tracker which marks there are, so that a lost request cannot leave one provisional for good."""


class JournalKernels(KernelAccess, Protocol):
    """The kernels of the session that has the turn."""

    current: Kernel | None
    is_closed: bool


def _live_kernel(session: JournalKernels) -> Kernel | None:
    """Files can go back without one, so none is started for that."""
    kernel = session.current
    return None if session.is_closed or kernel is None or kernel.loss is not None else kernel


@dataclasses.dataclass(frozen=True)
class MarkHandle:
    """A moment in a journal. It lasts until it is dropped."""

    journal: JournalClient
    number: int


class JournalClient(ABC):
    """One for a session, and for the forks that take turns with it. It lives on the core loop.

    Attributes:
        marks: By number, those that have not been dropped, and whether each is provisional.
        failures: For a mark, a sentence that says why the journal has missed what a cell wrote since.
    """

    def __init__(self, place: str, header: dict[str, Any]) -> None:
        """`place` is the folder that holds the working folder's journals, with a separator at its end."""
        self.folder, self._header = f"{place}{time.time_ns():x}-{uuid.uuid4().hex[:8]}", header
        self.marks: dict[int, bool] = {}
        self.failures: dict[int, str] = {}
        self._numbers = itertools.count()

    async def ask(self, session: JournalKernels, op: str, **arguments: Any) -> Any:
        """Call a method of its tracker, which is never cancelled. Raises `CheckpointError`."""
        if op in _ALIGNING:
            arguments["marks"] = list(self.marks.items())
        try:
            with anyio.CancelScope(shield=True):
                answer = await self._send(session, op, arguments)
        except (KernelError, OSError) as error:
            answer = {"error": str(error)}
        if "error" in answer:
            raise CheckpointError(f"Files cannot be covered: {str(answer['error']).rstrip('.')}.")
        return answer["value"]

    @abstractmethod
    async def _send(self, session: JournalKernels, op: str, arguments: dict[str, Any]) -> dict[str, Any]: ...

    async def mark(self, session: JournalKernels, *, provisional: bool, strict: bool) -> MarkHandle:
        number = next(self._numbers)
        self.marks[number] = provisional
        try:
            await self.ask(session, "mark", number=number, provisional=provisional, strict=strict)
        except BaseException:
            await self.drop(session, MarkHandle(self, number))
            raise
        return MarkHandle(self, number)

    async def drop(self, session: JournalKernels, mark: MarkHandle) -> None:
        """This needs no turn of the session, unless `needs_turn`."""
        if self.marks.pop(mark.number, None) is not None:
            self.failures.pop(mark.number, None)
            for _ in range(2):  # The kernel that has the journal may die just then.
                with contextlib.suppress(CheckpointError):
                    await self.ask(session, "drop", number=mark.number)
                    break

    needs_turn = False
    """Whether it is reached through the session's kernel."""

    @abstractmethod
    async def before_cells(self, session: JournalKernels) -> None: ...

    @abstractmethod
    async def after_cells(self, session: JournalKernels, kernel: Kernel | None) -> None:
        """`kernel` is the one that ran them, if it still answers."""

    @abstractmethod
    async def before_restoring(self, session: JournalKernels) -> None: ...

    async def pause(self, session: JournalKernels, is_paused: bool) -> None:  # noqa: B027
        """While it is paused, what the kernel itself writes is not the cells' work."""

    async def close(self, session: JournalKernels, dropped: list[MarkHandle]) -> Call[object] | None:
        """Undo what is still provisional, and delete the journal. If only a kernel can, return the call for it."""
        with contextlib.suppress(CheckpointError):
            await self.ask(session, "close")
        self.marks.clear()
        return None


class WatchedJournal(JournalClient):
    """The supervisor keeps it, and is told of each write."""

    def __init__(
        self, place: str, header: dict[str, Any], watching: Watching, tell: Callable[[str], None]
    ) -> None:
        super().__init__(place, {**header, "way": "watch"})
        self._watching = watching
        self._kernels: weakref.WeakSet[Kernel] = weakref.WeakSet()
        watching.on_note[self.folder] = tell

    async def _send(self, session: JournalKernels, op: str, arguments: dict[str, Any]) -> dict[str, Any]:
        return await self._watching.ask(self.folder, self._header, op, arguments)

    async def _add_kernel(self, session: JournalKernels) -> bool:
        """Have the present kernel's writes count as the cells'. Says whether that is new."""
        kernel = _live_kernel(session)
        if kernel is None or kernel in self._kernels:
            return False
        if (process := await self._watching.watch(kernel)) is None:
            await self.ask(
                session, "remark", sentence="A kernel could not be watched, so its writes are not known."
            )
            return False
        await self.ask(session, "add_kernel", **process)
        self._kernels.add(kernel)
        return True

    async def mark(self, session: JournalKernels, *, provisional: bool, strict: bool) -> MarkHandle:
        await self._add_kernel(session)
        return await super().mark(session, provisional=provisional, strict=strict)

    async def before_cells(self, session: JournalKernels) -> None:
        if await self._add_kernel(session):
            await self.ask(session, "hold_open_files")

    async def after_cells(self, session: JournalKernels, kernel: Kernel | None) -> None:
        self._watching.send(self.folder, self._header, "catch_up")

    async def before_restoring(self, session: JournalKernels) -> None:
        await self._add_kernel(session)

    async def pause(self, session: JournalKernels, is_paused: bool) -> None:
        await self.ask(session, "pause", is_paused=is_paused)

    async def close(self, session: JournalKernels, dropped: list[MarkHandle]) -> Call[object] | None:
        del self._watching.on_note[self.folder]
        return await super().close(session, dropped)


class ScannedJournal(JournalClient):
    """The working folder is compared before and after cells: by the host, or else by the kernel."""

    def __init__(self, place: str, header: dict[str, Any], *, in_kernel: bool) -> None:
        super().__init__(place, {**header, "way": "scan", "in_kernel": in_kernel})
        self.needs_turn = in_kernel
        self._has_witness = header["mounts"] is None  # A sandbox does not show the journal.
        self._one_at_a_time = asyncio.Lock()
        self._open: weakref.WeakKeyDictionary[Kernel, list[Any]] = weakref.WeakKeyDictionary()

    async def _send(self, session: JournalKernels, op: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if self.needs_turn:
            return dict(
                await session.call(
                    Call(kernel_side.files.serving.serve, self.folder, self._header, op, arguments)
                )
            )
        from langcode._kernel.files.serving import serve

        async with self._one_at_a_time:
            return await call_user(serve, self.folder, self._header, op, arguments)

    async def before_cells(self, session: JournalKernels) -> None:
        is_scanned = await self.ask(session, "before_cells")
        if self._has_witness:
            await session.call(Call(kernel_side.files.witness.begin, self.folder, is_scanned))

    async def after_cells(self, session: JournalKernels, kernel: Kernel | None) -> None:
        said = None
        if kernel is not None:
            with contextlib.suppress(KernelError):
                said = await self._ask_kernel(session)
        await self.ask(session, "after_cells", kernel=said if self._has_witness else None)

    def has_open_files(self, kernel: Kernel) -> bool:
        return bool(self._open.get(kernel))

    async def _ask_kernel(self, session: JournalKernels) -> Any:
        kernel = await session.ready()
        said = await session.call(Call(kernel_side.files.witness.end))
        self._open[kernel] = said["open"]
        return said

    async def mark(self, session: JournalKernels, *, provisional: bool, strict: bool) -> MarkHandle:
        mark = await super().mark(session, provisional=provisional, strict=strict)
        with contextlib.suppress(KernelError, CheckpointError):
            await self.before_restoring(session)
        return mark

    async def before_restoring(self, session: JournalKernels) -> None:
        if _live_kernel(session) is not None:
            await self._ask_kernel(session)
        inodes = [inode for kernel, each in self._open.items() if kernel.loss is None for inode in each]
        await self.ask(session, "note_open_files", inodes=inodes)

    async def close(self, session: JournalKernels, dropped: list[MarkHandle]) -> Call[object] | None:
        if not self.needs_turn:
            return await super().close(session, dropped)
        gone = {mark.number for mark in dropped}
        arguments = {"marks": [each for each in self.marks.items() if each[0] not in gone]}
        self.marks.clear()
        return Call(kernel_side.files.serving.serve, self.folder, self._header, "close", arguments)


async def open_journal(
    session: JournalKernels, backend: Backend, options: FileTracking, tell: Callable[[str], None]
) -> JournalClient:
    """Choose the best way that this kernel allows. `tell` gets notes for the session's next result."""
    kernel = await session.ready()
    view = backend.file_view()
    header: dict[str, Any] = {**dataclasses.asdict(options), "ours": [], "mounts": None, "has_network": True}
    if view is not None:
        header |= {
            "root": view.root,
            "mounts": view.mounts,
            "ours": view.ours,
            "has_network": view.has_network,
        }
        place = os.path.join(places.journals_of(places.home(), view.real_root or view.root), "")
        if backend.watching is not None and await backend.watching.watch(kernel) is not None:
            return WatchedJournal(place, header, backend.watching, tell)
        if view.real_root is not None:
            return ScannedJournal(place, header, in_kernel=False)
    try:
        found = await session.call(Call(kernel_side.files.serving.locate, kernel.folder))
    except KernelError as error:
        raise CheckpointError(f"Files cannot be covered. {error}") from error
    for notice in found["notices"]:
        tell(str(notice))
    return ScannedJournal(found["place"], header | {"root": found["root"], "mounts": None}, in_kernel=True)


async def recover_killed_sessions(folder: str) -> list[str]:
    """Undo what killed sessions left in a local working folder, and return what its user is to be told."""
    root, home = os.path.realpath(folder), places.home()
    if not os.path.isdir(places.journals_of(home, root)):
        return []
    from langcode._kernel.files.abandoned import recover

    try:
        return await call_user(recover, root, home)
    except OSError as error:
        return [f"What a killed session left here cannot be undone: {error}."]
