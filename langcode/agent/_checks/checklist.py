"""The three kinds of check, the built-in checks by name, and how a list of checks is run on an attempt."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode.agent._checks import doubts
from langcode.agent._checks.context import CheckContext, KernelCallFailed
from langcode.agent._checks.returns import Returns, WrongValue
from langcode.agent._checks.running_tests import run_tests
from langcode.agent._checks.suite import parse_tests
from langcode.agent._events import CheckFinished
from langcode.agent._records import Attempt, Solution, Verdict
from langcode.agent._source import imported, needed_names, split_imports
from langcode.errors import CellTimeoutError, UsageError, UsageTypeError

CheckName = Literal[
    "imports",
    "execution",
    "search",
    "exit_status",
    "typed_rows",
    "unpacking",
    "lost_data",
    "typed_table",
    "nan_comparison",
    "typed_value",
    "nan_value",
    "unread_file",
    "unsupported_numbers",
]
Judgement = Verdict | bool | tuple[bool, str]
CheckLike = CheckName | Callable[[Solution, Any], Judgement | Awaitable[Judgement]]
"""An item of `checks=`: one of `DEFAULT_CHECKS`, or a sync or async function of the solution and the executor."""


QuickCall = Callable[[Solution, CheckContext], KernelCall[Any] | None]
"""Gives the quick call that a check is going to make, if any, so that the calls of several checks share a request."""

_NO_CHANGES = (
    "The kernel was lost while the program's variables were read. One of them may crash when it is pickled."
)


def _no_call(solution: Solution, context: CheckContext) -> None:
    return None


@dataclass(frozen=True, eq=False)
class VerdictCheck:
    """A check that a program must pass, such as "execution".

    Attributes:
        name: What its verdicts are called.
        judge: Gives the verdict, or None if the check does not apply.
        quick_call: Names the first call that `judge` makes.
        runs_code: Whether `judge` may change the variables. What the kernel answered before it is then out of date.
        modules: The kernel-side modules that `judge` calls.
    """

    name: str
    judge: Callable[[Solution, CheckContext], Awaitable[Verdict | None]]
    quick_call: QuickCall = _no_call
    runs_code: bool = False
    modules: Sequence[object] = ()


@dataclass(frozen=True, eq=False)
class WarningCheck:
    """A check that looks at an attempt which has passed, and returns warnings about it, such as "lost_data"."""

    find_warnings: Callable[[Attempt, CheckContext], Awaitable[list[str]]]
    quick_call: QuickCall = _no_call


@dataclass(frozen=True, eq=False)
class AnswerCheck:
    """A check of the answer that ends a chat's turn, such as "unsupported_numbers". `_chat.py` runs these."""

    find_doubt: Callable[[doubts.ChatAnswer], doubts.Doubt | None]


Check = VerdictCheck | WarningCheck | AnswerCheck


def importing_call(checks: Sequence[Check], *, lists_changes: bool) -> KernelCall[None]:
    """A call that loads the checks' modules. Make it before the checkpoint, so that a rollback keeps them."""
    modules = [module for check in checks if isinstance(check, VerdictCheck) for module in check.modules]
    return KernelCall.importing([*modules, kernel_side.changes.variables] if lists_changes else modules)


async def run_checks(
    attempt: Attempt, checks: Sequence[Check], context: CheckContext, point: object, *, lists_changes: bool
) -> None:
    """Fill in the attempt's verdicts up to the first failure, its changes, and then its warnings.

    With the default checks, this makes one request before the program's cell and one after it. The first takes the
    snapshot, the second lists the changes, and the checks' own calls go along with those.

    Args:
        attempt: An attempt that has a program.
        checks: The checks, in the order in which their verdicts and warnings are wanted.
        context: Where the checks run.
        point: A checkpoint from just before the checks, or None.
        lists_changes: Whether to fill in `attempt.changes`.
    """
    solution = attempt.solution
    assert solution is not None
    context.check_names = [name for name, check in _BUILT_IN.items() if check in checks]
    pending = [check for check in checks if isinstance(check, VerdictCheck)]
    context.expect(_next_calls(pending, checks, solution, context))
    before = await context.snapshot(point, solution.source) if lists_changes else None
    verdicts: dict[Check, Verdict] = {}
    while pending and (not verdicts or attempt.verdicts[-1].passed):
        check = pending.pop(0)
        if verdict := await _judge(check, solution, context):
            verdicts[check] = verdict
            await _add_verdict(attempt, verdict, context)
        if check.runs_code:
            context.expect(
                _next_calls(pending, checks, solution, context) if verdict and verdict.passed else ()
            )
            if context.result is not None and not any(each.runs_code for each in pending):
                await _list_changes(attempt, before, context)
    await _list_changes(attempt, before, context)
    if not attempt.passed:
        return
    for each in checks:
        if isinstance(each, WarningCheck):
            attempt.warnings += await each.find_warnings(attempt, context)
        elif each in verdicts:
            attempt.warnings += verdicts[each].warnings


