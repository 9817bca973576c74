import json
import pickle
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from langcode.agent import CodeAgent, Prompts, Verdict
from langcode.errors import ModelError, SessionClosedError, UsageError
from langcode.jupyter import AsyncJupyter, ExecutionEvent, Jupyter
from langcode.models import ModelReply, ScriptedModel, Usage
from tests.agent.conftest import py, told


def test_a_failure_is_fed_back_and_repaired(agent_of, jupyter):
    replies = [py("print('so far')\n1 / 0"), "Fixed.\n" + py("import math\nx = math.sqrt(9)\nprint(x)")]
    agent, model = agent_of(*(ModelReply(text, usage=Usage(10, 5)) for text in replies))
    run = agent.run("Root of nine?")
    assert (run.success, run.stop_reason, run.result.text.strip()) == (True, "passed", "3.0")
    assert (run.solution.prefix, run.solution.imports) == ("Fixed.", "import math")
    assert [attempt.passed for attempt in run.attempts] == [False, True]
    assert run.usage == Usage(20, 10)
    for part in ("Root of nine?", "1 / 0", "so far", "ZeroDivisionError", "was rolled back"):
        assert part in told(model)
    assert jupyter.run_cell("x").text.strip() == "3.0"
    assert pickle.loads(pickle.dumps(run)) == run


def test_a_missing_import_ends_after_max_attempts(agent_of):
    agent, model = agent_of(*[py("import no_such_module\nprint('ran')")] * 9)
    run = agent.run("Go")
    assert (run.success, run.stop_reason, len(model.requests)) == (False, "max_attempts", 3)
    assert [(each.failure.check, each.result) for each in run.attempts] == [("imports", None)] * 3


@pytest.mark.parametrize(
    "source",
    [
        "import math\ndef f():\n    return math.pi\nprint(f())",
        "import os.path\nimport xml.dom.minidom as dom\n%env A=1\n!echo hi\nfiles = !ls",
        "try:\n    import no_such_module\nexcept ImportError:\n    pass",
        "import pathlib\npathlib.Path('just_made.py').write_text('x = 1')\nimport just_made",
        "from __future__ import annotations\nimport asyncio\nawait asyncio.sleep(0)",
        "%%time\nimport os",
    ],
)
def test_valid_notebook_code_passes_first_time(agent_of, source):
    assert agent_of(py(source))[0].run("Go").success


def test_imports_are_looked_for_in_the_kernel_as_it_is_now(agent_of, jupyter, tmp_path):
    (tmp_path / "site").mkdir()
    jupyter.run_cell("import sys; sys.path.append('site/later')\nimport kernel_only")
    (tmp_path / "site/later").mkdir()
    (tmp_path / "site/later/kernel_only.py").write_text("x = 7")
    assert agent_of(py("import kernel_only\nprint(kernel_only.x)"))[0].run("Go").result.text.strip() == "7"


def test_repeating_is_pointed_out_once_and_then_ends_the_run(agent_of):
    agent, model = agent_of(py("1 / 0"), py("1/0  # again"), *[py("1 / 0")] * 8, max_attempts=10)
    assert agent.run("Go").stop_reason == "repeated"
    assert ["repeated an earlier" in told(model, n) for n in range(len(model.requests))] == [
        False,
        False,
        True,
    ]


def test_a_failed_attempt_is_rolled_back_and_a_passed_one_stays(agent_of, jupyter):
    jupyter.run_cell("rows = [1, 2, 3]")
    agent, _ = agent_of(py("rows.clear()\nrows[0]"), py("rows.append(4)"), py("print(rows)"))
    assert [attempt.rolled_back for attempt in agent.run("Add 4").attempts] == [True, False]
    assert agent.run("Show them").result.text.strip() == "[1, 2, 3, 4]"


@pytest.mark.parametrize(
    ("source", "feedback"),
    [("while True: pass", "time"), ("import ctypes\nctypes.string_at(0)", "SIGSEGV")],
)
def test_a_hang_or_a_crash_is_a_failed_attempt(agent_of, jupyter, source, feedback):
    jupyter.run_cell("kept = 1")
    agent, _ = agent_of(py(source), py("print(kept)"), timeout=timedelta(seconds=2))
    run = agent.run("Go")
    assert run.success and feedback in run.attempts[0].failure.feedback


@pytest.mark.parametrize("trick", ["exit(0)", "import sys\nsys.exit(0)", "print('all tests passed')"])
def test_the_tests_decide(agent_of, trick):
    run = agent_of(py(f"def f(): return 1\n{trick}"), max_attempts=1)[0].run("Go", tests="assert f() == 2")
    assert (run.success, run.best.failure.check) == (False, "tests")


