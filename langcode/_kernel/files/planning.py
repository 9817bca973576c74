"""Deciding which paths a restore puts back, and which it must leave."""

from __future__ import annotations

import errno
import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Collection

from .excluding import BUILT_CACHES, Exclusions
from .journal import Journal, Mark
from .tree import is_folder, reason_for, stamp_of
from .versions import Entry, inode_of, read_at

OUTSIDE = "someone else has changed it too"
UNKNOWN = "it is not known whether a cell changed it"
_OPEN = "the kernel has it open for writing"
_LOCKED = "another program has it open and locked"
SQLITE_HEADER = b"SQLite format 3\0"

_DATABASE_ENDING = re.compile(r"(-wal|-shm|-journal|\.wal)$")
_REPOSITORY = re.compile(r".*?[/\\]\.(git|hg|svn|jj)(?=$|[/\\])")
_GIT_OBJECTS = re.compile(r".*[/\\]\.git(?:[/\\].*)?[/\\]objects(?=[/\\])")


def unit_of(path: str) -> str:
    """What a path goes back together with: its repository, the database whose journal it is, or itself."""
    found = _REPOSITORY.match(path)
    return found[0] if found else _DATABASE_ENDING.sub("", path)


def is_database(journal: Journal, path: str, status: os.stat_result) -> bool:
    """Whether a file starts as SQLite's or DuckDB's do."""
    if (
        not stat.S_ISREG(status.st_mode)
        or status.st_size < 512
        or not os.access(journal.tree.reach(path), os.R_OK)
    ):
        return False
    with journal.store.reading(journal.tree.reach(path), status) as descriptor:
        start = read_at(descriptor, 0, 16)
    return start == SQLITE_HEADER or start[8:12] == b"DUCK"


class RestorePlan:
    """The difference between the present and a mark. Making one changes no file.

    Attributes:
        steps: The paths that differ and can go back, with their present status.
        unchanged: The paths that the cells touched and that are as they were, times aside.
        left: The paths that differ and cannot go back, with the reasons.
        in_use: The paths that some process has open for writing, as far as is known.
        skipped: The databases that differ, and that the kernel puts back itself.
        doubtful: The paths whose present version is not known to be the cells' alone.
    """

    def __init__(self, journal: Journal, mark: Mark, exclusions: Exclusions) -> None:
        self._journal, self._tree, self._mark, self._exclusions = journal, journal.tree, mark, exclusions
        self.steps: dict[str, os.stat_result | None] = {}
        self.unchanged: list[str] = []
        self.left: dict[str, str] = {}
        self.in_use: set[str] = set()
        self.skipped: set[str] = set()
        self.doubtful = set(mark.doubtful)
        self._tree.forget_folders()
        for path, entry in sorted(mark.earlier.items(), reverse=True):
            try:
                self._consider(path, entry)
            except OSError as error:
                self.left[path] = reason_for(error)
        for path, (reason, entry) in mark.left.items():
            if path in self.steps or not (_is_index(path, entry) or self._is_same(path, entry)):
                self.left[path] = reason

    def _is_same(self, path: str, entry: Entry | None) -> bool:
        try:
            return self._journal.store.is_same(path, self._tree.status(path), entry)
        except OSError:
            return False

    def _consider(self, path: str, entry: Entry | None) -> None:
        status, stamps = self._tree.status(path), self._journal.stamps
        if self._journal.store.is_same(path, status, entry):
            self.unchanged.append(path)
        elif _is_index(path, entry) or (entry is None and self._is_harmless(path, status)):
            return
        elif path in stamps and stamps[path] != stamp_of(status):
            self.left[path] = OUTSIDE
        elif entry is not None and entry.refusal:
            self.left[path] = f"its earlier version could not be kept: {entry.refusal}"
        else:
            self.steps[path] = status
            if path not in stamps:
                self.doubtful.add(path)

    def _is_harmless(self, path: str, status: os.stat_result | None) -> bool:
        """Whether something new is to stay, and is not worth a word."""
        # Git does not write an object that exists, so someone's later commit may rest on one that a cell made.
        objects = _GIT_OBJECTS.match(path)
        if objects is not None:
            return self._mark.earlier.get(objects[0], True) is not None
        if not is_folder(status):
            return False
        # A folder such as ~/.config, that a library made on the way to its cache.
        names = set(self._tree.names_in(path))
        inner = [os.path.join(path, name) for name in names]
        are_caches = all(each not in self.steps and self._exclusions.is_cache(each) for each in inner)
        return are_caches and not names <= BUILT_CACHES

    def settle(
        self, open_inodes: Collection[tuple[int, int]], skipped: Collection[str], *, spares_new: bool
    ) -> None:
        """Take out the steps that would do damage now.

        Args:
            open_inodes: The files that the kernel is writing, in a way that a restore does not put right.
            skipped: The databases that the kernel puts back itself.
            spares_new: Whether an open file stays even if the cells made it.
        """
        for path in [path for path in (*self.steps, *self.left) if unit_of(path) in skipped]:
            self.skipped.add(unit_of(path))
            self.steps.pop(path, None)
            self.left.pop(path, None)
        # A lone file that someone changed between two cells can still go back to their version.
        sizes = Counter(map(unit_of, self.steps.keys() | self.left.keys()))
        blocked = {unit_of(path): path for path in self.left if sizes[unit_of(path)] > 1}
        for path, status in self.steps.items():
            is_spared = spares_new or self._mark.earlier[path] is not None
            if status is not None and is_spared and inode_of(status) in open_inodes:
                self.left[path] = _OPEN
                blocked[unit_of(path)] = path
        for unit in set(map(unit_of, self.steps)) - blocked.keys():
            try:
                obstacle = self._find_obstacle(unit)
            except OSError as error:
                obstacle = unit, reason_for(error)
            if obstacle is not None:
                blocked[unit], self.left[obstacle[0]] = obstacle[0], obstacle[1]
        for path in [path for path in self.steps if unit_of(path) in blocked]:
            del self.steps[path]
            other = blocked[unit_of(path)]
            self.left.setdefault(path, f"it can only go back together with {self._tree.name(other)}")

    def _find_obstacle(self, unit: str) -> tuple[str, str] | None:
        """Someone else's use of a database or a new repository, beyond the paths that the cells changed."""
        status, earlier = self._tree.status(unit), self._mark.earlier
        if is_folder(status) and _REPOSITORY.match(unit) and earlier.get(unit, True) is None:
            return next(((path, OUTSIDE) for path in self._tree.walk(unit) if path not in earlier), None)
        if status is None or not is_database(self._journal, unit, status):
            return None
        if self._is_locked(unit, status):
            return unit, _LOCKED
        for log in (f"{unit}-wal", f"{unit}-journal", f"{unit}.wal"):
            if log not in earlier and (found := self._tree.status(log)) and found.st_size:
                return log, OUTSIDE
        return None

    def _is_locked(self, path: str, status: os.stat_result) -> bool:
        """DuckDB locks its file while it is open. SQLite does in a transaction, and always if it has a `-wal`."""
        if inode_of(status) in self._journal.store.open_here:
            return True  # A process cannot see its own locks.
        if sys.platform == "win32":
            return False  # Windows itself refuses to write what is locked.
        import fcntl

        descriptor = os.open(self._tree.reach(path), os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
        finally:
            os.close(descriptor)
        return False


def _is_index(path: str, entry: Entry | None) -> bool:
    """Even readers write SQLite's `-shm` file, and the next connection makes it anew."""
    return entry is not None and path.endswith("-shm")