def _next_calls(
    pending: Sequence[VerdictCheck], checks: Sequence[Check], solution: Solution, context: CheckContext
) -> Iterator[KernelCall[Any] | None]:
    """Yield the quick calls that are made before any more code runs. Those for warnings come after all code."""
    if not any(check.runs_code for check in pending):
        yield from (
            check.quick_call(solution, context) for check in checks if isinstance(check, WarningCheck)
        )
    for check in pending:
        yield check.quick_call(solution, context)
        if check.runs_code:
            return


async def _list_changes(attempt: Attempt, before: Any, context: CheckContext) -> None:
    """Fill in the attempt's changes, once. If that loses the kernel, the program's work is gone, so it fails."""
    if before is None or attempt.changes is not None:
        return
    was_lost = context.state_lost
    attempt.changes = await context.changes(before)
    if context.state_lost and not was_lost:
        attempt.state_lost = True
        if attempt.passed:
            await _add_verdict(attempt, Verdict(False, _NO_CHANGES, check="changes"), context)


async def _add_verdict(attempt: Attempt, verdict: Verdict, context: CheckContext) -> None:
    attempt.verdicts.append(verdict)
    attempt.result, attempt.value, attempt.state_lost = context.result, context.value, context.state_lost
    await context.emit(CheckFinished(verdict=verdict))


async def _judge(check: VerdictCheck, solution: Solution, context: CheckContext) -> Verdict | None:
    """Run one check, and put its name on the verdict."""
    if (verdict := await check.judge(solution, context)) is None:
        return None
    feedback = verdict.feedback or ("" if verdict.passed else f"The check {check.name} failed.")
    return dataclasses.replace(verdict, check=check.name, feedback=feedback)


def _imports_call(solution: Solution, context: CheckContext) -> KernelCall[str | None] | None:
    if not (imports := split_imports(solution.source)[0]):
        return None
    return KernelCall(kernel_side.inspecting.imports.check, imports, [name for name, _ in imported(imports)])


async def _check_imports(solution: Solution, context: CheckContext) -> Verdict:
    """Try the imports that open the program, before any of the rest runs."""
    if (call := _imports_call(solution, context)) is None:
        return Verdict(True)
    try:
        error = await context.call(call)
    except KernelCallFailed as failure:
        return Verdict(False, f"{split_imports(solution.source)[0]}\n{failure}")
    return Verdict(True) if error is None else Verdict(False, error, await context.hints(solution.source))


async def _check_execution(solution: Solution, context: CheckContext) -> Verdict:
    """Run the program as a cell."""
    result = await context.run(solution.source)
    if not result.error:
        return Verdict(True)
    hints = "" if result.state_lost else await context.hints(solution.source)
    return Verdict(False, result.text.strip(), hints)


async def _check_search(solution: Solution, context: CheckContext) -> Verdict | None:
    """Fail a program that searched for tools and called none, so that the model is shown what it found."""
    if not context.searchable_tools or context.result is None:
        return None
    needed = needed_names(solution.source)
    tool_variables = {name.partition(".")[0] for name in context.searchable_tools}
    if "search_tools" not in needed or needed & tool_variables:
        return None
    return Verdict(False, f"That only searched for functions, and found:\n{context.result.text}")


def _watched_check(name: CheckName, advice: str = "") -> VerdictCheck:
    """Make a check that fails if the kernel saw a fault while the program ran. Otherwise it gives no verdict."""

    async def judge(solution: Solution, context: CheckContext) -> Verdict | None:
        faults = await context.findings(name)
        return Verdict(False, "\n".join(faults), advice) if faults else None

    return VerdictCheck(name, judge, _findings_call)


def _findings_call(solution: Solution, context: CheckContext) -> KernelCall[Any] | None:
    return context.findings_call()


_BUILT_IN: dict[CheckName, Check] = {
    "imports": VerdictCheck(
        "imports", _check_imports, _imports_call, modules=[kernel_side.inspecting.imports]
    ),
    "execution": VerdictCheck(
        "execution",
        _check_execution,
        lambda solution, context: context.preparing_call(solution.source),
        runs_code=True,
        modules=[kernel_side.inspecting.cell, kernel_side.inspecting.hints],
    ),
    "search": VerdictCheck("search", _check_search),
    "exit_status": _watched_check(
        "exit_status",
        "Correct the command. If it may fail, test its exit status in the code (`_exit_code` after `!`).",
    ),
    "typed_rows": _watched_check("typed_rows"),
    "unpacking": _watched_check("unpacking"),
    "lost_data": WarningCheck(doubts.lost_data, _findings_call),
    "typed_table": WarningCheck(doubts.typed_table),
    "nan_comparison": WarningCheck(doubts.nan_comparison, doubts.nan_call),
    "typed_value": WarningCheck(doubts.typed_value),
    "nan_value": WarningCheck(doubts.nan_value),
    "unread_file": AnswerCheck(doubts.unread_file),
    "unsupported_numbers": AnswerCheck(doubts.unsupported_numbers),
}

