"""What is in the working folder, who changed it, and how to get back to each checkpoint.

The folder is scanned before and after each cell. What differs after a cell is the cell's doing, and can be
undone. What differs before one is someone's work, and a restore never touches it.
"""

from __future__ import annotations

import stat
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from langcode.errors import CheckpointError
from langcode.jupyter.checkpoints.folder._disk import Disk
from langcode.jupyter.checkpoints.folder._options import DEFAULT_EXCLUDES, FileTracking
from langcode.jupyter.workspace._requests import Session

_OUTSIDE = "it was changed outside this session's cells"
_MOVED_IN = "it was moved here from where files are not tracked, and may be the only copy"
UNTRACKED = "it is not tracked, and a cell removed, moved or hid it"
_CACHES = ("__pycache__", "_cache", ".ipynb_checkpoints")
_OPEN = "the kernel has it open for writing"


@dataclass(frozen=True)
class Entry:
    """One state of a file, folder or link."""

    mode: int
    content: str | None = None
    """A digest or a link's target. None for a folder, and for a file that could not be stored."""
    size: int = field(default=0, compare=False)
    modified: int = field(default=0, compare=False)
    refusal: str | None = field(default=None, compare=False)
    """Why the file could not be stored."""


class Mark:
    """A moment in the folder's history, as its difference from the present. It lasts while it is referred to."""

    def __init__(self, excluded: set[str]) -> None:
        self.excluded = excluded
        """The paths that were there and are not tracked. They cannot be put back, but their loss can be told."""
        self.earlier: dict[str, Entry | None] = {}
        """For each path that cells have changed since, what was there."""
        self.left: dict[str, str] = {}
        """For each path that has changed and will not go back, the reason."""


