"""Telling the cells' writes from everyone else's.

A paused call says what is about to happen, and inotify says what did. Each call entitles its path to certain events.
An event beyond those is someone else's write, and the path is then left. If the events do not add up, as for a file
that stays open, the path's author is in doubt, and a restore keeps what it displaces.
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
"""That cells may change under one checkpoint."""
_LARGE_BYTES, _LARGE_FILES = 1 << 20, 4
"""The copies of this many large files that were opened and not written are kept for the next time."""


class Refused(Exception):
    """A call must not go on, since what it would destroy cannot be kept."""


class Account:
    """What the cells are doing with one path.

    Attributes:
        entry: What was there when they began.
        opens: How many of their opens are not yet closed.
        moves: How many creations, removals and renames are yet to be seen.
        touches: How many changes without an open, such as by `truncate`, are yet to be seen.
        inode: That of the file which they moved here, or 0. Linux may merge the event of their rename with that of
            someone else's.
        is_held: Whether it is open in a way that cannot be counted.
        is_lent: Whether it is a database in which someone else has begun a transaction.
    """

    __slots__ = ("entry", "inode", "is_held", "is_lent", "is_modified", "moves", "opens", "touches")

    def __init__(self) -> None:
        self.entry: Entry | None = None
        self.opens = self.moves = self.touches = self.inode = 0
        self.is_held = self.is_lent = self.is_modified = False

    @property
    def is_balanced(self) -> bool:
        return not (self.opens or self.moves or self.is_held)


class Accounts:
    """Those of one journal. An account is open from a path's first call until the cells have finished with it.

    Attributes:
        just_opened: The files that `on_gap` is yet to look at.
    """

    def __init__(self, journal: Journal, written: Callable[[], dict[str, holders.FileHolders]]) -> None:
        """`written` gives the files that the cells have open for writing."""
        self.journal, self.tree, self._written = journal, journal.tree, written
        self.events = inotify.FolderEvents(self.tree)
        self.just_opened: list[str] = []
        self._accounts: dict[str, Account] = {}
        self._unstamped: set[str] = set()
        self._shared_after: dict[str, int] = {}
        """For a file that someone else has used while the cells had it open, the newest mark at that time."""
        self._reopened_after: dict[str, int] = {}
        """For a file that was open at a mark, the newest mark when the cells last opened it once more."""

    @property
    def paths(self) -> Collection[str]:
        return self._accounts.keys()

    def was_shared(self, path: str, number: int) -> bool:
        """Whether someone else may have had open, since a mark, a file that the cells have open."""
        return path not in self._accounts or self._shared_after.get(path, -1) >= number

    def was_reopened(self, path: str, number: int) -> bool:
        """Whether the cells have opened again, since a mark, a file that they had open."""
        return self._reopened_after.get(path, number) >= number

    def clear(self) -> None:
        """No mark is left."""
        self.events.stop()
        self._accounts, self._unstamped, self._shared_after, self._reopened_after = {}, set(), {}, {}

    # Opening accounts

    def open(self, path: str, status: os.stat_result | None, *, by_copy: bool) -> Account:
        """Have what is at a path in the journal, and return its account. Raises `Refused`."""
        self._check_inode(path, status)
        journal, account = self.journal, self._accounts.get(path)
        if account is None and journal.stamps.get(path, stamp := stamp_of(status)) != stamp:
            journal.note("leave", path, OUTSIDE)
        try:
            if by_copy and status is not None:
                journal.store.before_writing(status)
            is_lacking = journal.lacks(path)
            entry = journal.before(path, status, by_copy=by_copy) if is_lacking else None
            if entry is not None and entry.refusal:
                raise OSError(errno.ENOSPC, entry.refusal)
            if is_lacking and len(next(iter(journal.marks.values())).earlier) >= MAX_PATHS:
                raise OSError(
                    errno.ENOSPC, f"the cells have changed {MAX_PATHS:,} paths under one checkpoint"
                )
            if is_lacking or path in journal.stamps:
                journal.record("change", path, entry)
        except OSError as error:
            raise Refused(
                f"{self.tree.name(path)} could not be kept for an undo: {reason_for(error)}"
            ) from None
        if account is None:
            account = self._accounts[path] = Account()
            self.events.watch(path.rpartition("/")[0] or "/")
        if is_lacking:
            account.entry, account.is_modified = entry, False
        self._unstamped.add(path)
        return account

    def _check_inode(self, path: str, status: os.stat_result | None) -> None:
        account = self._accounts.get(path)
        if (
            account is not None
            and account.inode
            and not account.moves
            and account.inode != (status and status.st_ino)
        ):
            self._give_up(path)

    def count_open(self, path: str) -> None:
        """The cells are about to open for writing a path that has an account."""
        self._accounts[path].opens += 1
        self.just_opened.append(path)
        if path in self._reopened_after:
            self._reopened_after[path] = max(self.journal.marks)
        # SQLite makes a `-journal` for each transaction, which tells whose the next writes to the database are.
        database = path.removesuffix("-journal")
        if database != path and database in self._accounts and database in self._shared_after:
            self.open(database, self.tree.status(database), by_copy=True).is_lent = False

    def hold(self, path: str, holding: holders.FileHolders, strict: bool) -> None:
        """Keep a file that is open for writing already."""
        status = self.tree.status(path) if self.tree.is_writable(path) else None
        if status is None or not stat.S_ISREG(status.st_mode):
            return
        journal = self.journal
        journal.store.before_writing(status)
        # A write to a mapping need not change the file's times.
        if holding.is_mapped and path in journal.present:
            journal.note("present", path, None, None)
        entry = journal.before(path, status, by_copy=True)
        if entry is not None and entry.refusal and strict:
            raise OSError(errno.ENOSPC, f"{self.tree.name(path)} is open for writing, and {entry.refusal}")
        if entry is not None and holding.is_mapped:
            entry = entry._replace(changed=0)
        elif entry is not None:
            self._keep_for_next_time(path, status, entry)
        account = self._accounts.setdefault(path, Account())
        if not account.is_held and account.opens < len(holding.descriptors) and journal.has(path):
            self._note_sharing(path, before=max(journal.marks))  # Their close was taken for the cells'.
        journal.record("change", path, entry)
        self._reopened_after.setdefault(path, -1)
        self.just_opened.append(path)
        # A log is opened again by every fork, and a mapping outlives its descriptor.
        account.is_held = holding.is_mapped or holding.is_appended_to
        account.opens = 0 if account.is_held else max(account.opens, len(holding.descriptors))
        if entry is not None:
            account.entry, account.is_modified = entry, False
        self.events.watch(os.path.dirname(path))
        self._unstamped.add(path)

    # Events

    def read_events(self) -> None:
        for path, what in self.events.read():
            account = self._accounts.get(path)
            if account is None:
                self._on_stray_event(path, what)
            elif what & inotify.CLOSED:
                self._on_close(path, account)
            elif not what & inotify.MODIFIED:
                if account.moves:
                    account.moves -= 1
                elif not what & inotify.IS_FOLDER:
                    self._on_stray_event(path, what)
            elif account.is_lent:
                self._give_up(path)
            elif account.opens or account.is_held or account.touches:
                account.touches -= not (account.opens or account.is_held)
                self._on_own_write(path, account)
            else:
                self._give_up(path)

    def _on_own_write(self, path: str, account: Account) -> None:
        account.is_modified = True
        if path in self._shared_after and self.journal.lacks(path):
            self.journal.remark(
                f"{self.tree.name(path)} was written while someone else was using it, and is not undone."
            )

    def _on_close(self, path: str, account: Account) -> None:
        if account.opens:
            account.opens -= 1
            is_last = not account.opens and path in self._reopened_after
            # If the cells still have it open, that was someone else's close.
            if is_last and (holding := self._written().get(path)) is not None:
                account.opens = len(holding.descriptors)
                self._note_sharing(path)
        else:
            self._note_sharing(path)

    def _note_sharing(self, path: str, *, before: int | None = None) -> None:
        """Someone else has had a file open for writing, or had before some mark."""
        self._shared_after[path] = max((each for each in self.journal.marks if each != before), default=-1)
        self.journal.note("doubt", path)

    def _on_stray_event(self, path: str, what: int) -> None:
        if what == inotify.OVERFLOWED:
            for each in self.journal.changed_paths():
                self._note_sharing(each)
            for uncounted in self._accounts.values():
                uncounted.is_held = True
        elif what & inotify.CLOSED:
            if self.journal.has(path):  # Someone else's close may have been taken for the cells'.
                self._note_sharing(path)
        elif not what & inotify.IS_FOLDER:
            if path.endswith("-journal") and (account := self._accounts.get(path[:-8])) is not None:
                account.is_lent = not what & inotify.DELETED
                self._note_sharing(path[:-8])
            self._give_up(path)

    def _give_up(self, path: str) -> None:
        """Someone else has changed a path."""
        account = self._accounts.get(path)
        if account is not None:
            if not account.is_lent:
                del self._accounts[path]
            if account.entry is not None and not account.is_modified:
                self.journal.note("back", path, account.entry)
                account.entry = None
        if self.journal.has(path):
            self.journal.note("leave", path, OUTSIDE)

    def skip_events_of(self, paths: Collection[str]) -> None:
        """A restore has just written these paths."""
        for path, what in self.events.read():
            if path not in paths and path not in self._accounts:
                self._on_stray_event(path, what)

    # Closing accounts

    def on_gap(self) -> None:
        """A burst of calls has ended. Its files that are still open are worth the cost of a watch of their own."""
        self.read_events()
        while self.just_opened:
            account = self._accounts.get(path := self.just_opened.pop())
            if account is not None and account.opens:
                self.events.count_closes(path)

    @property
    def is_busy(self) -> bool:
        """Whether `on_quiet` has work to do."""
        return bool(self._unstamped)

    def on_quiet(self) -> None:
        """No call has come for a moment. Put on disk what a later start would need, were everything killed now."""
        self.read_events()
        self._unstamped &= self._accounts.keys()
        self.stamp([path for path in self._unstamped if self._accounts[path].is_balanced])
        if self._unstamped:
            self.journal.show_life()

    def stamp(self, paths: list[str]) -> dict[str, os.stat_result | None]:
        self.tree.forget_folders()
        statuses = {}
        for path in paths:
            with contextlib.suppress(OSError):
                statuses[path] = self.tree.status(path)
                self._check_inode(path, statuses[path])
        if statuses:
            self.journal.note("changed", {path: stamp_of(status) for path, status in statuses.items()})
        self._unstamped.difference_update(paths)
        return statuses

    def close_finished(self) -> None:
        """Close the accounts of the paths that the cells have finished with."""
        self.read_events()
        unbalanced = {path for path, account in self._accounts.items() if not account.is_balanced}
        in_use = self._written() if unbalanced else {}
        self.read_events()
        finished = [path for path in self._accounts if path not in unbalanced or path not in in_use]
        statuses = self.stamp(finished)
        self.read_events()  # Someone's write may be in those stamps.
        for path in finished:
            account = self._accounts.pop(path, None)
            if account is not None and not account.is_balanced:
                self.journal.note("doubt", path)
            elif account is not None and path in statuses:
                self._forget_if_unchanged(path, statuses[path], account)

    def _forget_if_unchanged(self, path: str, status: os.stat_result | None, account: Account) -> None:
        entry = account.entry
        if status is None:
            self.journal.note("back", path, None)
        elif entry is not None and not account.is_modified and status.st_mtime_ns == entry.modified:
            with contextlib.suppress(OSError):
                if self.journal.store.is_same(path, status, entry):
                    self._keep_for_next_time(path, status, entry)
                    self.journal.note("back", path, entry)

    def _keep_for_next_time(self, path: str, status: os.stat_result, entry: Entry) -> None:
        """SQLite opens a database for writing even to read it, and so would have it copied for every attempt."""
        journal = self.journal
        is_worth_it = _LARGE_BYTES <= entry.size <= journal.store.max_bytes // (2 * _LARGE_FILES)
        if (
            is_worth_it
            and entry.content
            and entry.changed == status.st_ctime_ns
            and not journal.store.link_of(entry)
        ):
            if path not in journal.present and len(journal.present) == _LARGE_FILES:
                journal.note("present", next(iter(journal.present)), None, None)
            journal.note("present", path, entry, full_stamp(status))
