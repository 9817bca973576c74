"""Candidates, model-written tests and tools."""

from langcode.agent import AttemptStarted, Prompts
from tests.agent.conftest import py, told
from tests.agent.test_loop import BLOCK_CHECKPOINTS


def test_candidates_start_from_one_state_and_only_the_winner_stays(agent_of, jupyter):
    jupyter.run_cell("log = []")
    agent, _ = agent_of(*(py(f"log.append({n})") for n in (1, 2, 3)), candidates=3)
    stream = agent.stream("Go", tests="assert log == [2]")
    assert [event.candidate for event in stream if isinstance(event, AttemptStarted)] == [1, 2, 3]
    assert [(each.number, each.passed) for each in stream.result.attempts] == [(1, 0), (1, 1), (1, 0)]
    assert jupyter.run_cell("log").text.strip() == "[2]"


def test_candidates_run_at_the_same_time(agent_of):
    meet = "import os\nopen('{}', 'w').close()\nwhile not os.path.exists('{}'): pass"
    agent, _ = agent_of(py(meet.format("a", "b")), py(meet.format("b", "a")), candidates=2, max_attempts=1)
    assert [attempt.passed for attempt in agent.run("Go").attempts] == [True, True]


def test_the_best_candidate_is_the_one_repaired(agent_of):
    replies = py("x = 11"), py("1 / 0"), py("x = 2"), "Sorry"
    agent, model = agent_of(*replies, candidates=2, prompts=Prompts(rewrite_lines=0))
    assert agent.run("Go", tests="assert x == 2").success
    assert "x = 11" in model.requests[-1].messages[-2]["content"]


def test_without_forks_candidates_take_turns(agent_of, jupyter):
    jupyter.run_cell(BLOCK_CHECKPOINTS)
    run = agent_of(py("1 / 0"), py("x = 2"), py("x = 3"), candidates=3)[0].run("Go")
    assert [attempt.passed for attempt in run.attempts] == [False, True, False]
    assert jupyter.run_cell("x").text.strip() == "2"


def test_model_tests_catch_a_fault(agent_of):
    wrong, right = py("def square(x): return x + x"), py("def square(x): return x * x")
    agent, model = agent_of(wrong, py("assert square(3) == 9"), right, write_tests=True)
    assert "x * x" in agent.run("Square").solution.code
    assert "def square(x)" in told(model, 1) and "x + x" not in told(model, 1)
    assert "got 6, expected 9" in told(model, 2) and "may be wrong" in told(model, 2)


def test_wrong_model_tests_never_fail_a_run(agent_of, jupyter):
    right, tests = py("def square(x): return x * x"), py("assert square(3) == 10")
    assert agent_of(right, tests, right, write_tests=True)[0].run("Square").success
    jupyter.run_cell("del square")
    run = agent_of(right, tests, py("1 / 0"), py("2 / 0"), write_tests=True)[0].run("Square")
    assert (run.success, run.best.number, jupyter.run_cell("square(4)").text.strip()) == (True, 1, "16")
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
