"""The tracker for systems where writes cannot be watched. It compares the working folder before and after cells.

The first scan stores a copy of every file (`Journal.present`), so that an earlier version exists for whatever changes
later. After that:

- A change that is found before a cell runs is someone else's, and is not undone.
- A change that is found after a cell is undone if there is evidence that the cell made it, such as an audit event
  (`scan_evidence.py`). A scan can never be certain, so the restore keeps a copy of the version that it replaces.
- Any other change is left as it is.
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

from . import audit_hook, descriptors, notebooks, places
from .excluding import CACHE, ENVIRONMENT, Exclusions
from .planning import OUTSIDE, UNKNOWN, group_of, is_database
from .scan_evidence import EVIDENCE_FILE, OtherClients
from .tracker import Tracker
from .tree import Tree, full_stamp, is_folder, is_within, reason_for, stamp_of
from .versions import Entry, inode_of

_FINE_SECONDS, _COARSE_SECONDS = 0.02, 2.02
"""How long a file system's clock may show one time: if its times have fractions of a second, and if they do not."""
_LAST_WRITE_SECONDS = 2.0
"""After a kill, a change counts as a cell's only if it came this soon after the audit event for its path."""

_MAX_DEPTH = 100

FullStamp = tuple[int, ...]


class _Evidence:
    """What is known about the cells that have just run, for deciding which changes they made.

    Attributes:
        written: The paths that Python was about to write, each with the time of the audit event.
        written_inodes: The inodes of those paths, by which their other hard links are recognised.
        named: The paths that the cells' code or commands mention.
        open: The device and inode of each file that the kernel had open for writing, before or after the cells.
        has_programs: Whether any change may be the cells', as when they ran a program or the evidence is incomplete.
        has_unaudited_writers: Whether the cells could write without an audit event.
        was_killed: Whether the session was killed, so that a change may have come long after the cells.
        has_other_clients: Whether someone else's cell ran in the kernel too, so that no change is known to be ours.
    """

    def __init__(self) -> None:
        self.written: dict[str, float] = {}
        self.written_inodes: set[int] = set()
        self.named: set[str] = set()
        self.open: set[tuple[int, int]] = set()
        self.has_programs = self.has_unaudited_writers = self.was_killed = self.has_other_clients = False


