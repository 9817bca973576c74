"""`%%ask` in the langcode kernel, where it works on the notebook's own variables."""

import pytest

from tests.frontends.serving import PIXEL, SHOW_PIXEL, fenced, needs_sandbox
from tests.support.notebook_client import SECONDS, NotebookClient
from tests.support.openai_server import Answer, OpenAIServer

SCRIPTED = "from langcode.models import ScriptedModel\n%config Langcode.model = ScriptedModel({!r})"


@pytest.fixture(scope="module")
def shared_notebook(tmp_path_factory):
    with NotebookClient(tmp_path_factory.mktemp("notebook")) as client:
        yield client


@pytest.fixture
def answers():
    return []


@pytest.fixture
def server(answers):
    with OpenAIServer(answers) as server:
        yield server


@pytest.fixture
def notebook(shared_notebook, server):
    """A cell has set the model's address and key. The extension is not loaded."""
    shared_notebook.value(
        f"import os\nos.environ.update(OPENAI_BASE_URL={server.url!r}, OPENAI_API_KEY='from-a-cell')\n"
        "%config Langcode.model = 'tiny'\n%config Langcode.agent_options = {}\nrows = [1, 2, 3]"
    )
    return shared_notebook


def html(ran):
    return "".join(each["data"].get("text/html", "") for each in ran.of("display_data"))


def added_cells(ran):
    return [each["text"] for each in ran.reply["payload"]]


def keys_sent(server):
    return [{name.lower(): value for name, value in each.items()}["authorization"] for each in server.headers]


def test_an_answer_is_one_step_and_its_failed_attempts_leave_nothing(notebook, server, answers):
    failing = "rows.clear(); open('failed.txt', 'w').close(); 1 / 0"
    answers += fenced(failing), fenced(f"del rows[0]\nopen('made.txt', 'w').close()\n{SHOW_PIXEL}")
    ran = notebook.run("%%ask rows --fresh\nDrop the first.")
    state = "rows, [name for name in ('failed.txt', 'made.txt') if os.path.exists(name)]"
    assert notebook.value(state) == "([2, 3], ['made.txt'])"
    assert "Attempt 1: failed at execution, rolled back" in html(ran)
    assert ran.of("display_data")[-1]["data"]["image/png"] == PIXEL
    assert (keys_sent(server)[0], server.requests[0]["model"]) == ("Bearer from-a-cell", "tiny")
    assert "Work on these variables: rows." in str(server.requests[0])
    assert "Drop the first" in notebook.value("%undo")
    assert notebook.value(state) == "([1, 2, 3], [])"


def test_the_added_cell_does_not_make_the_change_again(notebook, answers):
    answers.append(fenced("if rows:\n\n    rows.pop()"))
    (cell,) = added_cells(notebook.run("%%ask --fresh\nDrop the last."))
    notebook.value(cell)
    assert notebook.value("rows") == "[1, 2]"
    notebook.value(
        "\n".join(line.replace("# ", "", 1) if line.startswith("# ") else line for line in cell.split("\n"))
    )
    assert notebook.value("rows") == "[1]"


def test_the_conversation_goes_back_and_forward_with_the_steps(notebook, server, answers):
    answers += fenced("rows.append(4)"), fenced("rows.append(5)"), "In words.", "In words."

    def remembered():
        notebook.value("%%ask --chat\nWhat did I ask?")
        return [word for word in ("Alpha", "Beta") if word in str(server.requests[-1])]

    notebook.value("%%ask --fresh\nAlpha")
    notebook.value("%%ask\nBeta")
    notebook.value("%undo")
    assert remembered() == ["Alpha"]
    notebook.value("%redo")
    assert remembered() == ["Alpha", "Beta"]


@pytest.mark.parametrize(("typed", "rows"), [("y", "[]"), ("", "[1, 2, 3]"), (None, "[1, 2, 3]")])
def test_review(notebook, answers, typed, rows):
    answers.append(fenced("rows.clear()"))
    request = notebook.client.execute("%%ask --review --fresh\nEmpty it.", allow_stdin=True)
    assert "Keep these changes" in notebook.client.get_stdin_msg(timeout=SECONDS)["content"]["prompt"]
    notebook.press_stop() if typed is None else notebook.client.input(typed)
    ran = notebook.finish(request)
    assert (ran.ok, "~ rows" in html(ran), notebook.value("rows")) == (typed is not None, True, rows)


@pytest.mark.parametrize("busy", ["code", "server", "function"])
def test_stop(notebook, server, answers, busy):
    wait = "print('begun', flush=True); __import__('time').sleep(600)"
    answers.append(Answer("Thinking", hold=True) if busy == "server" else fenced(f"rows.clear(); {wait}"))
    if busy == "function":
        notebook.value(f"def slow(messages): {wait}\n%config Langcode.model = slow")
    request = notebook.client.execute("%%ask --fresh\nWait.")
    assert server.asked.wait(SECONDS) if busy == "server" else notebook.until_printed("begun")
    notebook.press_stop()
    assert notebook.finish(request).reply["evalue"] == "Stopped."
    assert notebook.value("rows") == "[1, 2, 3]"


@pytest.mark.parametrize("code", ["import ctypes; ctypes.string_at(0)", "exit(1)", "input()"])
def test_an_attempt_cannot_end_or_block_the_kernel(notebook, answers, code):
    answers += fenced(f"rows.clear(); {code}"), fenced("rows.append(4)")
    notebook.value("%config Langcode.agent_options = {'checks': ['execution']}")
    notebook.value("%%ask --fresh\nAdd one.")
    assert notebook.value("rows") == "[1, 2, 3, 4]"


