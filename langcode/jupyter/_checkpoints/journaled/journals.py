"""The host's way to a journal: through the supervisor that watches the cells, or through a scan."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import os
import re
import sys
import time
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, cast

import anyio

from langcode._kernel.files import places
from langcode._support.arguments import check_count
from langcode._support.kernel_calls import Call, kernel_side
from langcode._support.loops import call_user
from langcode.errors import CheckpointError, KernelError, UsageTypeError
from langcode.jupyter._backends.interface import Backend, Kernel, Watching
from langcode.jupyter._workspace.transfer import KernelAccess

if TYPE_CHECKING:
    from langcode._kernel.files.scanning import ScanTracker
    from langcode._kernel.files.tracker import RestoreOutcome, Tracker

    if sys.platform == "linux":
        from langcode._kernel.files.watching.watcher import WatchTracker
    else:
        WatchTracker: TypeAlias = Any
else:
    # The trackers may run in another process, so the host does not import them. Here `Tracker.mark` is only a name.
    Tracker = ScanTracker = WatchTracker = kernel_side

P = ParamSpec("P")
T = TypeVar("T")
Tracker_co = TypeVar("Tracker_co", bound="Tracker", covariant=True)


def _name_of(method: object) -> str:
    """Return "mark" for `Tracker.mark`."""
    return str(method).rpartition(".")[2]


_SENT_WITH_MARKS = {_name_of(Tracker.mark), _name_of(Tracker.restore), _name_of(Tracker.close)}
"""These requests carry the host's list of marks, so that a lost `drop` cannot leave a mark provisional for ever."""


@dataclasses.dataclass(frozen=True)
class FileTracking:
    """Pass this as `track_files` to choose what is tracked. `track_files=True` means `FileTracking()`.

    Attributes:
        exclude: What to leave out, besides the defaults. A pattern such as `*.log` matches a name anywhere.
            One with a `/`, such as `data/raw`, matches a path from the working folder. `**/NAME` leaves
            out the content of every subfolder that holds a file called NAME.
        default_excludes: Leave out caches, Python environments and `node_modules`.
        max_files: Where the working folder has to be scanned, how many files and folders it may hold.
        max_bytes: How much the copies of earlier versions may take. Past it, a write that needs one is refused.
            A scan copies the whole folder.
    """

    exclude: Sequence[str] = ()
    default_excludes: bool = True
    max_files: int = 100_000
    max_bytes: int = 8 << 30

    def __post_init__(self) -> None:
        patterns = [self.exclude] if isinstance(self.exclude, str) else self.exclude
        if not isinstance(patterns, Sequence) or not all(isinstance(each, str) for each in patterns):
            raise UsageTypeError(
                f"FileTracking.exclude takes patterns such as '*.log', not {self.exclude!r}."
            )
        object.__setattr__(self, "exclude", tuple(re.sub(r"^\.(?=/)|/$", "", each) for each in patterns))
        check_count("FileTracking.max_files", self.max_files)
        check_count("FileTracking.max_bytes", self.max_bytes)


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

    journal: JournalClient[Tracker]
    number: int


