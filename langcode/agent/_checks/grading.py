"""`grade`: the checks of an attempt, for code that no model wrote."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from langcode._support.arguments import Duration, to_seconds
from langcode._support.loops import callers
from langcode.agent._checks.attempt import run_checks
from langcode.agent._checks.context import CheckContext
from langcode.agent._checks.kinds import CheckLike, as_checks, suite_check
from langcode.agent._records import Attempt, Solution
from langcode.agent._rollback import rolled_back
from langcode.errors import UsageTypeError
from langcode.jupyter import AsyncJupyter, Executor
from langcode.jupyter._adapter import ExecutorAdapter

DEFAULT_TIMEOUT = 60_000
"""The milliseconds that each cell and each test may take."""


async def agrade(
    code: str | Solution,
    tests: str | None = None,
    jupyter: Executor | None = None,
    *,
    checks: Sequence[CheckLike] | None = None,
    timeout: Duration | None = DEFAULT_TIMEOUT,
    roll_back: bool = True,
) -> Attempt:
    """`grade`, for asyncio and trio. It takes, returns and raises the same."""
    if not isinstance(code, str | Solution):
        raise UsageTypeError(f"code must be a string or a Solution, not {type(code).__name__}.")
    seconds = to_seconds(timeout) or math.inf
    steps = as_checks(checks) + ([] if tests is None else [suite_check("tests", tests)])
    attempt = Attempt(solution=Solution.from_source(code) if isinstance(code, str) else code)
    async with contextlib.AsyncExitStack() as stack:
        if jupyter is None:
            jupyter = await stack.enter_async_context(AsyncJupyter.local())
        held = await stack.enter_async_context(ExecutorAdapter(jupyter).hold(seconds))
        if roll_back:
            await stack.enter_async_context(rolled_back(attempt, held))
        await run_checks(attempt, steps, CheckContext(held, seconds))
    return attempt


def grade(
    code: str | Solution,
    tests: str | None = None,
    jupyter: Executor | None = None,
    *,
    checks: Sequence[CheckLike] | None = None,
    timeout: Duration | None = DEFAULT_TIMEOUT,
    roll_back: bool = True,
) -> Attempt:
    """Put given code through the checks, with no model.

    Args:
        code: The program.
        tests: Python source with tests for it.
        jupyter: A session, or any other executor. Default: a new local kernel.
        checks: The checks that come before the tests. Default: "imports" and "execution".
        timeout: For each cell and each test, in milliseconds or as a timedelta.
        roll_back: Undo what the code did to variables and files, whatever the outcome.

    Returns:
        An attempt, whose `tests` has a result for each test. Its `rollback_error` says what could not be
        undone.

    Raises:
        UsageError: If an argument cannot be right, such as tests that are not valid Python.
    """
    return callers.run(
        lambda: agrade(code, tests, jupyter, checks=checks, timeout=timeout, roll_back=roll_back)
    )
