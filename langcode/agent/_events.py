"""The events that an agent streams while it works. The cells' output comes between them, as `ExecutionEvent`s."""

from __future__ import annotations

from typing import Any, Literal

from langcode._support.event_model import EventModel
from langcode.agent._records import Solution, StopReason, Verdict
from langcode.jupyter import Changes, ExecutionEvent
from langcode.models import Usage


class AttemptStarted(EventModel):
    """The model is being asked. The events up to `AttemptFinished` belong to this attempt."""

    type: Literal["attempt_started"] = "attempt_started"
    attempt: int
    candidate: int = 1


class ModelText(EventModel):
    """The next piece of the model's reply."""

    type: Literal["model_text"] = "model_text"
    text: str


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


class AttemptFinished(EventModel):
    """An attempt has been kept or undone. `attempt` is its number, and the other fields are as in `Attempt`."""

    type: Literal["attempt_finished"] = "attempt_finished"
    attempt: int
    candidate: int
    passed: bool
    rolled_back: bool
    rollback_error: str | None
    changes: Changes | None = None
    warnings: tuple[str, ...] = ()


class RunFinished(EventModel):
    """The last event. The fields are as in `Run`, which has a `solution`, or `ChatReply`, which has an `answer`."""

    type: Literal["run_finished"] = "run_finished"
    success: bool
    stop_reason: StopReason
    solution: Solution | None = None
    answer: str | None = None
    usage: Usage
    unsupported: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


AgentEvent = (
    AttemptStarted
    | ModelText
    | SolutionWritten
    | ExecutionEvent
    | CheckFinished
    | AttemptFinished
    | RunFinished
)
