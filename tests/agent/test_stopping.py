"""Stops, cancellation, queues and event loops."""

import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from langcode.agent import CodeAgent, ModelText
from langcode.errors import UsageError
from langcode.jupyter import AsyncJupyter, ExecutionEvent
from langcode.models import OpenAIModel, ScriptedModel
from tests.agent.conftest import py, told
from tests.support.openai_server import Answer, OpenAIServer

ENDLESS = py("x = 'changed'\nprint('started', flush=True)\nwhile True: pass")


def test_stop_in_mid_generation(jupyter):
    with OpenAIServer([Answer("Let me think about it", hold=True), py("1")]) as server:
        agent = CodeAgent(OpenAIModel("m", base_url=server.url), jupyter)
        stream = agent.stream("Go")
        for event in stream:
            if isinstance(event, ModelText):
                agent.stop()
        assert (stream.result.stop_reason, stream.result.attempts) == ("stopped", [])
        assert agent.run("Again").success


@pytest.mark.parametrize("how", ["stop", "close"])
def test_ending_a_run_in_mid_cell_rolls_it_back(agent_of, jupyter, how):
    jupyter.run_cell("x = 'original'")
    agent, _ = agent_of(ENDLESS)
    with agent.stream("Go") as stream:
        next(event for event in stream if isinstance(event, ExecutionEvent))
        if how == "stop":
            agent.stop()
            assert list(stream)[-1].stop_reason == "stopped"
            assert not stream.result.best.passed and stream.result.best.rolled_back
    assert jupyter.run_cell("print(x)").text.strip() == "original"


def test_a_stop_right_after_the_call_is_not_missed(agent_of):
    agent, _ = agent_of(ENDLESS)
    stream = agent.stream("Go")
    agent.stop()
    assert list(stream)[-1].stop_reason == "stopped"


def test_closing_the_agent_ends_its_run():
    agent = CodeAgent(ScriptedModel([ENDLESS]))
    stream = agent.stream("Go")
    next(event for event in stream if isinstance(event, ExecutionEvent))
    agent.close()
    assert list(stream)[-1].stop_reason == "stopped"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_forms(backend):
    async def main():
        model = ScriptedModel([py("x = 'original'"), ENDLESS, py("print(x)"), "It is the original."])
        async with AsyncJupyter.local() as jupyter, CodeAgent(model, jupyter) as agent:
            assert (await agent.arun("Set x")).success
            async with agent.astream("Change it") as stream:
                async for event in stream:
                    if isinstance(event, ExecutionEvent):
                        break
            return await agent.achat("What is x?")

    assert anyio.run(main, backend=backend).attempts[0].result.text.strip() == "original"


def test_runs_from_several_threads_queue(agent_of):
    agent, model = agent_of(*[py("n = globals().get('n', 0) + 1\nprint(n)")] * 3)
    with ThreadPoolExecutor(3) as threads:
        runs = list(threads.map(agent.run, ["Count"] * 3))
    assert sorted(run.result.text.strip() for run in runs) == ["1", "2", "3"]
    assert [told(model, n).count("Count") for n in range(3)] == [1, 2, 3]


def test_a_rollback_undoes_nobody_elses_cell(agent_of, jupyter):
    other = threading.Thread(target=jupyter.run_cell, args=["theirs = 1"])

    def interleave(solution, held):
        other.start()
        other.join(0.2)
        return False

    agent_of(py("1"), checks=[interleave], max_attempts=1)[0].run("Go")
    other.join()
    assert not jupyter.run_cell("theirs").error


def test_calling_an_agent_from_its_own_run_raises(agent_of):
    agent, _ = agent_of(py("1"), approve=lambda solution: agent.run("Is this safe?"))
    with pytest.raises(UsageError, match="inside its own run"):
        agent.run("Go")


def test_a_tool_that_asks_its_own_agent_fails_at_once(agent_of):
    def consult(question: str):
        return agent.run(question).success

    agent, _ = agent_of(py("consult('Help')"), tools=[consult], max_attempts=1)
    assert "its own" in agent.run("Go").best.failure.feedback
