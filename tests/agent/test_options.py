"""Candidates, model-written tests and tools."""

import pytest

from langcode.agent import AttemptStarted, Prompts
from langcode.tools import as_tool
from tests.agent.conftest import py, told


def test_candidates_start_from_one_state_and_only_the_winner_stays(agent_of, jupyter):
    jupyter.run_cell("log = []")
    agent, _ = agent_of(*(py(f"log.append({n})") for n in (1, 2, 3)), candidates=3)
    stream = agent.stream("Go", tests="assert log == [2]")
    assert [event.candidate for event in stream if isinstance(event, AttemptStarted)] == [1, 2, 3]
    assert [(each.number, each.passed) for each in stream.result.attempts] == [(1, 0), (1, 1), (1, 0)]
    assert jupyter.run_cell("log").text.strip() == "[2]"


def test_the_best_candidate_is_the_one_repaired(agent_of):
    replies = py("x = 11"), py("1 / 0"), py("x = 2"), "Sorry"
    agent, model = agent_of(*replies, candidates=2, prompts=Prompts(rewrite_lines=0))
    assert agent.run("Go", tests="assert x == 2").success
    assert "x = 11" in model.requests[-1].messages[-2]["content"]


def test_model_tests_catch_a_fault(agent_of):
    wrong, right = py("def square(x): return x + x"), py("def square(x): return x * x")
    agent, model = agent_of(wrong, py("assert square(3) == 9"), right, write_tests=True)
    assert "x * x" in agent.run("Square").solution.code
    assert "def square(x)" in told(model, 1) and "x + x" not in told(model, 1)
    assert "got 6, expected 9" in told(model, 2) and "may be wrong" in told(model, 2)


@pytest.mark.parametrize(
    "rival",
    [
        "def square(x):\n    import math\n\n    return math.pow(x, 2)\n\n# Test cases",
        "square = lambda x: x * x",
        "from solution import square",
        "from numpy import square, pi\nassert pi > 3",
    ],
)
def test_model_tests_judge_the_solution_and_not_their_own_version_of_it(agent_of, rival):
    wrong, right = py("def square(x): return x + x"), py("def square(x): return x * x")
    agent, model = agent_of(wrong, py(f"{rival}\nassert square(3) == 9"), right, write_tests=True)
    run = agent.run("Square")
    assert "got 6, expected 9" in told(model, 2)
    assert "x * x" in run.solution.code and run.warnings == []


def test_wrong_model_tests_never_fail_a_run(agent_of):
    right, tests = py("def square(x): return x * x"), py("assert square(3) == 10")
    assert agent_of(right, tests, right, write_tests=True)[0].run("Square").success
    assert agent_of(right, "I cannot.", write_tests=True)[0].run("Square").success


def test_model_tests_need_approval_too(agent_of):
    agent, _ = agent_of(
        py("x = 1"), py("assert x"), write_tests=True, approve=lambda s: "assert" not in s.code
    )
    run = agent.run("Go")
    assert run.stop_reason == "rejected" and not run.best.passed


def test_tools_are_described_and_can_be_called_after_a_rollback(agent_of):
    def price(item: str) -> float:
        """An item's price in euros."""
        return {"tea": 2.5}[item]

    agent, model = agent_of(py("price('gin')"), py("print(2 * price('tea'))"), tools=[price])
    assert agent.run("Two teas?").result.text.strip() == "5.0"
    assert told(model, 0).count("price") == 2 and "def price(item: str) -> float" in told(model, 0)


def test_an_agent_calls_its_own_tools_and_the_users_but_not_another_agents(agent_of, jupyter):
    def account():
        return 1234

    def rate():
        """Euros for a dollar."""
        return 2

    jupyter.expose(rate)
    owner, _ = agent_of(
        py("saved = account\nprint(account())"), py("print(account() * rate())"), tools=[account]
    )
    other, model = agent_of(py("account()"), py("saved()"), py("print(rate())"))
    assert owner.run("Go").success
    assert [attempt.passed for attempt in other.run("Go").attempts] == [False, False, True]
    assert "Euros for a dollar" in told(model, 0) and "def account" not in told(model, 0)
    assert owner.run("Go").result.text.strip() == "2468"


def test_many_tools_are_searched(agent_of):
    tools = [as_tool(lambda: 0, f"filler{n}", "Does nothing.") for n in range(35)]
    tools.append(as_tool(lambda: 7, "zebras", "Counts striped horses."))
    agent, model = agent_of(py("print(search_tools('striped'))"), py("print(zebras())"), tools=tools)
    assert agent.run("Go").result.text.strip() == "7"
    assert "zebras" not in told(model, 0) and "def zebras" in told(model, 1)
