"""What a run gives back: events as it goes, and a reply at its end."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from langcode._support.events import Event, now
from langcode.coa._placeholders import as_text
from langcode.models import Usage


@dataclass
class Call:
    """One call of a plan, and what came of it.

    Attributes:
        placeholder: The name that stands for its result.
        tool: The function's name.
        source: The call as the plan wrote it.
        needs: The placeholders that its arguments use.
        args: Its positional arguments, with values in place of placeholders.
        kwargs: Its keyword arguments, likewise.
        status: "skipped" means that a call which it needs has no result.
        result: What the tool returned.
        error: Why it failed or was skipped, as the model is told.
        exception: What the tool raised, with its traceback.
        duration: How long the tool took.
        reused: Whether the result is from an earlier plan for the question, so the tool did not run again.
    """

    placeholder: str
    tool: str
    source: str
    needs: tuple[str, ...] = ()
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    status: Literal["running", "ok", "failed", "skipped"] = "running"
    result: Any = None
    error: str | None = None
    exception: BaseException | None = field(default=None, repr=False, compare=False)
    duration: timedelta = timedelta(0)
    reused: bool = False


@dataclass
class Repair:
    """A plan that was set aside: its text, its `calls`, and the `problems` with it."""

    plan: str
    calls: list[Call]
    problems: list[str]


@dataclass
class CoAReply:
    """An answer and how it was reached.

    Attributes:
        answer: The answer, which `str(reply)` also gives.
        plan: The last plan, as the model wrote it.
        filled_plan: That plan with values in place of its placeholders.
        calls: Its calls.
        problems: What stood in the way of a whole answer.
        repairs: The earlier plans.
        usage: The tokens of planning and refining.
    """

    answer: str
    plan: str = field(repr=False)
    filled_plan: str = field(repr=False)
    calls: list[Call] = field(repr=False)
    problems: list[str]
    repairs: list[Repair] = field(repr=False)
    usage: Usage = field(repr=False)

    @property
    def success(self) -> bool:
        """Whether there is a whole answer."""
        return not self.problems

    def __str__(self) -> str:
        return self.answer

    def _repr_html_(self) -> str:
        from langcode.coa._drawing import draw

        return draw(self)


@dataclass(frozen=True)
class CoAEvent(Event):
    """One thing that happened in a run. The two call events carry `call`, and the others `text`."""

    type: Literal["plan_text", "call_started", "call_finished", "repair", "filled_plan", "answer_text"]
    text: str = ""
    call: Call | None = None
    time: datetime = field(default_factory=now, repr=False, compare=False)

    def _json_fields(self) -> dict[str, Any]:
        """A value with no JSON form appears as its text."""
        call = None
        if self.call is not None:
            fields = vars(self.call) | {"duration": self.call.duration / timedelta(milliseconds=1)}
            call = {name: _jsonable(value) for name, value in fields.items() if name != "exception"}
        return {"text": self.text, "call": call, "time": self.time}


def _jsonable(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=_simplify, allow_nan=False))
    except (ValueError, TypeError, RecursionError):
        return as_text(value)


def _simplify(value: Any) -> Any:
    if isinstance(value, Iterator):  # pydantic would use it up.
        return as_text(value)
    return to_jsonable_python(value, fallback=as_text, bytes_mode="base64")
