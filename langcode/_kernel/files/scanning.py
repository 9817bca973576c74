"""Learning what cells wrote by comparing the working folder before and after them.

What differs before a cell is someone else's work. What differs after one is undone if something ties it to the
cell, and its displaced version is kept, since a scan is never sure. Anything else is left.
"""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import stat
import time
from collections.abc import Collection, Iterator
from typing import Any

from . import descriptors, hearing, places
from .excluding import CACHE, ENVIRONMENT, Exclusions
from .planning import OUTSIDE, UNKNOWN, is_database, unit_of
from .tracker import Tracker
from .tree import Tree, full_stamp, is_folder, is_within, reason_for, stamp_of
from .versions import Entry, inode_of
from .witness import HEARD

_FINE_SECONDS, _COARSE_SECONDS = 0.02, 2.02
"""How long a file system's clock may stand still, if its times have fractions of a second and if they have none."""
_LAST_WRITE_SECONDS = 2.0
"""After a kill: a change this soon after Python announced a write is taken for that write."""

_MAX_DEPTH = 100

Full = tuple[int, ...]


class _Evidence:
    """What is known of the cells that have just run."""

    def __init__(self) -> None:
        self.written: dict[str, float] = {}
        self.written_inodes: set[int] = set()
        self.named: set[str] = set()
        self.open: set[tuple[int, int]] = set()
        self.has_programs = self.has_silent_writers = self.was_killed = False


