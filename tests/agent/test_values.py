"""`returns=`, and numbers that nothing computed."""

import datetime
import enum
from dataclasses import dataclass
from typing import Literal

import anyio
import pandas as pd
import pytest
from pydantic import BaseModel, Field

from langcode.agent import CodeAgent
from langcode.agent._checks.doubts import find_unsupported
from langcode.errors import UsageError
from langcode.models import ScriptedModel
from tests.agent.conftest import py, told


class Fares(BaseModel):
    mean: float = Field(description="in euros")
    spread: float = Field(ge=0)


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclass
class Row:
    name: str
    n: int


FARES = "xs = [1, 2]\nanswer = {'mean': sum(xs) / 3, 'spread': max(xs) - min(xs)}"


def test_the_value_is_the_codes_own_and_needs_no_further_reply(agent_of):
    agent, model = agent_of(py("print('a look')"), py(FARES.replace("[1, 2]", "[1, 3]")))
    reply = agent.chat("Fares?", returns=Fares)
    assert (reply.success, reply.value) == (True, Fares(mean=4 / 3, spread=2))
    assert (reply.unsupported, reply.warnings, len(model.requests)) == ([], [], 2)
    assert "1.333" in reply.answer and '"mean": ...,  # float (in euros)' in told(model, 0)


def test_every_form_takes_returns(agent_of):
    agent, _ = agent_of(*[py("answer = 6 * 7")] * 8)

    async def asynchronously():
        values = [(await call("Go", returns=int)).value for call in (agent.arun, agent.achat)]
        for start in (agent.astream, agent.astream_chat):
            async with start("Go", returns=int) as stream:
                assert [event async for event in stream][-1].success
            values.append(stream.result.value)
        return values

    values = [call("Go", returns=int).value for call in (agent.run, agent.chat)]
    for start in (agent.stream, agent.stream_chat):
        stream = start("Go", returns=int)
        assert list(stream)[-1].success
        values.append(stream.result.value)
    assert values + anyio.run(asynchronously) == [42] * 8


def test_what_analysis_code_produces_fits_the_type_that_it_stands_for(analyst_of, with_pandas):
    with_pandas.run_cell("df = pd.DataFrame({'name': ['a', 'b'], 'n': [1, 2]})")
    cases = [
        ("df.n.sum()", int, 3),
        ("df.n.mode()[:1]", float, 1.0),
        ("df.n.sum() > 2", bool, True),
        ("df.set_index('name').n", dict[str, int], {"a": 1, "b": 2}),
        ("df.n", list[int], [1, 2]),
        ("df.name.unique()", set[str], {"a", "b"}),
        ("df.columns", tuple[str, str], ("name", "n")),
        ("df", list[Row], [Row("a", 1), Row("b", 2)]),
        ("df.iloc[0]", Row, Row("a", 1)),
        ("df.n.agg(mean='mean', spread='max')", Fares, Fares(mean=1.5, spread=2)),
        ("{n: np.arange(n) for n in df.n}", dict[int, list[int]], {1: [0], 2: [0, 1]}),
        ("'small' if len(df) < 5 else 'large'", Size, Size.SMALL),
        ("pd.NA", int | None, None),
        ("pd.Timestamp(2024, 1, len(df))", datetime.date, datetime.date(2024, 1, 2)),
    ]
    agent, _ = analyst_of(*(py(f"answer = {code}") for code, _, _ in cases), py("answer = df[df.n > 1]"))
    for code, kind, expected in cases:
        reply = agent.chat("Go", returns=kind)
        assert (reply.success, reply.value, type(reply.value)) == (True, expected, type(expected)), code
    frame = agent.chat("Go", returns=pd.DataFrame).value
    assert frame.to_dict("index") == {1: {"name": "b", "n": 2}}


def test_fields_may_be_variables_or_a_record_of_the_cells_own(agent_of):
    record = "import dataclasses\nF = dataclasses.make_dataclass('F', ['mean', 'spread'])\nanswer = F(3 / 2, 1 + 0)"
    agent, _ = agent_of(py("mean = 3 / 2\nspread = 2 - 1"), py(record))
    assert [agent.run("Go", returns=Fares).value for _ in range(2)] == [Fares(mean=1.5, spread=1)] * 2


@pytest.mark.parametrize("method", ["run", "chat"])
def test_a_value_that_does_not_fit_is_a_failed_check(agent_of, method):
    wrong = ["answer = {'mean': 1 + 1, 'spread': 1 - 2}", "answer = [1 + 1]", "answer = open"]
    agent, model = agent_of(*map(py, [*wrong, FARES]), max_attempts=4)
    result = getattr(agent, method)("Fares?", returns=Fares)
    assert result.value == Fares(mean=1, spread=1)
    assert [(each.failure.check, each.rolled_back) for each in result.attempts[:3]] == [("value", True)] * 3
    for request, part in enumerate(["answer['spread'] is -1", "it should be a dict", "is not data"], 1):
        assert part in told(model, request)