@pytest.mark.parametrize(
    "setting",
    [
        f"async def model(messages): return {fenced('rows.pop()')!r}\n%config Langcode.model = model",
        SCRIPTED.format([fenced("1 / 0"), fenced("rows.pop()")]),
        pytest.param(
            "from langcode.models import OpenAIModel\n%config Langcode.model = OpenAIModel('tiny')",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["function", "object", "client"],
)
def test_a_model_that_is_not_a_name_is_called_in_the_kernel_and_leaves_no_thread(notebook, answers, setting):
    answers.append(fenced("rows.pop()"))
    notebook.value(f"{setting}\nchecks = 'assert len(rows) == 2'")
    notebook.value("%%ask --fresh --tests checks\nDrop the last.")
    assert notebook.value("rows") == "[1, 2]"
    threads = (
        "[each.name for each in __import__('threading').enumerate() if each.name.startswith('langcode')]"
    )
    assert notebook.value(threads) == "[]"


@pytest.mark.parametrize(
    ("setting", "cell", "said"),
    [
        ("", "%%ask plot the data\nplease", "no variable 'plot'"),
        ("", "%%ask", "The question is empty"),
        ("", "%%ask --tests rows\nGo.", "holds a string"),
        ("", "%%ask --reveiw\nGo.", "%%ask --help"),
        ("agent_options = {'max_atempts': 1}", "%%ask\nGo.", "Did you mean 'max_attempts'"),
        ("model = 5", "%%ask\nGo.", "A model is a name"),
        ("model = lambda messages: 1 / 0", "%%ask\nGo.", "ZeroDivisionError"),
    ],
)
def test_bad_input_fails_the_cell_with_its_cause(notebook, setting, cell, said):
    if setting:
        notebook.value(f"%config Langcode.{setting}")
    ran = notebook.run(cell)
    assert (ran.ok, said in ran.text, "Traceback" in ran.text) == (False, True, False), ran.text


def test_help(notebook):
    assert notebook.value("%%ask --help").startswith("usage: %%ask")


@pytest.mark.slow
def test_a_notebook_from_a_stock_kernel_goes_on_working_and_keeps_its_safeguards(tmp_path):
    with NotebookClient(tmp_path) as notebook:
        notebook.value(f"%load_ext langcode\nrows = [1, 2]\n{SCRIPTED.format([fenced('rows.pop()')] * 3)}")
        notebook.value("%%isolated rows --out total\ntotal = sum(rows)")
        notebook.value("%%ask rows\nDrop the last.")
        assert notebook.value("rows, total") == "([1], 3)"
        notebook.value("%undo")
        notebook.value(
            "seen = []\n%config Langcode.agent_options = {'approve': lambda it: not seen.append(it)}"
        )
        ran = notebook.run("%%ask rows\nDrop the last.")
        assert ("works on copies" in ran.text, added_cells(ran)) == (True, ["rows.pop()"])
        assert notebook.value("rows, len(seen)") == "([1, 2], 1)"


@needs_sandbox
def test_a_sandboxed_kernel_neither_gets_the_key_nor_has_it_sent_elsewhere(tmp_path, server, answers):
    bundle = {"text/html": "<p onclick=go()>Hello</p>"}
    answers.append(fenced(f"display({bundle}, raw=True)\nimport os; print(list(os.environ.values()))"))
    environ = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "of-the-front"}
    with NotebookClient(tmp_path, "--sandbox", **environ) as notebook, OpenAIServer("") as other:
        ran = notebook.run("%%ask\nGreet.")
        assert (ran.ok, keys_sent(server)) == (True, ["Bearer of-the-front"])
        assert "<p>Hello</p>" in html(ran) and "of-the-front" not in str(ran.messages)
        assert not any(
            each["data"].get("text/html") == bundle["text/html"] for each in ran.of("display_data")
        )
        for name, value in [("OPENAI_BASE_URL", other.url), ("ANTHROPIC_API_KEY", "a-strangers")]:
            notebook.value(f"os.environ[{name!r}] = {value!r}")
            assert f"A cell has set {name}" in notebook.run("%%ask\nGreet.").text
            notebook.value(f"del os.environ[{name!r}]")
        answers.append("Hello.")
        notebook.value(f"os.environ['HTTP_PROXY'] = os.environ['http_proxy'] = {other.url!r}")
        notebook.value("os.environ['NO_PROXY'] = os.environ['no_proxy'] = 'none'")
        notebook.value("%%ask --chat\nGreet.")
        assert (len(server.requests), other.requests) == (2, [])


@needs_sandbox
@pytest.mark.slow
def test_a_sandboxed_cell_may_give_a_key_where_the_front_has_none(tmp_path, server, answers):
    answers.append("Hello.")
    with NotebookClient(tmp_path, "--sandbox", OPENAI_BASE_URL=server.url) as notebook:
        notebook.value("%env OPENAI_API_KEY=from-a-cell")
        notebook.value("%%ask --chat\nGreet.")
    assert keys_sent(server) == ["Bearer from-a-cell"]


@pytest.mark.slow
def test_by_copies_an_answer_is_undone_and_the_settings_outlive_a_crash(tmp_path):
    with NotebookClient(tmp_path, portable=True) as notebook:
        notebook.value(f"%load_ext langcode\nrows, reply = [1, 2], {fenced('rows.pop()')!r}")
        notebook.value("%config Langcode.model = lambda messages: reply")
        assert not notebook.run("import os; os._exit(1)").ok
        notebook.value("%%ask\nDrop the last.")
        assert notebook.value("rows") == "[1]"
        notebook.value("%undo")
        assert notebook.value("%%isolated rows\nrows") == "[1, 2]"