class JournalClient(ABC, Generic[Tracker_co]):
    """One for a session, and for the forks that take turns with it. It lives on the core loop.

    Attributes:
        marks: By number, those that have not been dropped, and whether each is provisional.
        failures: For a mark, a sentence that says why the journal has missed what a cell wrote since.
    """

    needs_turn = False
    """Whether the tracker runs in the session's kernel, so that a request must wait for the session's turn."""

    def __init__(self, place: str, header: dict[str, Any]) -> None:
        """`place` is the folder that holds the working folder's journals, with a separator at its end."""
        self.folder, self._header = f"{place}{time.time_ns():x}-{uuid.uuid4().hex[:8]}", header
        self.marks: dict[int, bool] = {}
        self.failures: dict[int, str] = {}
        self._numbers = itertools.count()

    async def ask(
        self,
        session: JournalKernels,
        method: Callable[Concatenate[Tracker_co, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Call a method of the journal's tracker, as in `ask(session, Tracker.drop, number)`.

        mypy checks the method's name, arguments and result, which travel as JSON. The call cannot be cancelled.
        Raises `CheckpointError` if it fails.
        """
        name = _name_of(method)
        request: dict[str, Any] = {"args": args, "kwargs": kwargs}
        if name in _SENT_WITH_MARKS:
            request["marks"] = list(self.marks.items())
        try:
            with anyio.CancelScope(shield=True):
                answer = await self._send(session, name, request)
        except (KernelError, OSError) as error:
            answer = {"error": str(error)}
        if "error" in answer:
            raise CheckpointError(f"Files cannot be covered: {str(answer['error']).rstrip('.')}.")
        return cast(T, answer["value"])

    @abstractmethod
    async def _send(self, session: JournalKernels, method: str, request: dict[str, Any]) -> dict[str, Any]:
        """Deliver a request to `Tracker.answer`, wherever the tracker runs. The result has a `value` or an `error`."""

    async def mark(self, session: JournalKernels, *, provisional: bool, strict: bool) -> MarkHandle:
        number = next(self._numbers)
        self.marks[number] = provisional
        try:
            await self.ask(session, Tracker.mark, number, provisional=provisional, strict=strict)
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
                    await self.ask(session, Tracker.drop, mark.number)
                    break

    async def restore(
        self,
        session: JournalKernels,
        mark: MarkHandle,
        plain: list[str] | None,
        databases: Sequence[str],
        making_way: bool,
    ) -> RestoreOutcome:
        """Undo what cells did since a mark. `Tracker.restore` describes the arguments."""
        return await self.ask(session, Tracker.restore, mark.number, plain, databases, making_way)

    async def changes(self, session: JournalKernels, mark: MarkHandle) -> tuple[list[list[str]], list[str]]:
        """List what cells did since a mark, as `Tracker.changes` does."""
        return await self.ask(session, Tracker.changes, mark.number)

    @abstractmethod
    async def before_cells(self, session: JournalKernels) -> None: ...

    @abstractmethod
    async def after_cells(self, session: JournalKernels, kernel: Kernel | None) -> None:
        """`kernel` is the one that ran them, if it still answers."""

    @abstractmethod
    async def before_restoring(self, session: JournalKernels) -> None: ...

    async def pause(self, session: JournalKernels, is_paused: bool) -> None:
        """While it is paused, what the kernel itself writes is not the cells' work."""

    async def close(self, session: JournalKernels, dropped: list[MarkHandle]) -> Call[object] | None:
        """Undo what is still provisional, and delete the journal. If only a kernel can, return the call for it."""
        with contextlib.suppress(CheckpointError):
            await self.ask(session, Tracker.close)
        self.marks.clear()
        return None


class WatchedJournal(JournalClient["WatchTracker"]):
    """The supervisor keeps it, and is told of each write."""

    def __init__(
        self, place: str, header: dict[str, Any], watching: Watching, tell: Callable[[str], None]
    ) -> None:
        super().__init__(place, {**header, "way": "watch"})
        self._watching = watching
        self._kernels: weakref.WeakSet[Kernel] = weakref.WeakSet()
        watching.on_note[self.folder] = tell

    async def _send(self, session: JournalKernels, method: str, request: dict[str, Any]) -> dict[str, Any]:
        return await self._watching.ask(self.folder, self._header, method, request)

    async def _add_kernel(self, session: JournalKernels) -> bool:
        """Have the present kernel's writes count as the cells'. Says whether that is new."""
        kernel = _live_kernel(session)
        if kernel is None or kernel in self._kernels:
            return False
        if (process := await self._watching.watch(kernel)) is None:
            await self.ask(
                session, Tracker.remark, "A kernel could not be watched, so its writes are not known."
            )
            return False
        await self.ask(session, WatchTracker.add_kernel, process["tag"], process["pid"], process["is_new"])
        self._kernels.add(kernel)
        return True

    async def mark(self, session: JournalKernels, *, provisional: bool, strict: bool) -> MarkHandle:
        await self._add_kernel(session)
        return await super().mark(session, provisional=provisional, strict=strict)

    async def before_cells(self, session: JournalKernels) -> None:
        if await self._add_kernel(session):
            await self.ask(session, WatchTracker.hold_open_files)

    async def after_cells(self, session: JournalKernels, kernel: Kernel | None) -> None:
        self._watching.send(self.folder, self._header, _name_of(Tracker.catch_up))

    async def before_restoring(self, session: JournalKernels) -> None:
        await self._add_kernel(session)

    async def pause(self, session: JournalKernels, is_paused: bool) -> None:
        await self.ask(session, WatchTracker.pause, is_paused)

    async def refuse_connections(self, session: JournalKernels, refuses: bool) -> bool:
        """Start or stop refusing the cells' connections. Returns whether any was refused since the last call."""
        return await self.ask(session, WatchTracker.refuse_connections, refuses)

    async def close(self, session: JournalKernels, dropped: list[MarkHandle]) -> Call[object] | None:
        del self._watching.on_note[self.folder]
        return await super().close(session, dropped)


class ScannedJournal(JournalClient["ScanTracker"]):
    """The working folder is compared before and after cells: by the host, or else by the kernel."""

    def __init__(self, place: str, header: dict[str, Any], *, in_kernel: bool) -> None:
        super().__init__(place, {**header, "way": "scan", "in_kernel": in_kernel})
        self.needs_turn = in_kernel
        self._has_witness = header["mounts"] is None  # A sandbox does not show the journal.
        self._one_at_a_time = asyncio.Lock()
        self._open: weakref.WeakKeyDictionary[Kernel, list[Any]] = weakref.WeakKeyDictionary()

    async def _send(self, session: JournalKernels, method: str, request: dict[str, Any]) -> dict[str, Any]:
        if self.needs_turn:
            return dict(await session.call(self._call_in_kernel(method, request)))
        from langcode._kernel.files.serving import answer

        async with self._one_at_a_time:
            return await call_user(answer, self.folder, self._header, method, request)

    def _call_in_kernel(self, method: str, request: dict[str, Any]) -> Call[dict[str, Any]]:
        return Call(kernel_side.files.serving.answer, self.folder, self._header, method, request)

    async def claim_changes(self, session: JournalKernels) -> None:
        """Make every change that the next `after_cells` finds count as the cells' work."""
        await self.ask(session, ScanTracker.claim_changes)

    async def before_cells(self, session: JournalKernels) -> None:
        is_scanned = await self.ask(session, ScanTracker.before_cells)
        if self._has_witness:
            await session.call(Call(kernel_side.files.witness.begin, self.folder, is_scanned))

    async def after_cells(self, session: JournalKernels, kernel: Kernel | None) -> None:
        said = None
        if kernel is not None:
            with contextlib.suppress(KernelError):
                said = await self._ask_kernel(session)
        await self.ask(session, ScanTracker.after_cells, said if self._has_witness else None)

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
        await self.ask(session, ScanTracker.note_open_files, inodes)

    async def close(self, session: JournalKernels, dropped: list[MarkHandle]) -> Call[object] | None:
        if not self.needs_turn:
            return await super().close(session, dropped)
        gone = {mark.number for mark in dropped}
        request = {"marks": [each for each in self.marks.items() if each[0] not in gone]}
        self.marks.clear()
        return self._call_in_kernel(_name_of(Tracker.close), request)


async def open_journal(
    session: JournalKernels, backend: Backend, options: FileTracking, tell: Callable[[str], None]
) -> JournalClient[Tracker]:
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
