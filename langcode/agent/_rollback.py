"""Putting the kernel and its files back after an attempt, and judging what did not go back."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

import anyio

from langcode.agent._records import Attempt
from langcode.errors import CheckpointError, SessionClosedError
from langcode.jupyter import Changes, RestoreReport
from langcode.jupyter._adapter import ExecutorAdapter, release


@dataclass
class Rollback:
    """The way back to before an attempt.

    Attributes:
        point: The executor's checkpoint, unless there is an `obstacle`.
        obstacle: Why there is no checkpoint.
        files_obstacle: Why the checkpoint could not cover files, although it should.
        is_wanted: Set this to False to let the attempt stay.
    """

    point: Any = None
    obstacle: str | None = None
    files_obstacle: str | None = None
    is_wanted: bool = True

    @property
    def covers_files(self) -> bool:
        """Whether a restore puts files back too."""
        return bool(getattr(self.point, "covers_files", False))


async def prepare_rollback(
    executor: ExecutorAdapter, *, files: bool | None = None, provisional: bool = False
) -> Rollback:
    """Take a checkpoint as `ExecutorAdapter.checkpoint` does, or else one of the variables alone."""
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
    """Undo what the block does, even if it is cancelled or raises, and note on the attempt how that went."""
    rollback = await prepare_rollback(executor, files=files, provisional=True)
    try:
        yield rollback
    finally:
        with anyio.CancelScope(shield=True):
            try:
                if rollback.is_wanted:
                    await _roll_back(attempt, executor, rollback)
            finally:
                await release(rollback.point)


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
    if not isinstance(report, RestoreReport):  # Someone else's executor, whose restore is trusted.
        attempt.rolled_back = True
        return
    attempt.report, attempt.rolled_back = report, report.complete
    attempt.files_rolled_back = rollback.covers_files and not report.files_left
    if not report.complete:
        attempt.rollback_error = str(replace(report, kept={}))
    if report.kept:
        attempt.warnings.append(str(RestoreReport(kept=report.kept)))


def data_left_changed(attempt: Attempt, rollback: Rollback) -> list[str]:
    """The variables and files that were there before an attempt, and that its rollback left changed.

    A value that only may have changed, such as a connection that the code used, is not among them. Nor are
    files, if the caller has turned their rollback off.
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
    """Whether the next candidate would find the variables and files as this one found them."""
    changes, report = attempt.changes, attempt.report
    if attempt.rolled_back:
        return True
    if changes is None or attempt.state_lost:
        return False
    if report is None:
        return rollback.obstacle is not None and not data_left_changed(attempt, rollback)
    # No rollback takes back a call of a tool, and whoever gives an agent tools knows that.
    return bool(changes.calls) and not (report.missing or report.uncopied or report.files_left)
