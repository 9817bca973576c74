"""Undoing an attempt, and working out what the rollback failed to undo."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

import anyio

from langcode.agent._records import Attempt
from langcode.errors import CheckpointError, SessionClosedError
from langcode.jupyter import Changes, RestoreReport
from langcode.jupyter._adapter import ExecutorAdapter, release, release_soon


@dataclass
class Rollback:
    """The checkpoint from before an attempt, or the reason why there is none.

    Attributes:
        point: The executor's checkpoint. None if there is an `obstacle`.
        obstacle: Why no checkpoint could be taken.
        files_obstacle: Why the checkpoint covers only variables, although files were wanted too.
        is_wanted: Whether `rolled_back` will restore the checkpoint. Set this to False to keep the attempt.
    """

    point: Any = None
    obstacle: str | None = None
    files_obstacle: str | None = None
    is_wanted: bool = True

    @property
    def covers_files(self) -> bool:
        """Whether restoring the checkpoint puts files back too."""
        return bool(getattr(self.point, "covers_files", False))


async def prepare_rollback(
    executor: ExecutorAdapter, *, files: bool | None = None, provisional: bool = False
) -> Rollback:
    """Take a checkpoint with `ExecutorAdapter.checkpoint`. If that fails, try for one that covers only variables."""
    try:
        return Rollback(await executor.checkpoint(files=files, provisional=provisional))
    except CheckpointError as error:
        files_obstacle = str(error)
    try:
        return Rollback(await executor.checkpoint(files=False), files_obstacle=files_obstacle)
    except CheckpointError as error:
        return Rollback(obstacle=str(error))


@contextlib.asynccontextmanager
async def rolled_back(
    attempt: Attempt, executor: ExecutorAdapter, *, files: bool | None = None
) -> AsyncIterator[Rollback]:
    """Undo what the block does, even if it is cancelled or raises, and record the outcome in the attempt."""
    rollback = await prepare_rollback(executor, files=files, provisional=True)
    try:
        yield rollback
    finally:
        with anyio.CancelScope(shield=True):
            try:
                if rollback.is_wanted:
                    await _roll_back(attempt, executor, rollback)
            finally:
                await release_soon(rollback.point)


async def _roll_back(attempt: Attempt, executor: ExecutorAdapter, rollback: Rollback) -> None:
    attempt.rollback_error = rollback.obstacle
    if rollback.obstacle is not None:
        return
    try:
        report = await executor.restore(rollback.point)
    except (CheckpointError, SessionClosedError) as error:
        attempt.rollback_error = str(error)
        return
    attempt.state_lost = False
    if not isinstance(report, RestoreReport):  # Other executors give no report, so their restore is trusted.
        attempt.rolled_back = True
        return
    attempt.report, attempt.rolled_back = report, report.complete
    attempt.files_rolled_back = rollback.covers_files and not report.files_left
    if not report.complete:
        attempt.rollback_error = str(replace(report, kept={}))
    if report.kept:
        attempt.warnings.append(str(RestoreReport(kept=report.kept)))


async def set_aside(executor: ExecutorAdapter, rollback: Rollback) -> Any:
    """Take a checkpoint of what an attempt did, so that `bring_back` can follow its rollback.

    Returns None if either checkpoint falls short. The only way back to the attempt would then be to run it again.
    """
    if rollback.obstacle is not None:
        return None
    aside = await prepare_rollback(executor, files=rollback.covers_files)
    if aside.obstacle or aside.files_obstacle or getattr(aside.point, "uncopied", None):
        await release(aside.point)
        return None
    return aside.point


async def bring_back(attempt: Attempt, point: Any, executor: ExecutorAdapter) -> list[str]:
    """Restore the checkpoint from `set_aside`, and return any warning of that restore. Raises `CheckpointError`."""
    with anyio.CancelScope(shield=True):
        report = str(await executor.restore(point) or "")
    attempt.rolled_back = attempt.files_rolled_back = False
    attempt.rollback_error = attempt.report = None
    return [report] if report else []


def data_left_changed(attempt: Attempt, rollback: Rollback) -> list[str]:
    """Return the variables and files that existed before the attempt, and that its rollback left changed.

    Only changes that are known count, so a connection that the code merely used is left out. Files are left out
    too if the caller turned their rollback off with `track_files=False`.
    """
    if attempt.rollback_error is None:
        return []
    changes, report = attempt.changes or Changes(), attempt.report
    if report is None:
        variables = () if attempt.state_lost else changes.variables
        return [each.name for each in (*variables, *changes.files) if each.kind != "added"]
    changed = [each.name for each in changes.variables if each.kind == "changed"]
    new_files = {each.name for each in changes.files if each.kind == "added"}
    files = report.files_left if rollback.covers_files or rollback.files_obstacle else {}
    return [
        *(name for name in changed if name in report.uncopied or name in report.missing),
        *(path for path in files if path not in new_files),
    ]


def leaves_same_start(attempt: Attempt, rollback: Rollback) -> bool:
    """Whether the next candidate would start from the same variables and files as this attempt did."""
    changes, report = attempt.changes, attempt.report
    if attempt.rolled_back:
        return True
    if changes is None or attempt.state_lost:
        return False
    if report is None:
        return rollback.obstacle is not None and not data_left_changed(attempt, rollback)
    # A call of a tool makes any rollback incomplete. The caller who gave the tools expects that, so it is allowed.
    return bool(changes.calls) and not (report.missing or report.uncopied or report.files_left)
