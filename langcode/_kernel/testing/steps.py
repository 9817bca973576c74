"""The steps of a run of tests. The host calls each with a timeout, and ends with `finish`.

A step returns None if the run is gone, because the kernel has been replaced since it started.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import outcomes, plain
from .outcomes import Outcome
from .scope import MODULE_NAME, Scope

_OLDEST_PYTEST = (7,)
_LAST_ERROR = ("last_exc", "last_type", "last_value", "last_traceback")


class _TestState:
    """What is kept between steps. Closing `exits` takes all of it out of the kernel."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.tests: list[plain.Test] = []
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


_run: _TestState | None = None


def start(namespace: dict[str, Any], candidate: str | None, imports_pytest: bool) -> bool:
    """Begin a run. pytest is imported here, so that no test's timeout has to cover it."""
    global _run
    finish()
    _run = _TestState(Scope(namespace, candidate))
    return imports_pytest and _has_pytest()


def run_statement(setup: str, test: str) -> Outcome | None:
    """Run the statements before a test, and then the test. `in_setup` says that the former did not end."""
    if _run is None:
        return None

    def run(scope: Scope, source: str) -> Outcome:
        scope.run(source)
        return outcomes.passed()

    outcome = _attempt(functools.partial(run, _run.scope, setup), _run.scope)
    if outcome != outcomes.passed():
        return {**outcome, "in_setup": True}
    return _attempt(functools.partial(run, _run.scope, test), _run.scope)


def collect(declared: Sequence[str], used: Sequence[str], already_run: Sequence[str]) -> list[str] | None:
    """Find the test functions and methods, and return their names. See `Suite` for the arguments."""
    if _run is None:
        return None
    scope, tests = _run.scope, {}

    def is_wanted(name: str, lacks_arguments: bool) -> bool:
        """A function that the tests call with arguments of their own is a helper, whatever its name."""
        return name not in already_run and not (name in used and lacks_arguments)

    found = {
        name: test for name, test in plain.find_tests(scope, declared).items() if name not in already_run
    }
    if found and _has_pytest():
        from . import pytest_session

        with _like_a_script():
            tests = pytest_session.collect(scope, is_wanted, _run.exits)
    taken = {name.partition("[")[0] for name in tests}
    for name, test in found.items():
        lacks_arguments = name in scope and bool(plain.parameters(scope[name]))
        if is_wanted(name, lacks_arguments) and not taken & {name, name.rpartition(".")[0]}:
            tests[name] = test
    for name in declared:
        if name.partition(".")[0] not in scope:
            tests[name] = functools.partial(outcomes.refused, "The line that defines it was not reached.")
    _run.tests = list(tests.values())
    return list(tests)


def run_collected(index: int) -> Outcome | None:
    """Run one of the tests that `collect` named."""
    return None if _run is None else _attempt(_run.tests[index], _run.scope)


def finish() -> bool:
    """Tear down, and let go of whatever the tests hold, such as a file that would block a checkpoint."""
    global _run
    if _run is not None:
        exits, had_functions, _run = _run.exits, bool(_run.tests), None
        with _like_a_script():
            exits.close()
        if had_functions:
            gc.collect()  # Classes and pytest's nodes are in cycles.
    return True


def _attempt(test: Callable[[], Outcome], scope: Scope) -> Outcome:
    with _like_a_script():
        try:
            return test()
        except BaseException as error:  # Such as SystemExit, which must not pass for success.
            return outcomes.of_error(error, scope)


def _has_pytest() -> bool:
    try:
        return bool(getattr(importlib.import_module("pytest"), "version_tuple", ()) >= _OLDEST_PYTEST)
    except ImportError:
        return False


@contextlib.contextmanager
def _like_a_script() -> Iterator[None]:
    """Hide the kernel's event loop, so that tests can start their own, and drop what they print.

    Some executors send a step's answer as printed text, which a flood of output would cut off.
    """
    loop, current_test = asyncio._get_running_loop(), os.environ.get("PYTEST_CURRENT_TEST")
    asyncio._set_running_loop(None)
    try:
        with contextlib.redirect_stdout(io.TextIOWrapper(_Discard(), "utf-8", "replace")):
            yield
    finally:
        asyncio._set_running_loop(loop)
        os.environ.pop("PYTEST_CURRENT_TEST", None)
        os.environ.update({"PYTEST_CURRENT_TEST": current_test} if current_test else {})


class _Discard(io.BytesIO):
    name = os.devnull

    def write(self, data: Any) -> int:
        return len(data)
