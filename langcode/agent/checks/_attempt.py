"""One attempt through its checks, and the kernel put back if the attempt is not to stay."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from langcode.agent._events import CheckFinished
from langcode.agent._records import Attempt
from langcode.agent._source import names
from langcode.agent.checks._context import CheckContext
from langcode.agent.checks._kinds import Check, judge
from langcode.errors import CheckpointError, SessionClosedError
from langcode.jupyter import RestoreReport
from langcode.jupyter.adapter import ExecutorAdapter, release


async def run_checks(attempt: Attempt, checks: Sequence[Check], context: CheckContext) -> None:
    """Fill in the attempt's verdicts, up to the first failure."""
    assert attempt.solution is not None
    for check in checks:
        if (verdict := await judge(check, attempt.solution, context)) is None:
            continue
        attempt.verdicts.append(verdict)
        attempt.result, attempt.state_lost, attempt.value = context.result, context.state_lost, context.value
        await context.emit(CheckFinished(verdict=verdict))
        if not verdict.passed:
            break


@dataclass
class Rollback:
    """The way back to before an attempt.

    Attributes:
        point: The executor's checkpoint, unless there is an `obstacle`.
        obstacle: Why there is no checkpoint.
        files_obstacle: Why the checkpoint does not cover files, if it was asked to.
        is_wanted: Set this to False to let the attempt stay.
    """

    point: Any = None
    obstacle: str | None = None
    files_obstacle: str | None = None
    is_wanted: bool = True


async def prepare_rollback(executor: ExecutorAdapter, *, files: bool) -> Rollback:
    """Take a checkpoint. With `files`, it covers the working folder if it can, tracked or not."""
    rollback = Rollback()
    if files:
        try:
            rollback.point = await executor.checkpoint(files=True)
            if not getattr(rollback.point, "covers_files", False):
                rollback.files_obstacle = "The executor's checkpoints do not cover files."
            return rollback
        except CheckpointError as error:
            rollback.files_obstacle = str(error)
    try:
        rollback.point = await executor.checkpoint()
    except CheckpointError as error:
        rollback.obstacle = str(error)
    return rollback


@contextlib.asynccontextmanager
async def rolled_back(
    attempt: Attempt, executor: ExecutorAdapter, *, files: bool = False
) -> AsyncIterator[Rollback]:
    """Undo what the block does, even if it is cancelled or raises, and note on the attempt how that went."""
    rollback = await prepare_rollback(executor, files=files)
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
    assert attempt.solution is not None
    attempt.rollback_error = rollback.obstacle
    if rollback.obstacle is not None:
        return
    try:
        report = await executor.restore(rollback.point)
    except (CheckpointError, SessionClosedError) as error:
        attempt.rollback_error = str(error)
        return
    attempt.state_lost = False
    attempt.files_rolled_back = getattr(rollback.point, "covers_files", False)
    if isinstance(report, RestoreReport) and str(report):
        attempt.warnings.append(str(report))
        # A file that someone else wrote meanwhile is left too, and is not the attempt's.
        own = {each.name for each in attempt.changes.files} if attempt.changes else report.files_left.keys()
        attempt.files_rolled_back &= own.isdisjoint(report.files_left)
        changed = [change.name for change in attempt.changes.variables] if attempt.changes else []
        used = set(changed).union(*names(attempt.solution.source))
        if report.missing or used & report.uncopied.keys():
            attempt.rollback_error = f"The rollback was partial. {report}"
    attempt.rolled_back = attempt.rollback_error is None