class ScanTracker(Tracker):
    """A tracker that scans. While there are marks, the host calls `before_cells` and `after_cells` around cells."""

    cannot_tell_authors = True

    def __init__(
        self, folder: str, header: dict[str, Any] | None, lock: places.JournalLock | None = None
    ) -> None:
        super().__init__(folder, header, lock)
        self._is_in_kernel = self.journal.header["in_kernel"]
        # A session that has attached to a stock kernel has its tracker there, and scans only around its own cells.
        self._is_around_every_cell = self.journal.is_for_notebook and not self._is_in_kernel
        self._recent: dict[str, float] = dict.fromkeys(self.journal.present, time.monotonic())
        """Files that changed so recently that another write might keep their stamp, with when that was seen."""
        self._excluded: dict[str, str] = {}
        self._open: set[tuple[int, int]] = set()
        self._databases: set[str] = set()
        self._reopened: dict[str, int] = {}
        """For each database, the newest mark when the cells last connected. The key "" stands for all databases."""
        self._claims_changes = False
        self._other_clients: OtherClients | None = None
        self._refusal: str | None = None
        """Why the working folder cannot be scanned, or None if it can."""

    def mark(self, number: int, provisional: bool, strict: bool) -> None:
        if self._refusal is None or strict:
            self._scan(None)
        if self._refusal is not None and strict:
            raise OSError(errno.EFBIG, self._refusal)
        for path, (entry, _) in list(self.journal.present.items()):
            if entry.refusal and (strict or not self._is_too_large(entry.size)):
                self._keep_again(path, strict)
        super().mark(number, provisional, strict)

    def _keep_again(self, path: str, strict: bool) -> None:
        """Try again to store a file, since there may be room now. An unreadable file is no error, even if `strict`."""
        status = self.tree.status(path)
        if status is not None and stat.S_ISREG(status.st_mode) and os.access(self.tree.reach(path), os.R_OK):
            self._note_present(path, status, whatever_size=True)
            refusal = self.journal.present[path][0].refusal
            if refusal and strict and not refusal.startswith("permission"):
                raise OSError(errno.ENOSPC, f"{self.tree.name(path)} cannot be kept: {refusal}")

    def before_cells(self, is_shared: bool = False) -> bool:
        """Record what others have changed since the last scan. Returns whether the folder can be scanned at all.

        `is_shared` says that the tracker runs in a kernel in which other clients may run cells.
        """
        if is_shared and self._other_clients is None:
            self._other_clients = OtherClients(self.journal.folder)
        if self._refusal is None:
            self._scan(None)
        self._check_unscanned_paths(None)
        return self._refusal is None

    def before_restoring(self) -> None:
        self.before_cells()

    def claim_changes(self) -> None:
        """Make every change that the next `after_cells` finds count as the cells' work."""
        self._claims_changes = True

    def after_cells(self, kernel: dict[str, Any] | None) -> None:
        """Record what the cells changed. `kernel` is the result of `scan_evidence.end`, or None if there is none."""
        if self._other_clients is not None:
            self._other_clients.stop()
            self._other_clients = None
        evidence = _Evidence()
        evidence.has_programs = self._claims_changes or not (kernel and kernel["is_complete"])
        self._claims_changes = False
        evidence.has_unaudited_writers = (
            kernel is None or kernel["has_unaudited_writers"] or evidence.has_programs
        )
        opened = {(device, inode) for device, inode in kernel["open"]} if kernel else set()
        evidence.open, self._open = self._open | opened, opened
        self._record_cells(evidence)

    def after_kill(self) -> None:
        super().after_kill()
        evidence = _Evidence()
        evidence.was_killed = evidence.has_unaudited_writers = True
        if self.journal.provisional:
            self._record_cells(evidence)

    def note_open_files(self, inodes: list[Any]) -> None:
        """Take the host's list of the files that the session's kernels have open for writing."""
        self._open = {(device, inode) for device, inode in inodes}

    def open_for_writing(self) -> Collection[tuple[int, int]]:
        return self._open

    def may_be_shared(self, database: str, number: int) -> bool:
        """Whether a program outside the cells may have written the database since the mark.

        If the cells have not connected again, the answer is yes: the kernel can then tell its own connection's
        commits from those of others, which a scan cannot.
        """
        is_others = self._is_open_in_host(database) or database in self.journal.marks[number].left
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

    # The evidence from the kernel

    def _record_cells(self, evidence: _Evidence) -> None:
        """Complete the evidence from the kernel's file, scan with it, and delete that file."""
        self.catch_up()
        newest = max(self.journal.marks, default=-1)
        outside: dict[str, FullStamp | None] = {}
        for when, kind, *arguments in self._read_evidence():
            path = arguments[0] if arguments else ""
            if kind in ("wrote", "original"):
                evidence.written[path] = when
                if (known := self.journal.present.get(path)) is not None:
                    evidence.written_inodes.add(known[0].inode)
            if kind == "original":
                entry = arguments[1] and Entry(*arguments[1])
                self.journal.store.adopt(entry)
                self.journal.apply("change", path, entry)
            elif kind == "named":
                evidence.named.add(path)
            elif kind == "named_outside":
                outside.setdefault(path, arguments[1] and tuple(arguments[1]))
            elif kind in ("program", "database"):
                evidence.has_programs |= kind == "program" and not evidence.was_killed
                self._databases.add(path)
                self._reopened[path] = newest
            elif kind == "other_client":
                evidence.has_other_clients = evidence.has_unaudited_writers = True
            elif kind == "connection":
                self.add_remaining(audit_hook.describe_connection(path))
            elif kind == "excluded" and (arguments[0] == ENVIRONMENT or arguments[2]):
                self.add_remaining(self.exclusions.describe_loss(*arguments[:2]))
        if evidence.has_programs:
            self._reopened[""] = newest
        if self._refusal is None:
            self._scan(evidence)
        self._check_unscanned_paths(evidence)
        if self._refusal is not None and evidence.has_unaudited_writers:
            self.add_remaining(
                f"What programs and compiled libraries wrote is not known, since {self._refusal}."
            )
        for path, stamp in outside.items():
            with contextlib.suppress(OSError):
                status = self.tree.status(path)
                if (
                    evidence.has_unaudited_writers
                    and path not in evidence.written
                    and (status and full_stamp(status)) != stamp
                ):
                    self.add_remaining(
                        f"{path} has changed, and is not undone, since it is outside the working folder."
                    )
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.journal.folder, EVIDENCE_FILE))

    def _read_evidence(self) -> Iterator[list[Any]]:
        with (
            contextlib.suppress(FileNotFoundError),
            open(os.path.join(self.journal.folder, EVIDENCE_FILE), "rb") as file,
        ):
            for line in file:
                with contextlib.suppress(ValueError):  # A full disk cut the line short.
                    yield json.loads(line)

    def _check_unscanned_paths(self, evidence: _Evidence | None) -> None:
        """Look for changes to the journal's paths that no scan covers, such as those outside the working folder."""
        journal = self.journal
        for path in journal.changed_paths() - journal.present.keys():
            with contextlib.suppress(OSError):
                status = self.tree.status(path)
                if journal.stamps.get(path, ()) == stamp_of(status):
                    continue
                if evidence is not None and self._is_cells_work(path, status, evidence):
                    journal.apply("doubt", path)
                    journal.apply("changed", {path: stamp_of(status)})
                else:
                    journal.apply("leave", path, OUTSIDE)

    # Scanning the folder

    def _scan(self, evidence: _Evidence | None) -> None:
        """Record each path that has changed since the last scan. `evidence` is None if no cell has run since."""
        self.catch_up()
        self.exclusions.forget_folders()
        header, present, started = self.journal.header, self.journal.present, time.monotonic()
        max_files, max_bytes = header["max_files"], header["max_bytes"]
        if self._is_around_every_cell:
            max_files = min(max_files, notebooks.MAX_SCANNED_FILES)
            max_bytes = min(max_bytes, notebooks.MAX_SCANNED_BYTES)
        try:
            listing = FolderListing(self.tree, self.exclusions, max_files)
            if evidence is None and not self.journal.marks:
                sizes = (stamp[1] for stamp in listing.stamps.values())
                if sum(size for size in sizes if not self._is_too_large(size)) > max_bytes:
                    raise OSError(errno.EFBIG, f"its files hold more than {max_bytes:,} bytes")
        except OSError as error:
            self._refusal = f"the working folder {self.tree.root} cannot be scanned: {reason_for(error)}"
            if evidence is not None:
                self.add_remaining(f"Files were not put back, since {self._refusal}.")
            return
        self._refusal, stamps, hidden = None, listing.stamps, tuple(listing.hidden)
        if evidence is not None:
            self._notice_exclusions(listing)
            # Compare these files by content. On Windows, a write that sets the time back keeps the stamp.
            self._recent.update({path: -math.inf for path in evidence.written if path not in self._recent})
        self._excluded = listing.excluded
        changed = [path for path, stamp in stamps.items() if path not in present or present[path][1] != stamp]
        changed += [path for path in present.keys() - stamps.keys() if not path.startswith(hidden)]
        changed += self._rewritten_with_same_stamp(stamps, started)
        for path in changed:
            with contextlib.suppress(OSError):
                self._on_difference(
                    path, None if self._is_saved_by_jupyter(path, stamps, evidence) else evidence
                )
        self._note_recent(changed, stamps)
        if changed:
            self.journal.tidy()

    def _is_too_large(self, size: int) -> bool:
        return self._is_around_every_cell and size > notebooks.MAX_COPIED_BYTES

    def _is_saved_by_jupyter(
        self, path: str, stamps: dict[str, FullStamp], evidence: _Evidence | None
    ) -> bool:
        """Whether a changed path is a notebook that was saved or renamed, and that Python did not write."""
        if (
            not (evidence and self.journal.is_for_notebook and notebooks.is_notebook(path))
            or path in evidence.written
        ):
            return False
        return path in stamps or any(
            stamp[3] == self.journal.present[path][0].inode for stamp in stamps.values()
        )

    def _notice_exclusions(self, listing: FolderListing) -> None:
        """Report an excluded path that the cells removed, and an environment that they created."""
        for path, kind in self._excluded.items():
            if kind != CACHE and path not in listing.excluded and path not in listing.stamps:
                self.add_remaining(self.exclusions.describe_loss(kind, path))
        for path in listing.excluded.keys() - self._excluded.keys():
            if listing.excluded[path] == ENVIRONMENT and self._excluded:
                self.add_remaining(self.exclusions.describe_loss(ENVIRONMENT, path))

    def _rewritten_with_same_stamp(self, stamps: dict[str, FullStamp], now: float) -> list[str]:
        """Return the recently changed files whose content differs although their stamp does not.

        That happens when a file is written twice within one step of the file system's clock.
        """
        found = []
        for path, since in list(self._recent.items()):
            entry, stamp = self.journal.present.get(path, (None, None))
            if entry is None or not stat.S_ISREG(entry.mode) or now - since > _clock_step_of(entry.modified):
                del self._recent[path]
            if entry is not None and entry.content and stamp == stamps.get(path):
                with contextlib.suppress(OSError):
                    if not self.journal.store.has_content(path, self.tree.status(path), entry):
                        found.append(path)
        return found

    def _note_recent(self, changed: list[str], stamps: dict[str, FullStamp]) -> None:
        """Add the newest changed files to `_recent`.

        Their times are compared with each other, because the file system's clock may differ from this machine's.
        """
        times = {path: stamps[path][2 if os.name == "nt" else 4] for path in changed if path in stamps}
        newest = max(times.values(), default=0)
        if os.name == "nt":  # This is the time of modification, which a program can set to the future.
            newest = min(newest, time.time_ns())
        for path, when in times.items():
            if when >= newest - _clock_step_of(stamps[path][2]) * 1e9:
                self._recent[path] = time.monotonic()

    def _on_difference(self, path: str, evidence: _Evidence | None) -> None:
        """Record one changed path as the cells' work, as of unknown author, or as someone else's."""
        journal, status = self.journal, self.tree.status(path)
        old = journal.present.get(path, (None, ()))[0]
        if journal.marks and journal.store.is_same(path, status, old):  # Only its times or link count differ.
            if path in journal.stamps:
                journal.apply("changed", {path: stamp_of(status)})
        elif journal.marks and evidence is not None and self._is_cells_work(path, status, evidence):
            journal.apply("change", path, old)
            journal.apply("doubt", path)
            journal.apply("changed", {path: stamp_of(status)})
        elif (
            journal.marks
            and evidence is not None
            and evidence.has_unaudited_writers
            and not self._is_open_in_host(group_of(path))
        ):
            journal.apply("change", path, old)
            # Whoever removed the file, bringing it back destroys nothing. But it could undo someone else's cell.
            if status is None and not evidence.has_other_clients:
                journal.apply("changed", {path: None})
            else:
                journal.apply("leave", path, UNKNOWN)
        elif journal.has_version(path):
            journal.apply("leave", path, OUTSIDE)
        self._note_present(path, status)

    def _is_cells_work(self, path: str, status: os.stat_result | None, evidence: _Evidence) -> bool:
        """Whether the evidence shows, or makes it likely, that the cells changed this path."""
        if evidence.has_other_clients:
            return False
        group = group_of(path)
        if path in evidence.written:
            is_later = (
                status is not None
                and not is_folder(status)
                and status.st_ctime > evidence.written[path] + _LAST_WRITE_SECONDS
            )
            return not (evidence.was_killed and is_later)
        if evidence.was_killed or self._is_open_in_host(group):
            return False
        if group in self._databases or self._inode_at(group) in evidence.open:
            return True
        old = self.journal.present.get(path)
        # The path is a hard link to a file that Python wrote.
        if old is not None and old[0].links > 1 and old[0].inode in evidence.written_inodes:
            return True
        if evidence.has_unaudited_writers and group in evidence.named:
            return True
        is_near_named = any(is_within(path, each) or is_within(each, path) for each in evidence.named)
        is_likely = evidence.has_programs or (evidence.has_unaudited_writers and is_near_named)
        # "Likely" is not enough for an existing database, where a wrong guess would undo another program's commit.
        return is_likely and not self._was_database(group)

    def _was_database(self, path: str) -> bool:
        status = self.tree.status(path)
        is_old = status is not None and path in self.journal.present and not self._is_new(path)
        return is_old and status is not None and is_database(self.journal, path, status)

    def _is_new(self, path: str) -> bool:
        return any(mark.earlier.get(path, True) is None for mark in self.journal.marks.values())

    def _is_open_in_host(self, group: str) -> bool:
        """Whether the host itself has the file open for writing, as it may have its log or its own database."""
        return not self._is_in_kernel and self._inode_at(group) in self.journal.store.open_here

    def _inode_at(self, path: str) -> tuple[int, int] | None:
        status = self.tree.status(path)
        return status and inode_of(status)

    def _note_present(self, path: str, status: os.stat_result | None, *, whatever_size: bool = False) -> None:
        """Store a path's present version, for the next scan to compare with."""
        if status is None:
            self.journal.apply("present", path, None, None)
            return
        limit = notebooks.MAX_COPIED_BYTES if self._is_around_every_cell and not whatever_size else math.inf
        entry = self.journal.store.keep(path, status, by_copy=True, max_size=limit)._replace(changed=0)
        self.journal.apply("present", path, entry, full_stamp(status))
        if self.journal.marks:
            self._recent[path] = time.monotonic()


