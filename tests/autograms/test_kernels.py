"""`run_code` and `code_agent`, on real kernels."""

import gc
import os
import threading
from datetime import timedelta

import anyio
import pytest

from langcode.autograms import AutogramConfig, MemoryObject, read_autogram
from langcode.errors import CheckpointError, SessionClosedError
from langcode.jupyter import ExecutionResult, Jupyter
from langcode.models import ScriptedModel
from tests.autograms.support import say, talk

CONSOLE = f"""
out = "ready"
while _last_user_reply != "bye":
    {say("$out?{ $_last_code_ok}")}
    out = exec_node(action="run_code", instruction="$_last_user_reply")
"""


def test_code_runs_in_the_given_kernel_and_failure_is_a_result(jupyter):
    config = AutogramConfig(code_timeout=timedelta(seconds=20))
    autogram = read_autogram(CONSOLE, autogram_config=config, jupyter=jupyter)
    texts, _ = talk(
        autogram, "import os; x = 6; os.getpid()", "Here:\n```python\nprint(x * 7)\n```", "1 / 0", "bye"
    )
    assert texts[1] != f"{os.getpid()} True"
    assert texts[2] == "42 True"
    assert texts[3].endswith("ZeroDivisionError: division by zero False")
    assert jupyter.run_cell("x").text.strip() == "6"


def test_a_timeout_is_a_result(jupyter):
    autogram = read_autogram(CONSOLE, None, AutogramConfig(code_timeout=timedelta(seconds=0.2)), jupyter)
    assert talk(autogram, "while True: pass")[0][1].endswith("False")


def test_text_stays_text_and_only_a_tight_assignment_is_the_nodes(jupyter):
    source = """
        tricky = "'); print('escaped"
        exec_node(action="run_code", instruction="kept = '$tricky'")
        exec_node(action="run_code", instruction="out=print(kept)")
    """
    variables = read_autogram(source, jupyter=jupyter).reply()[1].get_variable_dict()
    assert variables == {"tricky": "'); print('escaped", "out": "'); print('escaped"}


def test_each_conversation_has_its_own_kernel_until_it_ends_or_is_dropped():
    opened = []
    autogram = read_autogram(CONSOLE, jupyter=lambda: opened.append(Jupyter.local()) or opened[-1])
    texts, first = talk(autogram, "x = 1", "x")
    other_texts, second = talk(autogram, "x")
    assert (texts[-1], "NameError" in other_texts[-1]) == ("1 True", True)
    autogram.reply("bye", first)
    del second
    gc.collect()
    for session in opened:
        with pytest.raises(SessionClosedError):
            session.run_cell("1")


def test_code_agent_retries_in_a_kernel_of_its_own_by_default():
    source = "out = exec_node(action='code_agent', instruction='Six sevens?')\n"
    source += say("$out $_last_code_ok $_last_code")
    model = ScriptedModel(["```python\nprint(six * 7)\n```", "```python\nprint(6 * 7)\n```"])
    text, memory = read_autogram(source, model).reply()
    memory.close()
    assert text == "42 True print(6 * 7)"
    assert "Six sevens?" in str(model.requests[0].messages)


class Plain:
    """An executor with nothing but `run_cell`."""

    def __init__(self, session):
        self._session = session

    def run_cell(self, code, timeout=None):
        return self._session.run_cell(code, timeout)


def test_any_object_with_run_cell_serves_both_kinds_of_node(jupyter):
    source = """
        exec_node(action="run_code", instruction="six = 6")
        out = exec_node(action="code_agent", instruction="Six sevens?")
    """
    autogram = read_autogram(source, ScriptedModel(["```python\nprint(six * 7)\n```"]), None, Plain(jupyter))
    assert autogram.reply()[1].get_variable_dict() == {"out": "42"}
    with pytest.raises(CheckpointError, match=r"Plain has no save\(\)"):
        read_autogram(CONSOLE, jupyter=Plain(jupyter)).reply()[1].save_kernel("unused")


DOUBLE_THE_PRICE = f"""
out = exec_node(action="code_agent", instruction="Double the price.")
{say("$out|$_last_code_ok")}
"""
START_A_THREAD = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
NOT_UNDONE = "A failed attempt was not fully undone."


def answer_with(jupyter, *programs):
    model = ScriptedModel([f"```python\n{program}\n```" for program in programs])
    return read_autogram(DOUBLE_THE_PRICE, model, jupyter=jupyter).reply()[0]


def test_code_agent_says_that_a_retry_started_from_changed_data(jupyter):
    jupyter.run_cell("price = 100")
    text = answer_with(Plain(jupyter), "price *= 2\n1 / 0", "price *= 2\nprint(price)")
    assert text.startswith(f"400\n{NOT_UNDONE}") and text.endswith("|True")


def test_code_agent_says_that_a_run_which_failed_left_data_changed(jupyter):
    # A thread rules out a fork, and a generator cannot be copied.
    jupyter.run_cell(f"prices = (n for n in range(9)); {START_A_THREAD}")
    text = answer_with(jupyter, "next(prices) / 0")
    assert "prices" in text.partition(NOT_UNDONE)[2] and text.endswith("|False")


def test_code_agent_adds_nothing_if_the_earlier_data_is_unchanged(jupyter):
    jupyter.run_cell("price = 100")
    assert answer_with(jupyter, "price *= 2\n1 / 0", "price *= 2\nprint(price)") == "200|True"
    assert answer_with(Plain(jupyter), "new = 1\n1 / 0", "print(price)") == "200|True"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_async_executor_is_opened_used_and_closed_on_the_callers_loop(backend):
    threads = []

    class Echo:
        closed = None

        async def run_cell(self, code, timeout=None):
            threads.append(threading.get_ident())
            return ExecutionResult(text=code)

        async def aclose(self):
            threads.append(threading.get_ident())
            Echo.closed.set()

    async def open_echo():
        threads.append(threading.get_ident())
        return Echo()

    async def converse():
        Echo.closed, autogram = anyio.Event(), read_autogram(CONSOLE, jupyter=open_echo)
        text, memory = await autogram.areply("hello", (await autogram.areply())[1])
        await autogram.areply("bye", memory)
        await Echo.closed.wait()
        return text

    assert anyio.run(converse, backend=backend) == "hello True"
    assert threads == [threading.get_ident()] * 4


def test_a_saved_conversation_resumes_with_its_kernels_variables(tmp_path):
    autogram, path = read_autogram(CONSOLE), tmp_path / "kernel.state"
    _, memory = talk(autogram, "x = 6; answer = lambda: x * 7; spent = (n for n in 'ab')")
    saved = memory.to_json()
    assert list(memory.save_kernel(path)) == ["spent"]
    memory.close()

    memory = MemoryObject.from_json(saved, autogram)
    assert list(anyio.run(memory.aload_kernel, path)) == ["spent"]
    assert autogram.reply("answer()", memory)[0] == "42 True"
    autogram.reply("bye", memory)
    before = path.read_bytes()
    assert memory.save_kernel(path) == {} and path.read_bytes() == before


def test_a_node_that_raises_does_not_leave_the_last_nodes_success(jupyter):
    source = f"""
exec_node(action="run_code", instruction="price = 100")
try:
    exec_node(action="code_agent", instruction="Double the price.")
except Exception:
    {say("$_last_code_ok")}
"""
    model = ScriptedModel(["```python\nprice *= 2\n1 / 0\n```"])  # It has no reply for the second attempt.
    assert read_autogram(source, model, jupyter=Plain(jupyter)).reply()[0] == "False"
