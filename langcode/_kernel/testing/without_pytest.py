"""Finding test functions and classes, and running them with only the standard library.

This is for a kernel that has no pytest, and for tests that pytest would drop, such as those in a class with
`__init__`. A test that needs something from pytest, such as a fixture, is refused and never counts as passed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
import unittest
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ..introspection import read_signature
from . import outcomes
from .outcomes import Outcome
from .scope import MODULE_NAME, Scope, complete

Test = Callable[[], Outcome]

_OLDEST_PYTEST = (7,)


def has_pytest() -> bool:
    """Import pytest, and return whether the kernel has a version of it that `pytest_session.py` can drive."""
    try:
        return bool(getattr(importlib.import_module("pytest"), "version_tuple", ()) >= _OLDEST_PYTEST)
    except ImportError:
        return False


def find_tests(scope: Scope, declared: Collection[str]) -> dict[str, Test]:
    """Return each test by its name, as a function that runs it.

    `declared` has the names of the test functions in the source. Those count as tests even if a decorator has
    turned them into some other callable.
    """
    tests: dict[str, Test] = {}
    for name, member in list(scope.items()):
        if inspect.isclass(member):
            tests.update(_methods(name, member, scope))
        elif _is_test(name, member) and (inspect.isfunction(inspect.unwrap(member)) or name in declared):
            tests[name] = functools.partial(_run_function, member, scope)
    return tests


def required_parameters(function: Any) -> list[str]:
    """The names of the parameters that a function cannot be called without."""
    each = read_signature(function, follow_wrapped=False).parameters.values()
    return [p.name for p in each if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def never_runs(owner: type | None, method: Any) -> bool:
    """Whether unittest would call this method, throw its coroutine or generator away, and report a pass."""
    if owner is None or not issubclass(owner, unittest.TestCase):
        return False
    if inspect.iscoroutinefunction(method):
        return not issubclass(owner, unittest.IsolatedAsyncioTestCase)
    return inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)


NEVER_RUNS = "unittest never runs a method that yields, nor an async one outside an IsolatedAsyncioTestCase."


def _is_test(name: str, member: Any) -> bool:
    if not callable(member) or inspect.isclass(member):
        return False
    mark = inspect.getattr_static(member, "__test__", name.startswith("test"))
    is_fixture = {"_pytestfixturefunction", "_fixture_function_marker"} & set(dir(member))
    return mark is True and not is_fixture


def _methods(name: str, cls: type, scope: Scope) -> Iterator[tuple[str, Test]]:
    is_case = issubclass(cls, unittest.TestCase)
    is_test = getattr(cls, "__test__", is_case or name.rpartition(".")[2].startswith("Test"))
    # pytest ignores a class called `ParserTests`. Its tests are reported as not run, unless it is a base class.
    is_misnamed = "Test" in name and cls.__module__ == MODULE_NAME and not type.__subclasses__(cls)
    if inspect.isabstract(cls) or not (is_test or (is_misnamed and not hasattr(cls, "__test__"))):
        return
    if (
        is_case
        and hasattr(cls, "runTest")
        and not unittest.TestLoader().getTestCaseNames(cls)
        and cls.__module__ != "unittest.case"
    ):
        yield f"{name}.runTest", functools.partial(_run_case, cls, "runTest", scope)
    for attribute in dict.fromkeys(each for base in reversed(cls.__mro__) for each in vars(base)):
        member, path = getattr(cls, attribute, None), f"{name}.{attribute}"
        if inspect.isclass(member) and member.__qualname__.endswith(f".{attribute}") and is_test:
            yield from _methods(path, member, scope)
        elif not (_is_test(attribute, member) and (is_case or inspect.isroutine(member))):
            continue
        elif not is_test:
            yield (
                path,
                functools.partial(outcomes.left_out, "the name of its class does not begin with Test."),
            )
        else:
            yield path, functools.partial(_run_case if is_case else _run_method, cls, attribute, scope)


def _run_function(function: Any, scope: Scope) -> Outcome:
    with _set_up(scope.as_module(), "module"), _set_up(scope.as_module(), "function", function):
        return _call(function, scope)


def _run_method(cls: type, name: str, scope: Scope) -> Outcome:
    with _set_up(scope.as_module(), "module"), _set_up(cls, "class"):
        instance = cls()
        with _set_up(instance, "method", getattr(instance, name)):
            return _call(getattr(instance, name), scope)


def _call(function: Any, scope: Scope) -> Outcome:
    if needed := required_parameters(function):
        need = f"It needs the fixture {needed[0]!r}, which only pytest can give"
        if has_pytest():
            return outcomes.refused(f"{need}, and pytest does not collect it, as in a class with __init__.")
        return outcomes.refused(f"{need}. {outcomes.INSTALL_PYTEST}")
    if hasattr(function, "pytestmark"):
        if not has_pytest():
            return outcomes.lacks_pytest("need")
        return outcomes.refused("It has marks, but pytest does not collect it, as in a class with __init__.")
    complete(function())
    return outcomes.passed()


@contextlib.contextmanager
def _set_up(owner: Any, level: str, subject: Any = None) -> Iterator[None]:
    """Call `owner`'s pytest-style setup and teardown for a level, such as `setup_class`, around one test."""

    def call(name: str) -> None:
        if function := getattr(owner, name, None):
            function(*[subject or owner][: len(required_parameters(function))])

    call(f"setup_{level}")
    try:
        yield
    finally:
        call(f"teardown_{level}")


def _run_case(cls: type[unittest.TestCase], name: str, scope: Scope) -> Outcome:
    if never_runs(cls, getattr(cls, name)):
        return outcomes.refused(NEVER_RUNS)
    result = _Result(scope)
    unittest.TestSuite([cls(name)]).run(result)
    return next((each for each in result.outcomes if each["status"] != "passed"), result.outcomes[-1])


class _Result(unittest.TestResult):
    """Turns what unittest reports of one test into outcomes."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self._scope = scope
        self.outcomes = [outcomes.passed()]

    def addError(self, test: Any, err: Any) -> None:
        self.outcomes.append(outcomes.of_error(err[1], self._scope))

    addFailure = addError

    def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
        if err is not None:
            self.addError(test, err)

    def addSkip(self, test: Any, reason: str) -> None:
        error = sys.exc_info()[1]  # The traceback shows whether the skip came from the solution.
        if isinstance(error, unittest.SkipTest):
            self.outcomes.append(outcomes.of_error(error, self._scope))
        else:
            self.outcomes.append(outcomes.left_out(reason))

    def addExpectedFailure(self, test: Any, err: Any) -> None:
        if outcomes.is_failed_pytest_import(err[1]):  # That is not the failure that the author expected.
            self.outcomes.append(outcomes.lacks_pytest())

    def addUnexpectedSuccess(self, test: Any) -> None:
        self.outcomes.append(
            {"status": "failed", "message": "It is marked as an expected failure, but passed."}
        )
