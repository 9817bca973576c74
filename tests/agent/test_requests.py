"""How many requests an attempt makes, and that sharing a request changes no check's outcome."""

import pytest

from langcode._kernel.inspecting.columns import describe_frame
from langcode.agent import DEFAULT_CHECKS, grade
from langcode.jupyter._session.cell import Cell
from tests.agent.conftest import py

COMPUTES = "import os\nfrom math import sqrt\nroot = sqrt(n)\nanswer = root if root > 0 else -root"
SURVEY = ["query"]
PASSES = ["query", "cell", "query"]
RAISES = [*PASSES, "query"]  # The hints may run the user's code, so they have a time limit of their own.


@pytest.fixture
def requests(monkeypatch):
    """Lists what kernels are sent: "cell", "query", or "modules" for a query that brings kernel-side code."""
    sent, run = [], Cell.run

    async def recording(cell, *args):
        sent.append(
            "cell" if not cell.is_query else "modules" if "loader.py" in cell._expression else "query"
        )
        await run(cell, *args)

    monkeypatch.setattr(Cell, "run", recording)
    return sent


@pytest.mark.skipif("sys.platform != 'linux'", reason="A checkpoint by copy makes requests of its own.")
def test_an_attempt_is_its_cell_with_one_request_before_and_one_after(jupyter, agent_of, requests):
    jupyter.run_cell("n = 4")
    replies = [
        py("answer = n.wrong"),
        py("answer = [n]"),
        py(COMPUTES),
        py(COMPUTES),
        py("print(n)"),
        "Done.",
    ]
    agent, _ = agent_of(*replies)
    requests.clear()
    assert agent.run("Root", returns=float).value == 2
    # The modules are sent once, before the first checkpoint, so the rollbacks keep them.
    assert requests == [*SURVEY, "modules", *RAISES, *SURVEY, *PASSES, *SURVEY, *PASSES]
    for ask in (lambda: agent.chat("Root", returns=float), lambda: agent.chat("What is n?")):
        requests.clear()
        assert ask().success and requests == [*SURVEY, *PASSES]


@pytest.mark.skipif("sys.platform != 'linux'", reason="A checkpoint by copy makes requests of its own.")
def test_grading_again_sends_no_modules(jupyter, requests):
    for expected in (1, 0):
        requests.clear()
        assert grade("import os\nx = 1", "assert x == 1", jupyter).passed
        assert requests.count("modules") == expected


def test_no_answer_from_before_a_users_check_is_used_after_it(agent_of):
    def spoils(solution, jupyter):
        return not jupyter.run_cell("answer += 1\nlimit = float('nan')\nextra = 1").error

    source = "limit = len('ab')\nanswer = limit if limit > 1 else -limit"
    agent, _ = agent_of(py(source), checks=[*DEFAULT_CHECKS, spoils], max_attempts=1)
    attempt = agent.run("Go", returns=int).best
    assert attempt.value == 3 and "`limit` is NaN" in attempt.warnings[0]
    assert "extra" in [change.name for change in attempt.changes.variables]


@pytest.mark.parametrize(
    ("source", "check"),
    [
        ("import endless\nanswer = 1", "imports"),
        ("class Slow:\n    def model_dump(self):\n        import endless\nanswer = Slow()", "value"),
    ],
)
def test_a_slow_call_has_the_agents_timeout_and_spoils_no_other(agent_of, tmp_path, source, check):
    (tmp_path / "endless.py").write_text("import time\nwhile True:\n    time.sleep(1)")
    attempt = agent_of(py(source), timeout=400, max_attempts=1)[0].run("Go", returns=int).best
    assert attempt.failure.check == check and "did not finish in 400" in attempt.failure.feedback
    assert attempt.rolled_back and not attempt.changes.unknown


def test_a_program_fails_if_listing_its_changes_loses_the_kernel(jupyter, agent_of, tmp_path):
    (tmp_path / "library.py").write_text("import os\nclass Fatal:\n    __reduce__ = lambda self: os._exit(1)")
    jupyter.run_cell("kept = 1")
    run = agent_of(py("import library\nvalue = library.Fatal()"), max_attempts=1)[0].run("Go")
    assert not run.success and run.best.failure.check == "changes"
    assert jupyter.evaluate("kept") == 1


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_the_description_of_a_text_column_follows_a_change_of_its_last_value(library):
    def describe(last):
        days = ["01/02/2024", None, "03/04/2024"] * 2_000 + [last]
        return describe_frame(pytest.importorskip(library).DataFrame({"day": days}), "", is_file=False)

    assert "two readings" in describe("01/02/2024") and "day first (" in describe("25/04/2024")
