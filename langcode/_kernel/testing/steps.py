"""The steps of running a suite of tests. The host calls each with a timeout.

The order is `start`, `run_statement` for each top-level test, `collect`, `run_collected` for each test that was
found, and `finish`. A step returns None if the kernel has been replaced since `start`, as after a crash.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..event_loop import outside_event_loop
from . import outcomes, without_pytest
from .outcomes import Outcome
from .scope import MODULE_NAME, Scope

_LAST_ERROR = ("last_exc", "last_type", "last_value", "last_traceback")


class _SuiteState:
    """What the kernel keeps between the steps of a suite. Closing `exits` removes all of it."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.tests: list[without_pytest.Test] = []
        self.exits = contextlib.ExitStack()
        self.exits.callback(
            self._forget, {name: getattr(sys, name) for name in _LAST_ERROR if hasattr(sys, name)}
        )
        sys.modules[MODULE_NAME] = scope.as_module()

    def _forget(self, last_error: dict[str, Any]) -> None:
        sys.modules.pop(MODULE_NAME, None)
        for name in _LAST_ERROR:
            vars(sys).pop(name, None)
        vars(sys).update(last_error)
        self.scope.forget_values()
        self.scope.clear()


_suite: _SuiteState | None = None


def start(namespace: dict[str, Any], candidate: str | None, mentions_pytest: bool) -> bool:
    """Begin a suite. If the tests mention pytest, import it now, so that no test's timeout has to cover that."""
    global _suite
    finish()
    _suite = _SuiteState(Scope(namespace, candidate))
    if mentions_pytest:
        without_pytest.has_pytest()
    return True


def run_statement(setup: str, test: str) -> Outcome | None:
    """Run the statements that lead up to a test, and then the test.

    If the first part fails or skips, the test does not run, and the outcome has `in_setup` set.
    """
    if _suite is None:
        return None

    def run(scope: Scope, source: str) -> Outcome:
        scope.run(source)
        return outcomes.passed()

    outcome = _outcome_of(functools.partial(run, _suite.scope, setup), _suite.scope)
    if outcome != outcomes.passed():
        return {**outcome, "in_setup": True}
    return _outcome_of(functools.partial(run, _suite.scope, test), _suite.scope)


def collect(
    declared: Sequence[str], used: Sequence[str], already_run: Sequence[str], requires_pytest: bool
) -> list[str] | None:
    """Find the test functions and methods, and return their names. The host's `Suite` explains the arguments."""
    if _suite is None:
        return None
    scope, tests = _suite.scope, {}

    def is_wanted(name: str, lacks_arguments: bool) -> bool:
        """A function that the tests call with arguments of their own is a helper, whatever its name."""
        return name not in already_run and not (name in used and lacks_arguments)

    found = {
        name: test
        for name, test in without_pytest.find_tests(scope, declared).items()
        if name not in already_run
    }
    if found and without_pytest.has_pytest():
        from . import pytest_session

        with _like_a_script():
            tests = pytest_session.collect(scope, is_wanted, _suite.exits)
    elif requires_pytest:
        # Without their autouse fixtures, marks and plug-ins, these tests could pass where pytest would fail them.
        found = dict.fromkeys(found, functools.partial(outcomes.lacks_pytest, "need"))
    # Add the tests that pytest did not collect, which without pytest is all of them.
    taken = {name.partition("[")[0] for name in tests}
    for name, test in found.items():
        lacks_arguments = name in scope and bool(without_pytest.required_parameters(scope[name]))
        if is_wanted(name, lacks_arguments) and not taken & {name, name.rpartition(".")[0]}:
            tests[name] = test
    for name in declared:
        if name.partition(".")[0] not in scope:
            tests[name] = functools.partial(outcomes.refused, "The line that defines it was not reached.")
    _suite.tests = list(tests.values())
    return list(tests)


def run_collected(index: int) -> Outcome | None:
    """Run the test at this index of the list that `collect` returned."""
    return None if _suite is None else _outcome_of(_suite.tests[index], _suite.scope)


def finish() -> bool:
    """Tear the suite down, and release whatever the tests hold, such as an open file that would block a checkpoint."""
    global _suite
    if _suite is not None:
        exits, had_functions, _suite = _suite.exits, bool(_suite.tests), None
        with _like_a_script():
            exits.close()
        if had_functions:
            gc.collect()  # Classes and pytest's nodes are in reference cycles, so only this frees them.
    return True


def _outcome_of(test: Callable[[], Outcome], scope: Scope) -> Outcome:
    with _like_a_script():
        try:
            return test()
        except BaseException as error:  # This includes SystemExit, which must not count as a pass.
            return outcomes.of_error(error, scope)


@contextlib.contextmanager
def _like_a_script() -> Iterator[None]:
    """Hide the kernel's event loop, so that tests can start their own, and discard what the tests print.

    Some executors deliver a step's answer as printed text, which they would cut off after a flood of other
    output.
    """
    current_test = os.environ.get("PYTEST_CURRENT_TEST")
    try:
        with (
            outside_event_loop(),
            contextlib.redirect_stdout(io.TextIOWrapper(_Discard(), "utf-8", "replace")),
        ):
            yield
    finally:
        os.environ.pop("PYTEST_CURRENT_TEST", None)
        if current_test:
            os.environ["PYTEST_CURRENT_TEST"] = current_test


class _Discard(io.BytesIO):
    name = os.devnull

    def write(self, data: Any) -> int:
        return len(data)
