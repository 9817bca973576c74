"""Running tests through pytest, in a session that stays open while the host asks for one test at a time."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import runpy
import shutil
import tempfile
import uuid
from collections.abc import Callable, Generator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from _pytest.config import _prepareconfig  # `pytest.main` can only run a whole session in one call.

from . import outcomes, without_pytest
from .outcomes import Outcome
from .scope import YIELDS, Scope, complete

IsWanted = Callable[[str, bool], bool]
"""Says whether to run a test, given its name and whether it takes arguments that no fixture supplies."""

_OPTIONS = [
    *("-c", os.devnull, "--noconftest", "--assert=plain", "--capture=no", "--tb=native"),
    *("--no-header", "--no-summary", "-qq"),
    # These plug-ins would write to the working folder, hold a file descriptor, and run five slow garbage collections.
    *("-p", "no:cacheprovider", "-p", "no:faulthandler", "-p", "no:unraisableexception"),
]  # fmt: skip


def collect(scope: Scope, is_wanted: IsWanted, exits: contextlib.ExitStack) -> dict[str, without_pytest.Test]:
    """Return each test that pytest finds by its name, as a function that runs it. Closing `exits` ends the session.

    Installed plug-ins can take seconds to import. So they and `conftest.py` are loaded only if the tests set
    `pytest_plugins`, or use a fixture or a mark that pytest itself does not have.
    """
    if "pytest_plugins" not in scope:
        with contextlib.ExitStack() as first:
            session = _PytestDriver(scope, is_wanted, first, with_plugins=False)
            if not session.needs_plugins():
                exits.push(first.pop_all())
                return session.tests()
    return _PytestDriver(scope, is_wanted, exits, with_plugins=True).tests()


class _PytestDriver:
    """Drives a pytest session through its hooks. It is also a plug-in, which is how it learns each test's result."""

    def __init__(
        self, scope: Scope, is_wanted: IsWanted, exits: contextlib.ExitStack, *, with_plugins: bool
    ) -> None:
        self._scope = scope
        self._uncollected: dict[str, BaseException] = {}
        self._errors: list[BaseException] = []
        self._reports: list[Any] = []
        self._was_cut_short = False
        module = scope.as_module()

        class Module(pytest.Module):
            def _getobj(self) -> ModuleType:
                return module

        self._config = config = self._configure(exits, with_plugins=with_plugins)
        config.pluginmanager.consider_module(module)
        self._session = session = pytest.Session.from_config(config)
        config._do_configure()
        config.hook.pytest_sessionstart(session=session)
        exits.callback(config.hook.pytest_sessionfinish, session=session, exitstatus=0)
        items = session.genitems(Module.from_parent(session, path=Path("tests.py").absolute()))
        session.items = [item for item in items if is_wanted(_name(item), bool(_missing_fixtures(item)))]
        config.hook.pytest_collection_modifyitems(session=session, config=config, items=session.items)
        config.hook.pytest_collection_finish(session=session)

    def needs_plugins(self) -> bool:
        """Whether a test names a fixture or a mark that nothing has defined."""
        marks = {line.split(":")[0].split("(")[0].strip() for line in self._config.getini("markers")}
        return any(
            _missing_fixtures(item) or any(mark.name not in marks for mark in item.iter_markers())
            for item in self._session.items
        )

    def tests(self) -> dict[str, without_pytest.Test]:
        tests: dict[str, without_pytest.Test] = {}
        for item, following in zip(self._session.items, [*self._session.items[1:], None]):
            name = _name(item)
            while name in tests:
                name += "'"
            tests[name] = functools.partial(self._run, item, following)
        for name, error in self._uncollected.items():
            tests[name] = functools.partial(self._not_collected, error)
        return tests

    def _configure(self, exits: contextlib.ExitStack, *, with_plugins: bool) -> pytest.Config:
        folder = os.path.join(tempfile.gettempdir(), f"langcode-tests-{uuid.uuid4().hex}")
        exits.callback(shutil.rmtree, folder, ignore_errors=True)
        plugins: list[Any] = [self]
        if with_plugins and os.path.isfile("conftest.py"):
            plugins.append(conftest := ModuleType("conftest"))
            vars(conftest).update(runpy.run_path("conftest.py", run_name="conftest"))
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("PYTEST_ADDOPTS", raising=False)  # Options such as -k would leave tests out.
            if not with_plugins:
                patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
            config = _prepareconfig([*_OPTIONS, f"--rootdir={os.getcwd()}", f"--basetemp={folder}"], plugins)
        exits.callback(config._ensure_unconfigure)
        return config

    def _run(self, item: Any, following: Any) -> Outcome:
        # pytest expects to exit after an interrupt, so it has not torn down a test that timed out.
        if self._was_cut_short:
            with contextlib.suppress(Exception):
                self._session._setupstate.teardown_exact(item)
        self._errors, self._reports, self._was_cut_short = [], [], True
        self._config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        self._was_cut_short = False
        if failed := [report for report in self._reports if report.failed]:
            if not self._errors:
                return {"status": "failed", "message": failed[0].longreprtext}
            if isinstance(self._errors[0], pytest.FixtureLookupError) and not self._errors[0].msg:
                return outcomes.refused(f"The fixture {self._errors[0].argname!r} is not defined.")
            return outcomes.of_error(self._errors[0], self._scope)
        for error in self._errors:  # A skip that came from inside the solution is an error.
            if (outcome := outcomes.of_error(error, self._scope))["status"] != "passed":
                return outcome
        last = [report for report in self._reports if report.when != "teardown"][-1]
        if not last.skipped:
            return outcomes.passed()
        if not hasattr(last, "wasxfail"):
            return outcomes.left_out(last.longrepr[2].removeprefix("Skipped: "))
        if last.when == "setup":
            return outcomes.left_out(f"it is expected to fail. {last.wasxfail}")
        return {**outcomes.passed(), "message": f"It failed, as expected. {last.wasxfail}".strip()}

    def _not_collected(self, error: BaseException) -> Outcome:
        outcome = outcomes.of_error(error, self._scope)
        return outcome if outcome["status"] == "passed" else outcomes.refused(outcome["message"])

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: Any) -> Generator[None, Any, None]:
        """Record a test that cannot be collected as failing, so that pytest still collects the others."""
        call = yield
        error = call.excinfo and call.excinfo[1]
        if not error and inspect.isgeneratorfunction(obj) and call.get_result():
            error = TypeError(YIELDS)  # Before 8.4, pytest counts a generator as an expected failure.
        if error and not isinstance(error, KeyboardInterrupt):
            self._uncollected[f"{_name(collector)}.{name}".lstrip(".")] = error
            call.force_result([])

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            name = ".".join(report.nodeid.split("::")[1:]) or "collection"
            self._uncollected[name] = pytest.UsageError(report.longreprtext)

    def pytest_runtest_setup(self, item: Any) -> None:
        if without_pytest.never_runs(getattr(item, "cls", None), getattr(item, "obj", None)):
            raise TypeError(without_pytest.NEVER_RUNS)

    def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool:
        """Call a test function, even an async one. A plug-in for async tests, if one is loaded, is asked first."""
        arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
        complete(pyfuncitem.obj(**arguments))
        return True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, None]:
        """Keep the exceptions behind the reports, with real errors before skips, since a report has only their text."""
        raised = call.excinfo
        report = (yield).get_result()
        if call.excinfo is None or hasattr(report, "wasxfail"):
            return
        error = (raised if report.skipped and raised else call.excinfo).value
        if report.failed:
            self._errors.insert(sum(not _is_skip(each) for each in self._errors), error)
        elif report.skipped:
            # pytest replaces unittest's SkipTest, but only the original's traceback shows who raised it.
            self._errors.append(error.__context__ if _is_skip(error.__context__) else error)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.append(report)
        if report.outcome == "rerun":
            self._errors.clear()


def _is_skip(error: BaseException | None) -> bool:
    return type(error).__name__ in ("SkipTest", "Skipped")


def _name(node: Any) -> str:
    """A test's name, such as `TestParser.test_empty[2]`. The chain's first two nodes are the session and the module."""
    return ".".join(each.name for each in node.listchain()[2:])


def _missing_fixtures(item: Any) -> set[str]:
    info = getattr(item, "_fixtureinfo", None)
    return set(info.names_closure) - {"request", *info.name2fixturedefs} if info else set()
