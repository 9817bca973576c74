"""In a stock ipykernel, driven as a notebook's front end drives it."""

import os
import signal
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
from jupyter_client.manager import KernelManager

from langcode.frontends._notebook.added_cells import AddedCells
from tests.frontends.serving import PIXEL, SHOW_PIXEL, fenced, needs_sandbox
from tests.support.processes import eventually, is_running

FOREVER = "print('begun', flush=True)\nwhile True: pass"


@dataclass
class Ran:
    reply: dict
    messages: list

    def of(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    @property
    def text(self):
        shown = [each["data"].get("text/plain", "") for each in self.of("display_data", "execute_result")]
        errors = [line for each in self.of("error") for line in each["traceback"]]
        return "".join([*(each["text"] for each in self.of("stream")), *shown, *errors]).strip()

    @property
    def html(self):
        shown = self.of("display_data", "update_display_data")
        return "".join(each["data"].get("text/html", "") for each in shown)

    @property
    def final(self):
        """What takes the place of the live view."""
        end = [message["msg_type"] for message in self.messages].index("clear_output")
        return Ran(self.reply, self.messages[end:])

    @property
    def next_cell(self):
        return [(each["text"], each["replace"]) for each in self.reply.get("payload", ())]


class Notebook:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.start_kernel(cwd=str(folder), env=os.environ | {"IPYTHONDIR": str(folder)})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code, stop_at=None, status="ok", answer=None):
        messages = []

        def take(message):
            messages.append(message)
            if stop_at and stop_at in message["content"].get("text", ""):
                self.manager.interrupt_kernel()

        def respond(_):
            self.manager.interrupt_kernel() if answer is KeyboardInterrupt else self.client.input(answer)

        reply = self.client.execute_interactive(
            code,
            output_hook=take,
            stdin_hook=respond,
            allow_stdin=answer is not None,
            timeout=90,
            stop_on_error=False,
        )
        ran = Ran(reply["content"], messages)
        assert ran.reply["status"] == status, ran.text
        return ran

    def script(self, *answers):
        self.run(f"%config Langcode.model = ScriptedModel({list(answers)!r})")

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("nb"))
    try:
        notebook.run("%load_ext langcode\nfrom langcode.models import ScriptedModel")
        yield notebook
        second = int(notebook.run("%%isolated\n__import__('os').getpid()").text)
    finally:
        notebook.close()
    assert eventually(lambda: not is_running(second))


def test_isolated_works_on_copies_of_the_named_variables(notebook):
    notebook.run("numbers, factor, private = [1, 2], 10, 0")
    code = "numbers.append(3)\ntotal = sum(numbers) * factor\n'private' in dir()"
    assert notebook.run(f"%%isolated numbers, factor --out total\n{code}").text == "False"
    assert notebook.run("numbers, total").text == "([1, 2], 60)"
    notebook.run("%reload_ext langcode")
    assert notebook.run("%%isolated\nnumbers").text == "[1, 2, 3]"
    assert notebook.run("%%isolated --fresh\n'numbers' in dir()").text == "False"


def test_isolated_passes_on_rich_output(notebook):
    ran = notebook.run(f"%%isolated\n{SHOW_PIXEL}\ndisplay('old', display_id='d').update('new')")
    assert ran.of("display_data")[0]["data"]["image/png"] == PIXEL
    (update,) = ran.of("update_display_data")
    assert (update["transient"]["display_id"], update["data"]["text/plain"]) == ("d", "'new'")


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("%%isolated\n1 / 0", "ZeroDivisionError"),
        (f"%%isolated -t 300ms\n{FOREVER}", "timed out after 300 ms"),
        ("%%isolated\nimport os; os._exit(9)", "as they were before this cell"),
        ("%%isolated -t 5\n1", "such as 30s"),
        ("%%isolated -o missing\n1", "missing"),
        ("%%ask plot the data\nplease", "no variable 'plot'"),
    ],
)
def test_a_failure_fails_the_notebooks_cell_without_our_frames(notebook, cell, said):
    text = notebook.run(cell, status="error").text
    assert said in text
    assert "frontends" not in text


