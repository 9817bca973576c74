"""The events that the server adds around those of kernels and agents, and the schema of them all."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, TypeAdapter

from langcode._event_model import EventModel
from langcode._events import JSON_VERSION
from langcode.agent import AgentEvent
from langcode.jupyter import CellException, ExecutionEvent, Status


class CellStarted(EventModel):
    """The events up to `cell_finished` or `failed` are this cell's."""

    type: Literal["cell_started"] = "cell_started"
    code: str


class CellFinished(EventModel):
    """The cell's result, without the output that has been streamed already."""

    type: Literal["cell_finished"] = "cell_finished"
    status: Status
    text: str
    exception: CellException | None
    duration: float = Field(description="Milliseconds.")
    truncated: bool
    state_lost: bool
    exit_code: int | None


class QuestionStarted(EventModel):
    """The events up to `run_finished` or `failed` are the agent's work on this question."""

    type: Literal["question_started"] = "question_started"
    question: str
    mode: Literal["run", "chat"]


class Failed(EventModel):
    """The cell or question could not go on, for a reason other than its code."""

    type: Literal["failed"] = "failed"
    error: str
    message: str


class CheckpointSaved(EventModel):
    type: Literal["checkpoint_saved"] = "checkpoint_saved"
    checkpoint: int


class Restored(EventModel):
    type: Literal["restored"] = "restored"
    checkpoint: int


class Restarted(EventModel):
    type: Literal["restarted"] = "restarted"


class SessionClosed(EventModel):
    """A session's last event."""

    type: Literal["session_closed"] = "session_closed"
    reason: Literal["requested", "idle", "shutdown"]


class Gap(EventModel):
    """Events that this client has not had are no longer kept. The stream goes on after them."""

    type: Literal["gap"] = "gap"
    missed: int


Event = (
    CellStarted
    | CellFinished
    | QuestionStarted
    | AgentEvent
    | Failed
    | CheckpointSaved
    | Restored
    | Restarted
    | SessionClosed
    | Gap
)


def event_schema(ref_template: str = "#/$defs/{model}") -> dict[str, Any]:
    schema = TypeAdapter(Event).json_schema(mode="serialization", ref_template=ref_template)
    # A kernel's event is a dataclass, whose `to_json` adds two fields and always writes the rest.
    kernel = schema["$defs"][ExecutionEvent.__name__]
    kernel["properties"] |= {
        "type": {"const": "execution_event", "type": "string"},
        "version": {"const": JSON_VERSION, "type": "integer"},
    }
    kernel["required"] = list(kernel["properties"])
    return {"title": "Event", "oneOf": schema["anyOf"], "$defs": schema["$defs"]}
