"""Each adapter inside its real framework, with a scripted model."""

import asyncio
import importlib
import math

import pytest

from langcode.frontends._steps import FrameworkSteps
from langcode.jupyter import Jupyter, KernelPool
from tests.frontends.serving import PIXEL, SHOW_PIXEL

BREAKS = "rows.clear(); open('half.csv', 'w').close(); print('so far'); 1 / 0"


@pytest.fixture
def tracked(tmp_path):
    with Jupyter.local(cwd=tmp_path) as session:
        session.run_cell("rows = [1, 2]")
        yield session


class Recording(Jupyter):
    def run_cell(self, code, timeout=None):
        self.cells.append(code)
        return super().run_cell(code, timeout)


@pytest.mark.parametrize("rollback", [False, True])
def test_steps_go_through_the_run_cell_of_a_subclass(rollback, tmp_path):
    async def cancel_once_started(steps, code):
        started = asyncio.Event()
        loop = asyncio.get_running_loop()
        jupyter.event_handler = lambda _: loop.call_soon_threadsafe(started.set)
        step = asyncio.create_task(steps.run(code))
        await started.wait()
        step.cancel()
        await asyncio.wait([step])
        jupyter.event_handler = None

    cells = ["rows = [1, 2]", BREAKS, "while True: pass", "print('started')\nwhile True: pass"]
    with Recording.local(cwd=tmp_path) as jupyter:
        jupyter.cells = []
        steps = FrameworkSteps(jupyter, rollback, None)
        assert asyncio.run(steps.run(cells[0])).status == "ok"
        assert asyncio.run(steps.run(cells[1])).status == "error"
        assert asyncio.run(FrameworkSteps(jupyter, rollback, 200).run(cells[2])).status == "timeout"
        asyncio.run(cancel_once_started(FrameworkSteps(jupyter, rollback, math.inf), cells[3]))
        assert jupyter.get("rows") == ([1, 2] if rollback else [])
        assert jupyter.cells == cells


def smolagent(executor, steps, tools=(), **options):
    import smolagents

    class Scripted(smolagents.Model):
        def generate(self, messages, **_):
            return smolagents.ChatMessage("assistant", f"<code>{steps.pop(0)}</code>")

    return smolagents.CodeAgent(list(tools), Scripted(), executor=executor, verbosity_level=-1, **options)


def test_smolagents_tools_variables_errors_and_the_final_answer(jupyter):
    import smolagents

    from langcode.frontends.smolagents import Executor

    def double(number: int) -> int:
        """Double a number.

        Args:
            number: The number.
        """
        return 2 * number

    executor = Executor(jupyter, timeout=500)
    steps = [
        "x = double(number=given); print('got', x); [x]",
        "kept = 1; print('so far'); 1 / 0",
        "while True: pass",
        SHOW_PIXEL,
        "try: final_answer({'x': x, 'kept': kept, 'odd': int})\nexcept Exception: x = 'caught'\nx = 'went on'",
    ]
    agent = smolagent(executor, steps, [smolagents.tool(double)], step_callbacks=[executor.show_images])
    assert agent.run("Go", additional_args={"given": 21}) == {"x": 42, "kept": 1, "odd": "<class 'int'>"}
    value, failed, late, shown, _ = agent.memory.steps[1:]
    assert (value.action_output, value.observations.count("[42]")) == ([42], 1)
    assert "got 42" in value.observations and "so far" in failed.observations
    assert "ZeroDivisionError" in str(failed.error) and "timed out" in str(late.error)
    assert [image.size for image in shown.observations_images] == [(1, 1)]
    assert jupyter.get("x") == 42
    assert smolagent(executor, ["final_answer('double' in dir())"]).run("Go") is False


def test_smolagents_images_and_managed_agents(jupyter):
    import smolagents
    from PIL import Image

    from langcode.frontends.smolagents import Executor

    def flip(image: Image.Image) -> Image.Image:
        """Turn an image.

        Args:
            image: The image.
        """
        return smolagents.AgentImage(image.transpose(Image.Transpose.ROTATE_90))

    helper = smolagent(None, ["final_answer('blue')"], name="helper", description="Picks colours.")
    code = "assert 'blue' in helper(task='Pick'); final_answer(flip(photo))"
    agent = smolagent(Executor(jupyter), [code], [smolagents.tool(flip)], managed_agents=[helper])
    answer = agent.run("Go", additional_args={"photo": Image.new("RGB", (4, 2), "red")})
    assert (answer.to_raw().size, answer.to_raw().getpixel((0, 0))) == ((2, 4), (255, 0, 0))


def test_smolagents_failed_steps_and_crashes_are_rolled_back(tracked, tmp_path):
    from langcode.frontends.smolagents import Executor

    steps = [BREAKS, "rows.clear(); import os; os._exit(1)", "final_answer(rows); rows = None"]
    agent = smolagent(Executor(tracked, rollback=True), steps)
    assert (agent.run("Go"), tracked.get("rows"), list(tmp_path.iterdir())) == ([1, 2], [1, 2], [])
    assert all("then rolled back. Variables and files" in str(step.error) for step in agent.memory.steps[1:3])


def test_a_step_that_called_a_tool_is_not_said_to_be_rolled_back(tracked):
    import smolagents

    from langcode.frontends.smolagents import Executor

    def pay() -> None:
        """Send money."""

    steps = ["pay(); 1 / 0", "try: final_answer(1)\nfinally: 1 / 0", "final_answer(2)"]
    agent = smolagent(Executor(tracked, rollback=True), steps, [smolagents.tool(pay)])
    assert agent.run("Go") == 2
    paid, answered = (str(step.error).rpartition("[This step")[2] for step in agent.memory.steps[1:3])
    assert "not fully rolled back" in paid and "pay" in paid and "then rolled back" in answered


