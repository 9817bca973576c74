"""The host's clients of a journal. Each sends requests to the journal's tracker, wherever that runs."""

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
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
    runtime_checkable,
)

import anyio

from langcode._kernel.files import places
from langcode._support.arguments import check_count
from langcode._support.kernel_calls import KernelCall, kernel_side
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
    """Options for undoing files. Pass this as `track_files`. `track_files=True` means `FileTracking()`.

    Attributes:
        exclude: Patterns for paths that are not tracked, besides the defaults. A pattern such as `*.log` matches a
            name anywhere. A pattern with a `/`, such as `data/raw`, matches a path from the working folder.
            `**/NAME` leaves out the content of every subfolder that holds a file called NAME.
        default_excludes: Leave out caches, Python environments and `node_modules`.
        max_files: How many files and folders the working folder may hold, on systems where it has to be scanned.
        max_bytes: How much space the copies of earlier versions may take. Past this limit, a write that needs a copy
            is refused. A scan copies the whole working folder.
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
    """The part of `Kernels` that a journal uses. The caller must have that session's turn."""

    current: Kernel | None
    is_closed: bool


def live_kernel(kernels: JournalKernels) -> Kernel | None:
    """Return the session's kernel, or None if it has none. Files can be restored without starting a kernel."""
    kernel = kernels.current
    return None if kernels.is_closed or kernel is None or kernel.loss is not None else kernel


@dataclasses.dataclass(frozen=True)
class MarkHandle:
    """Names one mark of a journal. The mark exists until `SessionFiles.drop` is called for it."""

    journal: JournalClient[Tracker]
    number: int


