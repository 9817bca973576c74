"""`returns=` as a JSON Schema."""

import pytest

from langcode.agent._checks.json_schemas import ValueSchema
from langcode.agent._checks.returns import Returns
from langcode.errors import UsageError

ROW = {
    "type": "object",
    "properties": {"pattern": {"type": "string", "pattern": "^[a-z]+$"}, "n": {"type": ["number", "null"]}},
}
ROWS = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "array",
    "items": {"$ref": "#/definitions/row"},
    "definitions": {"row": ROW},
}


def test_a_value_is_described_fitted_and_validated(agent_of):
    wrong = "```python\nanswer = [{'pattern': 'a'.upper()}]\n```"
    table = "pd.DataFrame({'pattern': list('ab'), 'n': pd.Series([1, None]) * 2})"
    right = f"```python\nimport pandas as pd\nanswer = {table}\n```"
    agent, model = agent_of(wrong, right)
    events = list(agent.stream("Which rows?", returns=ROWS))
    assert events[-1].value == [{"pattern": "a", "n": 2}, {"pattern": "b", "n": None}]
    assert '"n": float or None' in Returns(ROWS).request
    assert "answer[0]['pattern']: 'A' does not match" in str(model.requests[-1].messages).replace("\\'", "'")


def doubling(levels):
    parts = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/0", "$defs": parts | {str(levels): {}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "whole"}, "not a valid"),
        ({"properties": 3}, "not a valid"),
        ({"$id": 3, "type": 3}, "not a valid"),
        ({"$ref": "other.json"}, "not a part of it"),
        ({"$ref": "#/nothing"}, "not a part of it"),
        ({"$ref": 3}, "not a part of it"),
        ({"items": {"$ref": "#"}}, "refers to itself"),
        (doubling(12), "more than"),
        ({"pattern": "("}, "invalid"),
        ({"patternProperties": {"a": {}}}, "cannot use"),
    ],
)
def test_a_bad_schema_is_refused(schema, cause):
    with pytest.raises(UsageError, match=cause):
        Returns(schema)


def test_a_pattern_takes_linear_time():
    with pytest.raises(ValueError, match="does not match"):
        ValueSchema({"pattern": "^(a+)+$"}).validated("a" * 10_000 + "!", "answer")
