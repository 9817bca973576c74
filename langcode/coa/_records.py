"""What a run gives back: events as it goes, and a reply at its end."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from langcode.coa._drawing import draw
from langcode.coa._placeholders import as_text
from langcode.models import Usage

JSON_VERSION = 1


@dataclass
class Call:
    """One call of a plan, and what came of it."""

    placeholder: str
    tool: str
    source: str
    """The call as the plan wrote it."""
    needs: tuple[str, ...] = ()
    """The placeholders that its arguments use."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    status: Literal["running", "ok", "failed", "skipped"] = "running"
    result: Any = None
    error: str | None = None
    exception: BaseException | None = field(default=None, repr=False, compare=False)
    """What the tool raised, with its traceback."""
    duration: timedelta = timedelta(0)
    reused: bool = False
    """The result is from an earlier plan for the same question, and the tool did not run again."""


@dataclass
class Repair:
    """A plan that went back to the model, and why."""

    plan: str
    calls: list[Call]
    problems: list[str]


@dataclass
class CoAReply:
    """An answer and how it was reached. Unless `success`, `problems` says what stood in the way."""

    answer: str
    plan: str = field(repr=False)
    filled_plan: str = field(repr=False)
    calls: list[Call] = field(repr=False)
    problems: list[str]
    repairs: list[Repair] = field(repr=False)
    usage: Usage = field(repr=False)

    @property
    def success(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        return self.answer

    def _repr_html_(self) -> str:
        return draw(self)


@dataclass(frozen=True)
class CoAEvent:
    """One thing that happened in a run. The two call events carry `call`, and the others `text`."""

    type: Literal["plan_text", "call_started", "call_finished", "repair", "filled_plan", "answer_text"]
    text: str = ""
    call: Call | None = None

    def to_json(self) -> str:
        """One line of JSON. A value with no JSON form appears as its text."""
        call = None
        if self.call is not None:
            fields = vars(self.call) | {"duration": self.call.duration / timedelta(milliseconds=1)}
            call = {name: _jsonable(value) for name, value in fields.items() if name != "exception"}
        return json.dumps({"type": self.type, "version": JSON_VERSION, "text": self.text, "call": call})


def _jsonable(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=_simplify, allow_nan=False))
    except (ValueError, TypeError, RecursionError):
        return as_text(value)


def _simplify(value: Any) -> Any:
    if isinstance(value, Iterator):  # pydantic would use it up.
        return as_text(value)
    return to_jsonable_python(value, fallback=as_text, bytes_mode="base64")
