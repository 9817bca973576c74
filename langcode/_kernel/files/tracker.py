"""The requests that the host can make of a journal, such as `mark` and `restore`. Arguments and results are JSON."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from typing import Any, TypedDict

from . import describing, places
from .excluding import Exclusions
from .journal import Journal, Mark
from .planning import OUTSIDE, UNKNOWN, RestorePlan
from .tree import is_folder, stamp_of
from .undoing import FileRestore
from .versions import inode_of

_REPORTED_PATHS = 1_000
_PATHS_IN_NOTICE = 8
_LAST_WRITE_SECONDS = 0.5
"""After a kill, a change counts as a cell's only if it came this soon after the journal was last touched."""


class RestoreOutcome(TypedDict):
    """What `Tracker.restore` did.

    Attributes:
        files_left: As in `RestoreReport`.
        kept: As in `RestoreReport`.
        remaining: As in `RestoreReport`.
        undone: The names of the paths that went back.
        remade: The paths that were created anew, so that a process that has one open must open it again.
        shared: Those of the kernel's open databases that another program may have written.
    """

    files_left: dict[str, str]
    kept: dict[str, str]
    remaining: list[str]
    undone: list[str]
    remade: list[str]
    shared: list[str]


class Tracker:
    """Owns one journal, and takes and restores its marks.

    The subclasses `WatchTracker` and `ScanTracker` find out what cells write. This class records no writes by itself,
    which is enough to restore the journal of a watched session that was killed.

    Args:
        folder: The journal's folder.
        header: Used to create the journal if the folder has none. It has `root`, `mounts`, `ours` and the fields of
            `FileTracking`.
        lock: The journal's lock, if the caller has taken it already.
    """

    cannot_tell_authors = False
    """Whether any change may be someone else's. Even an open database is then copied before the kernel restores it."""

    def __init__(
        self, folder: str, header: dict[str, Any] | None, lock: places.JournalLock | None = None
    ) -> None:
        self.was_reopened = os.path.exists(places.journal_file(folder))
        self.is_released = False
        if not self.was_reopened:
            places.prepare(places.home_of(folder))
            os.makedirs(folder, mode=0o700, exist_ok=True)
        self.lock = lock or places.JournalLock(folder)
        if lock is None:
            self.lock.share()
        try:
            self.journal = Journal(folder, None if self.was_reopened else header)
        except BaseException:
            self.lock.close()
            raise
        self.tree, given = self.journal.tree, self.journal.header
        ours = [places.home_of(folder), *given["ours"]]
        self.exclusions = Exclusions(
            self.tree, given["exclude"], given["default_excludes"], ours, self.journal.is_for_notebook
        )

    # What a subclass overrides

    def catch_up(self) -> None:
        """Bring the journal up to date with what cells have done."""

    def after_kill(self) -> None:
        """Decide about the paths that cells were still writing when the journal's last owner was killed.

        A file that changed after the kill is left. Any other is doubtful, and can go back.
        """
        journal = self.journal
        end = journal.last_touched + _LAST_WRITE_SECONDS
        for path in journal.changed_paths() - journal.stamps.keys():
            with contextlib.suppress(OSError):
                status = self.tree.status(path)
                if status is not None and not is_folder(status) and status.st_ctime > end:
                    journal.apply("leave", path, OUTSIDE)
                else:
                    journal.apply("doubt", path)
                    journal.apply("changed", {path: stamp_of(status)})

    def after_marking(self, strict: bool) -> None:
        """Store the files that may change without notice after a new mark. Raises `OSError` if that fails."""

    def open_for_writing(self) -> Collection[tuple[int, int]]:
        """Return the device and inode of each file that the cells have open for writing."""
        return ()

    def may_be_shared(self, database: str, number: int) -> bool:
        """Whether another program may have written a database that the kernel has open, since mark `number`."""
        return True

    def may_be_reopened(self, database: str, number: int) -> bool:
        """Whether the cells may have written a database through a connection that they made after mark `number`."""
        return True

    def look_for_other_writers(self, plan: RestorePlan) -> None:
        """Mark as doubtful the plan's paths that some process has open for writing."""

    def before_restoring(self) -> None:
        self.catch_up()

    def after_restoring(self, touched: Collection[str]) -> None:
        """Take note of the paths that a restore wrote, so that they are not mistaken for someone else's changes."""

    def after_unlocking(self, folders: Collection[str]) -> None:
        """Record what cells did inside these folders, which could not be read until a restore unlocked them."""

    # The host's requests

    def answer(self, method: str, request: dict[str, Any]) -> Any:
        """Call the method that the host has named, with the request's `args` and `kwargs`.

        This is the receiving end of `JournalClient.ask`, where mypy checks the method and its arguments. The request
        may also have the host's list of `marks`.
        """
        if "marks" in request:
            self._match_marks(request["marks"])
        return getattr(self, method)(*request.get("args", ()), **request.get("kwargs", {}))

    def mark(self, number: int, provisional: bool, strict: bool) -> None:
        """Add a mark for the files as they are now.

        If `strict`, a file that cannot be stored raises `OSError`. Otherwise a restore reports that file as left.
        """
        self.catch_up()
        self.journal.record("mark", number)
        try:
            self.journal.set_provisional(number, provisional)
            self.after_marking(strict)
        except BaseException:
            self.drop(number)
            raise

    def _match_marks(self, marks: list[list[Any]]) -> None:
        """Adopt the host's list of marks, each a number and whether it is provisional. A `drop` may have been lost."""
        known = dict(map(tuple, marks))
        for number in self.journal.marks.keys() - known.keys():
            self.drop(number)
        for number in self.journal.provisional:
            self.journal.set_provisional(number, known[number])

    def add_remaining(self, sentence: str) -> None:
        self.journal.add_remaining(sentence)

    def drop(self, number: int) -> None:
        """Forget a mark, and delete the versions that only this mark needed."""
        self.journal.set_provisional(number, False)
        self.journal.apply("drop", number)
        self.journal.tidy()

    def changes(self, number: int) -> tuple[list[list[str]], list[str]]:
        """Return the rows of `describing.describe` for a mark, and sentences about what the rows may be missing."""
        self.catch_up()
        mark = self.journal.marks[number]
        plan = RestorePlan(self.journal, mark, self.exclusions)
        rows, unknown = describing.describe(self.journal, mark, plan), list(mark.remaining)
        if len(rows) == describing.MAX_CHANGES:
            unknown.append(f"Only the first {len(rows):,} changed files are listed.")
        for reason, title in (
            (OUTSIDE, "Someone else has changed these too"),
            (UNKNOWN, "A cell may have changed these"),
        ):
            paths = [path for path in plan.left if path in mark.left and mark.left[path][0] == reason]
            if names := [self.tree.name(path) for path in paths]:
                unknown.append(f"{title}: {', '.join(sorted(names)[:10])}.")
        return rows, unknown

    def restore(
        self,
        number: int,
        plain: list[str] | None = None,
        databases: Collection[str] = (),
        for_other_session: bool = False,
        keep_earlier: bool = False,
    ) -> RestoreOutcome:
        """Undo what cells did since a mark.

        Args:
            number: The mark.
            plain: The open files that may be put back, because the kernel rewinds their writers. Other open files
                are left. None lets every open file go back.
            databases: The open databases that the kernel puts back itself, through their connections.
            for_other_session: The restore only swaps a fork's files in or out. An open file is then left even if the
                cells created it.
            keep_earlier: Keep the earlier version of every file that is left, because the journal is about to be
                deleted.
        """
        self.before_restoring()
        mark = self.journal.marks[number]
        was_provisional, restore = number in self.journal.provisional, FileRestore(self.journal, mark)
        with contextlib.suppress(OSError):  # If this restore is killed, the next session will finish it.
            self.journal.set_provisional(number, True)
        try:
            in_use: set[tuple[int, int]] = set()
            if plain is not None:
                looked_after = {inode_of(status) for status in map(self.tree.status, plain) if status}
                in_use |= set(self.open_for_writing()) - looked_after
            shared = [path for path in databases if self.may_be_shared(path, number)]
            unclear = {path for path in shared if self.may_be_reopened(path, number)}
            if restore.unlock_folders():
                self.after_unlocking(restore.touched)
            plan = self._plan(mark, in_use, databases, for_other_session)
            if restore.move_folders_back(plan):
                plan = self._plan(mark, in_use, databases, for_other_session)
            if self.cannot_tell_authors:
                shared += restore.keep_databases(plan.skipped - {*shared})
            restore.carry_out(plan)
            restore.keep_earlier_versions(of_all=keep_earlier)
            restore.left.update(dict.fromkeys(unclear & plan.skipped, "someone else may have changed it too"))
        finally:
            self.after_restoring(restore.touched)
            if not was_provisional:
                self.journal.set_provisional(number, False)
            self.journal.tidy()
        return {
            "files_left": self._by_name(restore.left),
            "kept": self._by_name(restore.kept),
            "remaining": mark.remaining,
            "remade": restore.remade[:_REPORTED_PATHS],
            "shared": shared,
            "undone": sorted(map(self.tree.name, restore.touched - restore.left.keys()))[:_REPORTED_PATHS],
        }

    def _plan(
        self, mark: Mark, in_use: set[tuple[int, int]], databases: Collection[str], for_other_session: bool
    ) -> RestorePlan:
        plan = RestorePlan(self.journal, mark, self.exclusions)
        plan.drop_unsafe_steps(in_use, databases, spares_new=for_other_session)
        self.look_for_other_writers(plan)
        return plan

    def _by_name(self, paths: dict[str, str]) -> dict[str, str]:
        """Key the paths by their names for a report, sorted and cut to `_REPORTED_PATHS`."""
        named = sorted((self.tree.name(path), text) for path, text in paths.items())
        if len(named) > _REPORTED_PATHS:
            return {**dict(named[:_REPORTED_PATHS]), f"{len(named) - _REPORTED_PATHS:,} more": named[-1][1]}
        return dict(named)

    def release(self) -> None:
        """Close the journal and release its lock. The journal stays on disk."""
        self.is_released = True
        self.journal.close()
        self.lock.close()

    def close(self) -> None:
        """Go back to the oldest provisional mark, if there is one, and delete the journal.

        What was undone is written in a notice for the next session in this working folder. If the undo raises an
        exception, the journal stays on disk for that session to try again.
        """
        try:
            numbers = self.journal.provisional
            if numbers and (notice := self._undo_unfinished_work(min(numbers))):
                path = f"{self.journal.folder}.txt"
                with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(notice)
        finally:
            self.release()
        places.remove_journal(self.journal.folder)

    def _undo_unfinished_work(self, number: int) -> str:
        """Restore a provisional mark, and return a notice for the user. It is empty if no file had changed."""
        mark = self.journal.marks[number]
        for path in [path for path in mark.earlier if self.tree.is_private(path)]:
            del mark.earlier[path]  # The path vanished with its sandbox.
        outcome = self.restore(number, keep_earlier=True)
        parts = {
            "These files are back as they were": outcome["undone"],
            "These were left as they are": [f"{name} ({why})" for name, why in outcome["files_left"].items()],
            "Other versions are kept": [f"{name} ({place})" for name, place in outcome["kept"].items()],
        }
        sentences = [f"{title}: {_listing(names)}." for title, names in parts.items() if names]
        start = "An earlier session here ended in the middle of a preview, a dry run or an attempt."
        return " ".join([start, *sentences]) if sentences else ""


def _listing(names: list[str]) -> str:
    return ", ".join(names[:_PATHS_IN_NOTICE]) + (", and more" if len(names) > _PATHS_IN_NOTICE else "")
