"""Copies as users meet them, on each kind of kernel, where Polars or an open database rules out a fork."""

import pytest

from langcode.agent import CodeAgent
from langcode.jupyter import Jupyter, Sandbox
from langcode.models import ScriptedModel
from tests.jupyter.workspace.conftest import run
from tests.support.processes import KERNEL_ENV

POLARS = "import polars as pl; frame = pl.DataFrame({'a': [1, 2]}); frame.sum(); rows = [1, 2]; alias = rows"


def fenced(code):
    return f"```python\n{code}\n```"


@pytest.fixture(scope="module", params=["local", "sandboxed", "remote"])
def recovering(request, tmp_path_factory):
    options = {"timeout": 60_000, "recover": True}
    if request.param == "remote":
        server = request.getfixturevalue("server")
        session = Jupyter.remote(server.url, server.token, **options)
    else:
        if request.param == "sandboxed":
            request.getfixturevalue("bubblewrap")
            options["sandbox"] = Sandbox()
        session = Jupyter.local(KERNEL_ENV, cwd=tmp_path_factory.mktemp("work"), **options)
    with session:
        yield session


@pytest.fixture
def with_polars(recovering):
    run(recovering, f"%reset -f\n{POLARS}")
    return recovering


def test_the_next_attempt_does_not_see_a_failed_one(with_polars):
    model = ScriptedModel([fenced("rows.clear()\n1 / 0"), fenced("print(rows, alias is rows, frame.height)")])
    result = CodeAgent(model, with_polars).run("Show the rows.")
    assert result.attempts[-1].result.stdout == "[1, 2] True 2\n"


def test_a_crash_keeps_a_change_made_through_a_function_and_an_alias(with_polars):
    run(with_polars, "def grow(): alias.append(3)")
    run(with_polars, "grow()")
    assert with_polars.run_cell("import os; rows.clear(); os._exit(1)").status == "died"
    assert run(with_polars, "grow(); rows, frame.height") == "([1, 2, 3, 3], 2)"


def test_one_candidate_of_three_appends(with_polars):
    model = ScriptedModel([fenced(f"rows.append(0)\nwhich = {n}") for n in range(3)])
    assert CodeAgent(model, with_polars, candidates=3).run("Append a zero.").success
    assert run(with_polars, "rows, alias is rows") == "([1, 2, 0], True)"


def test_a_database_and_a_log_stay_open_through_a_restore(recovering):
    run(
        recovering, "%reset -f\nimport sqlite3; db = sqlite3.connect('b.db'); log = open('b.log', 'w'); n = 1"
    )
    with recovering.checkpoint(exact=False) as point:
        assert (point.exact, set(point.uncopied)) == (False, set())
        run(recovering, "n = 2; new = 3")
        assert not recovering.restore(point).missing
    shown = run(recovering, "n, 'new' in dir(), db.execute('select 5').fetchone(), log.write('ab')")
    assert shown == "(1, False, (5,), 2)"
