"""Carries out a `RestorePlan`: puts files, folders and links back as a mark has them.

If a path still has the inode that it had at the mark, its content is written in place, so that a program that has the
file open or mapped sees the old bytes. Any other file is written as a draft beside its path and then renamed.

Each write is recorded in the journal first. So other marks can still be restored afterwards, and a restore that is
killed can be finished by the next session.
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

from . import notebooks, places
from .excluding import BUILT_CACHES
from .journal import Journal, Mark
from .planning import OUTSIDE, SQLITE_HEADER, UNKNOWN, RestorePlan, group_of
from .tree import is_folder, is_within, reason_for, stamp_of
from .versions import Entry, attributes_of, copy_content, copy_to_new, open_file, read_at

_TEMPORARY_MARK = -1
"""The number of a mark that exists only in memory, and has the files as they were just before the restore."""


class FileRestore:
    """One restore of a mark. `Tracker.restore` calls the public methods in the order in which they are defined.

    Attributes:
        left: The paths that did not go back, each with the reason.
        kept: For each path whose author is not known, where the version that is no longer there was copied to.
        touched: Every path that the restore wrote.
        remade: The files and folders that were created anew. A process that has one open must open it again.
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
        """Give the owner full access to folders that the cells made inaccessible. Returns whether there were any."""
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
        """Rename back the folders that the cells renamed. Returns whether there were any.

        Creating such a folder anew would strand a shell or a kernel whose current folder is inside it.
        """
        earlier = self._mark.earlier
        origins = {
            entry.inode: path
            for path, status in plan.steps.items()
            if status is None and (entry := earlier[path]) and stat.S_ISDIR(entry.mode) and entry.inode
        }
        moved = False
        for path, status in sorted(plan.steps.items()):
            origin = (
                origins.get(status.st_ino) if status and is_folder(status) and earlier[path] is None else None
            )
            with contextlib.suppress(OSError):
                if (
                    origin
                    and not is_within(origin, path)
                    and self._tree.status(path)
                    and not self._tree.status(origin)
                ):
                    inside = self._tree.walk(path)
                    if all(each in plan.steps and each not in plan.doubtful for each in inside):
                        self._move(inside, origin)
                        moved = True
        return moved

    def _move(self, inside: list[str], origin: str) -> None:
        """Rename the folder `inside[0]` to `origin`. The rest of `inside` is everything in that folder."""
        with contextlib.ExitStack() as stack:
            for path in inside:
                stack.enter_context(self._changing(path, self._tree.status(path)))
                stack.enter_context(self._changing(origin + path[len(inside[0]) :], None))
            self._tree.forget_folders()
            stack.callback(self._tree.forget_folders)
            os.rename(self._tree.reach(inside[0]), self._tree.reach(origin))

    def keep_databases(self, databases: Collection[str]) -> list[str]:
        """Keep copies of the databases that the kernel is about to put back. Returns those that failed to copy."""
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

    # Carrying out the plan

    def carry_out(self, plan: RestorePlan) -> None:
        """Put back the plan's steps. A path that fails is added to `left`, with the rest of its group."""
        self.left, self._doubtful, self._in_use = self.left | plan.left, plan.doubtful, plan.in_use
        removed = (self._mark.earlier[path] for path, status in plan.steps.items() if status is None)
        self._removed = {entry.inode: entry for entry in removed if entry}
        sizes = Counter(map(group_of, plan.steps))
        together = {path for path in plan.steps if sizes[group_of(path)] > 1}
        # If a database or a repository goes back only in part, this mark lets `_redo` make it whole again.
        present = self._journal.marks[_TEMPORARY_MARK] = Mark()
        try:
            self._steps = dict(plan.steps)
            self._for_each(
                sorted(self._steps), lambda path: self._keep_present_version(path, path in together)
            )
            self._drop_failed_groups(together)
            del self._journal.marks[_TEMPORARY_MARK]
            failed_before = set(map(group_of, together - self._steps.keys()))
            self._put_back(self._mark.earlier)
            broken = set(map(group_of, together - self._steps.keys())) - failed_before
            self._redo([path for path in together if group_of(path) in broken], present)
        finally:
            self._journal.marks.pop(_TEMPORARY_MARK, None)
        for path in plan.unchanged:
            self._reset_time(path)

    def keep_earlier_versions(self, *, of_all: bool) -> None:
        """Keep the mark's version of files that were left: `of_all`, or only of notebooks and of unknown authors."""
        for path, reason in self.left.items():
            entry = self._mark.left[path][1] if path in self._mark.left else self._mark.earlier.get(path)
            if (
                (of_all or reason in (UNKNOWN, notebooks.REASON))
                and entry
                and entry.content
                and path not in self.kept
            ):
                with contextlib.suppress(OSError):
                    self._keep(path, entry)

    def _for_each(self, paths: list[str], act: Callable[[str], object]) -> None:
        """Act on each path that is still a step. If that raises `OSError`, move the path from the steps to `left`."""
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

    def _drop_failed_groups(self, together: set[str]) -> None:
        """Leave the rest of each group in which a path has failed. `together` has the paths that are in groups."""
        failed = {group_of(path): path for path in together - self._steps.keys()}
        for path in [path for path in self._steps if group_of(path) in failed]:
            del self._steps[path]
            self.left[path] = f"it can only go back together with {self._tree.name(failed[group_of(path)])}"

    def _redo(self, paths: list[str], present: Mark) -> None:
        """Return the paths of half-restored groups to the state that they had before this restore."""
        self._steps = {}
        for path in paths:
            self.left.setdefault(path, "another part of its database or repository could not go back")
            with contextlib.suppress(OSError):
                status = self._tree.status(path)
                if not self._store.is_same(path, status, present.earlier[path]):
                    self._journal.apply(
                        "change", path, self._journal.keep_version(path, status, by_copy=True)
                    )
                    self._steps[path] = status
        self._put_back(present.earlier)

    def _keep_present_version(self, path: str, is_part: bool) -> None:
        """Store a path's present version for the other marks. If it is doubtful, also keep a copy for the user.

        `is_part` says that the path is in a group, so that `_redo` may need this version too.
        """
        status, wanted = self._steps[path], self._mark.earlier[path]
        others = [
            mark for number, mark in self._journal.marks.items() if is_part or number != _TEMPORARY_MARK
        ]
        is_doubtful = path in self._doubtful and status is not None and not is_folder(status)
        is_doubtful = is_doubtful and not path.endswith("-shm") and not self._was_only_moved(path, status)
        entry = None
        if status is not None and (is_doubtful or any(path not in mark.earlier for mark in others)):
            by_copy = is_doubtful or self._is_rewritten(path, status, wanted)
            entry = self._journal.keep_version(path, status, by_copy=by_copy)
            if entry is not None and entry.refusal and (is_doubtful or is_part):
                raise OSError(errno.EIO, f"its present version could not be kept: {entry.refusal}")
            if entry is not None and entry.content and is_doubtful:
                self._keep(path, entry)
        self._journal.apply("change", path, entry)
        self._journal.stamps[path] = stamp_of(status)

    def _was_only_moved(self, path: str, status: os.stat_result | None) -> bool:
        """Whether the cells only renamed this file. Its content then returns under the old name, and needs no copy."""
        entry = self._removed.get(status.st_ino) if status else None
        return entry is not None and self._store.has_content(path, status, entry)

    def _keep(self, path: str, entry: Entry) -> None:
        """Copy a stored version of a path to this restore's folder of kept files, where the user can find it."""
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
        """Make each step's path match its entry: remove what is in the way, then write content, then set metadata."""
        entries, outermost_first = {path: wanted[path] for path in self._steps}, sorted(self._steps)
        self._for_each(outermost_first[::-1], lambda path: self._remove(path, entries[path]))
        self._for_each(outermost_first, lambda path: self._make(path, entries[path]))
        self._for_each(outermost_first[::-1], lambda path: self._finish(path, entries[path]))

    @contextlib.contextmanager
    def _changing(self, path: str, status: os.stat_result | None) -> Iterator[None]:
        """Record in the journal a write that the restore makes in the block.

        Raises `OSError` if the path no longer matches `status`, since someone has then changed it during the restore.
        """
        expected, status = stamp_of(status), self._tree.status(path)
        if stamp_of(status) != expected:
            raise OSError(errno.EBUSY, OUTSIDE)
        self._journal.apply("change", path, self._journal.keep_version(path, status, by_copy=False))
        names = {path, *self._journal.other_names(path, status)}
        self.touched |= names
        try:
            yield
        finally:
            for name in names:
                status = self._tree.status(name)
                self._journal.apply("changed", {name: stamp_of(status)})
                if name in self._steps:
                    self._steps[name] = status

    # Putting back one path

    def _remove(self, path: str, wanted: Entry | None) -> None:
        """Remove the path if it should not exist, or is a file where a folder should be, or the reverse."""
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
        """Whether the path is still the very file that the entry describes, so that it can be written in place."""
        if (
            status is None
            or wanted is None
            or not (stat.S_ISREG(status.st_mode) and stat.S_ISREG(wanted.mode))
        ):
            return False
        # A new file may have reused a deleted file's inode. Writing it in place would change its other hard links.
        return status.st_ino == wanted.inode and (wanted.links > 1 or self._store.count_names(status) == 1)

    def _is_rewritten(self, path: str, status: os.stat_result, wanted: Entry | None) -> bool:
        return self._is_same_file(status, wanted) and not self._store.has_content(path, status, wanted)

    def _make(self, path: str, wanted: Entry | None) -> None:
        """Give the path the entry's content, unless it has that content already."""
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
        """Write the entry's content into the existing file."""
        # The stored version is a hard link to this same file, so a write that was not watched has changed both.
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
                copy_content(source, target, self._journal.touch)
            if path in self._in_use:
                _advance_change_counter(target, header)
        finally:
            os.close(target)

    def _replace(self, path: str, status: os.stat_result | None, wanted: Entry) -> None:
        """Create the entry's file or link as a draft beside the path, and rename the draft into place."""
        place = self._tree.reach(path)
        draft = os.path.join(os.path.dirname(place), self._draft)
        with contextlib.suppress(FileNotFoundError):  # A restore that was killed may have left its draft.
            os.unlink(draft)
        try:
            if stat.S_ISLNK(wanted.mode):
                os.symlink(wanted.content or "", draft)
            elif stat.S_ISREG(wanted.mode):
                self._write_draft(wanted, draft)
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

    def _write_draft(self, wanted: Entry, draft: str) -> None:
        """Create the draft as a hard link to the original file if the store has that file, or else as a copy."""
        if (stored := self._store.link_of(wanted)) is not None:
            status = os.lstat(stored)
            is_altered = (status.st_size, status.st_mtime_ns) != (wanted.size, wanted.modified)
            if is_altered and status.st_nlink > 1:
                raise OSError(errno.EBUSY, "a cell moved it, and someone else has changed it there")
            # With more links than it had at the mark, the file would stay tied to a name that the cells gave it.
            if status.st_nlink <= wanted.links:
                with contextlib.suppress(OSError):
                    os.link(stored, draft, follow_symlinks=False)
                    return
        with self._store.content_of(wanted) as source:
            copy_to_new(source, draft)

    def _finish(self, path: str, wanted: Entry | None) -> None:
        """Set the path's owner, attributes, time and mode. This is last, as a folder's mode may forbid writes."""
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
        self._journal.apply("back", path, wanted)

    def _reset_time(self, path: str) -> None:
        """Put back the time of modification of a file to which the cells wrote the bytes that it already had."""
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
        self._journal.apply("back", path, wanted)


def _reserve(target: int, size: int, wanted: int) -> None:
    """Allocate the space for a file to grow, so that a full disk is noticed before the file is half written."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(target, size, wanted - size)
        except OSError as error:
            os.ftruncate(target, size)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise


def _advance_change_counter(target: int, displaced: bytes) -> None:
    """Give a restored SQLite database a change counter above that of the `displaced` header.

    Another program's connection trusts its cached pages for as long as the counter has a value that it has seen.
    """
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
