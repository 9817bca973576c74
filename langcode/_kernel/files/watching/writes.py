"""Which paths a paused call is about to change."""

from __future__ import annotations

import os
import stat

from .. import places
from ..excluding import CACHE, ENVIRONMENT, Exclusions
from ..tree import is_folder, is_within, reason_for
from ..versions import inode_of
from . import calls
from .attribution import Accounts, Refused


class Writes:
    """Opens an account for each path that a call will change, unless it is left out."""

    def __init__(self, accounts: Accounts, exclusions: Exclusions) -> None:
        self._accounts, self._exclusions = accounts, exclusions
        self._journal, self._tree = accounts.journal, accounts.tree
        self._made_folders: set[str] = set()
        self._aliases: dict[tuple[int, int], set[str]] = {}
        """The names of the files that the cells have made hard links to."""

    def on_call(self, action: str, paths: list[str | None], flags: int) -> bool:
        """Keep what a call is about to change. Returns whether folders or links may change. Raises `Refused`."""
        self._accounts.read_events()
        path, status = paths[-1], None
        try:
            if path is None or not self._tree.is_writable(path):
                return False
            if action in (calls.MOVE, calls.LINK):
                return self._on_two_paths(action, paths[0], path, flags)
            status = self._tree.status(path)
        except OSError:  # The call will fail in the same way.
            return False
        if not self._would_change(action, status, flags) or self._is_left_out(path, action, status):
            return action == calls.REMOVE
        is_written = action in (calls.OPEN, calls.WRITE)
        account = self._accounts.open(path, status, by_copy=is_written)
        if action == calls.OPEN:
            self._accounts.count_open(path)
        if status is None or action == calls.REMOVE:
            account.moves, account.inode = account.moves + 1, 0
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
        is_for_writing = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) and not calls.opens_new_only(flags)
        return bool(is_for_writing) and stat.S_ISREG(status.st_mode)

    def _is_left_out(self, path: str, action: str, status: os.stat_result | None) -> bool:
        if (found := self._exclusions.find(path)) is None or self._journal.has(path):
            return False
        kind, top = found
        if path.startswith(self._journal.folder) and not (action == calls.OPEN and path.endswith("/lock")):
            raise Refused(f"{path} is a part of the journal that would undo this cell")
        if action in (calls.REMOVE, calls.MOVE) and is_within(path, places.kept_beside(self._journal.folder)):
            raise Refused(f"{path} is a version that an earlier undo has kept")
        if kind == ENVIRONMENT and (top in self._made_folders or (top == path and status is None)):
            return False
        if kind == ENVIRONMENT or (kind != CACHE and path == top and action in (calls.REMOVE, calls.MOVE)):
            self._journal.remark(self._exclusions.describe_loss(kind, top))
        return True

    def _on_two_paths(self, action: str, source: str | None, target: str, flags: int) -> bool:
        status, replaced = source and self._tree.status(source), self._tree.status(target)
        if (action == calls.LINK and replaced is not None) or (action == calls.MOVE and not status):
            return False
        if all(
            self._exclusions.find(each) and not self._journal.has(each) for each in (source or target, target)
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
            self._accounts.open(source, status, by_copy=False)
            self._aliases.setdefault(inode_of(status), set()).update((source, target))
        account = self._accounts.open(target, None, by_copy=False)
        account.moves, account.is_modified = account.moves + 1, True
        return False

    def _can_move(
        self, source: str, status: os.stat_result, target: str, replaced: os.stat_result | None
    ) -> bool:
        """False for a rename that is sure to fail or to do nothing. `mv` tries one before it copies."""
        if is_within(target, source) or not self._tree.is_one_mount(source, target):
            return False
        if replaced is None:
            return True
        if os.path.samestat(status, replaced) or is_folder(status) != is_folder(replaced):
            return False
        return not (is_folder(replaced) and self._tree.names_in(target))

    def _on_move(self, source: str, target: str, exchanges: bool) -> None:
        if (self._journal.folder + "/").startswith(source + "/"):
            raise Refused(f"{source} holds the journal that would undo this cell")
        pairs, moving = [(source, target), (target, source)] if exchanges else [(source, target)], []
        try:
            for start, end in pairs:
                moving += [(path, end + path[len(start) :]) for path in self._tree.walk(start)]
            statuses = {path: self._tree.status(path) for pair in moving for path in pair}
        except OSError as error:
            raise Refused(
                f"what is in {self._tree.name(source)} cannot be listed: {reason_for(error)}"
            ) from None
        accounts = {
            path: self._accounts.open(path, status, by_copy=False) for path, status in statuses.items()
        }
        if (replaced := statuses[target]) is not None and replaced.st_nlink > 1 and not is_folder(replaced):
            self._before_losing_name(target, replaced)
        writers = {path: (accounts[path].opens, accounts[path].is_held) for path, _ in moving}
        for path, account in accounts.items():
            account.opens, account.inode, account.is_held, account.is_modified = 0, 0, False, True
            account.moves += len(pairs) if path in (source, target) else 0
        accounts[target].inode = moved.st_ino if (moved := statuses[source]) else 0
        for old, new in moving:
            accounts[new].opens, accounts[new].is_held = writers[old]
            if (status := statuses[old]) is not None and inode_of(status) in self._aliases:
                self._aliases[inode_of(status)].add(new)
            if old in self._made_folders or (is_folder(status) and statuses[new] is None):
                self._made_folders.add(new)

    def _before_changing_linked(self, path: str, status: os.stat_result, *, by_copy: bool) -> None:
        """What is done to a file with hard links shows under its other names too."""
        names = {*self._aliases.get(inode_of(status), ()), *self._journal.other_names(path, status)}
        for other in names - {path}:
            if (found := self._tree.status(other)) is not None and os.path.samestat(found, status):
                self._accounts.open(other, found, by_copy=by_copy).is_modified = True

    def _before_losing_name(self, path: str, status: os.stat_result) -> None:
        """A file is put back through the name that it was written by, so its other names would keep the change."""
        for mark in self._journal.marks.values():
            entry = mark.earlier.get(path)
            if (
                entry
                and entry.inode == status.st_ino
                and entry.links > 1
                and entry.modified != status.st_mtime_ns
            ):
                self._journal.remark(
                    f"{self._tree.name(path)} had other hard links, which keep what the cells wrote to it."
                )