def test_ask_shows_attempts_live_and_offers_the_code_without_running_it(notebook):
    solution = f"total = sum(prices)  # <b>\n{SHOW_PIXEL}"
    notebook.script(fenced("sum(price)"), fenced(solution))
    notebook.run("prices, total, checks = [1, 2], None, 'assert total == 3'")
    ran = notebook.run("%%ask prices --tests checks\nAdd them up, in $ and {braces}.")
    assert ran.next_cell == [(solution, False)]
    end = [message["msg_type"] for message in ran.messages].index("clear_output")
    live, final = Ran({}, ran.messages[:end]), Ran({}, ran.messages[end:])
    assert "Attempt 1</b>: failed, rolled back" in live.html
    assert "# &lt;b&gt;" in live.html
    assert "+ total" in final.html
    assert "NameError" in live.text
    for shown in (live, final):
        assert PIXEL in [each["data"].get("image/png") for each in shown.of("display_data")]
    assert notebook.run("total, _.success").text == "(None, True)"


def test_a_question_that_is_run_again_adds_no_second_cell(notebook):
    notebook.script(*[fenced(code) for code in ("a = 1", "a = 1", "a = 2", "a = 2")])
    runs = [notebook.run(f"%%ask {flag}\nSet a.") for flag in ("", "", "", "--insert")]
    assert [ran.next_cell for ran in runs] == [[("a = 1", False)], [], [], [("a = 2", False)]]
    assert ["--insert" in ran.text for ran in runs] == [False, True, True, False]


def test_review_shows_the_changes_and_undoes_them_unless_they_are_accepted(notebook):
    notebook.run("%%isolated\nrows = [1, 2]")
    notebook.script(*[fenced("rows.clear(); open('made.txt', 'w').write('line')")] * 4)
    state = "%%isolated\nrows, __import__('os').path.exists('made.txt')"
    for answer, status in [("", "ok"), (KeyboardInterrupt, "error"), (None, "error")]:
        ran = notebook.run("%%ask --review\nEmpty it.", answer=answer, status=status)
        assert ("~ rows" in ran.html, "+ made.txt" in ran.html, ran.next_cell) == (True, True, [])
        assert notebook.run(state).text == "([1, 2], False)"
    assert notebook.run("%%ask --review\nEmpty it.", answer="Y").next_cell
    assert notebook.run(state).text == "([], True)"


def test_a_rejected_review_leaves_what_an_editor_saved_while_the_cell_ran(notebook):
    folder = Path(notebook.run("import os; print(os.getcwd())").text)
    (draft := folder / "draft.txt").write_text("old")

    def save():
        eventually((folder / "attempt.txt").exists)
        draft.write_text("saved")

    wait = "import time\nwhile open('draft.txt').read() != 'saved': time.sleep(0.01)"
    notebook.script(fenced(f"open('attempt.txt', 'w').close()\n{wait}"))
    threading.Thread(target=save, daemon=True).start()
    ran = notebook.run("%%ask --review\nWait.", answer="n")
    assert "+ attempt.txt" in ran.html and "failed, rolled back" in ran.html
    assert (draft.read_text(), (folder / "attempt.txt").exists()) == ("saved", False)


def test_prose_and_displays_are_rendered_and_a_chat_that_runs_out_says_so(notebook):
    shown = {"text/markdown": "# Title", "text/html": "<style>b {}</style>"}
    notebook.script(f"|a|\n|-|\n|1|\n\n{fenced(f'display({shown}, raw=True)')}", *map(fenced, "123"))
    ran = notebook.run("%%ask\nShow it.")
    end = [message["msg_type"] for message in ran.messages].index("clear_output")
    final = Ran({}, ran.messages[end:])
    assert "<td>1</td>" in final.html
    assert shown in [each["data"] for each in final.of("display_data")]
    notebook.run("%config Langcode.agent_options = {'max_cells': 1}")
    assert "Failed, since the model ran out of cells" in notebook.run("%%ask --chat\nCount.").text
    notebook.run("%config Langcode.agent_options = {}")


