"""One solution through the checks, and the kernel put back if the solution is not to stay."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import anyio

from langcode._concurrency import callers, discard
from langcode._durations import Duration, from_seconds, to_seconds
from langcode.agent._bench import Bench
from langcode.agent._checks import Check, CheckLike, as_checks, judge, suite_check
from langcode.agent._events import CheckFinished
from langcode.agent._records import Attempt, Solution
from langcode.agent._suite import split_tests
from langcode.errors import CheckpointError, SessionClosedError, UsageTypeError
from langcode.jupyter import AsyncJupyter, Jupyter
from langcode.jupyter.client import as_async

DEFAULT_TIMEOUT = 60_000


async def examine(attempt: Attempt, checks: Sequence[Check], bench: Bench) -> None:
    """Fill in the attempt's verdicts, up to the first failure."""
    assert attempt.solution is not None
    attempt.verdicts = []
    for check in checks:
        verdict = await judge(check, attempt.solution, bench)
        attempt.verdicts.append(verdict)
        attempt.result, attempt.state_lost = bench.result, bench.state_lost
        await bench.emit(CheckFinished(verdict=verdict))
        if not verdict.passed:
            break


async def examine_or_undo(
    attempt: Attempt, checks: Sequence[Check], bench: Bench, should_stay: Callable[[Attempt], bool]
) -> bool:
    """Say whether the attempt stays. One that is cancelled, or whose check raises, is rolled back too."""
    point, obstacle, stays = None, None, False
    try:
        point = await bench.jupyter.checkpoint()
    except CheckpointError as error:
        obstacle = str(error)
    try:
        await examine(attempt, checks, bench)
        stays = should_stay(attempt)
    finally:
        if point is not None:
            try:
                if not stays:
                    with anyio.CancelScope(shield=True):
                        await bench.jupyter.restore(point)
                    attempt.state_lost = False
            except (CheckpointError, SessionClosedError) as error:
                obstacle = str(error)
            finally:
                point.close()
        attempt.rolled_back = not stays and obstacle is None
        attempt.rollback_error = None if stays else obstacle
    return stays


def cell_seconds(timeout: Duration | None) -> float:
    return to_seconds(timeout) or float("inf")


def check_executor(jupyter: object) -> None:
    if not isinstance(jupyter, Jupyter | AsyncJupyter | None):
        raise UsageTypeError(f"jupyter must be a Jupyter or an AsyncJupyter, not {type(jupyter).__name__}.")


async def agrade(
    code: str | Solution,
    tests: str | None = None,
    jupyter: Jupyter | AsyncJupyter | None = None,
    *,
    checks: Sequence[CheckLike] | None = None,
    timeout: Duration | None = DEFAULT_TIMEOUT,
    roll_back: bool = True,
) -> Attempt:
    """`grade`, for asyncio and trio."""
    if not isinstance(code, str | Solution):
        raise UsageTypeError(f"code must be a string or a Solution, not {type(code).__name__}.")
    check_executor(jupyter)
    seconds = cell_seconds(timeout)
    steps = as_checks(checks) + ([] if tests is None else [suite_check("tests", split_tests(tests))])
    attempt = Attempt(solution=Solution.from_source(code) if isinstance(code, str) else code)
    if jupyter is None:
        async with AsyncJupyter.local() as own:
            await examine(attempt, steps, Bench(own, seconds, discard))
        return attempt
    async with as_async(jupyter).hold(from_seconds(seconds)) as held:
        if roll_back:
            await examine_or_undo(attempt, steps, Bench(held, seconds, discard), lambda _: False)
        else:
            await examine(attempt, steps, Bench(held, seconds, discard))
    return attempt


def grade(
    code: str | Solution,
    tests: str | None = None,
    jupyter: Jupyter | AsyncJupyter | None = None,
    *,
    checks: Sequence[CheckLike] | None = None,
    timeout: Duration | None = DEFAULT_TIMEOUT,
    roll_back: bool = True,
) -> Attempt:
    """Put given code through the checks, with no model. The attempt's `tests` has a result for each test.

    It runs in a new kernel, or in `jupyter`, which is then rolled back whatever the outcome.
    """
    return callers.run(
        lambda: agrade(code, tests, jupyter, checks=checks, timeout=timeout, roll_back=roll_back)
    )