class JournalClient(ABC, Generic[Tracker_co]):
    """The host's end of one journal. It must be used on the core loop.

    Attributes:
        folder: The journal's folder, on the machine where the tracker runs.
        marks: For the number of each mark that has not been dropped, whether the mark is provisional.
        failures: For the number of a mark, a sentence that says why the journal has missed a cell since that mark.
    """

    needs_turn = False
    """Whether the tracker runs in the session's kernel, so that a request must wait for the session's turn."""
    is_watched = False
    """Whether the kernels have loaded the seccomp filter that pauses their writes."""

    def __init__(self, place: str, header: dict[str, Any]) -> None:
        """`place` is the folder that holds the working folder's journals. It must end with a path separator."""
        self.folder, self._header = f"{place}{time.time_ns():x}-{uuid.uuid4().hex[:8]}", header
        self.marks: dict[int, bool] = {}
        self.failures: dict[int, str] = {}
        self._numbers = itertools.count()

    async def ask(
        self,
        kernels: JournalKernels,
        method: Callable[Concatenate[Tracker_co, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Call a method of the journal's tracker, as in `ask(kernels, Tracker.drop, number)`.

        mypy checks the method's name, arguments and result, which travel as JSON. The call cannot be cancelled.
        Raises `CheckpointError` if it fails.
        """
        name = _name_of(method)
        request: dict[str, Any] = {"args": args, "kwargs": kwargs}
        if name in _SENT_WITH_MARKS:
            request["marks"] = list(self.marks.items())
        try:
            with anyio.CancelScope(shield=True):
                answer = await self._send(kernels, name, request)
        except (KernelError, OSError) as error:
            answer = {"error": str(error)}
        if "error" in answer:
            raise CheckpointError(f"Files cannot be covered: {str(answer['error']).rstrip('.')}.")
        return cast(T, answer["value"])

    @abstractmethod
    async def _send(self, kernels: JournalKernels, method: str, request: dict[str, Any]) -> dict[str, Any]:
        """Deliver a request to `Tracker.answer`, wherever the tracker runs. The result has a `value` or an `error`."""

    async def mark(self, kernels: JournalKernels, *, provisional: bool, strict: bool) -> MarkHandle:
        """Add a mark for the files as they are now. `Tracker.mark` describes the arguments."""
        number = next(self._numbers)
        self.marks[number] = provisional
        try:
            await self.ask(kernels, Tracker.mark, number, provisional=provisional, strict=strict)
        except BaseException:
            await self.drop(kernels, MarkHandle(self, number))
            raise
        return MarkHandle(self, number)

    async def drop(self, kernels: JournalKernels, mark: MarkHandle) -> None:
        """Forget a mark. The caller needs the session's turn only if `needs_turn` is set."""
        if self.marks.pop(mark.number, None) is not None:
            self.failures.pop(mark.number, None)
            for _ in range(2):  # If the tracker's kernel dies during the request, try its successor.
                with contextlib.suppress(CheckpointError):
                    await self.ask(kernels, Tracker.drop, mark.number)
                    break

    async def restore(
        self,
        kernels: JournalKernels,
        mark: MarkHandle,
        plain: list[str] | None,
        databases: Sequence[str],
        for_other_session: bool,
    ) -> RestoreOutcome:
        """Undo what cells did since a mark. `Tracker.restore` describes the arguments."""
        return await self.ask(kernels, Tracker.restore, mark.number, plain, databases, for_other_session)

    async def changes(self, kernels: JournalKernels, mark: MarkHandle) -> tuple[list[list[str]], list[str]]:
        """List what cells did since a mark, as `Tracker.changes` does."""
        return await self.ask(kernels, Tracker.changes, mark.number)

    @abstractmethod
    async def before_cells(self, kernels: JournalKernels) -> None: ...

    @abstractmethod
    async def after_cells(self, kernels: JournalKernels, kernel: Kernel | None) -> None:
        """Let the tracker record what cells wrote. `kernel` is the kernel that ran them, or None if it was lost."""

    @abstractmethod
    async def before_restoring(self, kernels: JournalKernels) -> None: ...

    async def pause(self, kernels: JournalKernels, is_paused: bool) -> None:
        """Stop or resume counting the kernel's own writes as the cells'. A scan counts none outside cells anyway."""

    async def claim_changes(self, kernels: JournalKernels) -> None:
        """Make every change that the next `after_cells` finds count as the cells' work. Only a scan is in doubt."""

    def has_open_files(self, kernel: Kernel) -> bool:
        """For a scan, whether the kernel had a file open for writing when it was last asked."""
        return False

    async def refuse_connections(self, kernels: JournalKernels, refuses: bool) -> bool:
        """Start or stop refusing connections, if `is_watched`. Returns whether any was refused since the last call."""
        return False

    def reserved(self) -> contextlib.AbstractAsyncContextManager[object]:
        """Keep the cells of whoever else uses this journal, such as a notebook's owner, waiting for a block."""
        return contextlib.nullcontext()

    def note_failure(self, error: Exception) -> None:
        """Make every existing mark's restore incomplete, since the tracker has missed a cell."""
        self.failures.update(dict.fromkeys(self.marks, f"What a cell wrote is not known. {error}"))

    async def close(self, kernels: JournalKernels, dropped: list[MarkHandle]) -> KernelCall[object] | None:
        """Restore the oldest provisional mark, if any, and delete the journal.

        If the tracker runs in the kernel, this only returns the call that the kernel must make. `dropped` has the
        marks that were closed but that such a tracker has not been told of.
        """
        with contextlib.suppress(CheckpointError):
            await self.ask(kernels, Tracker.close)
        self.marks.clear()
        return None


class WatchedJournal(JournalClient["WatchTracker"]):
    """A journal whose tracker runs in the supervisor, and is told of each write before it happens."""

    is_watched = True

    def __init__(
        self, place: str, header: dict[str, Any], watching: Watching, tell: Callable[[str], None]
    ) -> None:
        super().__init__(place, {**header, "way": "watch"})
        self._watching = watching
        self._kernels: weakref.WeakSet[Kernel] = weakref.WeakSet()
        watching.on_note[self.folder] = tell

    async def _send(self, kernels: JournalKernels, method: str, request: dict[str, Any]) -> dict[str, Any]:
        return await self._watching.ask(self.folder, self._header, method, request)

    async def _add_kernel(self, kernels: JournalKernels) -> bool:
        """Have the tracker watch the session's present kernel. Returns True if it was not watching that kernel yet."""
        kernel = live_kernel(kernels)
        if kernel is None or kernel in self._kernels:
            return False
        if (process := await self._watching.watch(kernel)) is None:
            await self.ask(
                kernels, Tracker.add_remaining, "A kernel could not be watched, so its writes are not known."
            )
            return False
        await self.ask(kernels, WatchTracker.add_kernel, process["tag"], process["pid"], process["is_new"])
        self._kernels.add(kernel)
        return True

    async def mark(self, kernels: JournalKernels, *, provisional: bool, strict: bool) -> MarkHandle:
        await self._add_kernel(kernels)
        return await super().mark(kernels, provisional=provisional, strict=strict)

    async def before_cells(self, kernels: JournalKernels) -> None:
        if await self._add_kernel(kernels):
            await self.ask(kernels, WatchTracker.keep_open_files)

    async def after_cells(self, kernels: JournalKernels, kernel: Kernel | None) -> None:
        self._watching.send(self.folder, self._header, _name_of(Tracker.catch_up))

    async def before_restoring(self, kernels: JournalKernels) -> None:
        await self._add_kernel(kernels)

    async def pause(self, kernels: JournalKernels, is_paused: bool) -> None:
        await self.ask(kernels, WatchTracker.pause, is_paused)

    async def refuse_connections(self, kernels: JournalKernels, refuses: bool) -> bool:
        return bool(await self.ask(kernels, WatchTracker.refuse_connections, refuses))

    async def close(self, kernels: JournalKernels, dropped: list[MarkHandle]) -> KernelCall[object] | None:
        del self._watching.on_note[self.folder]
        return await super().close(kernels, dropped)


class ScannedJournal(JournalClient["ScanTracker"]):
    """A journal whose tracker compares the working folder before and after cells, in the host or in the kernel."""

    def __init__(self, place: str, header: dict[str, Any], *, in_kernel: bool) -> None:
        super().__init__(place, {**header, "way": "scan", "in_kernel": in_kernel})
        self.needs_turn = in_kernel
        # The kernel writes its evidence in the journal's folder, which a sandbox hides.
        self._collects_evidence = header["mounts"] is None
        self._one_at_a_time = asyncio.Lock()
        self._open: weakref.WeakKeyDictionary[Kernel, list[Any]] = weakref.WeakKeyDictionary()

    async def _send(self, kernels: JournalKernels, method: str, request: dict[str, Any]) -> dict[str, Any]:
        if self.needs_turn:
            return dict(await kernels.call(self._call_in_kernel(method, request)))
        from langcode._kernel.files.scan_requests import answer

        async with self._one_at_a_time:
            return await call_user(answer, self.folder, self._header, method, request)

    def _call_in_kernel(self, method: str, request: dict[str, Any]) -> KernelCall[dict[str, Any]]:
        return KernelCall(kernel_side.files.scan_requests.answer, self.folder, self._header, method, request)

    async def claim_changes(self, kernels: JournalKernels) -> None:
        await self.ask(kernels, ScanTracker.claim_changes)

    async def before_cells(self, kernels: JournalKernels) -> None:
        is_shared = not (await kernels.ready()).is_ours
        is_scanned = await self.ask(kernels, ScanTracker.before_cells, is_shared)
        if self._collects_evidence:
            await kernels.call(KernelCall(kernel_side.files.scan_evidence.begin, self.folder, is_scanned))

    async def after_cells(self, kernels: JournalKernels, kernel: Kernel | None) -> None:
        evidence = None
        if kernel is not None:
            with contextlib.suppress(KernelError):
                evidence = await self._ask_kernel(kernels)
        await self.ask(kernels, ScanTracker.after_cells, evidence if self._collects_evidence else None)

    def has_open_files(self, kernel: Kernel) -> bool:
        return bool(self._open.get(kernel))

    async def _ask_kernel(self, kernels: JournalKernels) -> Any:
        """Have the kernel stop collecting evidence, and return its summary. Remember which files it has open."""
        kernel = await kernels.ready()
        evidence = await kernels.call(KernelCall(kernel_side.files.scan_evidence.end))
        self._open[kernel] = evidence["open"]
        return evidence

    async def mark(self, kernels: JournalKernels, *, provisional: bool, strict: bool) -> MarkHandle:
        mark = await super().mark(kernels, provisional=provisional, strict=strict)
        with contextlib.suppress(KernelError, CheckpointError):
            await self.before_restoring(kernels)
        return mark

    async def before_restoring(self, kernels: JournalKernels) -> None:
        if live_kernel(kernels) is not None:
            await self._ask_kernel(kernels)
        inodes = [inode for kernel, each in self._open.items() if kernel.loss is None for inode in each]
        await self.ask(kernels, ScanTracker.note_open_files, inodes)

    async def close(self, kernels: JournalKernels, dropped: list[MarkHandle]) -> KernelCall[object] | None:
        if not self.needs_turn:
            return await super().close(kernels, dropped)
        gone = {mark.number for mark in dropped}
        request = {"marks": [each for each in self.marks.items() if each[0] not in gone]}
        self.marks.clear()
        return self._call_in_kernel(_name_of(Tracker.close), request)


@runtime_checkable
class JournalKeeper(Protocol):
    """A kernel that has journals kept on its own machine, as one that a langcode kernel lends."""

    def open_journal(self, options: FileTracking, tell: Callable[[str], None]) -> JournalClient[Tracker]: ...


async def open_journal(
    kernels: JournalKernels,
    backend: Backend,
    options: FileTracking,
    tell: Callable[[str], None],
    *,
    is_for_notebook: bool,
) -> JournalClient[Tracker]:
    """Return a client for a new journal: watched if the kernel allows that, and otherwise scanned.

    `tell` is given notes for the session's next result, such as that a write was refused.
    """
    kernel = await kernels.ready()
    if isinstance(kernel, JournalKeeper):
        return kernel.open_journal(options, tell)
    view = backend.file_view()
    header: dict[str, Any] = {**dataclasses.asdict(options), "ours": [], "mounts": None, "has_network": True}
    if is_for_notebook:
        header["notebook"] = True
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
        found = await kernels.call(KernelCall(kernel_side.files.scan_requests.locate, kernel.folder))
    except KernelError as error:
        raise CheckpointError(f"Files cannot be covered. {error}") from error
    for notice in found["notices"]:
        tell(str(notice))
    return ScannedJournal(found["place"], header | {"root": found["root"], "mounts": None}, in_kernel=True)


async def recover_killed_sessions(folder: str) -> list[str]:
    """Undo the unfinished work of killed sessions in a local working folder. Returns notices for the user."""
    root, home = os.path.realpath(folder), places.home()
    if not os.path.isdir(places.journals_of(home, root)):
        return []
    from langcode._kernel.files.abandoned import recover

    try:
        return await call_user(recover, root, home)
    except OSError as error:
        return [
            f"An earlier session in {root} was killed, and its unfinished writes cannot be undone: {error}."
        ]