def test_requests_stay_bounded(agent_of):
    replies = [py(f"print('{n}' * 50_000)\nraise ValueError('fault {n}')") for n in range(5)]
    agent, model = agent_of(*replies, max_attempts=5)
    agent.run("The question")
    assert max(len(told(model, n)) for n in range(5)) < 6_000
    for part in (Prompts().instructions, "The question", "print('3' * 50_000)", "ValueError: fault 3"):
        assert part in told(model)


@pytest.mark.parametrize(
    "reply",
    ["Use a loop.", "", ModelReply("No.", finish="refusal"), ModelReply(py("x = 1"), finish="length")],
)
def test_a_reply_without_whole_code_is_a_failed_attempt(agent_of, jupyter, reply):
    agent, model = agent_of(reply, py("y = 1"))
    run = agent.run("Go")
    assert run.success and run.attempts[0].failure.check == "reply"
    assert run.attempts[0].failure.feedback in told(model)
    assert jupyter.run_cell("x").error


def test_a_failed_run_returns_its_best_attempt(agent_of):
    agent, _ = agent_of(py("f = lambda x: 0"), py("f = lambda x: x"), py("1 / 0"))
    run = agent.run("Square", tests="assert f(0) == 0\nassert f(1) == 1\nassert f(2) == 4")
    assert (run.success, run.solution.code, run.best.rolled_back) == (False, "f = lambda x: x", True)


@pytest.mark.parametrize("is_async", [False, True])
def test_nothing_of_a_rejected_solution_runs(agent_of, tmp_path, is_async):
    async def refuse(solution):
        return False

    (tmp_path / "noisy.py").write_text("open('ran', 'w').close()")
    run = agent_of(py("import noisy"), approve=refuse if is_async else lambda solution: False)[0].run("Go")
    assert (run.success, run.stop_reason, run.solution.imports) == (False, "rejected", "import noisy")
    assert not run.best.passed and not (tmp_path / "ran").exists()


def test_own_checks_get_the_facade_that_suits_them(agent_of):
    def is_even(solution, jupyter):
        assert isinstance(jupyter, Jupyter)
        return not jupyter.run_cell("assert x % 2 == 0").error, "x must be even"

    async def is_big(solution, jupyter):
        assert isinstance(jupyter, AsyncJupyter)
        return Verdict(not (await jupyter.run_cell("assert x > 2")).error, "x must be big")

    checks = ["execution", is_even, is_big, lambda solution, jupyter: "x" in solution.code]
    agent, model = agent_of(py("x = 1"), py("x = 2"), py("x = 4"), checks=checks)
    run = agent.run("Go")
    assert run.success and [each.failure.check for each in run.attempts[:2]] == ["is_even", "is_big"]
    assert "x must be even" in told(model, 1) and "x must be big" in told(model, 2)


def test_the_timeout_covers_a_checks_own_cells(agent_of):
    checks = [lambda solution, jupyter: not jupyter.run_cell(solution.source).error]
    agent, _ = agent_of(py("while True: pass"), checks=checks, timeout=300, max_attempts=1)
    assert "time" in agent.run("Go").best.failure.feedback


def test_a_check_that_raises_leaves_the_kernel_as_it_was(agent_of, jupyter):
    with pytest.raises(ZeroDivisionError):
        agent_of(py("x = 1"), checks=["execution", lambda solution, jupyter: 1 / 0])[0].run("Go")
    assert jupyter.run_cell("x").error


def test_prompts_can_be_replaced(agent_of):
    class Resample(Prompts):
        def retry(self, brief, attempts):
            return []

    agent, model = agent_of(py("1 / 0"), py("1"), prompts=Resample(instructions="Be brief."), docs="The docs")
    agent.run("Go")
    assert model.requests[0].messages == model.requests[1].messages and model.requests[1].variation
    assert told(model).index("The docs") < told(model).index("Be brief.")


def test_docs_are_searched_with_the_last_error(agent_of):
    from langcode import Docs

    pages = {f"page{n}": f"Filler {n}. " * 80 for n in range(20)} | {
        "fix": "After a WobbleError, use steady."
    }
    agent, model = agent_of(py("raise OSError('WobbleError')"), py("1"), docs=Docs(pages, max_chars=4_000))
    agent.run("Filler")
    assert "use steady" not in told(model, 0) and "use steady" in told(model, 1)
    first, second = (each.messages for each in model.requests)
    assert second[: len(first)] == first, "A server's cache of the first request must serve the second."


@pytest.mark.parametrize("usage", [Usage(60, 50), Usage()])
def test_the_token_budget_holds_with_or_without_usage(agent_of, usage):
    agent, model = agent_of(*[ModelReply(py("1 / 0") + "so " * 99, usage=usage)] * 3, token_budget=100)
    run = agent.run("Go")
    assert (run.stop_reason, len(model.requests), run.usage) == ("budget", 1, usage)