class History:
    """One for a session and its forks. Its methods are called one at a time, and are never cancelled."""

    def __init__(self, options: FileTracking, disk: Disk) -> None:
        self.disk = disk
        self.entries: dict[str, Entry] = {}
        self.marks: weakref.WeakSet[Mark] = weakref.WeakSet()
        self.refusal: str | None = None
        """Why the last scan gives no basis for a new mark."""
        self.unreadable: set[str] = set()
        """The folders that the last scan was not allowed to look into."""
        self._options = options
        defaults = DEFAULT_EXCLUDES if options.default_excludes else ()
        self._exclude = [*defaults, *options.exclude, *disk.store_within]
        self._stamps: dict[str, Sequence[int]] = {}
        self._stored: set[str] = set()
        self._excluded: set[str] = set()
        self._scanned_at = 0.0
        self._is_behind = self._is_oversized = False

    def mark(self) -> Mark:
        """The present, as of the last scan."""
        self.marks.add(mark := Mark(self._excluded))
        return mark

    async def scan(self, session: Session, *, by_cells: bool) -> None:
        """Take in what has changed since the last scan. A failure is kept in `refusal`."""
        try:
            await self._scan(session, by_cells=by_cells and not self._is_behind)
            self._is_behind = False
        except CheckpointError as error:
            # Nobody will know whose the next changes are, so they will count as someone's work.
            self.refusal, self._is_behind = str(error), True

    async def _scan(self, session: Session, *, by_cells: bool) -> None:
        disk, options = self.disk, self._options
        found = await disk.call(
            session, "scanning:scan", root=disk.root, exclude=self._exclude, max_files=options.max_files
        )
        if "refusal" in found:
            raise CheckpointError(self._explain(found["refusal"]))
        stamps, skipped = found["stamps"], tuple(found["skipped"])
        excluded = {path for path in found["excluded"] if not path.endswith(_CACHES)}
        if by_cells:
            # A folder of tracked files that has become a virtual environment, say.
            new = [prefix for prefix in skipped if prefix[:-1] in excluded - self._excluded]
            hidden = {prefix[:-1] for prefix in new if any(path.startswith(prefix) for path in self._stamps)}
            for mark in self.marks:
                mark.left |= dict.fromkeys((self._excluded - excluded) & mark.excluded | hidden, UNTRACKED)
        self._excluded = excluded
        self.unreadable = {prefix[:-1] for prefix in skipped} - {*found["excluded"]}
        if skipped:  # What cannot be seen has not thereby been deleted.
            stamps = {
                path: stamp for path, stamp in self._stamps.items() if path.startswith(skipped)
            } | stamps
        if stamps != self._stamps or self._is_oversized:
            self._is_oversized = sum(stamp[1] for stamp in stamps.values()) > options.max_bytes
            await self._take_in(session, stamps, by_cells=by_cells)
        self._scanned_at, self.refusal = found["time"], None
        if self._is_oversized:
            self.refusal = self._explain(f"its files hold more than {options.max_bytes:,} bytes")

    def _explain(self, reason: str) -> str:
        return (
            f"The working folder {self.disk.root} cannot be tracked: {reason}. "
            "track_files=FileTracking(...) can exclude some files, or raise the limits."
        )

    async def _take_in(self, session: Session, stamps: dict[str, Sequence[int]], *, by_cells: bool) -> None:
        changed = [path for path, stamp in stamps.items() if self._stamps.get(path) != stamp]
        # Those that could not be stored last time get another try.
        retried = {path for path, entry in self.entries.items() if entry.refusal and path in stamps} - {
            *changed
        }
        readable = [path for path in (*changed, *retried) if _has_content(stamps[path][0])]
        kept: dict[str, Any] = {}
        if readable and not self._is_oversized:
            disk = self.disk
            kept = await disk.call(session, "contents:keep", root=disk.root, store=disk.store, paths=readable)
        inodes = {stamp[3] for stamp in self._stamps.values()}
        for path in self._stamps.keys() - stamps.keys():
            self._record(path, None, None if by_cells else _OUTSIDE)
        for path in changed:
            stamp, answer = stamps[path], kept.get(path, {})
            is_moved_in = (
                stamp[3] not in inodes and (answer.get("born") or self._scanned_at) < self._scanned_at
            )
            self._record(
                path, _entry(stamp, answer), (_MOVED_IN if is_moved_in else None) if by_cells else _OUTSIDE
            )
        for path in retried:
            self.entries[path] = _entry(stamps[path], kept.get(path, {}))
        self._stamps = stamps
        self._stored.update(each["content"] for each in kept.values() if "born" in each)
        await self._forget_unneeded(session)

    def _record(self, path: str, new: Entry | None, reason_to_leave: str | None) -> None:
        old = self.entries.pop(path, None)
        if new is not None:
            self.entries[path] = new
        if _is_same(old, new):
            return
        for mark in self.marks:
            if reason_to_leave is not None:
                mark.earlier.pop(path, None)
                mark.left[path] = reason_to_leave
            elif _is_same(mark.earlier.setdefault(path, old), new):
                del mark.earlier[path]

    async def _forget_unneeded(self, session: Session) -> None:
        needed = {entry.content for entry in self.entries.values()}
        needed.update(entry.content for mark in self.marks for entry in mark.earlier.values() if entry)
        if unneeded := self._stored - needed:
            self._stored -= unneeded
            await self.disk.call(session, "contents:forget", store=self.disk.store, digests=list(unneeded))

    async def restore(self, session: Session, mark: Mark, open_paths: Collection[str]) -> dict[str, str]:
        """Undo what cells did since the mark. Returns the reason for each path that is not as it was."""
        if self._is_behind:
            return {".": str(self.refusal)}
        left, steps = {}, {}
        # A database's journal is named after it, and must stay in step with it.
        with_journals = tuple(f"{path}{mark}" for path in open_paths for mark in ("-", ".wal"))
        for path, entry in mark.earlier.items():
            if path in open_paths or path.startswith(with_journals):
                left[path] = _OPEN
            elif entry is not None and entry.refusal:
                left[path] = f"its earlier content was not kept: {entry.refusal}"
            else:
                wanted = vars(entry) if entry else {"mode": None}
                steps[path] = {"stamp": self._stamps.get(path), **wanted}
        if steps:
            disk, entries = self.disk, dict(mark.earlier)
            try:
                done = await disk.call(
                    session, "restoring:restore", root=disk.root, store=disk.store, steps=steps
                )
            except CheckpointError as error:
                done = {"stamps": {}, "left": dict.fromkeys(steps, str(error))}
            left |= done["left"]
            for path, stamp in done["stamps"].items():
                self._record(path, entries[path], None)
                self._stamps[path] = stamp
                if stamp is None:
                    del self._stamps[path]
        return dict(sorted((mark.left | left).items()))


def _has_content(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)


def _entry(stamp: Sequence[int], answer: dict[str, Any]) -> Entry:
    mode, size, modified, *_ = stamp
    if stat.S_ISDIR(mode) or "content" in answer:
        return Entry(mode, answer.get("content"), size, modified)
    refusal = "the folder was over its limit" if _has_content(mode) else "it is not an ordinary file"
    return Entry(mode, None, size, modified, answer.get("refusal", refusal))


def _is_same(old: Entry | None, new: Entry | None) -> bool:
    """Two files whose content is unknown are taken to differ."""
    return old == new and not (new and new.refusal)
