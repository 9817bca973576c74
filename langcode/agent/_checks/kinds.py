"""The checks that a solution goes through. Each runs it, or asks about it, only in the kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from langcode._support.kernel_calls import Call, kernel_side
from langcode.agent._checks.context import CheckContext, KernelCallFailed
from langcode.agent._checks.running_tests import run_tests
from langcode.agent._checks.suite import Suite, parse_tests
from langcode.agent._records import Solution, Verdict
from langcode.agent._source import imported, names, split_imports
from langcode.errors import CellTimeoutError, UsageError, UsageTypeError

Judgement = Verdict | bool | tuple[bool, str]
CheckLike = Literal["imports", "execution"] | Callable[[Solution, Any], Judgement | Awaitable[Judgement]]


@dataclass(frozen=True)
class Check:
    """A step that a solution must pass. `judge` gives None where the check does not apply."""

    name: str
    judge: Callable[[Solution, CheckContext], Awaitable[Verdict | None]]


def as_checks(checks: Sequence[CheckLike] | None) -> list[Check]:
    """The checks that a caller listed, or the default ones."""
    if checks is None:
        checks = ["imports", "execution"]
    if isinstance(checks, str) or not isinstance(checks, Sequence):
        raise UsageTypeError(f"checks must be a list, such as ['imports', 'execution'], not {checks!r}.")
    return [_as_check(check) for check in checks]


def suite_check(name: str, tests: str) -> Check:
    """The check that runs these tests. Raises `UsageError` if they are not tests."""
    return Check(name, functools.partial(_check_tests, parse_tests(tests)))


def search_check(tools: Collection[str]) -> Check:
    """Sends the model what it found, if its program searched for tools and called none."""
    homes = {name.partition(".")[0] for name in tools}

    async def judge(solution: Solution, context: CheckContext) -> Verdict | None:
        needed = names(solution.source)[1]
        if "search_tools" not in needed or needed & homes or context.result is None:
            return None
        return Verdict(False, f"That only searched for functions, and found:\n{context.result.text}")

    return Check("search", judge)


def _as_check(check: CheckLike) -> Check:
    if callable(check):
        return Check(getattr(check, "__name__", type(check).__name__), functools.partial(_ask_user, check))
    if check not in ("imports", "execution"):
        raise UsageError(
            f"A check is 'imports', 'execution' or a function of the solution and the kernel, not {check!r}."
        )
    return Check(check, _check_imports if check == "imports" else _check_execution)


async def _ask_user(check: Callable[..., Any], solution: Solution, context: CheckContext) -> Verdict:
    try:
        judgement = await context.executor.call_while_held(
            check, solution, context.executor.for_function(check)
        )
    except CellTimeoutError as error:
        return Verdict(False, error.result.text)
    match judgement:
        case Verdict():
            return judgement
        case (passed, str() | None as feedback):
            return Verdict(bool(passed), feedback or "")
        case _ if judgement is not None and not isinstance(judgement, str | tuple | list):
            return Verdict(bool(judgement))
    raise UsageTypeError(f"A check must return a Verdict, a bool or (passed, feedback), not {judgement!r}.")


async def _check_imports(solution: Solution, context: CheckContext) -> Verdict:
    if not (imports := split_imports(solution.source)[0]):
        return Verdict(True)
    try:
        error = await context.call(
            Call(
                kernel_side.inspecting.imports.check, imports, modules=[name for name, _ in imported(imports)]
            )
        )
    except KernelCallFailed as failure:
        return Verdict(False, f"{imports}\n{failure}")
    return Verdict(True) if error is None else Verdict(False, error, await context.hints(solution.source))


async def _check_execution(solution: Solution, context: CheckContext) -> Verdict:
    result = await context.run(solution.source)
    if not result.error:
        return Verdict(True)
    hints = "" if result.state_lost else await context.hints(solution.source)
    return Verdict(False, result.text.strip(), hints)


async def _check_tests(suite: Suite, solution: Solution, context: CheckContext) -> Verdict:
    hints = functools.partial(context.hints, solution.source)
    report = await run_tests(suite, solution.source, context.executor, context.seconds, hints)
    context.state_lost |= report.state_lost
    return report.verdict


async def judge(check: Check, solution: Solution, context: CheckContext) -> Verdict | None:
    """Run a check, and put its name on the verdict."""
    if (verdict := await check.judge(solution, context)) is None:
        return None
    feedback = verdict.feedback or ("" if verdict.passed else f"The check {check.name} failed.")
    return dataclasses.replace(verdict, check=check.name, feedback=feedback)
