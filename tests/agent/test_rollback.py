"""A retry starts from clean data, or is told what remains, or does not run."""

import pytest

from langcode.agent import CodeAgent, grade
from langcode.errors import CheckpointError
from langcode.jupyter import Jupyter, RestoreReport
from langcode.models import ScriptedModel
from tests.agent.conftest import FORBID_FORKS, agents_on, py, told

DOUBLE = "from pathlib import Path\nprice = Path('price')\nprice.write_text(str(2 * int(price.read_text())))"
FAIL = "\n1 / 0"


@pytest.fixture
def price(tmp_path):
    (tmp_path / "price").write_text("100")
    return tmp_path / "price"


@pytest.fixture
def payments():
    return []


@pytest.fixture
def pay(payments):
    def pay(amount: int) -> None:
        """Send money."""
        payments.append(amount)

    return pay


class Delegating:
    """Someone else's executor, whose restore gives no report."""

    def __init__(self, jupyter):
        self.jupyter, self.run_cell = jupyter, jupyter.run_cell

    def checkpoint(self):
        return self.jupyter.checkpoint()

    def restore(self, point):
        self.jupyter.restore(point)


@pytest.mark.parametrize(("method", "candidates"), [("run", 1), ("run", 2), ("chat", 1)])
def test_by_default_a_retry_doubles_a_file_once(price, monkeypatch, method, candidates):
    monkeypatch.chdir(price.parent)
    model = ScriptedModel([py(DOUBLE + FAIL), py(DOUBLE), "Done."])
    with CodeAgent(model, candidates=candidates) as agent:
        result = getattr(agent, method)("Double it.")
    assert (price.read_text(), result.success, result.warnings) == ("200", True, [])
    failed = result.attempts[0]
    assert failed.rolled_back and failed.files_rolled_back and failed.report.complete


def test_a_retry_doubles_a_duckdb_table_once_after_polars_has_started_its_threads(agent_of, jupyter):
    jupyter.run_cell("import duckdb, polars; polars.DataFrame({'a': [2, 1]}).sort('a')")
    jupyter.run_cell("duckdb.sql('create table prices as select 100 as price')")
    double = "duckdb.sql('update prices set price = 2 * price')"
    run = agent_of(py(double + FAIL), py(double))[0].run("Double it.")
    assert jupyter.evaluate("duckdb.sql('select price from prices').fetchall()[0][0]") == 200
    assert (run.success, run.attempts[0].rolled_back, run.warnings) == (True, True, [])


def test_grade_undoes_files_unless_it_is_told_not_to(price, jupyter, monkeypatch):
    monkeypatch.chdir(price.parent)
    assert grade(DOUBLE).rolled_back and grade(DOUBLE, jupyter=jupyter).rolled_back
    assert price.read_text() == "100"
    assert not grade(DOUBLE, roll_back=False).rolled_back and price.read_text() == "200"


def test_with_files_turned_off_they_stay_and_everyone_is_told(price):
    with Jupyter.local(cwd=price.parent, track_files=False) as jupyter:
        agent, model = agents_on(jupyter)(py(DOUBLE + FAIL), py("1"))
        run = agent.run("Double it.")
    assert (price.read_text(), run.success, run.attempts[0].rolled_back) == ("200", True, False)
    assert "not fully undone" in run.warnings[0]
    assert "not rolled back in full" in told(model) and "nothing to undo" not in told(model)


def test_a_call_of_a_tool_is_told_of_in_every_later_request_and_in_the_warnings(agent_of, pay, payments):
    agent, model = agent_of(py("pay(5)" + FAIL), py("undefined"), py("1"), tools=[pay])
    run = agent.run("Pay.")
    first, second, _ = run.attempts
    assert (run.success, payments, first.rolled_back, second.rolled_back) == (True, [5], False, True)
    assert "pay" in first.rollback_error
    assert run.warnings == [f"A failed attempt was not fully undone. {first.rollback_error}"]
    for request in (1, 2):
        assert first.rollback_error in told(model, request) and "nothing to undo" not in told(model, request)


def test_candidates_go_on_after_one_that_only_called_a_tool(agent_of, pay):
    run = agent_of(py("pay(5)" + FAIL), py("1"), tools=[pay], candidates=2, max_attempts=1)[0].run("Pay.")
    assert run.success and "pay" in run.warnings[0]


@pytest.mark.parametrize(("method", "candidates"), [("run", 1), ("run", 2), ("chat", 1)])
def test_no_code_runs_on_a_value_that_a_failed_attempt_left_changed(agent_of, jupyter, method, candidates):
    jupyter.run_cell(f"{FORBID_FORKS}\nshop = {{'price': 100, 'lock': threading.Lock()}}")
    double = "shop['price'] *= 2"
    agent, _ = agent_of(py(double + FAIL), py(double), candidates=candidates)
    result = getattr(agent, method)("Double it.")
    assert (result.stop_reason, jupyter.evaluate("shop['price']")) == ("not_undone", 200)
    assert "left shop changed" in result.warnings[-1]


def test_a_retry_follows_the_use_of_a_librarys_object_that_cannot_be_copied(agent_of, jupyter):
    jupyter.run_cell(f"{FORBID_FORKS}\nimport concurrent.futures as cf; pool = cf.ThreadPoolExecutor()")
    agent, model = agent_of(py("pool.submit(abs, 1).result()" + FAIL), py("1"))
    run = agent.run("Go")
    assert run.success and [each.name for each in run.attempts[0].changes.variables] == ["pool"]
    assert "pool" in run.warnings[0] and "not rolled back: pool" in told(model)


def test_no_code_runs_on_a_file_that_did_not_go_back(agent_of, price):
    def someone_edits(solution, jupyter):
        price.write_text("200\n")
        return False, "Wrong."

    agent, model = agent_of(py(DOUBLE), py(DOUBLE), checks=["execution", someone_edits])
    run = agent.run("Double it.")
    assert (run.stop_reason, len(model.requests), price.read_text()) == ("not_undone", 1, "200\n")
    assert list(run.best.report.files_left) == ["price"] and not run.best.files_rolled_back


def test_no_code_runs_after_a_restore_that_was_refused(jupyter):
    class Refusing(Delegating):
        def restore(self, point):
            raise CheckpointError("Someone else's cell has run.")

    jupyter.run_cell("price = 100")
    run = agents_on(Refusing(jupyter))(py("price *= 2" + FAIL), py("price *= 2"))[0].run("Double it.")
    assert (run.stop_reason, jupyter.get("price")) == ("not_undone", 200)
    assert "Someone else's cell has run." in run.warnings[0]


def test_a_restore_without_a_report_is_trusted_but_not_about_files(jupyter):
    agent, model = agents_on(Delegating(jupyter))(py("x = 1" + FAIL), py("1"))
    failed = agent.run("Go").attempts[0]
    assert (failed.rolled_back, failed.files_rolled_back, failed.report) == (True, False, None)
    assert "files that the code wrote remain" in told(model) and "nothing to undo" not in told(model)


def test_a_file_that_a_complete_rollback_set_aside_is_in_the_warnings(jupyter):
    class Keeping(Delegating):
        def restore(self, point):
            return self.jupyter.restore(point) | RestoreReport(kept={"notes.txt": "/kept/notes.txt"})

    run = agents_on(Keeping(jupyter))(py(FAIL), py("1"))[0].run("Go")
    (warning,) = run.warnings
    assert run.success and run.attempts[0].rolled_back and "/kept/notes.txt" in warning
