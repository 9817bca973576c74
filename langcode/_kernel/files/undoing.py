"""Putting files back to a mark.

A file that is still the same file is written in place, so that those who have it open or mapped see its old bytes.
Any other is made beside its place and renamed into it. The journal hears of each step first, so a later start
finishes a restore that was killed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from . import places
from .excluding import BUILT_CACHES
from .journal import Journal, Mark
from .planning import OUTSIDE, SQLITE_HEADER, UNKNOWN, RestorePlan, unit_of
from .tree import is_folder, is_within, reason_for, stamp_of
from .versions import Entry, attributes_of, copy_content, copy_to_new, open_file, read_at

_TEMPORARY_MARK = -1


class FileRestore:
    """One restore.

    Attributes:
        left: The paths that did not go back, with the reasons.
        kept: For each path whose author is not known, where its other version is.
        touched: Every path that was written.
        remade: The files and folders that were put in place anew, so that those who have one open must open it again.
    """

    def __init__(self, journal: Journal, mark: Mark) -> None:
        self._journal, self._tree, self._store, self._mark = journal, journal.tree, journal.store, mark
        self._draft = f".{os.path.basename(journal.folder)}.langcode-draft"
        self._kept_folder = ""
        self._steps: dict[str, os.stat_result | None] = {}
        self._doubtful: set[str] = set()
        self._in_use: set[str] = set()
        self._removed: dict[int, Entry] = {}
        self.left: dict[str, str] = {}
        self.kept: dict[str, str] = {}
        self.touched: set[str] = set()
        self.remade: list[str] = []

    # Before the plan is final

    def unlock_folders(self) -> bool:
        """Make the folders whose mode the cells set usable. Says whether there were any."""
        found = False
        for path in sorted(self._mark.earlier):
            with contextlib.suppress(OSError):
                status = self._tree.status(path)
                is_locked = status and is_folder(status) and status.st_mode & stat.S_IRWXU != stat.S_IRWXU
                if (
                    status
                    and is_locked
                    and self._journal.stamps.get(path, stamp_of(status)) == stamp_of(status)
                ):
                    with self._changing(path, status):
                        self._tree.set_mode(path, status.st_mode | stat.S_IRWXU)
                    found = True
        return found

    def move_folders_back(self, plan: RestorePlan) -> bool:
        """Rename a folder that the cells renamed, since a shell or a kernel may be in it. Says whether one was."""
        earlier = self._mark.earlier
        homes = {
            entry.inode: path
            for path, status in plan.steps.items()
            if status is None and (entry := earlier[path]) and stat.S_ISDIR(entry.mode) and entry.inode
        }
        moved = False
        for path, status in sorted(plan.steps.items()):
            home = (
                homes.get(status.st_ino) if status and is_folder(status) and earlier[path] is None else None
            )
            with contextlib.suppress(OSError):
                if (
                    home
                    and not is_within(home, path)
                    and self._tree.status(path)
                    and not self._tree.status(home)
                ):
                    inside = self._tree.walk(path)
                    if all(each in plan.steps and each not in plan.doubtful for each in inside):
                        self._move(inside, home)
                        moved = True
        return moved

    def _move(self, inside: list[str], home: str) -> None:
        with contextlib.ExitStack() as stack:
            for path in inside:
                stack.enter_context(self._changing(path, self._tree.status(path)))
                stack.enter_context(self._changing(home + path[len(inside[0]) :], None))
            self._tree.forget_folders()
            stack.callback(self._tree.forget_folders)
            os.rename(self._tree.reach(inside[0]), self._tree.reach(home))

    def keep_databases(self, databases: Collection[str]) -> list[str]:
        """Keep the present version of databases that the kernel is about to put back. Returns those that failed."""
        failed = []
        for database in databases:
            try:
                for path in (database, f"{database}-wal", f"{database}.wal"):
                    if (status := self._tree.status(path)) is not None:
                        entry = self._store.keep(path, status, by_copy=True)
                        if entry.refusal:
                            raise OSError(errno.EIO, entry.refusal)
                        self._keep(path, entry)
            except OSError as error:
                self.left[database] = f"its present version could not be kept: {reason_for(error)}"
                failed.append(database)
        return failed

    # The plan

    def carry_out(self, plan: RestorePlan) -> None:
        self.left, self._doubtful, self._in_use = self.left | plan.left, plan.doubtful, plan.in_use
        removed = (self._mark.earlier[path] for path, status in plan.steps.items() if status is None)
        self._removed = {entry.inode: entry for entry in removed if entry}
        sizes = Counter(map(unit_of, plan.steps))
        together = {path for path in plan.steps if sizes[unit_of(path)] > 1}
        # With a mark of the present, a database or a repository that went back only in part can come forward again.
        present = self._journal.marks[_TEMPORARY_MARK] = Mark()
        try:
            self._steps = dict(plan.steps)
            self._for_each(sorted(self._steps), lambda path: self._set_aside(path, path in together))
            self._take_back_units(together)
            del self._journal.marks[_TEMPORARY_MARK]
            failed_before = set(map(unit_of, together - self._steps.keys()))
            self._put_back(self._mark.earlier)
            broken = set(map(unit_of, together - self._steps.keys())) - failed_before
            self._come_forward([path for path in together if unit_of(path) in broken], present)
        finally:
            self._journal.marks.pop(_TEMPORARY_MARK, None)
        for path in plan.unchanged:
            self._reset_time(path)

    def offer_earlier_versions(self, *, of_all: bool) -> None:
        """Keep what was there, for the files that were left since nobody knows who changed them."""
        for path, reason in self.left.items():
            entry = self._mark.left[path][1] if path in self._mark.left else self._mark.earlier.get(path)
            if (of_all or reason == UNKNOWN) and entry and entry.content and path not in self.kept:
                with contextlib.suppress(OSError):
                    self._keep(path, entry)

    def _for_each(self, paths: list[str], act: Callable[[str], object]) -> None:
        for path in paths:
            try:
                if path in self._steps:
                    act(path)
            except OSError as error:
                is_full = error.errno in (errno.ENOTEMPTY, errno.EEXIST) and is_folder(self._steps[path])
                self.left[path] = (
                    "it holds files that the cells did not make" if is_full else reason_for(error)
                )
                del self._steps[path]

    def _take_back_units(self, together: set[str]) -> None:
        failed = {unit_of(path): path for path in together - self._steps.keys()}
        for path in [path for path in self._steps if unit_of(path) in failed]:
            del self._steps[path]
            self.left[path] = f"it can only go back together with {self._tree.name(failed[unit_of(path)])}"

    def _come_forward(self, paths: list[str], present: Mark) -> None:
        self._steps = {}
        for path in paths:
            self.left.setdefault(path, "another part of its database or repository could not go back")
            with contextlib.suppress(OSError):
                status = self._tree.status(path)
                if not self._store.is_same(path, status, present.earlier[path]):
                    self._journal.note("change", path, self._journal.before(path, status, by_copy=True))
                    self._steps[path] = status
        self._put_back(present.earlier)

    def _set_aside(self, path: str, is_part: bool) -> None:
        """Keep the present version for the other marks, and for its author if that may be someone else."""
        status, wanted = self._steps[path], self._mark.earlier[path]
        others = [
            mark for number, mark in self._journal.marks.items() if is_part or number != _TEMPORARY_MARK
        ]
        is_doubtful = path in self._doubtful and status is not None and not is_folder(status)
        is_doubtful = is_doubtful and not path.endswith("-shm") and not self._was_only_moved(path, status)
        entry = None
        if status is not None and (is_doubtful or any(path not in mark.earlier for mark in others)):
            by_copy = is_doubtful or self._is_rewritten(path, status, wanted)
            entry = self._journal.before(path, status, by_copy=by_copy)
            if entry is not None and entry.refusal and (is_doubtful or is_part):
                raise OSError(errno.EIO, f"its present version could not be kept: {entry.refusal}")
            if entry is not None and entry.content and is_doubtful:
                self._keep(path, entry)
        self._journal.note("change", path, entry)
        self._journal.stamps[path] = stamp_of(status)

    def _was_only_moved(self, path: str, status: os.stat_result | None) -> bool:
        """Whether this very content is about to be put back under its old name, so that nothing is displaced."""
        entry = self._removed.get(status.st_ino) if status else None
        return entry is not None and self._store.has_content(path, status, entry)

    def _keep(self, path: str, entry: Entry) -> None:
        self._kept_folder = self._kept_folder or places.new_kept_folder(self._journal.folder)
        name = os.path.splitdrive(path if path == self._tree.root else self._tree.name(path))[1].lstrip("/\\")
        place = os.path.normpath(os.path.join(self._kept_folder, name))
        os.makedirs(os.path.dirname(place), exist_ok=True)
        if stat.S_ISLNK(entry.mode):
            os.symlink(entry.content or "", place)
        else:
            with self._store.content_of(entry) as source:
                copy_to_new(source, place)
        self.kept[path] = place

    def _put_back(self, wanted: dict[str, Entry | None]) -> None:
        entries, outermost_first = {path: wanted[path] for path in self._steps}, sorted(self._steps)
        self._for_each(outermost_first[::-1], lambda path: self._remove(path, entries[path]))
        self._for_each(outermost_first, lambda path: self._make(path, entries[path]))
        self._for_each(outermost_first[::-1], lambda path: self._finish(path, entries[path]))

    @contextlib.contextmanager
    def _changing(self, path: str, status: os.stat_result | None) -> Iterator[None]:
        """For a write of the restore's own. `status` is what must still be there."""
        expected, status = stamp_of(status), self._tree.status(path)
        if stamp_of(status) != expected:
            raise OSError(errno.EBUSY, OUTSIDE)
        self._journal.note("change", path, self._journal.before(path, status, by_copy=False))
        names = {path, *self._journal.other_names(path, status)}
        self.touched |= names
        try:
            yield
        finally:
            for name in names:
                status = self._tree.status(name)
                self._journal.note("changed", {name: stamp_of(status)})
                if name in self._steps:
                    self._steps[name] = status

    # The steps

    def _remove(self, path: str, wanted: Entry | None) -> None:
        status = self._steps[path]
        if status is None or (wanted is not None and stat.S_ISDIR(wanted.mode) == is_folder(status)):
            return
        with self._changing(path, status):
            if is_folder(status):
                self._remove_folder(path)
            else:
                self._allow_writing(path, status, only_on_windows=True)
                os.unlink(self._tree.reach(path))

    def _remove_folder(self, path: str) -> None:
        names = self._tree.names_in(path)
        if BUILT_CACHES.issuperset(names):
            for name in names:
                shutil.rmtree(self._tree.reach(os.path.join(path, name)))
        os.rmdir(self._tree.reach(path))
        self._tree.forget_folders()

    def _allow_writing(self, path: str, status: os.stat_result, *, only_on_windows: bool = False) -> None:
        is_needed = stat.S_ISREG(status.st_mode) and not status.st_mode & stat.S_IWUSR
        if is_needed and (os.name == "nt" or not only_on_windows):
            self._tree.set_mode(path, status.st_mode | stat.S_IWUSR)

    def _is_same_file(self, status: os.stat_result | None, wanted: Entry | None) -> bool:
        if (
            status is None
            or wanted is None
            or not (stat.S_ISREG(status.st_mode) and stat.S_ISREG(wanted.mode))
        ):
            return False
        # A new file may have got the number of a deleted one, and another name that is to stay as it is.
        return status.st_ino == wanted.inode and (wanted.links > 1 or self._store.names_of(status) == 1)

    def _is_rewritten(self, path: str, status: os.stat_result, wanted: Entry | None) -> bool:
        return self._is_same_file(status, wanted) and not self._store.has_content(path, status, wanted)

    def _make(self, path: str, wanted: Entry | None) -> None:
        status = self._steps[path]
        if wanted is None or self._store.can_stay(path, status, wanted):
            return
        with self._changing(path, status):
            if status is not None and self._is_same_file(status, wanted):
                self._rewrite(path, status, wanted)
            elif stat.S_ISDIR(wanted.mode):
                os.mkdir(self._tree.reach(path), 0o700)
                self.remade.append(path)
            else:
                self._replace(path, status, wanted)

    def _rewrite(self, path: str, status: os.stat_result, wanted: Entry) -> None:
        if self._store.link_of(wanted):
            raise OSError(errno.EBUSY, OUTSIDE)
        self._store.before_writing(status)
        self._allow_writing(path, status)
        target = open_file(self._tree.reach(path), os.O_RDWR)
        try:
            if sys.platform == "linux" and wanted.size > status.st_size:
                _reserve(target, status.st_size, wanted.size)
            header = read_at(target, 0, 100)
            with self._store.content_of(wanted) as source:
                copy_content(source, target, self._journal.show_life)
            if path in self._in_use:
                _advance_change_counter(target, header)
        finally:
            os.close(target)

    def _replace(self, path: str, status: os.stat_result | None, wanted: Entry) -> None:
        place = self._tree.reach(path)
        draft = os.path.join(os.path.dirname(place), self._draft)
        with contextlib.suppress(FileNotFoundError):  # A restore was killed here.
            os.unlink(draft)
        try:
            if stat.S_ISLNK(wanted.mode):
                os.symlink(wanted.content or "", draft)
            elif stat.S_ISREG(wanted.mode):
                self._bring_content(wanted, draft)
                self.remade.append(path)
            elif sys.platform != "win32":
                os.mknod(draft, wanted.mode)
            if stamp_of(self._tree.status(path)) != stamp_of(status):
                raise OSError(errno.EBUSY, OUTSIDE)
            if status is not None:
                self._allow_writing(path, status, only_on_windows=True)
            os.replace(draft, place)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)

    def _bring_content(self, wanted: Entry, draft: str) -> None:
        if (stored := self._store.link_of(wanted)) is not None:
            status = os.lstat(stored)
            is_altered = (status.st_size, status.st_mtime_ns) != (wanted.size, wanted.modified)
            if is_altered and status.st_nlink > 1:
                raise OSError(errno.EBUSY, "a cell moved it, and someone else has changed it there")
            if status.st_nlink <= wanted.links:  # Otherwise a name that it did not have is staying.
                with contextlib.suppress(OSError):
                    os.link(stored, draft, follow_symlinks=False)
                    return
        with self._store.content_of(wanted) as source:
            copy_to_new(source, draft)

    def _finish(self, path: str, wanted: Entry | None) -> None:
        """A folder gets its mode last, since that may forbid writing in it."""
        status = self._steps[path]
        if wanted is not None and status is not None:
            with self._changing(path, status):
                place = self._tree.reach(path)
                if sys.platform != "win32" and (status.st_uid, status.st_gid) != (wanted.owner, wanted.group):
                    with contextlib.suppress(PermissionError):  # Only root can give a file away.
                        os.chown(place, wanted.owner, wanted.group, follow_symlinks=False)
                _set_attributes(place, wanted.attributes or {})
                if stat.S_ISREG(wanted.mode):
                    _set_time(place, wanted.modified)
                if not stat.S_ISLNK(wanted.mode):
                    self._tree.set_mode(path, wanted.mode)
        self._journal.note("back", path, wanted)

    def _reset_time(self, path: str) -> None:
        """For a path that is as it was, but for the time at which the cells wrote the same bytes."""
        wanted = self._mark.earlier[path]
        with contextlib.suppress(OSError):
            status = self._tree.status(path)
            is_ours = self._journal.stamps.get(path) == stamp_of(status) and path not in self._doubtful
            if (
                wanted
                and status
                and is_ours
                and stat.S_ISREG(wanted.mode)
                and status.st_mtime_ns != wanted.modified
            ):
                self._store.before_writing(status)
                with self._changing(path, status):
                    _set_time(self._tree.reach(path), wanted.modified)
        self._journal.note("back", path, wanted)


def _reserve(target: int, size: int, wanted: int) -> None:
    """Fail on a full disk before the file is half written."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(target, size, wanted - size)
        except OSError as error:
            os.ftruncate(target, size)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise


def _advance_change_counter(target: int, displaced: bytes) -> None:
    """Another program's SQLite connection trusts its cache while this counter is one that it has seen."""
    if displaced.startswith(SQLITE_HEADER) and read_at(target, 0, 16) == SQLITE_HEADER:
        counter = ((int.from_bytes(displaced[24:28], "big") + 1) % 2**32).to_bytes(4, "big")
        for offset in (24, 92):
            os.lseek(target, offset, os.SEEK_SET)
            os.write(target, counter)


def _set_time(place: str, modified: int) -> None:
    os.utime(place, ns=(modified, modified), follow_symlinks=os.utime not in os.supports_follow_symlinks)


def _set_attributes(place: str, wanted: dict[str, str]) -> None:
    if sys.platform == "linux":
        present = attributes_of(place) or {}
        for name in present.keys() - wanted.keys():
            os.removexattr(place, name, follow_symlinks=False)
        for name, value in wanted.items() - present.items():
            os.setxattr(place, name, bytes.fromhex(value), follow_symlinks=False)
