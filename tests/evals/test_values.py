from pathlib import Path

import pandas as pd
import pytest
from pydantic import BaseModel

from langcode.errors import DataError
from langcode.evals import Question, Results, evaluate
from langcode.evals._expected_values import as_data, matches
from langcode.models import ScriptedModel

READ = "numbers = [float(line) for line in open('fares.txt')]\n"


@pytest.fixture
def fares(tmp_path):
    (tmp_path / "fares.txt").write_text("1\n2\n6\n")
    return tmp_path / "fares.txt"


def always(code):
    return lambda messages: f"```python\n{code}\n```"


def test_a_wrong_value_is_silent_only_if_it_is_a_success_that_nothing_flags(fares):
    programs = {
        "right": READ + "answer = {'mean': sum(numbers) / len(numbers)}",
        "wrong": READ + "answer = {'mean': sum(numbers)}",
        "flagged": "answer = {'mean': 4.5}",
        "failing": "1 / 0",
    }
    questions = [
        Question(f"The mean? <{id}>", id, input_files=[fares], expected_value={"mean": 3}) for id in programs
    ]

    def model(messages):
        return next(always(code)(messages) for id, code in programs.items() if f"<{id}>" in str(messages))

    frame = evaluate(questions, model, strategies="chat", max_cells=2, concurrency=1).to_dataframe()
    assert frame[["id", "succeeded", "right_value", "silently_wrong"]].values.tolist() == [
        ["right", 1, 1, 0],
        ["wrong", 1, 0, 1],
        ["flagged", 1, 0, 0],
        ["failing", 0, 0, 0],
    ]
    assert list(frame.value) == [{"mean": 3}, {"mean": 9}, {"mean": 4.5}, None]


def test_a_changed_value_is_scored_again_and_a_changed_file_is_refused(fares, tmp_path):
    class Fares(BaseModel):
        top: int

    def right(model, top):
        question = Question(
            "The top?", "top", input_files=[fares], expected_value=Fares(top=top), returns=Fares
        )
        results = evaluate([question], model, strategies="full", out=tmp_path / "out.jsonl", concurrency=1)
        assert results.failed == 0
        return results.to_dataframe().right_value.item()

    assert right(ScriptedModel([READ + "answer = {'top': max(numbers)}"]), 7) == 0
    assert right(ScriptedModel([]), 6) == 1
    fares.write_text("7\n")
    with pytest.raises(DataError, match=r"Question top .* changed"):
        right(ScriptedModel([]), 7)


@pytest.mark.parametrize(
    ("actual", "expected", "is_right"),
    [
        (0.1 + 0.2, 0.3, True),
        (34.651, 34.65, False),
        (22756785531.3, 22756785531.29, False),
        (10**400, 1.0, False),
        (float("nan"), float("nan"), True),
        (float("nan"), 0, False),
        (1, True, False),
        ("1", 1, False),
        ("yes", "Yes", False),
        ([1, 2], [2, 1], False),
        ([1, 2], [1], False),
        ({"a": 1.0, "b": 2}, {"a": 1}, True),
        ({"a": 1}, {"a": 1, "b": None}, False),
        (pd.DataFrame({"a": [1, 2]}), [{"a": 1}, {"a": 2}], True),
    ],
    ids=range(14),
)
def test_values_are_compared_exactly(actual, expected, is_right):
    assert matches(as_data(actual), expected) is is_right


def test_stored_values_open():
    results = Results.load(Path(__file__).parent / "fixtures" / "v1-values.jsonl")
    frame = results.to_dataframe()
    assert (list(frame.right_value), list(frame.silently_wrong)) == ([1, 0], [0, 1])
    assert list(frame.value) == [{"mean": 3}, {"mean": 9}]
