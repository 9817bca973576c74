"""The events that an agent streams while it works. The cells' output comes between them, as `ExecutionEvent`s."""

from __future__ import annotations

from typing import Any, Literal

from langcode._support.event_model import EventModel
from langcode.agent._prompts.blocks import without_code
from langcode.agent._records import Solution, StopReason, Verdict
from langcode.jupyter import Changes, ExecutionEvent
from langcode.models import Usage


class AttemptStarted(EventModel):
    """The model is being asked. The events up to `AttemptFinished` belong to this attempt."""

    type: Literal["attempt_started"] = "attempt_started"
    attempt: int
    candidate: int = 1


class ModelText(EventModel):
    """The next piece of the model's reply, in `text`.

    `prose` and `code` continue the prose that opens the reply, and the block of Python after it. They may lag behind
    `text`, and end early: `SolutionWritten` and `RunFinished` have the whole of each.
    """

    type: Literal["model_text"] = "model_text"
    text: str
    prose: str = ""
    code: str = ""


class SolutionWritten(EventModel):
    """The program that was found in the reply. None of it has run yet."""

    type: Literal["solution_written"] = "solution_written"
    solution: Solution


class CheckFinished(EventModel):
    """A check has given its verdict."""

    type: Literal["check_finished"] = "check_finished"
    verdict: Verdict

    def _json_fields(self) -> dict[str, Any]:
        # pydantic leaves out a verdict's `warnings` if there are none, as the event's schema says.
        return vars(self) | self.model_dump(include={"verdict"})


class ReviewStarted(EventModel):
    """An attempt has passed, and the `review` function is about to judge it. `usage` is the question's so far."""

    type: Literal["review_started"] = "review_started"
    attempt: int
    candidate: int
    usage: Usage


class AttemptFinished(EventModel):
    """An attempt has been kept or undone, even if a stop or an error cut it short.

    `attempt` is its number, and `usage` has the tokens of the question so far. The other fields are as in `Attempt`.
    """

    type: Literal["attempt_finished"] = "attempt_finished"
    attempt: int
    candidate: int
    passed: bool
    rolled_back: bool
    rollback_error: str | None
    changes: Changes | None = None
    warnings: tuple[str, ...] = ()
    usage: Usage | None = None


class RunFinished(EventModel):
    """The last event. The fields are as in `Run`, which has a `solution`, or `ChatReply`, which has an `answer`.

    `value` is there only if `returns=` was a JSON Schema. `brought_back` is the number and the candidate of an attempt
    that was rolled back, and then restored because no later one did better.
    """

    type: Literal["run_finished"] = "run_finished"
    success: bool
    stop_reason: StopReason
    solution: Solution | None = None
    answer: str | None = None
    usage: Usage
    unsupported: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    value: Any = None
    brought_back: tuple[int, int] | None = None

    @property
    def prose(self) -> str:
        """The answer, without any block of Python that the model put in it."""
        return without_code(self.answer or "")


AgentEvent = (
    AttemptStarted
    | ModelText
    | SolutionWritten
    | ExecutionEvent
    | CheckFinished
    | ReviewStarted
    | AttemptFinished
    | RunFinished
)
