"""Decides which paths a restore puts back, and which it must leave as they are.

A path is left if putting it back could destroy someone else's work. Some paths form a *group* that is only valid as
a whole: a repository such as `.git`, or a database with its `-wal` and `-journal` files. If one path of a group must
be left, so must all the others.
"""

from __future__ import annotations

import errno
import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Collection

from . import notebooks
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


def group_of(path: str) -> str:
    """Return the path that names this path's group: `.git` for `.git/HEAD`, `a.db` for `a.db-wal`, else the path."""
    found = _REPOSITORY.match(path)
    return found[0] if found else _DATABASE_ENDING.sub("", path)


def is_database(journal: Journal, path: str, status: os.stat_result) -> bool:
    """Whether the file starts with the header of an SQLite or a DuckDB database."""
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
    """What must be done to go back to a mark. Making a plan changes no file.

    Attributes:
        steps: The paths that differ from the mark and can go back, each with its present status.
        unchanged: The paths that the cells touched but that still match the mark, apart from their times.
        left: The paths that differ and cannot go back, each with the reason.
        in_use: The paths that some process is known to have open for writing.
        skipped: The databases that differ, and that the kernel puts back through its own connections.
        doubtful: The paths that someone else may have written as well as the cells.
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
            if path in self.steps or not (_is_sqlite_index(path, entry) or self._is_same(path, entry)):
                self.left[path] = reason

    def _is_same(self, path: str, entry: Entry | None) -> bool:
        try:
            return self._journal.store.is_same(path, self._tree.status(path), entry)
        except OSError:
            return False

    def _consider(self, path: str, entry: Entry | None) -> None:
        """Put a path in `unchanged`, `left` or `steps`, or ignore it if its change does not matter."""
        status, stamps = self._tree.status(path), self._journal.stamps
        if self._journal.store.is_same(path, status, entry):
            self.unchanged.append(path)
        elif _is_sqlite_index(path, entry) or (entry is None and self._is_harmless(path, status)):
            return
        elif path in stamps and stamps[path] != stamp_of(status):
            self.left[path] = OUTSIDE
        elif status is not None and self._journal.is_for_notebook and notebooks.is_notebook(path):
            self.left[path] = notebooks.REASON
        elif entry is not None and entry.refusal:
            self.left[path] = f"its earlier version could not be kept: {entry.refusal}"
        else:
            self.steps[path] = status
            if path not in stamps:
                self.doubtful.add(path)

    def _is_harmless(self, path: str, status: os.stat_result | None) -> bool:
        """Whether a path that the cells created should stay without being reported."""
        # Git never writes an object twice, so someone's later commit may need an object that a cell created.
        objects = _GIT_OBJECTS.match(path)
        if objects is not None:
            return self._mark.earlier.get(objects[0], True) is not None
        if not is_folder(status):
            return False
        # A folder that holds only caches, such as the ~/.config that Matplotlib creates for its own folder.
        names = set(self._tree.names_in(path))
        inner = [os.path.join(path, name) for name in names]
        are_caches = all(each not in self.steps and self._exclusions.is_cache(each) for each in inner)
        return are_caches and not names <= BUILT_CACHES

    def drop_unsafe_steps(
        self, open_inodes: Collection[tuple[int, int]], skipped: Collection[str], *, spares_new: bool
    ) -> None:
        """Take out of `steps` the paths that are in use, and the rest of any group that cannot go back whole.

        Args:
            open_inodes: The files that the kernel is writing and whose writers a restore cannot rewind.
            skipped: The databases that the kernel puts back itself.
            spares_new: Leave an open file even if the cells created it. Otherwise such a file is removed.
        """
        for path in [path for path in (*self.steps, *self.left) if group_of(path) in skipped]:
            self.skipped.add(group_of(path))
            self.steps.pop(path, None)
            self.left.pop(path, None)
        # A path can be in both `left` and `steps`, if someone changed it between two cells that did. Unless it is in
        # a group with other paths, it still goes back, to that person's version.
        sizes = Counter(map(group_of, self.steps.keys() | self.left.keys()))
        blocked = {group_of(path): path for path in self.left if sizes[group_of(path)] > 1}
        for path, status in self.steps.items():
            is_spared = spares_new or self._mark.earlier[path] is not None
            if status is not None and is_spared and inode_of(status) in open_inodes:
                self.left[path] = _OPEN
                blocked[group_of(path)] = path
        for group in set(map(group_of, self.steps)) - blocked.keys():
            try:
                obstacle = self._find_obstacle(group)
            except OSError as error:
                obstacle = group, reason_for(error)
            if obstacle is not None:
                blocked[group], self.left[obstacle[0]] = obstacle[0], obstacle[1]
        for path in [path for path in self.steps if group_of(path) in blocked]:
            del self.steps[path]
            other = blocked[group_of(path)]
            self.left.setdefault(path, f"it can only go back together with {self._tree.name(other)}")

    def _find_obstacle(self, group: str) -> tuple[str, str] | None:
        """Look for someone else's use of a database, or of a repository that the cells created.

        Returns the path that shows such use and the reason to report, or None.
        """
        status, earlier = self._tree.status(group), self._mark.earlier
        if is_folder(status) and _REPOSITORY.match(group) and earlier.get(group, True) is None:
            return next(((path, OUTSIDE) for path in self._tree.walk(group) if path not in earlier), None)
        if status is None or not is_database(self._journal, group, status):
            return None
        if self._is_locked(group, status):
            return group, _LOCKED
        for log in (f"{group}-wal", f"{group}-journal", f"{group}.wal"):
            if log not in earlier and (found := self._tree.status(log)) and found.st_size:
                return log, OUTSIDE
        return None

    def _is_locked(self, path: str, status: os.stat_result) -> bool:
        """Whether a program has locked the database.

        DuckDB holds a lock while the file is open. SQLite holds one during a transaction, and always in WAL mode.
        """
        if inode_of(status) in self._journal.store.open_here:
            return True  # This process has it open, and a process cannot detect its own locks.
        if sys.platform == "win32":
            return False  # Windows itself refuses a write to a locked file.
        import fcntl

        descriptor = os.open(self._tree.reach(path), os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
        finally:
            os.close(descriptor)
        return False


def _is_sqlite_index(path: str, entry: Entry | None) -> bool:
    """Whether this is an SQLite `-shm` file that existed at the mark.

    Such a file need not go back: even readers write to it, and the next connection rebuilds it.
    """
    return entry is not None and path.endswith("-shm")
