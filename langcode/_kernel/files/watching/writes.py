"""Works out which paths a paused call is about to change, and has their present versions stored."""

from __future__ import annotations

import os
import stat

from .. import places
from ..excluding import CACHE, ENVIRONMENT, Exclusions
from ..tree import is_folder, is_within, reason_for
from ..versions import inode_of
from . import syscalls
from .attribution import WriteAttribution, WriteRefused


class WriteRecorder:
    """Calls `WriteAttribution.begin` for each tracked path that a call will change, and counts its events."""

    def __init__(self, attribution: WriteAttribution, exclusions: Exclusions) -> None:
        self._attribution, self._exclusions = attribution, exclusions
        self._journal, self._tree = attribution.journal, attribution.tree
        self._made_folders: set[str] = set()
        self._aliases: dict[tuple[int, int], set[str]] = {}
        """By device and inode, the known paths of each file that the cells have made a hard link to."""

    def on_call(self, action: str, paths: list[str | None], flags: int) -> bool:
        """Store what a call is about to change. Raises `WriteRefused` if the call must not go on.

        Returns whether the call may change a folder or a link, so that cached real paths must be forgotten.
        """
        self._attribution.read_events()
        path, status = paths[-1], None
        try:
            if path is None or not self._tree.is_writable(path):
                return False
            if action in (syscalls.MOVE, syscalls.LINK):
                return self._on_two_paths(action, paths[0], path, flags)
            status = self._tree.status(path)
        except OSError:  # The paused call will fail with the same error, and change nothing.
            return False
        if not self._would_change(action, status, flags) or self._is_left_out(path, action, status):
            return action == syscalls.REMOVE
        is_written = action in (syscalls.OPEN, syscalls.WRITE)
        activity = self._attribution.begin(path, status, by_copy=is_written)
        if action == syscalls.OPEN:
            self._attribution.count_open(path)
        if status is None or action == syscalls.REMOVE:
            activity.moves, activity.inode = activity.moves + 1, 0
        if action == syscalls.WRITE:
            activity.touches += 1
        activity.is_modified |= action != syscalls.OPEN or status is None
        if action == syscalls.CREATE:
            self._made_folders.add(path)
        if status is not None and status.st_nlink > 1 and not is_folder(status):
            if action == syscalls.REMOVE:
                self._before_losing_name(path, status)
            else:
                self._before_changing_linked(path, status, by_copy=is_written)
        return action == syscalls.REMOVE and status is not None and not stat.S_ISREG(status.st_mode)

    def _would_change(self, action: str, status: os.stat_result | None, flags: int) -> bool:
        """False for a call that is sure to fail or to change no file, such as removing a path that does not exist."""
        if action != syscalls.OPEN:
            return (status is None) == (action == syscalls.CREATE)
        if status is None:
            return bool(flags & os.O_CREAT)
        is_for_writing = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) and not syscalls.opens_new_only(flags)
        return bool(is_for_writing) and stat.S_ISREG(status.st_mode)

    def _is_left_out(self, path: str, action: str, status: os.stat_result | None) -> bool:
        """Whether a path is excluded from the journal. This also adds any sentence that the report needs.

        An environment that the cells create is tracked, so that an undo removes it. Raises `WriteRefused` for a
        change to the journal itself, or for removing a file that an earlier restore kept.
        """
        if (found := self._exclusions.find(path)) is None or self._journal.has_version(path):
            return False
        kind, top = found
        if path.startswith(self._journal.folder) and not (action == syscalls.OPEN and path.endswith("/lock")):
            raise WriteRefused(f"{path} is a part of the journal that would undo this cell")
        if action in (syscalls.REMOVE, syscalls.MOVE) and is_within(
            path, places.kept_beside(self._journal.folder)
        ):
            raise WriteRefused(f"{path} is a version that an earlier undo has kept")
        if kind == ENVIRONMENT and (top in self._made_folders or (top == path and status is None)):
            return False
        if kind == ENVIRONMENT or (
            kind != CACHE and path == top and action in (syscalls.REMOVE, syscalls.MOVE)
        ):
            self._journal.add_remaining(self._exclusions.describe_loss(kind, top))
        return True

    def _on_two_paths(self, action: str, source: str | None, target: str, flags: int) -> bool:
        """Do `on_call` for a rename or a new hard link."""
        status, replaced = source and self._tree.status(source), self._tree.status(target)
        if (action == syscalls.LINK and replaced is not None) or (action == syscalls.MOVE and not status):
            return False
        if all(
            self._exclusions.find(each) and not self._journal.has_version(each)
            for each in (source or target, target)
        ):
            left_out = [self._is_left_out(target, syscalls.CREATE, replaced)]
            left_out += [self._is_left_out(source, action, status)] if source and status else []
            if all(left_out):
                return True
        if source and status and action == syscalls.MOVE:
            if flags & syscalls.NO_REPLACING and replaced is not None:
                return False
            if not flags & syscalls.EXCHANGE and not self._can_move(source, status, target, replaced):
                return False
            self._on_move(source, target, exchanges=bool(flags & syscalls.EXCHANGE))
            return True
        if source and status:
            self._attribution.begin(source, status, by_copy=False)
            self._aliases.setdefault(inode_of(status), set()).update((source, target))
        activity = self._attribution.begin(target, None, by_copy=False)
        activity.moves, activity.is_modified = activity.moves + 1, True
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
        """Store every path that a rename changes: all that is inside the source, under its old and its new name."""
        if (self._journal.folder + "/").startswith(source + "/"):
            raise WriteRefused(f"{source} holds the journal that would undo this cell")
        pairs, moving = [(source, target), (target, source)] if exchanges else [(source, target)], []
        try:
            for start, end in pairs:
                moving += [(path, end + path[len(start) :]) for path in self._tree.walk(start)]
            statuses = {path: self._tree.status(path) for pair in moving for path in pair}
        except OSError as error:
            raise WriteRefused(
                f"what is in {self._tree.name(source)} cannot be listed: {reason_for(error)}"
            ) from None
        activities = {
            path: self._attribution.begin(path, status, by_copy=False) for path, status in statuses.items()
        }
        if (replaced := statuses[target]) is not None and replaced.st_nlink > 1 and not is_folder(replaced):
            self._before_losing_name(target, replaced)
        writers = {path: (activities[path].opens, activities[path].is_uncounted) for path, _ in moving}
        for path, activity in activities.items():
            activity.opens, activity.inode, activity.is_uncounted, activity.is_modified = 0, 0, False, True
            if path in (source, target):  # inotify reports no event for what is inside a renamed folder.
                activity.moves += len(pairs)
        activities[target].inode = moved.st_ino if (moved := statuses[source]) else 0
        for old, new in moving:
            activities[new].opens, activities[new].is_uncounted = writers[old]
            if (status := statuses[old]) is not None and inode_of(status) in self._aliases:
                self._aliases[inode_of(status)].add(new)
            if old in self._made_folders or (is_folder(status) and statuses[new] is None):
                self._made_folders.add(new)

    def _before_changing_linked(self, path: str, status: os.stat_result, *, by_copy: bool) -> None:
        """Store the known other names of a file with hard links, since the change will show under those too."""
        names = {*self._aliases.get(inode_of(status), ()), *self._journal.other_names(path, status)}
        for other in names - {path}:
            if (found := self._tree.status(other)) is not None and os.path.samestat(found, status):
                self._attribution.begin(other, found, by_copy=by_copy).is_modified = True

    def _before_losing_name(self, path: str, status: os.stat_result) -> None:
        """Report the removal of a name through which the cells wrote a file that has other hard links.

        A restore can put back only this name, so the other links will keep what the cells wrote.
        """
        for mark in self._journal.marks.values():
            entry = mark.earlier.get(path)
            if (
                entry
                and entry.inode == status.st_ino
                and entry.links > 1
                and entry.modified != status.st_mtime_ns
            ):
                self._journal.add_remaining(
                    f"{self._tree.name(path)} had other hard links, which keep what the cells wrote to it."
                )