def _clock_step_of(modified: int) -> float:
    """Guess the step of a file system's clock, in seconds, from a time in nanoseconds that it gave a file."""
    return _FINE_SECONDS if modified % 10**9 else _COARSE_SECONDS


class FolderListing:
    """The stamps of everything in the working folder. Raises `OSError` if the folder is too large or too deep.

    It may run in the host, with the host's rights, so it goes through `Tree` and follows no link. That is why it is
    apart from the walk behind `files.list`, in `_kernel/transfer/file_access.py`.

    Attributes:
        stamps: The `full_stamp` of each path.
        excluded: The outermost excluded paths, each with its kind of exclusion.
        hidden: The folders that were not looked into, each with a separator at its end. A path in one of these is
            missing from `stamps` even if it still exists.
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
        # This loop is nearly all of a scan's time, so `full_stamp` is written out for an ordinary file.
        stamps, kind_of, reach, folders = self.stamps, self._exclusions.kind_of, self._tree.reach, []
        start = os.path.join(os.path.dirname(reach(prefix + names[0])), "") if names else ""
        for name in names:
            path = prefix + name
            if kind := kind_of(path, name):
                self.excluded[path] = kind
                continue
            try:
                status = os.lstat(start + name)
            except FileNotFoundError:
                continue
            except PermissionError:
                self.hidden.append(prefix)
                return
            if stat.S_ISREG(status.st_mode):
                stamps[path] = (
                    status.st_mode,
                    status.st_size,
                    status.st_mtime_ns,
                    status.st_ino,
                    status.st_ctime_ns,
                )
                continue
            stamps[path] = full_stamp(status)
            if is_folder(status):
                folders.append(path)
        for path in folders:
            self._visit(path, depth + 1)