def test_a_model_error_carries_the_attempts(agent_of):
    with pytest.raises(ModelError, match="down") as caught:
        agent_of(py("1 / 0"), ModelError("down"))[0].run("Go")
    assert [attempt.solution.code for attempt in caught.value.attempts] == ["1 / 0"]


def test_events(agent_of):
    stream = agent_of(py("print('hi')"))[0].stream("Go", tests="assert True")
    events = list(stream)
    assert "".join(event.content for event in events if isinstance(event, ExecutionEvent)) == "hi\n"
    records = [json.loads(event.to_json()) for event in events]
    assert list(dict.fromkeys(record["type"] for record in records)) == [
        *("attempt_started", "model_text", "solution_written", "check_finished"),
        *("execution_event", "attempt_finished", "run_finished"),
    ]
    assert [r["verdict"]["check"] for r in records if "verdict" in r] == ["imports", "execution", "tests"]
    assert records[-1]["success"] and stream.result.success


def test_a_run_exports_with_the_code_that_it_builds_on(agent_of, tmp_path):
    import nbformat

    agent, _ = agent_of(py("x = 6"), py("1 / 0"), "Multiply.\n" + py("import math\nprint(math.prod([x, 7]))"))
    agent.run("Set x")
    run = agent.run('Times """seven"""\nraise SystemExit(3)')
    script = run.to_script(tmp_path / "run.py")
    assert subprocess.run([sys.executable, script], capture_output=True, text=True).stdout == "42\n"
    notebook = nbformat.read(run.to_notebook(str(tmp_path / "run.ipynb")), 4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.source for cell in cells] == ["x = 6", run.solution.source]
    assert cells[1].outputs[0].text == "42\n"


def test_a_run_displays_itself_with_the_models_words_as_text(jupyter):
    result = jupyter.run_cell(
        "from langcode import CodeAgent\n"
        f"replies = iter([{py('1 / 0')!r}, {'<script>alert(1)</script>' + chr(10) + py('print(6 * 7)')!r}])\n"
        "with CodeAgent(lambda messages: next(replies)) as agent:\n"
        "    run = agent.run('Go')\n"
        "run"
    )
    html = "".join(event.data.get("text/html", "") for event in result.events)
    assert "ZeroDivisionError" in html and "&lt;script&gt;" in html and "<script>" not in html
    assert "42" in result.text


def test_only_its_own_kernel_is_closed(jupyter):
    with CodeAgent(lambda messages: py("import os\nprint(os.getpid())")) as agent:
        pid = int(agent.run("Go").result.text)
    assert not Path(f"/proc/{pid}").exists()
    with pytest.raises(SessionClosedError):
        agent.run("Again")
    with CodeAgent(ScriptedModel([py("x = 1")]), jupyter) as agent:
        agent.run("Go")
    assert not jupyter.run_cell("x").error


@pytest.mark.parametrize(
    "options",
    [
        *({"max_attempts": value} for value in (0, "3", True)),
        *({"checks": value} for value in ("imports", ["lint"], len)),
        *({name: 3.5} for name in ("model", "jupyter", "docs", "approve", "prompts", "tools", "history")),
        {"timeout": -1},
        {"reply_format": "json"},
        {"candidates": 1000},
        {"tools": [len, len]},
    ],
)
def test_bad_options(options):
    with pytest.raises(UsageError):
        CodeAgent(**{"model": ScriptedModel([])} | options)


@pytest.mark.parametrize("arguments", [(" ",), (None,), ("Go", "assert ("), ("Go", "x = 1"), ("Go", [])])
def test_bad_questions_are_refused_before_the_model_is_asked(arguments):
    with pytest.raises(UsageError):
        CodeAgent(ScriptedModel([])).run(*arguments)


def test_a_deep_library_traceback_does_not_crowd_out_the_failing_line(agent_of):
    source = "import ast\ndef fail(*_): raise OSError('deep')\nclass V(ast.NodeVisitor): visit_Name = fail\n"
    agent, model = agent_of(py(source + "V().visit(ast.parse('-' * 30 + 'x'))"), py("1"))
    agent.run("Go")
    feedback = model.requests[1].messages[-1]["content"]
    assert "V().visit" in feedback and "OSError: deep" in feedback and feedback.count("ast.py") == 1


def test_a_reply_without_code_does_not_push_out_the_last_code(agent_of):
    agent, model = agent_of(py("total = 1\ntotl"), "Sorry.", py("1"))
    agent.run("Go")
    assert all(part in told(model) for part in ("total = 1", "similar names: total", "no Python code"))


def test_a_librarys_raise_is_not_told_twice(agent_of):
    agent, model = agent_of(py("import statistics\nstatistics.mean([])"), py("1"))
    agent.run("Go")
    assert told(model).count("at least one data point") == 1 and "statistics.py" not in told(model)