class ScanTracker(Tracker):
    """The host calls `before_cells` and `after_cells` around all code that may write, while there are marks."""

    is_never_sure = True

    def __init__(
        self, folder: str, header: dict[str, Any] | None, lock: places.JournalLock | None = None
    ) -> None:
        super().__init__(folder, header, lock)
        self._is_in_kernel = self.journal.header["in_kernel"]
        self._recent: dict[str, float] = dict.fromkeys(self.journal.present, time.monotonic())
        """The files whose stamp does not yet prove that they are unchanged, and since when they have had it."""
        self._excluded: dict[str, str] = {}
        self._open: set[tuple[int, int]] = set()
        self._databases: set[str] = set()
        self._reopened: dict[str, int] = {}
        """For a database, the newest mark when the cells last connected to it. "" stands for all, after a program."""
        self._claims_changes = False
        self._refusal: str | None = None
        """Why the folder is not scanned."""

    def mark(self, number: int, provisional: bool, strict: bool) -> None:
        if self._refusal is None or strict:
            self._scan(None)
        if self._refusal is not None and strict:
            raise OSError(errno.EFBIG, self._refusal)
        for path in [path for path, (entry, _) in self.journal.present.items() if entry.refusal]:
            self._keep_again(path, strict)
        super().mark(number, provisional, strict)

    def _keep_again(self, path: str, strict: bool) -> None:
        """There may be room now. A file that cannot be read is no reason to refuse a checkpoint."""
        status = self.tree.status(path)
        if status is not None and stat.S_ISREG(status.st_mode) and os.access(self.tree.reach(path), os.R_OK):
            self._note_present(path, status)
            refusal = self.journal.present[path][0].refusal
            if refusal and strict and not refusal.startswith("permission"):
                raise OSError(errno.ENOSPC, f"{self.tree.name(path)} cannot be kept: {refusal}")

    def before_cells(self) -> bool:
        """Take in what others have changed. Returns whether the folder can be scanned at all."""
        if self._refusal is None:
            self._scan(None)
        self._notice_outside(None)
        return self._refusal is None

    def before_restoring(self) -> None:
        self.before_cells()

    def claim_changes(self) -> None:
        """Whatever the next `after_cells` finds is the cells' work."""
        self._claims_changes = True

    def after_cells(self, kernel: dict[str, Any] | None) -> None:
        """`kernel` is what `witness.end` returned, or None if the kernel was not heard, or not to the end."""
        evidence = _Evidence()
        evidence.has_programs, self._claims_changes = (
            not (kernel and kernel["told"]) or self._claims_changes,
            False,
        )
        evidence.has_silent_writers = kernel is None or kernel["silent_writers"] or evidence.has_programs
        opened = {(device, inode) for device, inode in kernel["open"]} if kernel else set()
        evidence.open, self._open = self._open | opened, opened
        self._take_in(evidence)

    def after_kill(self) -> None:
        super().after_kill()
        evidence = _Evidence()
        evidence.was_killed = evidence.has_silent_writers = True
        if self.journal.provisional:
            self._take_in(evidence)

    def note_open_files(self, inodes: list[Any]) -> None:
        self._open = {(device, inode) for device, inode in inodes}

    def open_for_writing(self) -> Collection[tuple[int, int]]:
        return self._open

    def may_be_shared(self, database: str, number: int) -> bool:
        """If only the cells' own connection can have written it, the kernel tells their commits from others'."""
        is_others = self._is_the_hosts(database) or database in self.journal.marks[number].left
        return is_others or not self.may_be_reopened(database, number)

    def may_be_reopened(self, database: str, number: int) -> bool:
        return max(self._reopened.get(database, -1), self._reopened.get("", -1)) >= number

    def after_unlocking(self, folders: Collection[str]) -> None:
        self.after_restoring(folders)
        evidence = _Evidence()
        evidence.has_programs = True
        self._scan(evidence)

    def after_restoring(self, touched: Collection[str]) -> None:
        for path in touched:
            with contextlib.suppress(OSError):
                if (
                    self._refusal is None
                    and is_within(path, self.tree.root)
                    and not self.exclusions.find(path)
                ):
                    self._note_present(path, self.tree.status(path))

    def catch_up(self) -> None:
        self.journal.store.open_here = descriptors.by_inode()
        self.tree.forget_folders()

    # What Python heard

    def _take_in(self, evidence: _Evidence) -> None:
        self.catch_up()
        newest = max(self.journal.marks, default=-1)
        outside: dict[str, Full | None] = {}
        for when, kind, *arguments in self._heard():
            path = arguments[0] if arguments else ""
            if kind in ("wrote", "original"):
                evidence.written[path] = when
                if (known := self.journal.present.get(path)) is not None:
                    evidence.written_inodes.add(known[0].inode)
            if kind == "original":
                entry = arguments[1] and Entry(*arguments[1])
                self.journal.store.adopt(entry)
                self.journal.note("change", path, entry)
            elif kind == "named":
                evidence.named.add(path)
            elif kind == "named_outside":
                outside.setdefault(path, arguments[1] and tuple(arguments[1]))
            elif kind in ("program", "database"):
                evidence.has_programs |= kind == "program" and not evidence.was_killed
                self._databases.add(path)
                self._reopened[path] = newest
            elif kind == "connection":
                self.remark(hearing.describe_connection(path))
            elif kind == "excluded" and (arguments[0] == ENVIRONMENT or arguments[2]):
                self.remark(self.exclusions.describe_loss(*arguments[:2]))
        if evidence.has_programs:
            self._reopened[""] = newest
        if self._refusal is None:
            self._scan(evidence)
        self._notice_outside(evidence)
        if self._refusal is not None and evidence.has_silent_writers:
            self.remark(f"What programs and compiled libraries wrote is not known, since {self._refusal}.")
        for path, stamp in outside.items():
            with contextlib.suppress(OSError):
                status = self.tree.status(path)
                if (
                    evidence.has_silent_writers
                    and path not in evidence.written
                    and (status and full_stamp(status)) != stamp
                ):
                    self.remark(
                        f"{path} has changed, and is not undone, since it is outside the working folder."
                    )
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.journal.folder, HEARD))

    def _heard(self) -> Iterator[list[Any]]:
        with (
            contextlib.suppress(FileNotFoundError),
            open(os.path.join(self.journal.folder, HEARD), "rb") as file,
        ):
            for line in file:
                with contextlib.suppress(ValueError):  # A full disk cut it short.
                    yield json.loads(line)

    def _notice_outside(self, evidence: _Evidence | None) -> None:
        """Look at the paths that no scan covers, and that the journal has from `witness.py`."""
        journal = self.journal
        for path in journal.changed_paths() - journal.present.keys():
            with contextlib.suppress(OSError):
                status = self.tree.status(path)
                if journal.stamps.get(path, ()) == stamp_of(status):
                    continue
                if evidence is not None and self._is_tied(path, status, evidence):
                    journal.note("doubt", path)
                    journal.note("changed", {path: stamp_of(status)})
                else:
                    journal.note("leave", path, OUTSIDE)

    # What the folder shows

    def _scan(self, evidence: _Evidence | None) -> None:
        """Take in what has changed. Without `evidence`, no cell has run."""
        self.catch_up()
        self.exclusions.forget_folders()
        header, present, started = self.journal.header, self.journal.present, time.monotonic()
        try:
            walk = FolderListing(self.tree, self.exclusions, header["max_files"])
            if evidence is None and not self.journal.marks and walk.bytes > header["max_bytes"]:
                raise OSError(errno.EFBIG, f"its files hold more than {header['max_bytes']:,} bytes")
        except OSError as error:
            self._refusal = f"the working folder {self.tree.root} cannot be scanned: {reason_for(error)}"
            if evidence is not None:
                self.remark(f"Files were not put back, since {self._refusal}.")
            return
        self._refusal, stamps, hidden = None, walk.stamps, tuple(walk.hidden)
        if evidence is not None:
            self._notice_exclusions(walk)
            # On Windows, a write that sets the time back leaves no trace in a stamp.
            self._recent.update({path: -math.inf for path in evidence.written if path not in self._recent})
        self._excluded = walk.excluded
        changed = [path for path, stamp in stamps.items() if path not in present or present[path][1] != stamp]
        changed += [path for path in present.keys() - stamps.keys() if not path.startswith(hidden)]
        changed += self._rewritten_unseen(stamps, started)
        for path in changed:
            with contextlib.suppress(OSError):
                self._on_difference(path, evidence)
        self._note_recent(changed, stamps)
        if changed:
            self.journal.tidy()

    def _notice_exclusions(self, walk: FolderListing) -> None:
        for path, kind in self._excluded.items():
            if kind != CACHE and path not in walk.excluded and path not in walk.stamps:
                self.remark(self.exclusions.describe_loss(kind, path))
        for path in walk.excluded.keys() - self._excluded.keys():
            if walk.excluded[path] == ENVIRONMENT and self._excluded:
                self.remark(self.exclusions.describe_loss(ENVIRONMENT, path))

    def _rewritten_unseen(self, stamps: dict[str, Full], now: float) -> list[str]:
        """A file that is written twice within one step of the clock keeps its stamp. Git has the same trouble."""
        found = []
        for path, since in list(self._recent.items()):
            entry, stamp = self.journal.present.get(path, (None, None))
            if entry is None or not stat.S_ISREG(entry.mode) or now - since > _step_of(entry.modified):
                del self._recent[path]
            if entry is not None and entry.content and stamp == stamps.get(path):
                with contextlib.suppress(OSError):
                    if not self.journal.store.has_content(path, self.tree.status(path), entry):
                        found.append(path)
        return found

    def _note_recent(self, changed: list[str], stamps: dict[str, Full]) -> None:
        """The file system's own times tell which files are recent, since its clock need not be ours."""
        times = {path: stamps[path][2 if os.name == "nt" else 4] for path in changed if path in stamps}
        newest = max(times.values(), default=0)
        newest = min(newest, time.time_ns()) if os.name == "nt" else newest  # A program can set that time.
        for path, when in times.items():
            if when >= newest - _step_of(stamps[path][2]) * 1e9:
                self._recent[path] = time.monotonic()

    def _on_difference(self, path: str, evidence: _Evidence | None) -> None:
        journal, status = self.journal, self.tree.status(path)
        old = journal.present.get(path, (None, ()))[0]
        if journal.marks and journal.store.is_same(path, status, old):  # Only its times or its links differ.
            if path in journal.stamps:
                journal.note("changed", {path: stamp_of(status)})
        elif journal.marks and evidence is not None and self._is_tied(path, status, evidence):
            journal.note("change", path, old)
            journal.note("doubt", path)
            journal.note("changed", {path: stamp_of(status)})
        elif (
            journal.marks
            and evidence is not None
            and evidence.has_silent_writers
            and not self._is_the_hosts(unit_of(path))
        ):
            journal.note("change", path, old)
            if status is None:  # Bringing a file back destroys nothing.
                journal.note("changed", {path: None})
            else:
                journal.note("leave", path, UNKNOWN)
        elif journal.has(path):
            journal.note("leave", path, OUTSIDE)
        self._note_present(path, status)

    def _is_tied(self, path: str, status: os.stat_result | None, evidence: _Evidence) -> bool:
        unit = unit_of(path)
        if path in evidence.written:
            is_later = (
                status is not None
                and not is_folder(status)
                and status.st_ctime > evidence.written[path] + _LAST_WRITE_SECONDS
            )
            return not (evidence.was_killed and is_later)
        if evidence.was_killed or self._is_the_hosts(unit):
            return False
        if unit in self._databases or self._inode_at(unit) in evidence.open:
            return True
        old = self.journal.present.get(path)
        # It is another name of such a file.
        if old is not None and old[0].links > 1 and old[0].inode in evidence.written_inodes:
            return True
        if evidence.has_silent_writers and unit in evidence.named:
            return True
        is_near_named = any(is_within(path, each) or is_within(each, path) for each in evidence.named)
        is_likely = evidence.has_programs or (evidence.has_silent_writers and is_near_named)
        # Taking back another program's commit would damage more than one file's content.
        return is_likely and not self._was_database(unit)

    def _was_database(self, path: str) -> bool:
        status = self.tree.status(path)
        is_old = status is not None and path in self.journal.present and not self._is_new(path)
        return is_old and status is not None and is_database(self.journal, path, status)

    def _is_new(self, path: str) -> bool:
        return any(mark.earlier.get(path, True) is None for mark in self.journal.marks.values())

    def _is_the_hosts(self, unit: str) -> bool:
        """Whether the host itself has the file open, as it has its log, its output or its own database."""
        return not self._is_in_kernel and self._inode_at(unit) in self.journal.store.open_here

    def _inode_at(self, path: str) -> tuple[int, int] | None:
        status = self.tree.status(path)
        return status and inode_of(status)

    def _note_present(self, path: str, status: os.stat_result | None) -> None:
        if status is None:
            self.journal.note("present", path, None, None)
            return
        entry = self.journal.store.keep(path, status, by_copy=True)._replace(changed=0)
        self.journal.note("present", path, entry, full_stamp(status))
        if self.journal.marks:
            self._recent[path] = time.monotonic()


