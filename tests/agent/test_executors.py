"""The agent on executors that are not langcode's."""

import contextlib
import io
import traceback

import pytest

from langcode.agent import CodeAgent, grade
from langcode.errors import UsageError
from langcode.jupyter import ExecutionResult
from tests.agent.conftest import WithoutCheckpoints, agents_on, py, told


class Exec:
    """The least that an executor can be."""

    def __init__(self):
        self.names = {}

    def run_cell(self, code, timeout=None):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                exec(code, self.names)
            except Exception:
                return ExecutionResult(text=printed.getvalue() + traceback.format_exc(), error=True)
        return ExecutionResult(text=printed.getvalue())


class AsyncExec(Exec):
    async def run_cell(self, code, timeout=None):
        return super().run_cell(code)


@pytest.fixture(params=["exec", "async exec", "kernel"])
def executor(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "kernel":
        return WithoutCheckpoints(request.getfixturevalue("jupyter"))
    return Exec() if request.param == "exec" else AsyncExec()


def test_imports_hints_tests_and_values_need_only_run_cell(executor):
    programs = [
        "from statistics import midian",
        "def middle(xs): return xs[len(xs)]\nmiddle([5])",
        "def middle(xs): return xs[0]\nassert middle([1, 3]) == 2",
        "def middle(xs): return xs[1]\nanswer = middle([1, 2])",
        "from statistics import median as middle\nanswer = middle([1, 4])",
    ]
    agent, model = agents_on(executor)(*map(py, programs), max_attempts=5)
    run = agent.run("Median", tests="assert middle([1, 3]) == 2", returns=float)
    assert (run.value, agent.jupyter) == (2.5, executor)
    hints = ["median", "xs was [5]", "got 1, expected 2", "got 3, expected 2"]
    assert [hint in told(model, request) for request, hint in enumerate(hints, 1)] == [True] * 4
    assert "middle (function)" in told(model) and "<langcode>" not in told(model, 2)
    assert not run.attempts[1].rolled_back and "has no checkpoint" in run.warnings[0]
    assert [change.name for change in run.attempts[1].changes.variables] == ["middle"]


def test_grade_says_that_it_could_not_roll_back():
    graded = grade("x = 1", "assert x == 1", Exec())
    assert graded.passed and not graded.rolled_back and "has no checkpoint" in graded.rollback_error


def test_tools_need_expose():
    with pytest.raises(UsageError, match="Exec has none"):
        CodeAgent(lambda messages: "", Exec(), tools=[len])


def test_no_candidate_runs_on_what_another_has_changed():
    executor = Exec()
    executor.run_cell("rows = [1]")
    run = agents_on(executor)(py("rows.clear()\n1 / 0"), py("len(rows)"), candidates=2, max_attempts=1)[
        0
    ].run("Go")
    assert not run.success and run.attempts[1].result is None
    assert any("Files that other candidates wrote may remain" in warning for warning in run.warnings)


def test_the_model_is_told_of_a_crash_that_cannot_be_undone(jupyter):
    agent, model = agents_on(WithoutCheckpoints(jupyter))(py("import os\nos._exit(1)"), py("1"))
    assert agent.run("Go").success and "variables are gone" in told(model)
