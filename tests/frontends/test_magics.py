"""In a stock ipykernel, driven as a notebook's front end drives it."""

import os
from dataclasses import dataclass

import pytest
from jupyter_client.manager import KernelManager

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
    def next_cell(self):
        return [(each["text"], each["replace"]) for each in self.reply.get("payload", ())]


class Notebook:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.start_kernel(cwd=str(folder), env=os.environ | {"IPYTHONDIR": str(folder)})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code, stop_at=None, status="ok"):
        messages = []

        def take(message):
            messages.append(message)
            if stop_at and stop_at in message["content"].get("text", ""):
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, output_hook=take, timeout=90, stop_on_error=False)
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
        ("%%isolated\nimport os; os._exit(9)", "state is lost"),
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
    headings = "".join(each["data"]["text/html"] for each in live.of("update_display_data"))
    assert "Attempt 1</b>: failed, rolled back" in headings
    assert "# &lt;b&gt;" in headings
    assert "NameError" in live.text
    for shown in (live, final):
        assert PIXEL in [each["data"].get("image/png") for each in shown.of("display_data")]
    assert notebook.run("total, _.success").text == "(None, True)"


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
    assert notebook.run("%%ask\nThink.", stop_at="thinking", status="error").text.endswith("Stopped.")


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