def test_the_heading_says_that_the_model_failed(notebook):
    notebook.script()
    ran = notebook.run("%%ask\nAnything.", status="error")
    assert ran.html.endswith("Attempt 1</b>: ended by an error</p>")


def test_a_misspelt_setting_is_named(notebook):
    notebook.run("%config Langcode.kernel_options = {'sandbx': None}")
    assert "'sandbx'. Did you mean 'sandbox'?" in notebook.run("%%isolated\n1", status="error").text
    notebook.run("%config Langcode.kernel_options = {}")


def test_variables_outlive_a_cell_that_ignores_the_stop_button(notebook):
    notebook.run("%%isolated\ninner = 42")
    ran = notebook.run(
        "%%isolated\nprint('begun', flush=True); sum(range(10**13))", stop_at="begun", status="error"
    )
    assert "its kernel was killed" in ran.text
    assert notebook.run("%%isolated\ninner").text == "42"


def test_a_progress_bar_is_text_though_widgets_are_installed(notebook):
    ran = notebook.run("%%isolated\nimport ipywidgets, tqdm.auto\nfor _ in tqdm.auto.trange(2): pass")
    assert ("2/2" in ran.text, ran.of("display_data")) == (True, [])


def test_a_failed_question_offers_no_code_and_the_conversation_goes_on(notebook):
    notebook.run(
        "seen = []\ndef model(messages):\n    seen.append(str(messages))\n"
        f"    return {fenced('1 / 0')!r} if len(seen) == 1 else 'In words.'\n"
        "%config Langcode.model = model\n%config Langcode.agent_options = {'max_attempts': 1}"
    )
    assert notebook.run("%%ask --fresh\nFirst question").next_cell == []
    assert notebook.run("%%ask --chat\nWhy?").text == "In words."
    assert notebook.run("'First question' in seen[1]").text == "True"
    notebook.run("%config Langcode.agent_options = {}")


@pytest.mark.parametrize("magic", ["isolated", "ask"])
def test_the_stop_button_stops_the_second_kernel(notebook, magic):
    notebook.run("%%isolated\nx = 'before'")
    notebook.script(fenced(f"x = 'during'\n{FOREVER}"))
    ran = notebook.run(f"%%{magic}\nx = 'during'\n{FOREVER}", stop_at="begun", status="error")
    assert ran.of("error")[0]["traceback"] == ["Stopped."]
    assert notebook.run("%%isolated -t 20s\nx").text == ("'before'" if magic == "ask" else "'during'")


def test_the_stop_button_stops_a_model_that_thinks(notebook):
    notebook.run(
        "import anyio\nasync def slow(messages):\n    print('thinking', flush=True)\n    await anyio.sleep(600)\n"
        "%config Langcode.model = slow"
    )
    ran = notebook.run("%%ask\nThink.", stop_at="thinking", status="error")
    assert ran.text.endswith("Stopped.")
    assert ran.html.endswith("Attempt 1</b>: stopped</p>")


def test_new_kernel_options_start_a_new_kernel(notebook):
    notebook.run("%config Langcode.kernel_options = {'environ': {'COLOUR': 'red'}}")
    assert notebook.run("%%isolated\nimport os; os.environ['COLOUR']").text == "'red'"
    notebook.run("%config Langcode.kernel_options = {}")


@needs_sandbox
def test_a_sandboxed_kernel_puts_no_script_into_the_notebook(notebook):
    bundle = {"text/html": "<p onclick=go()>Hello</p>", "application/javascript": "1"}
    code = f"display({bundle}, raw=True)\n{SHOW_PIXEL}"
    notebook.run(
        "from langcode.jupyter import Sandbox\n%config Langcode.kernel_options = dict(sandbox=Sandbox())"
    )
    notebook.run(f"answer = {fenced(code)!r}\n%config Langcode.model = ScriptedModel([answer])")
    for cell in (f"%%isolated\n{code}", "%%ask\nGreet."):
        shown = [each["data"] for each in notebook.run(cell).of("display_data")]
        assert {"text/plain": "Hello", "text/html": "<p>Hello</p>"} in shown
        assert {"text/plain": "[image]", "image/png": PIXEL} in shown
        assert not any("application/javascript" in data for data in shown)
    notebook.run("%config Langcode.kernel_options = {}")