def test_dspy_rlm_works_on_a_fork(tracked):
    import dspy
    from dspy.utils import DummyLM

    from langcode.frontends.dspy import Interpreter

    def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    steps = [BREAKS, "rows.append(double(number=start)); print(rows)", "SUBMIT(total=sum(rows))"]
    module = dspy.RLM(
        "start: int -> total: int",
        tools=[double],
        interpreter_factory=Interpreter.factory(tracked, rollback=True),
    )
    with dspy.context(lm=DummyLM([{"plan": "Next.", "code": code} for code in steps])):
        prediction = module(start=5)
    assert (prediction.total, tracked.get("rows")) == (13, [1, 2])
    assert "rolled back" in prediction.trajectory[0]["output"]
    assert prediction.trajectory[1]["output"] == "[1, 2, 10]"


def test_dspy_interpreter_protocol_on_a_pool():
    from dspy.primitives import code_interpreter as protocol

    from langcode.frontends.dspy import Interpreter

    async def add(a, b):
        await asyncio.sleep(0)
        return a + b

    with KernelPool(size=0, max_active=1) as pool:
        with Interpreter(pool, {"add": add}) as repl:
            assert isinstance(repl, protocol.CodeInterpreter)
            outputs = [
                repl.execute(code, {"n": 2}) for code in ("y = 1", "print(n)", "add(n, y)", "print(1); {2}")
            ]
            assert outputs == [None, "2", 3, ["1", "{2}"]]
            assert repl.execute("SUBMIT([y])") == protocol.FinalOutput({"output": [1]})
            repl.output_fields = [{"name": "a"}, {"name": "b"}]
            assert repl.execute("SUBMIT(1, b=2)") == protocol.FinalOutput({"a": 1, "b": 2})
            repl.tools.clear()
            for code, said in (("SUBMIT(1)", "missing a required argument: 'b'"), ("add(1, 2)", "NameError")):
                with pytest.raises(protocol.CodeExecutionError, match=said):
                    repl.execute(code)
            with pytest.raises(SyntaxError):
                repl.execute("1 +")
            for code, said in (("import os; os._exit(1)", "state is lost"), ("1", "shut down")):
                with pytest.raises(protocol.CodeInterpreterError, match=said) as caught:
                    repl.execute(code)
                assert not isinstance(caught.value, protocol.CodeExecutionError)
        with Interpreter(pool) as repl:
            assert repl.execute("'y' in dir()") is False


@pytest.mark.anyio
async def test_pydantic_ai_gets_a_tool_and_a_workspace(tracked):
    import pydantic_ai as ai
    from pydantic_ai.models.function import FunctionModel

    from langcode.frontends.pydantic_ai import Capability

    code = f"open('a.txt', 'w').write(str(rows)); {SHOW_PIXEL}"
    calls = [("run_code", {"code": BREAKS}), ("run_code", {"code": code}), ("listing", {})]

    def model(messages, info):
        assert "def rate(" in next(
            tool.description for tool in info.function_tools if tool.name == "run_code"
        )
        return ai.ModelResponse([ai.ToolCallPart(*calls.pop(0)) if calls else ai.TextPart("Done.")])

    async def listing(context: ai.RunContext) -> str:
        return (await context.workspace.run("ls; cat a.txt", shell=True)).stdout

    agent = ai.Agent(FunctionModel(model), tools=[listing], capabilities=[Capability(tracked, rollback=True)])
    tracked.expose(lambda: 0.2, "rate")
    parts = [part for message in (await agent.run("Go")).all_messages() for part in message.parts]
    failed, (_, image), listed = (part.content for part in parts if isinstance(part, ai.ToolReturnPart))
    assert "ZeroDivisionError" in failed and "rolled back" in failed
    assert (image.base64, listed) == (PIXEL, "a.txt\n[1, 2]")


def test_deepagents_gets_a_backend_and_a_tool(tracked, tmp_path):
    from deepagents import create_deep_agent
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    from langcode.frontends.deepagents import SandboxBackend

    class Scripted(GenericFakeChatModel):
        def bind_tools(self, tools, **_):
            return self

    calls = [
        ("run_code", {"code": BREAKS}),
        ("write_file", {"file_path": f"{tmp_path}/n.txt", "content": "40"}),
        ("run_code", {"code": f"print(int(open('n.txt').read()) + len(rows)); {SHOW_PIXEL}"}),
        ("execute", {"command": "ls; exit 3"}),
    ]
    replies = [
        AIMessage("", tool_calls=[{"name": n, "args": a, "id": str(i)}]) for i, (n, a) in enumerate(calls)
    ]
    backend = SandboxBackend(tracked, rollback=True)
    agent = create_deep_agent(Scripted(messages=iter([*replies, "Done."])), [backend.tool], backend=backend)
    failed, _, (text, image), listed = (
        message.content for message in agent.invoke({"messages": "Go"})["messages"] if message.type == "tool"
    )
    assert "rolled back" in failed and text["text"].startswith("42") and image["base64"] == PIXEL
    assert listed.startswith("n.txt\n") and "exit code 3" in listed
    assert backend.execute("echo begun; sleep 600", timeout=0.1).exit_code == 124
    assert backend.execute("yes").truncated


@pytest.mark.parametrize("name", ["smolagents", "dspy", "pydantic_ai", "deepagents"])
def test_a_missing_framework_names_its_extra(name, monkeypatch):
    import sys

    monkeypatch.delitem(sys.modules, f"langcode.frontends.{name}", raising=False)
    for module in [name, *(each for each in sys.modules if each.startswith(f"{name}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"\[{name.replace('_', '-')}\]"):
        importlib.import_module(f"langcode.frontends.{name}")
