"""What an attempt changed, its review, and what stays of attempts that lose."""

import json

import pytest

from langcode.agent import AttemptFinished
from langcode.jupyter import Jupyter
from tests.agent.conftest import FORBID_FORKS, agents_on, py, told


def test_an_attempt_and_its_event_say_what_it_changed(agent_of, jupyter):
    jupyter.run_cell("rows = [1]; old = 2")
    stream = agent_of(py("rows.append(2)\ndel old\nnew = 3"))[0].stream("Go")
    (event,) = [event for event in stream if isinstance(event, AttemptFinished)]
    kinds = {change.name: change.kind for change in stream.result.best.changes.variables}
    assert kinds == {"rows": "changed", "old": "removed", "new": "added"}
    assert len(json.loads(event.to_json())["changes"]["variables"]) == 3


@pytest.mark.parametrize(("method", "candidates"), [("run", 1), ("run", 2), ("chat", 1)])
def test_review_sees_a_passing_attempt_and_can_undo_it(agent_of, jupyter, tmp_path, method, candidates):
    jupyter.run_cell("rows = [1]")
    (tmp_path / "notes.txt").write_text("mine")
    seen = []

    async def review(attempt):
        seen.append([change.name for change in (*attempt.changes.variables, *attempt.changes.files)])
        (tmp_path / "theirs.txt").write_text("written during the review")
        return False

    destroy = py("import os\nrows.clear()\nos.remove('notes.txt')")
    agent, _ = agent_of(py("1 / 0"), destroy, review=review, candidates=candidates)
    result = getattr(agent, method)("Go")
    assert (result.stop_reason, result.attempts[1].failure.check) == ("rejected", "review")
    assert result.attempts[1].files_rolled_back and (tmp_path / "theirs.txt").exists()
    assert len(seen) == 1 and {"rows", "notes.txt"} <= set(seen[0])
    assert (jupyter.get("rows"), (tmp_path / "notes.txt").read_text()) == ([1], "mine")


def test_review_and_checks_can_use_the_session_that_is_held(agent_of, jupyter):
    checks = ["execution", lambda solution, held: not jupyter.run_cell("x").error]
    agent, _ = agent_of(py("x = 1"), checks=checks, review=lambda attempt: jupyter.get("x") == 1)
    assert agent.run("Go").success


def test_an_accepted_attempt_stays_and_ran_once(agent_of, jupyter, tmp_path):
    assert (
        agent_of(py("x = 1\nprint(x, file=open('log', 'a'))"), review=lambda attempt: True)[0]
        .run("Go")
        .success
    )
    assert (jupyter.get("x"), (tmp_path / "log").read_text()) == (1, "1\n")


@pytest.mark.parametrize("setup", ["", FORBID_FORKS], ids=["fork", "copy"])
def test_candidates_start_alike_draw_differently_and_leave_the_winners_files(
    agent_of, jupyter, tmp_path, setup
):
    jupyter.run_cell(f"import random, pathlib; log = []\n{setup}")
    source = "log.append({0})\nprint(random.random())\n"
    source += "for name in ('out', 'own{0}'): pathlib.Path(name).write_text('{0}')"
    run = agent_of(*(py(source.format(n)) for n in range(4)), candidates=4)[0].run(
        "Go", tests="assert log == [2]"
    )
    assert [attempt.passed for attempt in run.attempts] == [False, False, True, False]
    assert len({attempt.result.stdout for attempt in run.attempts[:3]}) == 3
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "2", "own2": "2"}
    assert (jupyter.get("log"), run.warnings) == ([2], [])


def test_tracked_files_go_back_with_a_failed_attempt(tmp_path):
    with Jupyter.local(cwd=tmp_path, track_files=True) as jupyter:
        agent, model = agents_on(jupyter)(py("open('half.csv', 'w').close()\n1 / 0"), py("1"))
        assert agent.run("Go").attempts[0].files_rolled_back
    assert not (tmp_path / "half.csv").exists() and "remain" not in told(model)


def test_a_rollback_by_copy_says_what_it_could_not_copy(agent_of, jupyter):
    jupyter.run_cell(f"rows = [1]; numbers = (n for n in range(9)); {FORBID_FORKS}")
    agent, model = agent_of(py("rows.clear()\nrows[0]"), py("next(numbers) / 0"), py("print(rows)"))
    run = agent.run("Go")
    assert [each.rolled_back for each in run.attempts] == [True, False] and jupyter.get("rows") == [1]
    assert "numbers" in run.attempts[1].rollback_error and "numbers" in run.warnings[0]
    assert run.stop_reason == "not_undone" and "nothing to undo" in told(model)


def test_a_doubted_solution_comes_back_without_running_twice(agent_of, jupyter, tmp_path):
    right = py("def square(x): return x * x\nprint('ran', file=open('log', 'a'))")
    run = agent_of(right, py("assert square(3) == 10"), py("1 / 0"), py("2 / 0"), write_tests=True)[0].run(
        "Go"
    )
    assert (run.success, run.best.rolled_back, jupyter.evaluate("square(4)")) == (True, False, 16)
    assert (tmp_path / "log").read_text() == "ran\n" and "may be wrong" in run.warnings[0]


def test_a_doubted_solution_does_not_come_back_over_someone_elses_cell(agent_of, jupyter):
    def approve(solution):
        return "1 / 0" not in solution.code or jupyter.run_cell("theirs = 1")

    replies = py("x = 1"), py("assert x == 2"), py("1 / 0")
    run = agent_of(*replies, write_tests=True, approve=approve, max_attempts=2)[0].run("Go")
    assert jupyter.get("theirs") == 1 and "not in the kernel" in run.warnings[0]


def test_a_script_holds_only_code_that_is_live(agent_of, jupyter, tmp_path):
    agent, _ = agent_of(py("x = 1"), py("x = 'undone'"), py("print(x)"))
    agent.run("First")
    with jupyter.checkpoint() as point:
        agent.run("Second")
        jupyter.restore(point)
    script = agent.run("Third").to_script(tmp_path / "run.py").read_text()
    assert "x = 1" in script and "undone" not in script
