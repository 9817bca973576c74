"""The tracker of a session whose kernels have the filter."""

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
from .attribution import Accounts
from .writes import Writes


class WatchTracker(Tracker):
    """`keeper.py` gives it the paused calls, through `writes`.

    Attributes:
        tags: Those of the kernels whose writes these are.
    """

    def __init__(self, folder: str, header: dict[str, Any]) -> None:
        super().__init__(folder, header)
        self.tags: set[int] = set()
        self.is_paused = self.refuses_connections = self.has_refused_connection = False
        self.accounts = Accounts(self.journal, self._written)
        self.writes = Writes(self.accounts, self.exclusions)
        self._unwatched: dict[int, bytes] = {}
        """The cells' processes that lack the filter, each with its activity when it was last looked at."""
        if self.was_reopened:
            self.after_kill()

    def add_kernel(self, tag: int, pid: int, is_new: bool) -> None:
        """`is_new` says that it has only now loaded the filter, so that its running children lack it."""
        self.tags = {tag, *(each for each in self.tags if holders.processes_of([each]))}
        if is_new:
            self._unwatched.update({each: b"" for each in holders.processes_of([tag]) if each != pid})
        if self.tree.mounts is not None:  # The sandbox may be a new one.
            self.tree.set_sandbox_root(os.open(f"/proc/{pid}/root", os.O_PATH))

    def pause(self, is_paused: bool) -> None:
        """Stop or resume recording the writes of the kernel's main thread, which does `files.write` for the host."""
        self.is_paused = is_paused

    def refuse_connections(self, refuses: bool) -> bool:
        """Start or stop refusing the cells' connections. Returns whether any was refused since the last call."""
        has_refused = self.has_refused_connection
        self.refuses_connections, self.has_refused_connection = refuses, False
        return has_refused

    def _written(self) -> dict[str, holders.FileHolders]:
        return holders.written_by(holders.processes_of(self.tags))

    def forget_folders(self) -> None:
        self.tree.forget_folders()
        self.accounts.events.forget_folders()
        self.exclusions.forget_folders()

    def catch_up(self) -> None:
        self._look_at_unwatched()
        self.accounts.close_finished()
        self.forget_folders()

    def _look_at_unwatched(self) -> None:
        for pid, before in list(self._unwatched.items()):
            self._unwatched[pid] = now = holders.activity_of(pid)
            if before and now != before:
                self.journal.remark(
                    f"Process {pid} was started before files were watched, so what it wrote is not known."
                )
            if not now:
                del self._unwatched[pid]

    def after_marking(self, strict: bool) -> None:
        for path, holding in self._written().items():
            with contextlib.suppress(FileNotFoundError):
                if self.journal.has(path) or not self.exclusions.find(path):
                    self.accounts.hold(path, holding, strict)

    def hold_open_files(self) -> None:
        """A new kernel has opened its files before it was known, and a restore has used up what was kept of them."""
        if self.journal.marks:
            with contextlib.suppress(OSError):
                self.after_marking(strict=False)

    def open_for_writing(self) -> Collection[tuple[int, int]]:
        return [inode_of(status) for status in map(self.tree.status, self.accounts.paths) if status]

    def may_be_shared(self, database: str, number: int) -> bool:
        status = self.tree.status(database)
        if status is None or self.accounts.was_shared(database, number):
            return True
        return holders.is_written_by_others(status, self.tags)

    def may_be_reopened(self, database: str, number: int) -> bool:
        return self.accounts.was_reopened(database, number)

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
        self.accounts.stamp(list(changed.difference(self.journal.stamps, self.accounts.paths)))

    def after_restoring(self, touched: Collection[str]) -> None:
        self.accounts.skip_events_of(touched)
        self.forget_folders()
        for path in touched:
            if self.journal.has(path):
                self.accounts.events.watch(os.path.dirname(path))
        self.hold_open_files()

    def drop(self, number: int) -> None:
        super().drop(number)
        if not self.journal.marks:
            self.accounts.clear()
            self.writes = Writes(self.accounts, self.exclusions)
