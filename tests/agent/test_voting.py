"""With `returns=` and `candidates=`, the value that most candidates compute wins."""

import dataclasses

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pydantic import BaseModel

from langcode.agent import AttemptFinished
from langcode.agent._voting import is_same_value
from tests.agent.conftest import WithoutCheckpoints, agents_on, py, told

both = pytest.mark.parametrize("method", ["run", "chat"])


def computing(*values):
    """A candidate for each value. Each leaves its position in a list and in a file."""
    return [
        py(f"log.append({n})\nprint({n}, file=open('log.txt', 'a'), flush=True)\nanswer = {value} * len(log)")
        for n, value in enumerate(values, 1)
    ]


@pytest.fixture(autouse=True)
def log(jupyter):
    jupyter.run_cell("log = []")


@both
def test_the_majority_wins_and_only_its_effects_stay(agent_of, jupyter, tmp_path, method):
    agent, model = agent_of(*computing(41, 42, 42), candidates=3)
    stream = getattr(agent, {"run": "stream", "chat": "stream_chat"}[method])("How many?", returns=int)
    finished = [(each.candidate, each.passed) for each in stream if isinstance(each, AttemptFinished)]
    result = stream.result
    assert result.success and result.value == 42
    assert result.warnings == ["The candidates disagree: 2 of 3 gave this value, but 1 gave 41."]
    assert finished == [(1, False), (2, True), (3, False)]
    assert [each.rolled_back for each in result.attempts] == [True, False, True]
    assert jupyter.evaluate("log, answer") == [[2], 42] and (tmp_path / "log.txt").read_text() == "2\n"
    assert [each.variation for each in model.requests] == [0, 1, 2]
    assert ["log.append(2)" in each["content"] for each in agent.history if "log." in each["content"]] == [
        True
    ]


@both
@pytest.mark.parametrize(
    ("values", "winner", "others"),
    [
        (["0.3", "(0.1 + 0.2)", "0.3"], 0.3, ""),
        (["1.5", "2.5", "3.5"], 1.5, "1 of 3 gave this value, but 1 gave 2.5; 1 gave 3.5"),
        (["1 / 0", "1 / 0", "2.5"], 2.5, ""),
        (["float('nan')", "1 / 0", "2.5"], 2.5, "1 of 2 gave this value, but 1 gave NaN"),
    ],
    ids=["last digits", "tie", "failures do not vote", "doubted loses a tie"],
)
def test_counting(agent_of, method, values, winner, others):
    result = getattr(agent_of(*computing(*values), candidates=3)[0], method)("How much?", returns=float)
    assert result.value == winner
    assert result.warnings == ([f"The candidates disagree: {others}."] if others else [])


@both
def test_when_all_fail_the_repairs_vote(agent_of, method):
    agent, model = agent_of(*computing("1 / 0", "nope", "1 / 0", 7, 8, 8), candidates=3)
    assert getattr(agent, method)("How many?", returns=int).value == 8
    assert told(model).count("log.append") < 3 and [each.variation for each in model.requests[3:]] == [
        0,
        4,
        5,
    ]


@both
def test_a_doubted_winner_gets_a_second_round(agent_of, method):
    agent, _ = agent_of(*computing("float('nan')", "float('nan')"), *[py("answer = 6 * 7")] * 2, candidates=2)
    result = getattr(agent, method)("How much?", returns=float)
    assert (result.value, result.warnings) == (42, [])


def test_a_chat_may_look_at_the_data_before_the_vote(agent_of, jupyter):
    looks = py("seen = 'first'; print(seen)"), py("seen = 'second'; print(seen)")
    agent, model = agent_of(*looks, "No idea.", *computing(5), candidates=2)
    assert agent.chat("How many?", returns=int).value == 5
    assert jupyter.evaluate("seen") == "first" and "second" not in told(model)


@both
def test_a_candidate_that_calls_a_tool_which_writes_ends_the_vote(agent_of, jupyter, method):
    paid = []

    def pay(amount: int) -> int:
        paid.append(amount)
        return amount

    agent, _ = agent_of(*(py(f"answer = pay({n})") for n in (5, 6, 6)), candidates=3, tools=[pay])
    result = getattr(agent, method)("Pay.", returns=int)
    assert paid == [5] and result.value == jupyter.evaluate("answer") == 5
    assert result.warnings == ["Candidate 1 could not be undone, so it was kept without a vote."]


@both
def test_without_checkpoints_the_first_value_stays(jupyter, method):
    agent, _ = agents_on(WithoutCheckpoints(jupyter))(*computing(1, 2, 2), candidates=3)
    result = getattr(agent, method)("How many?", returns=int)
    assert result.value == 1 and jupyter.evaluate("log") == [1] and "without a vote" in result.warnings[0]


@both
def test_review_sees_only_the_winner_and_can_undo_it(agent_of, jupyter, tmp_path, method):
    seen = []

    def review(attempt):
        seen.append((attempt.value, jupyter.evaluate("log"), len(attempt.warnings)))
        return False

    agent, _ = agent_of(*computing(1, 2, 2), candidates=3, review=review)
    assert getattr(agent, method)("How many?", returns=int).stop_reason == "rejected"
    assert seen == [(2, [2], 1)] and jupyter.evaluate("log") == [] and not (tmp_path / "log.txt").exists()


@both
def test_a_stop_during_the_vote_leaves_no_candidate_passed(agent_of, jupyter, method):
    def stop() -> None:
        agent.stop()

    replies = *computing(1), py("import time\nstop()\ntime.sleep(60)")
    agent, _ = agent_of(*replies, candidates=2, tools=[stop])
    result = getattr(agent, method)("How many?", returns=int)
    assert result.stop_reason == "stopped" and not any(each.passed for each in result.attempts)
    assert jupyter.evaluate("log") == []


class Mean(BaseModel):
    value: float


@dataclasses.dataclass
class Pair:
    items: list


@pytest.mark.parametrize(
    "make",
    [
        lambda x: {"a": [Mean(value=x)], "b": {1, 2}},
        lambda x: Pair([x, None, float("nan")]),
        lambda x: np.array([[0.0] * 500 + [x] + [0.0] * 500]),
        lambda x: pd.Series([x, None], index=["a", "b"]),
        lambda x: pd.DataFrame({"x": [x, 0], "n": pd.array([1, None]), "day": pd.to_datetime([0, None])}),
        lambda x: pl.DataFrame({"x": [x, None]}),
        lambda x: pl.Series([x, None]),
    ],
)
def test_values_of_any_type_are_compared_whole(make):
    assert is_same_value(make(0.3), make(0.1 + 0.2)) and not is_same_value(make(0.3), make(0.31))


@pytest.mark.parametrize(
    ("first", "second"),
    [(True, 1), (10**400, 1.0), (1.0, 10**400), (10**12, 10**12 + 1), ("1", 1), (pd.NA, 1), ([1], [1, 1])],
)
def test_values_that_only_look_alike_differ(first, second):
    assert not is_same_value(first, second)
