"""One attempt through its checks."""

from __future__ import annotations

from collections.abc import Sequence

from langcode.agent._checks.context import CheckContext
from langcode.agent._checks.kinds import Check, judge
from langcode.agent._events import CheckFinished
from langcode.agent._records import Attempt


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