DEFAULT_CHECKS: tuple[CheckName, ...] = tuple(_BUILT_IN)
"""The names of the checks that an agent makes unless it is given `checks=`.

Write `checks=[*DEFAULT_CHECKS, mine]` to add a check of your own. The first six can fail a program. The others
only warn, and run once a program has passed everything else, wherever they stand in the list.

- "imports": The imports that open the program work.
- "execution": The program runs without an error.
- "search": In `run`, the program did more than search for tools.
- "exit_status": No command failed whose status the program dropped, as `os.system("cp a b")` does.
- "typed_rows": The program works on the real file or table, and not on rows that the model typed in.
- "unpacking": No named tuple was unpacked against its own field names, as in `p_value, _ = pearsonr(x, y)`.
- "lost_data": The program did not lose much of a table, as `dropna()` can.
- "typed_table": The program did not replace an existing table with data that it typed in.
- "nan_comparison": The program did not compare NaN with `<` or `>`.
- "typed_value": The value for `returns=` was computed, and not typed in.
- "nan_value": The value for `returns=` holds no NaN or infinity.
- "unread_file": A chat that is asked about a data file runs some code before it answers.
- "unsupported_numbers": Each number in a chat's answer is in an output or a question.
"""


def as_checks(checks: Sequence[CheckLike]) -> list[Check]:
    """Turn the caller's `checks=` into checks. Raises `UsageError` for an item that is not one."""
    if isinstance(checks, str) or not isinstance(checks, Sequence):
        raise UsageTypeError(f"checks must be a list, such as ['imports', 'execution'], not {checks!r}.")
    return [_as_check(check) for check in checks]


def _as_check(check: CheckLike) -> Check:
    if callable(check):
        name = getattr(check, "__name__", type(check).__name__)
        return VerdictCheck(name, functools.partial(_call_users_check, check), runs_code=True)
    if check not in DEFAULT_CHECKS:
        raise UsageError(
            f"{check!r} is not a check. Give a function of the solution and the kernel, "
            f"or one of these names: {', '.join(DEFAULT_CHECKS)}."
        )
    return _BUILT_IN[check]


async def _call_users_check(check: Callable[..., Any], solution: Solution, context: CheckContext) -> Verdict:
    executor = context.executor
    try:
        judgement = await executor.call_while_held(check, solution, executor.for_function(check))
    except CellTimeoutError as error:
        return Verdict(False, error.result.text)
    match judgement:
        case Verdict(warnings=[*warnings]) if all(isinstance(each, str) for each in warnings):
            return dataclasses.replace(judgement, warnings=tuple(warnings))
        case Verdict():
            raise UsageTypeError(
                f"A verdict's warnings must be a tuple of strings, such as ('Few rows.',), not {judgement.warnings!r}."
            )
        case (passed, str() | None as feedback):
            return Verdict(bool(passed), feedback or "")
        case _ if judgement is not None and not isinstance(judgement, str | tuple | list):
            return Verdict(bool(judgement))
    raise UsageTypeError(f"A check must return a Verdict, a bool or (passed, feedback), not {judgement!r}.")


def warns_of_lost_data(checks: Sequence[Check]) -> bool:
    """Whether "lost_data" is among the checks."""
    return _BUILT_IN["lost_data"] in checks


def value_check(returns: Returns, *, is_required: bool) -> VerdictCheck:
    """Make the check that reads the value for `returns=`.

    Args:
        returns: The type that was asked for.
        is_required: Whether a program that sets no value fails. In a chat it does not, since the model may look
            at the data first.
    """

    async def judge(solution: Solution, context: CheckContext) -> Verdict | None:
        if not (variables := returns.variables_set_by(solution.source)):
            feedback = f"The code did not set `{returns.name}`. {returns.request}"
            return Verdict(False, feedback) if is_required else None
        try:
            context.value = await returns.read(variables, context.call)
        except (KernelCallFailed, WrongValue) as problem:
            feedback = f"`{returns.name}` is not what was asked for: {problem}.\n{returns.request}"
            return Verdict(False, feedback)
        return Verdict(True)

    def reading_call(solution: Solution, context: CheckContext) -> KernelCall[Any] | None:
        variables = returns.variables_set_by(solution.source)
        return returns.reading_call(variables) if variables else None

    return VerdictCheck("value", judge, reading_call, modules=[kernel_side.inspecting.answer])


def suite_check(name: str, tests: str) -> VerdictCheck:
    """Make the check that runs the tests in this source. Raises `UsageError` if the source holds no tests."""
    suite = parse_tests(tests)

    async def judge(solution: Solution, context: CheckContext) -> Verdict:
        return await run_tests(suite, solution.source, context)

    return VerdictCheck(name, judge, runs_code=True, modules=[kernel_side.testing.steps])
