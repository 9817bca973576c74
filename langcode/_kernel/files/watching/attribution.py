"""Tells the cells' writes from everyone else's.

A paused call says what a cell is about to do. inotify says what has happened, but not who did it. So for each path,
a `PathActivity` counts the events that the cells' calls will cause. After a cell's `open` for writing, for example,
any number of "modified" events are expected, and then one "closed".

- An event that was not expected is someone else's write. A restore leaves that path as it is.
- If the counts do not add up, as when two programs had the file open, the path is doubtful. A restore puts it back,
  but keeps a copy of the version that it replaces.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Collection

from ..journal import Journal
from ..planning import OUTSIDE
from ..tree import full_stamp, reason_for, stamp_of
from ..versions import Entry
from . import holders, inotify

MAX_PATHS = 1_000_000
"""How many paths the cells may change after one mark."""
_LARGE_BYTES, _LARGE_FILES = 1 << 20, 4
"""Up to `_LARGE_FILES` copies of at least `_LARGE_BYTES` are reused if their file was opened but not written."""


class WriteRefused(Exception):
    """A paused call must fail, because it would destroy something that cannot be stored. The message says what."""


class PathActivity:
    """What the cells are doing with one path, and so which inotify events are expected for it.

    Attributes:
        entry: What was at the path before the cells began.
        opens: How many of the cells' opens have not been closed yet.
        moves: How many events are still expected for creating, removing or renaming the path.
        touches: How many "modified" events are still expected from calls that need no open, such as `truncate`.
        inode: The inode of the file that the cells renamed to this path, or 0. Linux may merge the event of their
            rename with that of someone else's, so the inode is checked as well.
        is_uncounted: Whether the file is open in a way whose closes cannot be counted, such as a memory map.
        has_outside_transaction: Whether this is a database in which another program has begun a transaction.
        is_modified: Whether the cells have changed the path, and not only opened it.
    """

    __slots__ = (
        "entry",
        "has_outside_transaction",
        "inode",
        "is_modified",
        "is_uncounted",
        "moves",
        "opens",
        "touches",
    )

    def __init__(self) -> None:
        self.entry: Entry | None = None
        self.opens = self.moves = self.touches = self.inode = 0
        self.is_uncounted = self.has_outside_transaction = self.is_modified = False

    @property
    def is_finished(self) -> bool:
        return not (self.opens or self.moves or self.is_uncounted)


class WriteAttribution:
    """Decides who changed the paths of one journal.

    A path has a `PathActivity` from the cells' first call on it until `close_finished` finds that they are done.

    Attributes:
        just_opened: The files that the cells have opened since the last `after_burst`.
    """

    def __init__(self, journal: Journal, written: Callable[[], dict[str, holders.FileHolders]]) -> None:
        """`written` returns the files that the cells have open for writing."""
        self.journal, self.tree, self._files_open_for_writing = journal, journal.tree, written
        self.events = inotify.FolderEvents(self.tree)
        self.just_opened: list[str] = []
        self._activities: dict[str, PathActivity] = {}
        self._unstamped: set[str] = set()
        self._shared_after: dict[str, int] = {}
        """For each file that someone else used while the cells had it open, the newest mark at that time."""
        self._reopened_after: dict[str, int] = {}
        """For each file that was open at a mark, the newest mark when the cells last opened it again, or -1."""

    @property
    def paths(self) -> Collection[str]:
        """The paths that the cells may still be changing."""
        return self._activities.keys()

    def was_shared(self, path: str, number: int) -> bool:
        """Whether someone else may have opened this file since mark `number`, while the cells had it open."""
        return path not in self._activities or self._shared_after.get(path, -1) >= number

    def was_reopened(self, path: str, number: int) -> bool:
        """Whether the cells have opened this file since mark `number`, besides having it open at the mark."""
        return self._reopened_after.get(path, number) >= number

    def clear(self) -> None:
        """Forget everything. Call this when the last mark has been dropped."""
        self.events.stop()
        self._activities, self._unstamped, self._shared_after, self._reopened_after = {}, set(), {}, {}

    # When the cells are about to change a path

    def begin(self, path: str, status: os.stat_result | None, *, by_copy: bool) -> PathActivity:
        """Record in the journal what is at a path now, and return the path's activity. Raises `WriteRefused`."""
        self._check_inode(path, status)
        journal, activity = self.journal, self._activities.get(path)
        if activity is None and journal.stamps.get(path, stamp := stamp_of(status)) != stamp:
            journal.apply("leave", path, OUTSIDE)
        try:
            if by_copy and status is not None:
                journal.store.before_writing(status)
            is_lacking = journal.needs_version(path)
            entry = journal.keep_version(path, status, by_copy=by_copy) if is_lacking else None
            if entry is not None and entry.refusal:
                raise OSError(errno.ENOSPC, entry.refusal)
            if is_lacking and len(next(iter(journal.marks.values())).earlier) >= MAX_PATHS:
                raise OSError(
                    errno.ENOSPC, f"the cells have changed {MAX_PATHS:,} paths under one checkpoint"
                )
            if is_lacking or path in journal.stamps:
                journal.record("change", path, entry)
        except OSError as error:
            failure = f"{self.tree.name(path)} could not be kept for an undo: {reason_for(error)}"
            if not journal.is_for_notebook or journal.provisional:
                raise WriteRefused(failure) from None
            journal.add_remaining(f"{failure}.")
            is_lacking = False
        if activity is None:
            activity = self._activities[path] = PathActivity()
            self.events.watch(path.rpartition("/")[0] or "/")
        if is_lacking:
            activity.entry, activity.is_modified = entry, False
        self._unstamped.add(path)
        return activity

    def _check_inode(self, path: str, status: os.stat_result | None) -> None:
        """Leave the path if the file that the cells renamed to it has since been replaced by someone else."""
        activity = self._activities.get(path)
        if (
            activity is not None
            and activity.inode
            and not activity.moves
            and activity.inode != (status and status.st_ino)
        ):
            self._leave(path)

    def count_open(self, path: str) -> None:
        """Expect the events of an open for writing. Call `begin` for the path first."""
        self._activities[path].opens += 1
        self.just_opened.append(path)
        if path in self._reopened_after:
            self._reopened_after[path] = max(self.journal.marks)
        # SQLite creates a `-journal` for each transaction. The cells do so now, so the next writes are theirs.
        database = path.removesuffix("-journal")
        if database != path and database in self._activities and database in self._shared_after:
            self.begin(database, self.tree.status(database), by_copy=True).has_outside_transaction = False

    def keep_open_file(self, path: str, holding: holders.FileHolders, strict: bool) -> None:
        """Store a file that the cells already have open for writing. If `strict`, a failure raises `OSError`."""
        status = self.tree.status(path) if self.tree.is_writable(path) else None
        if status is None or not stat.S_ISREG(status.st_mode):
            return
        journal = self.journal
        journal.store.before_writing(status)
        # A write to a mapping need not change the file's times.
        if holding.is_mapped and path in journal.present:
            journal.apply("present", path, None, None)
        entry = journal.keep_version(path, status, by_copy=True)
        if entry is not None and entry.refusal and strict:
            raise OSError(errno.ENOSPC, f"{self.tree.name(path)} is open for writing, and {entry.refusal}")
        if entry is not None and holding.is_mapped:
            entry = entry._replace(changed=0)
        elif entry is not None:
            self._keep_for_next_time(path, status, entry)
        activity = self._activities.setdefault(path, PathActivity())
        if (
            not activity.is_uncounted
            and activity.opens < len(holding.descriptors)
            and journal.has_version(path)
        ):
            # The cells have more descriptors than were counted, so someone else's close was counted as theirs.
            self._note_sharing(path, before=max(journal.marks))
        journal.record("change", path, entry)
        self._reopened_after.setdefault(path, -1)
        self.just_opened.append(path)
        # Closes cannot be counted for a log, which every fork reopens, or a mapping, which outlives its descriptor.
        activity.is_uncounted = holding.is_mapped or holding.is_appended_to
        activity.opens = 0 if activity.is_uncounted else max(activity.opens, len(holding.descriptors))
        if entry is not None:
            activity.entry, activity.is_modified = entry, False
        self.events.watch(os.path.dirname(path))
        self._unstamped.add(path)

    # When inotify reports an event

    def read_events(self) -> None:
        """Match each new inotify event against the events that are expected for its path."""
        for path, what in self.events.read():
            activity = self._activities.get(path)
            if activity is None:
                self._on_unexpected_event(path, what)
            elif what & inotify.CLOSED:
                self._on_close(path, activity)
            elif not what & inotify.MODIFIED:
                if activity.moves:
                    activity.moves -= 1
                elif not what & inotify.IS_FOLDER:
                    self._on_unexpected_event(path, what)
            elif activity.has_outside_transaction:
                self._leave(path)
            elif activity.opens or activity.is_uncounted or activity.touches:
                if not (activity.opens or activity.is_uncounted):
                    activity.touches -= 1
                self._on_own_write(path, activity)
            else:
                self._leave(path)

    def _on_own_write(self, path: str, activity: PathActivity) -> None:
        activity.is_modified = True
        if path in self._shared_after and self.journal.needs_version(path):
            self.journal.add_remaining(
                f"{self.tree.name(path)} was written while someone else was using it, and is not undone."
            )

    def _on_close(self, path: str, activity: PathActivity) -> None:
        if activity.opens:
            activity.opens -= 1
            is_last = not activity.opens and path in self._reopened_after
            # If the cells still have the file open, this event was someone else's close.
            if is_last and (holding := self._files_open_for_writing().get(path)) is not None:
                activity.opens = len(holding.descriptors)
                self._note_sharing(path)
        else:
            self._note_sharing(path)

    def _note_sharing(self, path: str, *, before: int | None = None) -> None:
        """Make a path doubtful, because someone else has had it open for writing.

        `before` is a mark that was taken after that, and that `was_shared` should not count.
        """
        self._shared_after[path] = max((each for each in self.journal.marks if each != before), default=-1)
        self.journal.apply("doubt", path)

    def _on_unexpected_event(self, path: str, what: int) -> None:
        """Handle an event that no call of the cells explains. An overflow loses events, so all paths are doubtful."""
        if what == inotify.OVERFLOWED:
            for each in self.journal.changed_paths():
                self._note_sharing(each)
            for uncounted in self._activities.values():
                uncounted.is_uncounted = True
        elif what & inotify.CLOSED:
            if self.journal.has_version(path):  # Someone else's close may have been taken for the cells'.
                self._note_sharing(path)
        elif not what & inotify.IS_FOLDER:
            if path.endswith("-journal") and (activity := self._activities.get(path[:-8])) is not None:
                activity.has_outside_transaction = not what & inotify.DELETED
                self._note_sharing(path[:-8])
            self._leave(path)

    def _leave(self, path: str) -> None:
        """Record that someone else has changed a path, so that a restore leaves it as it is."""
        activity = self._activities.get(path)
        if activity is not None:
            if not activity.has_outside_transaction:
                del self._activities[path]
            if activity.entry is not None and not activity.is_modified:
                self.journal.apply("back", path, activity.entry)
                activity.entry = None
        if self.journal.has_version(path):
            self.journal.apply("leave", path, OUTSIDE)

    def skip_events_of(self, paths: Collection[str]) -> None:
        """Discard the events of paths that a restore has just written, and handle the others."""
        for path, what in self.events.read():
            if path not in paths and path not in self._activities:
                self._on_unexpected_event(path, what)

    # When the cells have finished with a path

    def after_burst(self) -> None:
        """Give the files that are still open after a burst of calls a watch of their own, to count their closes.

        Most files are closed at once, so doing this at every open would be wasted.
        """
        self.read_events()
        while self.just_opened:
            activity = self._activities.get(path := self.just_opened.pop())
            if activity is not None and activity.opens:
                self.events.count_closes(path)

    @property
    def is_busy(self) -> bool:
        """Whether `on_quiet` has work to do."""
        return bool(self._unstamped)

    def on_quiet(self) -> None:
        """Write the stamps of finished paths to the journal, in case of a kill. This runs when no call is waiting."""
        self.read_events()
        self._unstamped &= self._activities.keys()
        self.stamp([path for path in self._unstamped if self._activities[path].is_finished])
        if self._unstamped:
            self.journal.touch()

    def stamp(self, paths: list[str]) -> dict[str, os.stat_result | None]:
        """Record the present stamps of these paths as the ones that the cells left. Returns each path's status."""
        self.tree.forget_folders()
        statuses = {}
        for path in paths:
            with contextlib.suppress(OSError):
                statuses[path] = self.tree.status(path)
                self._check_inode(path, statuses[path])
        if statuses:
            self.journal.apply("changed", {path: stamp_of(status) for path, status in statuses.items()})
        self._unstamped.difference_update(paths)
        return statuses

    def close_finished(self) -> None:
        """Stamp the paths that the cells no longer have open, and stop expecting events for them."""
        self.read_events()
        unbalanced = {path for path, activity in self._activities.items() if not activity.is_finished}
        in_use = self._files_open_for_writing() if unbalanced else {}
        self.read_events()
        finished = [path for path in self._activities if path not in unbalanced or path not in in_use]
        statuses = self.stamp(finished)
        self.read_events()  # Someone else may have written just before those stamps were taken.
        for path in finished:
            activity = self._activities.pop(path, None)
            if activity is not None and not activity.is_finished:
                self.journal.apply("doubt", path)
            elif activity is not None and path in statuses:
                self._forget_if_unchanged(path, statuses[path], activity)

    def _forget_if_unchanged(self, path: str, status: os.stat_result | None, activity: PathActivity) -> None:
        """Remove the entry of a path that ended as it began, such as a temporary file or one that was only opened."""
        entry = activity.entry
        if status is None:
            self.journal.apply("back", path, None)
        elif entry is not None and not activity.is_modified and status.st_mtime_ns == entry.modified:
            with contextlib.suppress(OSError):
                if self.journal.store.is_same(path, status, entry):
                    self._keep_for_next_time(path, status, entry)
                    self.journal.apply("back", path, entry)

    def _keep_for_next_time(self, path: str, status: os.stat_result, entry: Entry) -> None:
        """Keep the copy of a large unchanged file for later marks to reuse.

        SQLite opens a database for writing even to read it, so it would otherwise be copied for every attempt.
        """
        journal = self.journal
        is_worth_it = _LARGE_BYTES <= entry.size <= journal.store.max_bytes // (2 * _LARGE_FILES)
        if (
            is_worth_it
            and entry.content
            and entry.changed == status.st_ctime_ns
            and not journal.store.link_of(entry)
        ):
            if path not in journal.present and len(journal.present) == _LARGE_FILES:
                journal.apply("present", next(iter(journal.present)), None, None)
            journal.apply("present", path, entry, full_stamp(status))
