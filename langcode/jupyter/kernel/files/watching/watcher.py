"""Feeding a journal from paused calls, and telling the cells' writes from everyone else's.

A call says what is about to happen, and inotify says what did. Each call entitles its path to certain events. An
event beyond those is someone else's write, and the path is then left. If the events do not add up, as for a file
that stays open, the path's author is in doubt, and a restore keeps what it displaces.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Collection
from typing import Any

from ..excluding import CACHE, ENVIRONMENT
from ..journal import full_stamp
from ..planning import OUTSIDE, Plan
from ..store import Entry, inode_of
from ..tracker import Tracker
from ..tree import is_folder, is_within, reason_for, stamp_of
from . import calls, events, holders

MAX_PATHS = 1_000_000
"""That cells may change under one checkpoint."""
_LARGE_BYTES, _LARGE_FILES = 1 << 20, 4
"""The copies of this many large files that were opened and not written are kept for the next time."""
_NEW_ONLY = os.O_CREAT | os.O_EXCL


class Refused(Exception):
    """A call must not go on, since what it would destroy cannot be kept."""


class _Account:
    """What the cells are doing with one path.

    Attributes:
        entry: What was there when they began.
        opens: How many of their opens are not yet closed.
        moves: How many creations, removals and renames are yet to be seen.
        touches: How many changes without an open, such as by `truncate`, are yet to be seen.
        is_held: Whether it is open in a way that cannot be counted.
        is_lent: Whether it is a database in which someone else has begun a transaction.
    """

    __slots__ = (
        "entry",
        "is_held",
        "is_lent",
        "is_modified",
        "moves",
        "opens",
        "touches",
    )

    def __init__(self) -> None:
        self.entry: Entry | None = None
        self.opens = self.moves = self.touches = 0
        self.is_held = self.is_lent = self.is_modified = False

    @property
    def is_balanced(self) -> bool:
        return not (self.opens or self.moves or self.is_held)


class Watcher(Tracker):
    """The tracker of a session whose kernels have the filter.

    Attributes:
        tags: Those of the kernels whose writes these are.
        just_opened: The files that `on_gap` is yet to look at.
    """

    def __init__(self, folder: str, header: dict[str, Any]) -> None:
        super().__init__(folder, header)
        self.tags: set[int] = set()
        self.events = events.Events(self.tree)
        self.just_opened: list[str] = []
        self._accounts: dict[str, _Account] = {}
        self._unstamped: set[str] = set()
        self._made_folders: set[str] = set()
        self._aliases: dict[tuple[int, int], set[str]] = {}
        self._shared_after: dict[str, int] = {}
        """For a file that someone else has used while the cells had it open, the newest mark at that time."""
        self._reopened_after: dict[str, int] = {}
        """For a file that was open at a mark, the newest mark when the cells last opened it once more."""
        self._unwatched: dict[int, bytes] = {}
        if self.was_reopened:
            self.after_kill()

    def add_kernel(self, tag: int, pid: int, is_new: bool) -> None:
        """`is_new` says that it has only now loaded the filter, so that its running children lack it."""
        self.tags = {tag, *(each for each in self.tags if holders.processes_of([each]))}
        if is_new:
            self._unwatched.update({each: b"" for each in holders.processes_of([tag]) if each != pid})
        if self.tree.mounts is not None:  # The sandbox may be a new one.
            self.tree.set_sandbox_root(os.open(f"/proc/{pid}/root", os.O_PATH))

    # Calls

    def on_call(self, action: str, paths: list[str | None], flags: int) -> bool:
        """Keep what a call is about to change. Returns whether folders or links may change. Raises `Refused`."""
        self.read_events()
        path, status = paths[-1], None
        try:
            if path is None or not self.tree.is_writable(path):
                return False
            if action in (calls.MOVE, calls.LINK):
                return self._on_two_paths(action, paths[0], path, flags)
            status = self.tree.status(path)
        except OSError:  # The call will fail in the same way.
            return False
        if not self._would_change(action, status, flags) or self._is_left_out(path, action, status):
            return action == calls.REMOVE
        is_written = action in (calls.OPEN, calls.WRITE)
        account = self._account(path, status, by_copy=is_written)
        if action == calls.OPEN:
            account.opens += 1
            if path in self._reopened_after:
                self._reopened_after[path] = max(self.journal.marks)
            self._reclaim_database(path)
            self.just_opened.append(path)
        if status is None or action == calls.REMOVE:
            account.moves += 1
        account.touches += action == calls.WRITE
        account.is_modified |= action != calls.OPEN or status is None
        if action == calls.CREATE:
            self._made_folders.add(path)
        if status is not None and status.st_nlink > 1 and not is_folder(status):
            if action == calls.REMOVE:
                self._before_losing_name(path, status)
            else:
                self._before_changing_linked(path, status, by_copy=is_written)
        return action == calls.REMOVE and status is not None and not stat.S_ISREG(status.st_mode)

    def _would_change(self, action: str, status: os.stat_result | None, flags: int) -> bool:
        if action != calls.OPEN:
            return (status is None) == (action == calls.CREATE)
        if status is None:
            return bool(flags & os.O_CREAT)
        is_for_writing = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) and flags & _NEW_ONLY != _NEW_ONLY
        return bool(is_for_writing) and stat.S_ISREG(status.st_mode)

    def _is_left_out(self, path: str, action: str, status: os.stat_result | None) -> bool:
        if (found := self.exclusions.find(path)) is None or self.journal.has(path):
            return False
        kind, top = found
        if path.startswith(self.journal.folder) and not path.endswith("/lock"):
            raise Refused(f"{path} is a part of the journal that would undo this cell")
        if kind == ENVIRONMENT and (top in self._made_folders or (top == path and status is None)):
            return False
        if kind == ENVIRONMENT or (kind != CACHE and path == top and action in (calls.REMOVE, calls.MOVE)):
            self.remark_on_loss(kind, top)
        return True

    def _on_two_paths(self, action: str, source: str | None, target: str, flags: int) -> bool:
        status, replaced = source and self.tree.status(source), self.tree.status(target)
        if (action == calls.LINK and replaced is not None) or (action == calls.MOVE and not status):
            return False
        if all(
            self.exclusions.find(each) and not self.journal.has(each) for each in (source or target, target)
        ):
            left_out = [self._is_left_out(target, calls.CREATE, replaced)]
            left_out += [self._is_left_out(source, action, status)] if source and status else []
            if all(left_out):
                return True
        if source and status and action == calls.MOVE:
            if flags & calls.NO_REPLACING and replaced is not None:
                return False
            if not flags & calls.EXCHANGE and not self._can_move(source, status, target, replaced):
                return False
            self._on_move(source, target, exchanges=bool(flags & calls.EXCHANGE))
            return True
        if source and status:
            self._account(source, status, by_copy=False)
            self._aliases.setdefault(inode_of(status), set()).update((source, target))
        account = self._account(target, None, by_copy=False)
        account.moves, account.is_modified = account.moves + 1, True
        return False

    def _can_move(
        self, source: str, status: os.stat_result, target: str, replaced: os.stat_result | None
    ) -> bool:
        """False for a rename that is sure to fail or to do nothing. `mv` tries one before it copies."""
        if is_within(target, source) or not self.tree.is_one_mount(source, target):
            return False
        if replaced is None:
            return True
        if os.path.samestat(status, replaced) or is_folder(status) != is_folder(replaced):
            return False
        return not (is_folder(replaced) and self.tree.names_in(target))

    def _on_move(self, source: str, target: str, exchanges: bool) -> None:
        if (self.journal.folder + "/").startswith(source + "/"):
            raise Refused(f"{source} holds the journal that would undo this cell")
        pairs, moving = [(source, target), (target, source)] if exchanges else [(source, target)], []
        try:
            for start, end in pairs:
                moving += [(path, end + path[len(start) :]) for path in self.tree.walk(start)]
            statuses = {path: self.tree.status(path) for pair in moving for path in pair}
        except OSError as error:
            raise Refused(
                f"what is in {self.tree.name(source)} cannot be listed: {reason_for(error)}"
            ) from None
        accounts = {path: self._account(path, status, by_copy=False) for path, status in statuses.items()}
        if (replaced := statuses[target]) is not None and replaced.st_nlink > 1 and not is_folder(replaced):
            self._before_losing_name(target, replaced)
        writers = {path: (accounts[path].opens, accounts[path].is_held) for path, _ in moving}
        for path, account in accounts.items():
            account.opens, account.is_held, account.is_modified = 0, False, True
            account.moves += len(pairs) if path in (source, target) else 0
        for old, new in moving:
            accounts[new].opens, accounts[new].is_held = writers[old]
            if (status := statuses[old]) is not None and inode_of(status) in self._aliases:
                self._aliases[inode_of(status)].add(new)
            if old in self._made_folders or (is_folder(status) and statuses[new] is None):
                self._made_folders.add(new)

    def _before_changing_linked(self, path: str, status: os.stat_result, *, by_copy: bool) -> None:
        """What is done to a file with hard links shows under its other names too."""
        for other in {*self._aliases.get(inode_of(status), ()), *self.journal.other_names(path, status)} - {
            path
        }:
            if (found := self.tree.status(other)) is not None and os.path.samestat(found, status):
                self._account(other, found, by_copy=by_copy).is_modified = True

    def _before_losing_name(self, path: str, status: os.stat_result) -> None:
        """A file is put back through the name that it was written by, so its other names would keep the change."""
        for mark in self.journal.marks.values():
            entry = mark.earlier.get(path)
            if (
                entry
                and entry.inode == status.st_ino
                and entry.links > 1
                and entry.modified != status.st_mtime_ns
            ):
                self.remark(
                    f"{self.tree.name(path)} had other hard links, which keep what the cells wrote to it."
                )

    def _account(self, path: str, status: os.stat_result | None, *, by_copy: bool) -> _Account:
        """Have what is at a path in the journal, and return its account. Raises `Refused`."""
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
            account = self._accounts[path] = _Account()
            self.events.watch(path.rpartition("/")[0] or "/")
        if is_lacking:
            account.entry, account.is_modified = entry, False
        self._unstamped.add(path)
        return account

    def _reclaim_database(self, path: str) -> None:
        """SQLite makes a `-journal` for each transaction, which tells whose the next writes to the database are."""
        if (
            path.endswith("-journal")
            and (account := self._accounts.get(database := path[:-8]))
            and database in self._shared_after
        ):
            account.is_lent = False
            self._account(database, self.tree.status(database), by_copy=True)

    # Events

    def read_events(self) -> None:
        for path, what in self.events.read():
            account = self._accounts.get(path)
            if account is None:
                self._on_stray_event(path, what)
            elif what & events.CLOSED:
                self._on_close(path, account)
            elif not what & events.MODIFIED:
                if account.moves:
                    account.moves -= 1
                elif not what & events.IS_FOLDER:
                    self._on_stray_event(path, what)
            elif account.is_lent:
                self._give_up(path)
            elif account.opens or account.is_held or account.touches:
                account.touches -= not (account.opens or account.is_held)
                self._on_own_write(path, account)
            else:
                self._give_up(path)

    def _on_own_write(self, path: str, account: _Account) -> None:
        account.is_modified = True
        if path in self._shared_after and self.journal.lacks(path):
            self.remark(
                f"{self.tree.name(path)} was written while someone else was using it, and is not undone."
            )

    def _on_close(self, path: str, account: _Account) -> None:
        if account.opens:
            account.opens -= 1
            is_last = not account.opens and path in self._reopened_after
            if (
                is_last and (holding := self._written().get(path)) is not None
            ):  # So that was not the cells' close.
                account.opens = len(holding.descriptors)
                self._note_sharing(path)
        else:
            self._note_sharing(path)

    def _note_sharing(self, path: str, *, before: int | None = None) -> None:
        """Someone else has had a file open for writing, or had before some mark."""
        self._shared_after[path] = max((each for each in self.journal.marks if each != before), default=-1)
        self.journal.note("doubt", path)

    def _on_stray_event(self, path: str, what: int) -> None:
        if what == events.OVERFLOWED:
            for each in {each for mark in self.journal.marks.values() for each in mark.earlier}:
                self._note_sharing(each)
            for uncounted in self._accounts.values():
                uncounted.is_held = True
        elif what & events.CLOSED:
            if self.journal.has(path):  # Someone else's close may have been taken for the cells'.
                self._note_sharing(path)
        elif not what & events.IS_FOLDER:
            if path.endswith("-journal") and (account := self._accounts.get(path[:-8])) is not None:
                account.is_lent = not what & events.DELETED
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
        self._stamp([path for path in self._unstamped if self._accounts[path].is_balanced])
        self.journal.show_life()

    def _stamp(self, paths: list[str]) -> dict[str, os.stat_result | None]:
        self.tree.forget_folders()
        statuses = {}
        for path in paths:
            with contextlib.suppress(OSError):
                statuses[path] = self.tree.status(path)
        if statuses:
            self.journal.note("changed", {path: stamp_of(status) for path, status in statuses.items()})
        self._unstamped.difference_update(paths)
        return statuses

    # What the tracker asks for

    def catch_up(self) -> None:
        """Close the accounts of the paths that the cells have finished with."""
        self._look_at_unwatched()
        self.read_events()
        unbalanced = {path for path, account in self._accounts.items() if not account.is_balanced}
        in_use = self._written() if unbalanced else {}
        self.read_events()
        finished = [path for path in self._accounts if path not in unbalanced or path not in in_use]
        statuses = self._stamp(finished)
        self.read_events()  # Someone's write may be in those stamps.
        for path in finished:
            account = self._accounts.pop(path, None)
            if account is not None and not account.is_balanced:
                self.journal.note("doubt", path)
            elif account is not None and path in statuses:
                self._forget_if_unchanged(path, statuses[path], account)
        self.forget_folders()

    def _forget_if_unchanged(self, path: str, status: os.stat_result | None, account: _Account) -> None:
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

    def forget_folders(self) -> None:
        self.tree.forget_folders()
        self.events.forget_folders()
        self.exclusions.forget_folders()

    def _look_at_unwatched(self) -> None:
        for pid, before in list(self._unwatched.items()):
            self._unwatched[pid] = now = holders.activity_of(pid)
            if before and now != before:
                self.remark(
                    f"Process {pid} was started before files were watched, so what it wrote is not known."
                )
            if not now:
                del self._unwatched[pid]

    def _written(self) -> dict[str, holders.Holding]:
        return holders.written_by(holders.processes_of(self.tags))

    def after_marking(self, strict: bool) -> None:
        for path, holding in self._written().items():
            with contextlib.suppress(FileNotFoundError):
                self._hold(path, holding, strict)

    def _hold(self, path: str, holding: holders.Holding, strict: bool) -> None:
        """Keep a file that is open for writing already."""
        status = self.tree.status(path) if self.tree.is_writable(path) else None
        if status is None or not stat.S_ISREG(status.st_mode) or self.exclusions.find(path):
            return
        journal = self.journal
        journal.store.before_writing(status)
        if (
            holding.is_mapped and path in journal.present
        ):  # A write to a mapping need not change the file's times.
            journal.note("present", path, None, None)
        entry = journal.before(path, status, by_copy=True)
        if entry is not None and entry.refusal and strict:
            raise OSError(errno.ENOSPC, f"{self.tree.name(path)} is open for writing, and {entry.refusal}")
        if entry is not None and holding.is_mapped:
            entry = entry._replace(changed=0)
        elif entry is not None:
            self._keep_for_next_time(path, status, entry)
        account = self._accounts.setdefault(path, _Account())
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

    def open_for_writing(self) -> Collection[tuple[int, int]]:
        return [inode_of(status) for status in map(self.tree.status, self._accounts) if status]

    def may_be_shared(self, database: str, number: int) -> bool:
        account, status = self._accounts.get(database), self.tree.status(database)
        if account is None or status is None or self._shared_after.get(database, -1) >= number:
            return True
        return holders.is_written_by_others(status, self.tags)

    def may_be_reopened(self, database: str, number: int) -> bool:
        return self._reopened_after.get(database, number) >= number

    def look_for_other_writers(self, plan: Plan) -> None:
        for path, status in plan.steps.items():
            with contextlib.suppress(OSError):
                if (
                    status
                    and stat.S_ISREG(status.st_mode)
                    and holders.is_being_written(self.tree.reach(path))
                ):
                    plan.doubtful.add(path)
                    plan.in_use.add(path)

    def after_unlocking(self, folders: Collection[str]) -> None:
        self._stamp(
            [
                path
                for mark in self.journal.marks.values()
                for path in mark.earlier
                if path not in self.journal.stamps and path not in self._accounts
            ]
        )

    def after_restoring(self, touched: Collection[str]) -> None:
        for path, what in self.events.read():
            if path not in touched and path not in self._accounts:
                self._on_stray_event(path, what)
        self.forget_folders()
        for path in touched:
            if self.journal.has(path):
                self.events.watch(os.path.dirname(path))
        self.hold_open_files()

    def hold_open_files(self) -> None:
        """A new kernel has opened its files before it was known, and a restore has used up what was kept of them."""
        if self.journal.marks:
            with contextlib.suppress(OSError):
                self.after_marking(strict=False)

    def drop(self, number: int) -> None:
        super().drop(number)
        if not self.journal.marks:
            self.events.stop()
            for each in (self._accounts, self._unstamped, self._made_folders, self._aliases):
                each.clear()
            self._shared_after, self._reopened_after = {}, {}
