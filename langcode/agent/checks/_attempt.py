"""One attempt through its checks, and the kernel put back if the attempt is not to stay."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import anyio

from langcode.agent._events import CheckFinished
from langcode.agent._records import Attempt
from langcode.agent.checks._context import CheckContext
from langcode.agent.checks._kinds import Check, judge
from langcode.errors import CheckpointError, SessionClosedError
from langcode.jupyter.adapter import release


async def run_checks(attempt: Attempt, checks: Sequence[Check], context: CheckContext) -> None:
    """Fill in the attempt's verdicts, up to the first failure."""
    assert attempt.solution is not None
    attempt.verdicts = []
    for check in checks:
        verdict = await judge(check, attempt.solution, context)
        attempt.verdicts.append(verdict)
        attempt.result, attempt.state_lost = context.result, context.state_lost
        await context.emit(CheckFinished(verdict=verdict))
        if not verdict.passed:
            break


async def check_or_undo(
    attempt: Attempt, checks: Sequence[Check], context: CheckContext, should_stay: Callable[[Attempt], bool]
) -> bool:
    """Say whether the attempt stays. One that is cancelled, or whose check raises, is rolled back too."""
    point, obstacle, stays = None, None, False
    try:
        point = await context.executor.checkpoint()
    except CheckpointError as error:
        obstacle = str(error)
    try:
        await run_checks(attempt, checks, context)
        stays = should_stay(attempt)
    finally:
        if obstacle is None:
            try:
                if not stays:
                    with anyio.CancelScope(shield=True):
                        await context.executor.restore(point)
                    attempt.state_lost = False
            except (CheckpointError, SessionClosedError) as error:
                obstacle = str(error)
            finally:
                await release(point)
        attempt.rolled_back = not stays and obstacle is None
        attempt.rollback_error = None if stays else obstacle
    return stays