def _step_of(modified: int) -> float:
    return _FINE_SECONDS if modified % 10**9 else _COARSE_SECONDS


class FolderListing:
    """One listing. Making it raises `OSError` if the folder is past a limit.

    Attributes:
        stamps: By path, as `full_stamp` gives them.
        excluded: The outermost paths that are left out, each with its kind.
        hidden: How the paths start that were not looked at, and so have not thereby been deleted.
        bytes: The size of the files.
    """

    def __init__(self, tree: Tree, exclusions: Exclusions, max_files: int) -> None:
        self._tree, self._exclusions, self._max_files = tree, exclusions, max_files
        self.stamps: dict[str, tuple[int, ...]] = {}
        self.excluded: dict[str, str] = {}
        self.hidden: list[str] = []
        if (status := tree.status(tree.root)) is not None:
            self.stamps[tree.root] = full_stamp(status)
            if is_folder(status):
                self._visit(tree.root, 0)
        self.bytes = sum(stamp[1] for stamp in self.stamps.values())

    def _visit(self, folder: str, depth: int) -> None:
        prefix = os.path.join(folder, "")
        if (marked := self._exclusions.for_content_of(folder)) is not None:
            self.excluded[folder] = marked[0]
            self.hidden.append(prefix)
            return
        try:
            names = self._tree.names_in(folder)
        except (FileNotFoundError, NotADirectoryError):
            return
        except PermissionError:
            self.hidden.append(prefix)
            return
        if len(self.stamps) + len(names) > self._max_files + 1:
            raise OSError(errno.EFBIG, f"it holds more than {self._max_files:,} files")
        if depth > _MAX_DEPTH:
            raise OSError(errno.EFBIG, f"its folders are nested more than {_MAX_DEPTH} deep")
        # This loop is nearly all of a scan's time, so an ordinary file takes the shortest way through it.
        stamps, kind_of, reach, folders = self.stamps, self._exclusions.kind_of, self._tree.reach, []
        start = os.path.join(os.path.dirname(reach(prefix + names[0])), "") if names else ""
        for name in names:
            path = prefix + name
            if kind := kind_of(path, name):
                self.excluded[path] = kind
                continue
            try:
                it = os.lstat(start + name)
            except FileNotFoundError:
                continue
            except PermissionError:
                self.hidden.append(prefix)
                return
            if stat.S_ISREG(it.st_mode):
                stamps[path] = it.st_mode, it.st_size, it.st_mtime_ns, it.st_ino, it.st_ctime_ns
                continue
            stamps[path] = full_stamp(it)
            if is_folder(it):
                folders.append(path)
        for path in folders:
            self._visit(path, depth + 1)
