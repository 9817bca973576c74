"""A plan names one field of an earlier result."""

import json
from collections import namedtuple
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from langcode.coa import CoAAgent
from langcode.models import ScriptedModel
from tests.coa.kit import TOOLS, last_prompt, run

FIELDS = {"city": "Lima", "sizes": [3, 4]}


@dataclass
class Shop:
    city: str
    sizes: list
    token: str = field(default="secret", repr=False)

    def close(self):
        raise AssertionError


class Validated(BaseModel):
    city: str
    sizes: list


def with_result(value, plan):
    def find():
        return value

    return run(f"[FUNC find() = y1]{plan}", tools=[*TOOLS, find])


@pytest.mark.parametrize(
    "record",
    [
        FIELDS,
        json.dumps(FIELDS),
        Shop(**FIELDS),
        Validated(**FIELDS),
        SimpleNamespace(**FIELDS),
        namedtuple("Row", FIELDS)(**FIELDS),
    ],
    ids=lambda record: type(record).__name__,
)
def test_a_field_in_arguments_strings_and_prose(record):
    plan = """[FUNC collect(y1.city, y1["sizes"][-1] + 1, "in y1.city", "{y1['city']}!") = y2]"""
    reply = with_result(record, f"{plan} It is y1.city. Size {{y1.sizes[0]}}.")
    assert reply.calls[1].result[0] == ("Lima", 5, "in Lima", "Lima!")
    assert reply.answer.endswith(" It is Lima. Size 3.")


def test_what_is_no_field_stays_text():
    assert with_result("notes", '[FUNC echo("y1.txt y1[2] {y1.txt}") = y2]').calls[1].result == (
        "notes.txt notes[2] {notes.txt}"
    )


@pytest.mark.parametrize("name", ["town", "token", "close"])
def test_only_shown_data_is_a_field_and_the_model_is_told_which(name):
    (problem,) = with_result(Shop(**FIELDS), f"[FUNC echo(y1.{name}) = y2]").problems
    assert problem.endswith("Its fields are: city, sizes.") and "secret" not in problem


def test_the_model_is_told_of_fields_when_a_tool_returns_records():
    def find() -> Shop: ...

    for tools, is_told in [(TOOLS, False), ([find], True)]:
        CoAAgent(model := ScriptedModel(["Done."]), tools).run("Where?")
        assert ("y1.name" in last_prompt(model)) == is_told
