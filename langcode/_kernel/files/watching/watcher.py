"""The tracker of a session whose kernels have loaded the seccomp filter."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Collection
from typing import Any

from ..planning import RestorePlan
from ..tracker import Tracker
from ..versions import inode_of
from . import holders
from .attribution import WriteAttribution
from .writes import WriteRecorder


class WatchTracker(Tracker):
    """A tracker that learns of each write beforehand. The supervisor's thread passes paused calls to `writes`.

    Attributes:
        tags: The tags of the kernels whose writes belong in this journal.
        is_paused: See `pause`.
        refuses_connections: Whether a cell's `connect` is to fail, as in a preview.
        has_refused_connection: Whether a `connect` has failed for that reason.
    """

    def __init__(self, folder: str, header: dict[str, Any]) -> None:
        super().__init__(folder, header)
        self.tags: set[int] = set()
        self.is_paused = self.refuses_connections = self.has_refused_connection = False
        self.attribution = WriteAttribution(self.journal, self._files_open_for_writing)
        self.writes = WriteRecorder(self.attribution, self.exclusions)
        self._unwatched: dict[int, bytes] = {}
        """The cells' processes that started before the filter was loaded, each with its last `activity_of`."""
        if self.was_reopened:
            self.after_kill()

    def add_kernel(self, tag: int, pid: int, is_new: bool) -> None:
        """Count the writes of a kernel and its children as the cells'.

        `is_new` says that the kernel has only just loaded the filter, so that its running children do not have it.
        """
        self.tags = {tag, *(each for each in self.tags if holders.processes_of([each]))}
        if is_new:
            self._unwatched.update({each: b"" for each in holders.processes_of([tag]) if each != pid})
        if (
            self.tree.mounts is not None
        ):  # The new kernel may be in a new sandbox, with other private folders.
            self.tree.set_sandbox_root(os.open(f"/proc/{pid}/root", os.O_PATH))

    def pause(self, is_paused: bool) -> None:
        """Stop or resume recording the writes of the kernel's main thread, which does `files.write` for the host."""
        self.is_paused = is_paused

    def refuse_connections(self, refuses: bool) -> bool:
        """Start or stop refusing the cells' connections. Returns whether any was refused since the last call."""
        has_refused = self.has_refused_connection
        self.refuses_connections, self.has_refused_connection = refuses, False
        return has_refused

    def _files_open_for_writing(self) -> dict[str, holders.FileHolders]:
        return holders.written_by(holders.processes_of(self.tags))

    def forget_folders(self) -> None:
        self.tree.forget_folders()
        self.attribution.events.forget_folders()
        self.exclusions.forget_folders()

    def catch_up(self) -> None:
        self._look_at_unwatched()
        self.attribution.close_finished()
        self.forget_folders()

    def _look_at_unwatched(self) -> None:
        """Report each process without the filter that has read or written anything since it was last looked at."""
        for pid, before in list(self._unwatched.items()):
            self._unwatched[pid] = now = holders.activity_of(pid)
            if before and now != before:
                self.journal.add_remaining(
                    f"Process {pid} was started before files were watched, so what it wrote is not known."
                )
            if not now:
                del self._unwatched[pid]

    def after_marking(self, strict: bool) -> None:
        for path, holding in self._files_open_for_writing().items():
            with contextlib.suppress(FileNotFoundError):
                if self.journal.has_version(path) or not self.exclusions.find(path):
                    self.attribution.keep_open_file(path, holding, strict)

    def keep_open_files(self) -> None:
        """Store the files that the cells have open for writing, for the marks that have no entry for them.

        That is needed for a new kernel, which opened its files before it was added, and after a restore, which
        removes the entries of the files that it put back.
        """
        if self.journal.marks:
            with contextlib.suppress(OSError):
                self.after_marking(strict=False)

    def open_for_writing(self) -> Collection[tuple[int, int]]:
        return [inode_of(status) for status in map(self.tree.status, self.attribution.paths) if status]

    def may_be_shared(self, database: str, number: int) -> bool:
        status = self.tree.status(database)
        if status is None or self.attribution.was_shared(database, number):
            return True
        return holders.is_written_by_others(status, self.tags)

    def may_be_reopened(self, database: str, number: int) -> bool:
        return self.attribution.was_reopened(database, number)

    def look_for_other_writers(self, plan: RestorePlan) -> None:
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
        changed = self.journal.changed_paths()
        self.attribution.stamp(list(changed.difference(self.journal.stamps, self.attribution.paths)))

    def after_restoring(self, touched: Collection[str]) -> None:
        self.attribution.skip_events_of(touched)
        self.forget_folders()
        for path in touched:
            if self.journal.has_version(path):
                self.attribution.events.watch(os.path.dirname(path))
        self.keep_open_files()

    def drop(self, number: int) -> None:
        super().drop(number)
        if not self.journal.marks:
            self.attribution.clear()
            self.writes = WriteRecorder(self.attribution, self.exclusions)
