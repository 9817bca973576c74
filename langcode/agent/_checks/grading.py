"""`grade`: running the agent's checks and tests on given code, with no model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from langcode._support.arguments import Duration, to_seconds
from langcode._support.loops import callers
from langcode.agent._checks.checklist import (
    CheckLike,
    WarningCheck,
    as_checks,
    importing_call,
    run_checks,
    suite_check,
)
from langcode.agent._checks.context import CheckContext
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
    """Like `grade`, for asyncio and trio."""
    if not isinstance(code, str | Solution):
        raise UsageTypeError(f"code must be a string or a Solution, not {type(code).__name__}.")
    seconds = to_seconds(timeout) or math.inf
    steps = as_checks(["imports", "execution"] if checks is None else checks)
    if tests is not None:
        steps.append(suite_check("tests", tests))
    solution = Solution.from_source(code) if isinstance(code, str) else code
    attempt = Attempt(solution=solution)
    lists_changes = any(isinstance(check, WarningCheck) for check in steps)  # Only these need the changes.
    async with contextlib.AsyncExitStack() as stack:
        executor = await stack.enter_async_context(AsyncJupyter.local()) if jupyter is None else jupyter
        held = await stack.enter_async_context(ExecutorAdapter(executor).hold(seconds))
        context, point = CheckContext(held, seconds), None
        if roll_back:
            await context.ask(importing_call(steps, lists_changes=lists_changes), None)
            point = (await stack.enter_async_context(rolled_back(attempt, held))).point
        await run_checks(attempt, steps, context, point, lists_changes=lists_changes)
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
    """Put given code through checks and tests, as an agent does with a model's code.

    Args:
        code: The program.
        tests: Python source with tests for the program.
        jupyter: A session, or any other executor. Default: a new local kernel.
        checks: The checks that come before the tests, as for `CodeAgent`. Default: "imports" and "execution".
            Checks that warn, such as "lost_data", fill in the attempt's `warnings`. Those for tools, values and
            chats do nothing here.
        timeout: The limit for each cell and each test, in milliseconds or as a timedelta.
        roll_back: Undo what the code did to variables and files, whether it passed or not.

    Returns:
        An attempt, whose `tests` has a result for each test. Its `rollback_error` says what could not be undone.

    Raises:
        UsageError: If an argument is invalid, such as tests that are not valid Python.
    """
    return callers.run(
        lambda: agrade(code, tests, jupyter, checks=checks, timeout=timeout, roll_back=roll_back)
    )