@pytest.mark.parametrize("method", ["run", "chat"])
def test_neither_prose_nor_an_earlier_value_is_a_value(agent_of, method):
    agent, _ = agent_of(py("answer = 1 + 1"), "It is 5.", py("if False: answer = 2 + 3"), max_attempts=2)
    assert getattr(agent, method)("First?", returns=int).value == 2
    result = getattr(agent, method)("Second?", returns=int)
    assert (result.success, result.value) == (False, None)


def test_the_users_own_answer_variable_is_left_alone(agent_of, jupyter):
    jupyter.run_cell("answer = 'mine'")
    agent, model = agent_of(py("final_answer = 1 + 1"))
    assert agent.chat("Go", returns=int).value == 2 and "`final_answer`" in told(model)
    assert jupyter.get("answer") == "mine"


@pytest.mark.parametrize("method", ["run", "chat"])
@pytest.mark.parametrize(
    ("doubtful", "warning"),
    [
        ("x = 41\nanswer = round(x, 2)", "typed in"),
        ("answer = 1 + float('nan')", "NaN"),
        ("import numpy as np\np = np.mean([1, np.nan])\nanswer = float(abs(p) < 0.05)", "`p` is NaN"),
        ("p = float('nan')\nif p >= 1:\n    answer = 1\nelse:\n    answer = 0", "`p` is NaN"),
    ],
)
def test_a_doubtful_value_gets_one_more_chance(agent_of, method, doubtful, warning):
    agent, model = agent_of(py(doubtful), py("answer = 6 * 7"), py(doubtful), py(doubtful))
    repaired = getattr(agent, method)("Go", returns=float)
    assert (repaired.value, repaired.warnings) == (42, []) and warning in told(model, 1)
    insisted = getattr(agent, method)("Go", returns=float)
    assert insisted.success and warning in insisted.warnings[0]


def test_a_gap_that_a_loop_passes_over_is_no_doubt(agent_of):
    source = "answer = 0\nfor x in [2, float('nan')]:\n    answer += x > 1\nassert answer > 0"
    assert agent_of(py(source))[0].chat("Go", returns=int).warnings == []


def test_a_typed_in_number_is_unsupported(agent_of):
    guess = py("answer = {'mean': 12.5, 'spread': len('ab')}\nprint(answer)")
    assert agent_of(guess, "That is right.")[0].chat("Go", returns=Fares).unsupported == ["12.5"]


def test_constants_that_the_code_chooses_or_builds_on_are_computed(agent_of):
    sources = ["answer = 0\nfor x in [1, 2]: answer += x", "if 2 > 1:\n    answer = 3\nelse:\n    answer = 0"]
    agent, _ = agent_of(*map(py, sources))
    assert [agent.chat("Go", returns=Literal[0, 3]).warnings for _ in sources] == [[], []]


@pytest.mark.parametrize("kind", [3.5, "float", ScriptedModel, list[ScriptedModel]])
def test_bad_types_are_refused_before_the_model_is_asked(kind):
    with pytest.raises(UsageError, match="returns"):
        CodeAgent(ScriptedModel([])).chat("Go", returns=kind)


@pytest.mark.parametrize(
    ("answer", "sources", "expected"),
    [
        ("The mean is 34.65, or about 35.", ["34.64682"], []),
        ("The mean is 34.66.", ["34.64682"], ["34.66"]),
        ("It fell by 12.5% to $1,200.", ["-0.125 1200.0"], []),
        ("About 1.2 million, with p = 0.0001.", ["1234567 1.1e-04"], []),
        ("p is 3.2e-7, not .5 or 7%.", ["3.21e-07"], [".5", "7"]),
        ("1. Q1 was 2nd.\n2. See `x_3` and v1.2.3:\n```python\nf(9)\n```", [], []),
        ("In 2024 there were 3, and 3 more.", ["How many in 2024?"], ["3"]),
        ("7.", [], ["7"]),
        ("Both 1 and 200.", ["[1,200]"], []),
    ],
)
def test_unsupported_numbers(answer, sources, expected):
    assert find_unsupported(answer, sources) == expected


def test_the_model_gets_one_chance_to_compute_its_numbers(agent_of):
    agent, model = agent_of("It is 41.", py("6 * 7"), "It is 42, so half is 21.", "As I said, 42.")
    reply = agent.chat("Six times seven?")
    assert "No output shows 41" in told(model, 1)
    assert (reply.success, reply.unsupported, len(reply.attempts)) == (True, ["21"], 1)
    assert agent.chat("Again?").unsupported == [] and "41" not in told(model)


def test_an_answer_about_a_file_that_was_never_read_is_flagged(agent_of, tmp_path):
    (tmp_path / "a.csv").write_text("region\nnorth\nsouth\nsouth")
    agent, model = agent_of("The north.", "The north.", max_attempts=1)
    reply = agent.chat("Which region is commonest in a.csv?")
    assert "You have run no code" in told(model) and reply.success and "no code ran" in reply.warnings[0]
