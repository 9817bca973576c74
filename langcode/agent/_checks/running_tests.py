"""Running a suite in a kernel, one call for each test, so that each test has its own timeout."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import anyio

from langcode._support.arguments import describe
from langcode._support.kernel_calls import Call, kernel_side
from langcode.agent._checks.suite import MAX_TESTS, Suite
from langcode.agent._records import TestResult, Verdict
from langcode.agent._source import main_function
from langcode.errors import EvaluationError, LangcodeError, NoAnswerError
from langcode.jupyter._adapter import ExecutorAdapter

T = TypeVar("T")

_FAILURES_SHOWN = 3
_MOST_TIMEOUTS = 2
_PYTEST_SECONDS = 60
"""The least time for starting and ending pytest, which a short timeout for each test should not limit."""
_CANCELLED_SECONDS = 3
_SETUP = "the tests' setup"


@dataclass(frozen=True)
class TestReport:
    """The verdict on a solution, with a result for each test, and whether the kernel lost its variables."""

    __test__ = False  # Not for pytest to collect.

    verdict: Verdict
    state_lost: bool


async def run_tests(
    suite: Suite,
    solution_source: str,
    executor: ExecutorAdapter,
    seconds: float,
    hints: Callable[[], Awaitable[str]] | None = None,
) -> TestReport:
    """Run tests against a solution that has already run in the executor's kernel.

    Args:
        suite: The tests.
        solution_source: The solution, in which `check(candidate)` finds its function.
        executor: The kernel. Nothing of the tests stays in it.
        seconds: The timeout of each test.
        hints: Awaited after the first test that errs, while `sys.last_value` in the kernel is its exception.
    """
    run = _SuiteRun(suite, executor, seconds, hints)
    try:
        await run.run(main_function(solution_source))
        await run.finish()
    except anyio.get_cancelled_exc_class():
        with anyio.move_on_after(_CANCELLED_SECONDS, shield=True), contextlib.suppress(LangcodeError):
            await run.finish()
        raise
    return TestReport(_verdict(run.results, run.hints), run.state_lost)


class _SuiteRun:
    def __init__(
        self,
        suite: Suite,
        executor: ExecutorAdapter,
        seconds: float,
        hints: Callable[[], Awaitable[str]] | None,
    ) -> None:
        self._suite, self._executor, self._seconds, self._ask_for_hints = suite, executor, seconds, hints
        self._pytest_seconds = max(seconds, _PYTEST_SECONDS)
        self.results: list[TestResult] = []
        self.hints = ""
        self.state_lost = False
        self._timeouts = 0
        self._rest: TestResult | None = None
        """Once no more tests can run, the result that each of them gets."""

    async def run(self, candidate: str | None) -> None:
        suite, steps = self._suite, kernel_side.testing.steps
        await self._prepare(Call(steps.start, candidate, suite.imports_pytest))
        for each in suite.statements:
            await self._test(each.name, Call(steps.run_statement, each.setup, test=each.source))
        if suite.last_setup and self._rest is None:
            await self._test(_SETUP, Call(steps.run_statement, suite.last_setup, test=""))
            if self.results[-1].passed:
                self.results.pop()
            else:
                self._give_up("The tests' setup failed.")
        names = await self._prepare(Call(steps.collect, suite.declared, suite.used, suite.already_run))
        if names and (count := len(self.results) + len(names)) > MAX_TESTS:
            self._give_up(f"There are {count:,} tests, and the limit is {MAX_TESTS:,}.")
            names = [_SETUP]
        for index, name in enumerate(suite.declared if names is None else names):
            await self._test(name, Call(steps.run_collected, index))
        if self._rest is not None and not self._rest.passed and all(each.passed for each in self.results):
            self.results.append(replace(self._rest, name=_SETUP))  # There may have been tests to collect.

    async def finish(self) -> None:
        if not self.state_lost:
            with contextlib.suppress(EvaluationError, NoAnswerError):  # Each test has its result already.
                await self._call(Call(kernel_side.testing.steps.finish), self._pytest_seconds)

    async def _prepare(self, step: Call[T]) -> T | None:
        """Run a step that is not a test. It returns None if no more tests can run."""
        if self._rest is not None:
            return None
        try:
            return await self._call(step, self._pytest_seconds)
        except (EvaluationError, NoAnswerError) as error:
            self.results.append(self._unanswered(_SETUP, error, self._pytest_seconds))
            self._give_up("The tests' setup failed.")
            return None

    async def _test(self, name: str, step: Call[Any]) -> None:
        try:
            outcome = None if self._rest else await self._call(step, self._seconds)
        except (EvaluationError, NoAnswerError) as error:
            self.results.append(self._unanswered(name, error, self._seconds))
            return
        if self._rest is not None:
            self.results.append(replace(self._rest, name=name))
            return
        in_setup = outcome.pop("in_setup", False)  # type: ignore[union-attr]
        self.results.append(result := TestResult(name, **outcome))  # type: ignore[arg-type]
        if in_setup and result.passed:  # As `pytest.importorskip` does, it has skipped the rest of the file.
            self._rest = result
        if result.status == "error" and result.ran and not self.hints and self._ask_for_hints:
            self.hints = await self._ask_for_hints()

    async def _call(self, step: Call[T], seconds: float) -> T:
        try:
            answer = await self._executor.call(step, seconds)
        except NoAnswerError as error:
            self.state_lost |= error.state_lost
            raise
        if answer is None:
            self.state_lost = True
            self._give_up("An earlier test ended the kernel.")
        return answer

    def _unanswered(self, name: str, error: EvaluationError | NoAnswerError, seconds: float) -> TestResult:
        """The result of a step that timed out, was stopped or lost its kernel."""
        if self.state_lost:
            self._give_up("An earlier test ended the kernel.")
        if isinstance(error, NoAnswerError) and error.timed_out:
            self._timeouts += 1
            if self._timeouts == _MOST_TIMEOUTS:
                self._give_up("Earlier tests did not finish.")
            return TestResult(name, "timeout", f"It did not finish in {describe(seconds)}.")
        self._give_up("The tests were stopped.")
        reason = error.reason if isinstance(error, NoAnswerError) else f"{error.name}: {error.message}"
        return TestResult(name, "error", reason)

    def _give_up(self, reason: str) -> None:
        self._rest = self._rest or TestResult("", "skipped", reason, ran=False)


def _verdict(results: list[TestResult], hints: str) -> Verdict:
    failures = [each for each in results if not each.passed]
    if failures:
        # A message that is common to many tests, such as a missing name, is told once.
        told = [each for each in failures if each.status != "skipped"] or failures
        distinct = {each.message: each for each in reversed(told)}
        shown = [each for each in told if distinct[each.message] is each]
        feedback = _describe(f"{len(failures)} of {len(results)} tests failed.", shown)
        return Verdict(False, feedback, hints, tests=tuple(results))
    left_out = [each for each in results if not each.ran]
    if len(left_out) == len(results):
        skipped = tuple(replace(each, status="skipped") for each in results)
        return Verdict(False, _describe("No test ran.", skipped), tests=skipped)
    feedback = (
        _describe(f"{len(left_out)} of {len(results)} tests did not run.", left_out) if left_out else ""
    )
    return Verdict(True, feedback, tests=tuple(results))


def _describe(headline: str, results: Iterable[TestResult]) -> str:
    told = [
        each.message if each.message.startswith(each.name) else f"{each.name}\n{each.message}"
        for each in list(results)[:_FAILURES_SHOWN]
    ]
    return "\n\n".join([headline, *told])
