"""The two public translators, over the events of agents and cells."""

import functools
import json
from datetime import timedelta

import pytest

from langcode import CodeAgent, Jupyter
from langcode.frontends.web import ag_ui_stream, ai_sdk_stream
from langcode.frontends.web._chat.outputs import MAX_OUTPUTS, MAX_TEXT, CellOutputs
from langcode.jupyter import ExecutionEvent
from langcode.models import ModelReply, ScriptedModel
from tests.frontends.serving import fenced
from tests.frontends.web.chatting import Director, Shown, frames_in

pytestmark = pytest.mark.anyio
model = Director()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def kernel():
    with Jupyter.local() as jupyter:
        yield jupyter.as_async()


@pytest.fixture(params=["ai-sdk", "ag-ui"])
def show(request):
    translate = (
        ai_sdk_stream
        if request.param == "ai-sdk"
        else functools.partial(ag_ui_stream, thread_id="t", run_id="r")
    )

    async def show(stream, **options):
        async with stream:
            body = "".join([piece async for piece in translate(stream, **options)])
        return Shown(frames_in(body.split("\n")))

    return show


async def test_a_cells_events(kernel, show):
    code = "print('a\\rb')\nd = display('old', display_id=True)\nd.update('new')\n1 / 0"
    shown = await show(kernel.stream_cell(code), code=code)
    assert (shown.code, shown.ends, shown.outcome["success"]) == ([code], [("failed", False)], False)
    assert [each["text"] for each in shown.cells[0]["outputs"][:2]] == ["b\n", "'new'"]
    assert shown.updates and (await show(kernel.stream_cell("pass"))).ends == [("passed", False)]
    assert (await show(kernel.stream_cell("while True: pass", timeout=timedelta(milliseconds=50)))).ends == [
        ("failed", False)
    ]


@pytest.mark.parametrize(
    ("replies", "text", "code", "statuses"),
    [
        (
            [fenced("import os\nx = 1"), "Use `x`, as <b>so</b>."],
            "Use `x`, as <b>so</b>.|",
            ["import os\nx = 1"],
            ["passed"],
        ),
        (["Go.\n<code>\nx = 1\n</code>", "Done."], "Go.|Done.|", ["x = 1"], ["passed"]),
        (['<tool_call>{"code": "x = 1"}</tool_call>', "Done."], "Done.|", ["x = 1"], ["passed"]),
        ([f"{fenced('x = 1')}\nThen:\n{fenced('y = x')}", "Done."], "Done.|", ["x = 1\n\ny = x"], ["passed"]),
        ([fenced("x = '```'"), "A:\n```text\nB\n```"], "A:\n```text\nB\n```|", ["x = '```'"], ["passed"]),
        (
            [fenced("x = 1"), f"I ran\n{fenced('x = 1')}\nand so."],
            "I ran|and so.|",
            ["x = 1"] * 2,
            ["passed", "not_run"],
        ),
        (
            [f"{fenced('def f(): return 1')}\nBetter:\n{fenced('def f(): return 2')}", "Done."],
            "Done.|",
            ["def f(): return 1", "def f(): return 2"],
            ["not_run", "passed"],
        ),
    ],
)
async def test_prose_is_never_code(kernel, show, replies, text, code, statuses):
    shown = await show(CodeAgent(model, kernel).astream_chat(model.ask(*replies)))
    assert (shown.text, shown.code, [cell["status"] for cell in shown.cells]) == (text, code, statuses)


async def test_a_run_shows_code_without_a_fence_or_in_a_tool_call_as_code(kernel, show):
    called = ModelReply(tool_arguments=json.dumps({"prefix": "Again.", "imports": "", "code": "x = 2"}))
    shown = await show(CodeAgent(ScriptedModel(["x = 1 / 0", called]), kernel).astream("Go"))
    assert (shown.text, shown.code) == ("Again.|", ["x = 1 / 0", "x = 2"])


async def test_an_attempt_that_is_brought_back_is_no_longer_called_undone(kernel, show):
    replies = [fenced("def g(): return 1"), fenced("assert g() == 2"), fenced("1 / 0")]
    agent = CodeAgent(ScriptedModel(replies), kernel, write_tests=True, max_attempts=2)
    shown = await show(agent.astream("Write g."))
    assert shown.ends == [("failed", True), ("failed", True), ("passed", False)]
    assert (await kernel.run_cell("g()")).text.strip() == "1"


async def test_the_error_of_a_check_is_not_sent_but_its_undo_and_tokens_are(kernel, show):
    def check(solution, executor):
        raise RuntimeError("the password is hunter2")

    agent = CodeAgent(model, kernel, review=functools.partial(check, executor=None))
    shown = await show(agent.astream_chat(model.ask(fenced("x = 1"))))
    assert "hunter2" not in str(shown.frames) and "log" in shown.error
    assert (shown.ends, shown.usage["totalTokens"]) == ([("stopped", True)], 11)


async def test_live_output_costs_in_proportion_to_its_size_and_skips_nothing(show):
    class Printing:
        def __init__(self, lines):
            self.lines = lines

        async def __aenter__(self):
            pass

        async def __aexit__(self, *_):
            pass

        async def __aiter__(self):
            image = "A" * 20_000
            yield ExecutionEvent("display_data", "image", "base64.png", image, data={"image/png": image})
            for line in self.lines:
                yield ExecutionEvent("stream", "console", "output", line, "stdout")

    lines = [f"{number:>99}\n" for number in range(400)]
    half, whole = await show(Printing(lines[:200])), await show(Printing(lines))
    assert len(str(whole.frames)) < 2 * len(str(half.frames))
    assert [update["outputs"][-1]["text"][-100:] for update in whole.updates[1:]] == lines
    assert whole.updates[-1]["truncated"] and not whole.cells[0]["truncated"]
    assert whole.cells[0]["outputs"][1]["text"] == "".join(lines)


def test_a_cells_output_is_bounded_and_can_be_cleared():
    outputs = CellOutputs()
    for number in range(MAX_OUTPUTS):
        outputs.show({"type": "display", "text": str(number)})
    outputs.write("stdout", "line\n" * MAX_TEXT + "end\n")
    kept = outputs.whole()
    assert (len(kept), kept[0]["text"], outputs.is_truncated) == (MAX_OUTPUTS, "1", True)
    assert len(kept[-1]["text"]) <= MAX_TEXT and kept[-1]["text"].endswith("line\nend\n")
    outputs.clear(wait=True)
    assert len(outputs.whole()) == MAX_OUTPUTS
    outputs.write("stdout", "anew")
    assert outputs.update() == ([{"type": "text", "stream": "stdout", "text": "anew"}], False)