def test_the_second_kernel_follows_the_notebooks_folder_with_its_variables(notebook):
    folder = Path(notebook.run("import os; print(os.getcwd())").text)
    (folder / "sub").mkdir()
    for each in (folder, folder / "sub"):
        (each / "orders.csv").write_text("dirty")
    notebook.run("%%isolated\nword = 'clean'")
    notebook.script(
        fenced("open('orders.csv', 'w').write('half'); 1 / 0"), fenced("open('orders.csv', 'a').write(word)")
    )
    try:
        assert notebook.run("%cd sub").text and notebook.run("%%ask\nClean orders.csv.").next_cell
    finally:
        notebook.run("%cd ..")
    assert [(each / "orders.csv").read_text() for each in (folder, folder / "sub")] == ["dirty", "dirtyclean"]


def test_a_question_says_which_version_of_a_changed_variable_it_uses(notebook):
    notebook.run("rows = [1, 2, 3]")
    notebook.script(fenced("del rows[0]"), *[fenced("print('count', len(rows))")] * 3)
    first, unnamed, named, later = (
        notebook.run(f"%%ask {line}\nQuestion {n}.")
        for n, line in enumerate(["rows --fresh", "", "rows", "rows"])
    )
    assert "count 2" in unnamed.final.text and "uses the copy of `rows`" in unnamed.final.text
    assert "count 3" in named.final.text and "uses the notebook's `rows`" in named.final.text
    assert "earlier answer" not in first.text + later.text


def test_a_second_press_of_stop_changes_nothing(notebook):
    stubborn = "import time\ntry:\n    print('begun', flush=True); time.sleep(600)\nfinally:\n"
    stubborn += (
        "    open('stopping', 'w').close()\n    while not __import__('os').path.exists('pressed'): pass"
    )
    folder = Path(notebook.run("import os; print(os.getcwd())").text)

    def press_again():
        eventually((folder / "stopping").exists)
        os.kill(notebook.manager.provisioner.pid, signal.SIGINT)
        (folder / "pressed").touch()

    (presser := threading.Thread(target=press_again)).start()
    ran = notebook.run(f"%%isolated\n{stubborn}", stop_at="begun", status="error")
    presser.join()
    assert ran.of("error")[0]["traceback"] == ["Stopped."]


@pytest.mark.parametrize(("cell", "said"), [("%%ask --help", "--review"), ("%%isolated -h\n1 / 0", "--out")])
def test_help(notebook, cell, said):
    text = notebook.run(cell).text
    assert text.startswith(f"usage: {cell.split()[0]} ") and said in text


def test_prices_are_kept_from_the_notebooks_typesetting(notebook):
    notebook.script("From $10 in the north to $60.")
    ran = notebook.run("%%ask --chat --fresh\nIs it from $10 to $60?")
    assert '"mathjax_ignore tex2jax_ignore"><p>From $10 in the north to $60.</p>' in ran.final.html


def test_a_deleted_cell_is_added_again_and_no_other_deletion_counts():
    cells = AddedCells()

    def run(cell_id, code="", deleted=()):
        cells.on_cell(code, {"cellId": cell_id, "deletedCells": list(deleted)})

    def ask(cell_id="question", deleted=()):
        run(cell_id, "%%ask\nSet a.", deleted)
        return cells.add("Set a.", "a = 1", again=False)

    assert (ask(), ask(), cells.why_not("Set a.", "a = 1")) == (True, False, "")
    run("scratch", "b = 2")
    assert not ask(deleted=["scratch"])
    run("other", deleted=["added, and never run"])
    assert ask()
    run("added", "a = 1")
    assert not ask(deleted=["an empty cell"])
    assert ask(deleted=["added"])
    assert ask("the same question in another cell")
