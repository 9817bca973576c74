"""What a caller gets from a run: events while it goes on, and a reply at the end."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from langcode._support.records import Event, now
from langcode._support.text import clip
from langcode.coa._drawing import CallBox, reply_html
from langcode.coa._placeholders import as_arguments, as_literal, as_text
from langcode.models import Usage


@dataclass
class Call:
    """One tool call of a plan, and its outcome.

    Attributes:
        placeholder: The name that stands for its result.
        tool: The function's name.
        source: The call as the plan wrote it.
        needs: The placeholders that its arguments use.
        args: Its positional arguments, with values in place of placeholders.
        kwargs: Its keyword arguments, with values in place of placeholders.
        status: How the call ended. It is "skipped" if it needs a result that is missing, or the plan was refused.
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
    """A plan that was replaced by a later one.

    Attributes:
        plan: The plan's text.
        calls: The plan's calls.
        problems: What was wrong with the plan.
    """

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
        calls: The last plan's calls, after any that were carried over from earlier plans.
        problems: Why there is no complete answer. It is empty on success.
        repairs: The earlier plans, which did not work.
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
        """Whether a plan worked and the answer is complete."""
        return not self.problems

    def __str__(self) -> str:
        return self.answer

    def _repr_html_(self) -> str:
        return reply_html(self.answer, [_as_box(call) for call in self.calls], self.filled_plan)


def _as_box(call: Call) -> CallBox:
    title = f"{call.placeholder}: {call.tool}" if call.placeholder else call.source
    arguments = as_arguments(call.args, call.kwargs, 200) or ", ".join(call.needs)
    outcome = f"= {as_literal(call.result, 1000)}" if call.status == "ok" else f"{call.status}: {call.error}"
    tooltip = f"{clip(call.source, 1000)}\n{outcome}"
    return CallBox(call.placeholder, call.needs, call.status, [title, f"({arguments})", outcome], tooltip)


@dataclass(frozen=True)
class CoAEvent(Event):
    """One thing that happened in a run. `call_started` and `call_finished` have `call`, and the rest `text`."""

    type: Literal["plan_text", "call_started", "call_finished", "repair", "filled_plan", "answer_text"]
    text: str = ""
    call: Call | None = None
    time: datetime = field(default_factory=now, repr=False, compare=False)

    def _json_fields(self) -> dict[str, Any]:
        """Return the fields as JSON data. An argument or a result that has no JSON form is given as text."""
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
    if isinstance(value, Iterator):  # pydantic would consume the iterator, which a later call may need.
        return as_text(value)
    return to_jsonable_python(value, fallback=as_text, bytes_mode="base64")
