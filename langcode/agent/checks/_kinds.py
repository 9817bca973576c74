"""The checks that a solution goes through. Each runs it, or asks about it, only in the kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from langcode._concurrency import call_user
from langcode.agent._records import Solution, TestResult, Verdict
from langcode.agent._source import main_function, split_imports
from langcode.agent._suite import Case
from langcode.agent.checks._context import CheckContext, KernelCallFailed
from langcode.errors import CellTimeoutError, UsageError, UsageTypeError

Judgement = Verdict | bool | tuple[bool, str]
CheckLike = Literal["imports", "execution"] | Callable[[Solution, Any], Judgement | Awaitable[Judgement]]

_FAILURES_SHOWN = 3
_MAX_TIMEOUTS = 2


@dataclass(frozen=True)
class Check:
    name: str
    judge: Callable[[Solution, CheckContext], Awaitable[Verdict]]


def as_checks(checks: Sequence[CheckLike] | None) -> list[Check]:
    if checks is None:
        checks = ["imports", "execution"]
    if isinstance(checks, str) or not isinstance(checks, Sequence):
        raise UsageTypeError(f"checks must be a list, such as ['imports', 'execution'], not {checks!r}.")
    return [_as_check(check) for check in checks]


def suite_check(name: str, cases: Sequence[Case]) -> Check:
    return Check(name, functools.partial(_check_tests, cases))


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
        judgement = await call_user(check, solution, context.executor.for_function(check))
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
        error = await context.call("imports:main", imports=imports)
    except KernelCallFailed as failure:
        return Verdict(False, f"{imports}\n{failure}")
    return Verdict(True) if error is None else Verdict(False, error, await context.hints(solution.source))


async def _check_execution(solution: Solution, context: CheckContext) -> Verdict:
    result = await context.run(solution.source)
    if not result.error:
        return Verdict(True)
    can_tell = (result.exception is not None or result.status == "timeout") and not result.state_lost
    return Verdict(False, result.text.strip(), await context.hints(solution.source) if can_tell else "")


async def _check_tests(cases: Sequence[Case], solution: Solution, context: CheckContext) -> Verdict:
    candidate = main_function(solution.source)
    results: list[TestResult] = []
    hints, timeouts = "", 0
    for case in cases:
        if timeouts == _MAX_TIMEOUTS:
            results.append(TestResult(case.name, "skipped", "Earlier tests did not finish."))
            continue
        results.append(await _run_case(case, candidate, not results, context))
        timeouts += results[-1].status == "timeout"
        if results[-1].status == "error" and not hints and not context.state_lost:
            hints = await context.hints(solution.source)
    failures = [result for result in results if not result.passed]
    if not failures:
        return Verdict(True, tests=tuple(results))
    # A message that is common to many tests, such as a missing name, is told once.
    distinct = {result.message: result for result in reversed(failures) if result.status != "skipped"}
    shown = [result for result in failures if distinct.get(result.message) is result][:_FAILURES_SHOWN]
    told = [
        each.message if each.message.startswith(each.name) else f"{each.name}\n{each.message}"
        for each in shown
    ]
    feedback = "\n\n".join([f"{len(failures)} of {len(results)} tests failed.", *told])
    return Verdict(False, feedback, hints, tests=tuple(results))


async def _run_case(case: Case, candidate: str | None, first: bool, context: CheckContext) -> TestResult:
    try:
        report = await context.call(
            "testing:main", source=case.source, target=case.target, candidate=candidate, first=first
        )
    except KernelCallFailed as failure:
        return TestResult(case.name, "timeout" if failure.timed_out else "error", str(failure))
    context.state_lost |= report["status"] == "skipped"
    return TestResult(case.name, **report)


async def judge(check: Check, solution: Solution, context: CheckContext) -> Verdict:
    verdict = await check.judge(solution, context)
    feedback = verdict.feedback or ("" if verdict.passed else f"The check {check.name} failed.")
    return dataclasses.replace(verdict, check=check.name, feedback=feedback)
