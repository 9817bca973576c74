"""Running tests in a kernel, with one call for each test, so that each test has its own timeout.

`_kernel/testing/steps.py` is the kernel's side.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import anyio

from langcode._support.arguments import describe
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode.agent._checks.context import CheckContext
from langcode.agent._checks.suite import MAX_TESTS, Suite
from langcode.agent._records import TestResult, Verdict
from langcode.agent._source import main_function
from langcode.errors import EvaluationError, LangcodeError, NoAnswerError

T = TypeVar("T")

_FAILURES_SHOWN = 3
_MAX_TIMEOUTS = 2
_PYTEST_SECONDS = 60
"""The least time that starting or ending pytest is given, however short the timeout for each test is."""
_CANCELLED_SECONDS = 3
_SETUP = "the tests' setup"


async def run_tests(suite: Suite, solution_source: str, context: CheckContext) -> Verdict:
    """Run tests against a solution that has already run in the kernel. Nothing of the tests stays there.

    Returns:
        A verdict with a result for each test, and with hints about the first test that raised an error.
    """
    run = _SuiteRun(suite, solution_source, context)
    try:
        await run.run()
        await run.finish()
    except anyio.get_cancelled_exc_class():
        with anyio.move_on_after(_CANCELLED_SECONDS, shield=True), contextlib.suppress(LangcodeError):
            await run.finish()
        raise
    context.state_lost |= run.state_lost
    return _verdict(run.results, run.hints)


class _SuiteRun:
    """One run of a suite. It calls the kernel step by step, and gathers the results."""

    def __init__(self, suite: Suite, solution_source: str, context: CheckContext) -> None:
        self._suite = suite
        self._solution_source = solution_source
        self._context = context
        self._pytest_seconds = max(context.seconds, _PYTEST_SECONDS)
        self.results: list[TestResult] = []
        self.hints = ""
        self.state_lost = False
        self._timeouts = 0
        self._result_for_rest: TestResult | None = None
        """Set once no more tests can run. Each remaining test gets a copy of this result."""

    async def run(self) -> None:
        suite, steps = self._suite, kernel_side.testing.steps
        await self._prepare(
            KernelCall(steps.start, main_function(self._solution_source), suite.mentions_pytest)
        )
        for each in suite.statements:
            await self._test(each.name, KernelCall(steps.run_statement, each.setup, test=each.source))
        if suite.last_setup and self._result_for_rest is None:
            await self._test(_SETUP, KernelCall(steps.run_statement, suite.last_setup, test=""))
            if self.results[-1].passed:
                self.results.pop()
            else:
                self._give_up("The tests' setup failed.")
        collect = KernelCall(
            steps.collect, suite.declared, suite.used, suite.already_run, suite.requires_pytest
        )
        names = await self._prepare(collect)
        if names and (count := len(self.results) + len(names)) > MAX_TESTS:
            self._give_up(f"There are {count:,} tests, and the limit is {MAX_TESTS:,}.")
            names = [_SETUP]
        for index, name in enumerate(suite.declared if names is None else names):
            await self._test(name, KernelCall(steps.run_collected, index))
        if (
            self._result_for_rest is not None
            and not self._result_for_rest.passed
            and all(each.passed for each in self.results)
        ):
            # The run was cut short, and there may be tests that were never collected. That must not be a pass.
            self.results.append(replace(self._result_for_rest, name=_SETUP))

    async def finish(self) -> None:
        if not self.state_lost:
            with contextlib.suppress(EvaluationError, NoAnswerError):  # Each test has its result already.
                await self._call(KernelCall(kernel_side.testing.steps.finish), self._pytest_seconds)

    async def _prepare(self, step: KernelCall[T]) -> T | None:
        """Run a step that is not a test, and return its answer. Return None if no more tests can run."""
        if self._result_for_rest is not None:
            return None
        try:
            return await self._call(step, self._pytest_seconds)
        except (EvaluationError, NoAnswerError) as error:
            self.results.append(self._unanswered(_SETUP, error, self._pytest_seconds))
            self._give_up("The tests' setup failed.")
            return None

    async def _test(self, name: str, step: KernelCall[Any]) -> None:
        """Run a step that is a test, and record its result under `name`."""
        outcome: Any = None
        if self._result_for_rest is None:
            try:
                outcome = await self._call(step, self._context.seconds)
            except (EvaluationError, NoAnswerError) as error:
                self.results.append(self._unanswered(name, error, self._context.seconds))
                return
        if (
            self._result_for_rest is not None
        ):  # Either it was set before, or the call found that the kernel is gone.
            self.results.append(replace(self._result_for_rest, name=name))
            return
        in_setup = outcome.pop("in_setup", False)
        self.results.append(result := TestResult(name, **outcome))
        if (
            in_setup and result.passed
        ):  # The setup skipped the rest of the file, as `pytest.importorskip` does.
            self._result_for_rest = result
        if result.status == "error" and result.ran and not self.hints:
            # The hints are about the kernel's last exception, so they cannot wait until after the next test.
            self.hints = await self._context.hints(self._solution_source)

    async def _call(self, step: KernelCall[T], seconds: float) -> T:
        try:
            answer = await self._context.executor.call(step, seconds)
        except NoAnswerError as error:
            self.state_lost |= error.state_lost
            raise
        if answer is None:
            self.state_lost = True
            self._give_up("An earlier test ended the kernel.")
        return answer

    def _unanswered(self, name: str, error: EvaluationError | NoAnswerError, seconds: float) -> TestResult:
        """Make the result for a step that timed out, was stopped or lost its kernel. This may end the run too."""
        if self.state_lost:
            self._give_up("An earlier test ended the kernel.")
        if isinstance(error, NoAnswerError) and error.timed_out:
            self._timeouts += 1
            if self._timeouts == _MAX_TIMEOUTS:
                self._give_up("Earlier tests did not finish.")
            return TestResult(name, "timeout", f"It did not finish in {describe(seconds)}.")
        self._give_up("The tests were stopped.")
        reason = error.reason if isinstance(error, NoAnswerError) else f"{error.name}: {error.message}"
        return TestResult(name, "error", reason)

    def _give_up(self, reason: str) -> None:
        """Skip the remaining tests. If there are several reasons, the first one is reported."""
        self._result_for_rest = self._result_for_rest or TestResult("", "skipped", reason, ran=False)


def _verdict(results: list[TestResult], hints: str) -> Verdict:
    failures = [each for each in results if not each.passed]
    if failures:
        # If many tests fail with the same message, such as for a missing name, only the first is shown.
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
