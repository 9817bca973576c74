"""The events that the server adds around those of kernels and agents, and the schema of them all."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, model_validator

from langcode._support.event_model import EventModel
from langcode._support.events import JSON_VERSION
from langcode.agent import AgentEvent
from langcode.jupyter import CellException, Changes, ExecutionEvent, ExecutionResult, RestoreReport, Status


class Report(BaseModel):
    """How an undo, or the commit of a preview, went."""

    model_config = ConfigDict(frozen=True)

    complete: bool = Field(
        default=True,
        description="Whether missing, uncopied, files_left and remaining are all empty. Older events lack it.",
    )
    missing: dict[str, str] = Field(default={}, description="Variables that are gone, with the reasons.")
    uncopied: dict[str, str] = Field(default={}, description="Variables that are as later cells left them.")
    files_left: dict[str, str] = Field(
        default={}, description="Files that were not replaced, with the reasons."
    )
    remaining: list[str] = Field(default=[], description="A sentence for each other thing that stays done.")
    kept: dict[str, str] = Field(
        default={}, description="For files that someone else may have written, where their version is kept."
    )

    @model_validator(mode="before")
    @classmethod
    def _derive_complete(cls, fields: Any) -> Any:
        return {"complete": report_of(fields).complete} | fields if isinstance(fields, dict) else fields


def report_of(record: Mapping[str, Any]) -> RestoreReport:
    """The report in the fields of a stored event, of any age."""
    names = [field.name for field in dataclasses.fields(RestoreReport)]
    return RestoreReport(**{name: record[name] for name in names if name in record})


class CellStarted(EventModel):
    """The events up to `cell_finished` or `failed` are this cell's."""

    type: Literal["cell_started"] = "cell_started"
    code: str


class PreviewStarted(EventModel):
    """As `cell_started`, for a cell that does not count unless it is committed."""

    type: Literal["preview_started"] = "preview_started"
    code: str
    force: bool = False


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
    changes: Changes | None = Field(default=None, description="For a preview, or a cell that asked for them.")
    report: Report | None = Field(default=None, description="For a preview, how its undo went.")
    refused: bool = Field(default=False, description="The preview was refused something that force allows.")

    @classmethod
    def of(cls, result: ExecutionResult, changes: Changes | None, **more: Any) -> Self:
        duration = result.duration / timedelta(milliseconds=1)
        return cls.model_validate(vars(result) | {"duration": duration, "changes": changes} | more)


class PreviewClosed(Report, EventModel):
    """The open preview was committed or discarded."""

    type: Literal["preview_closed"] = "preview_closed"
    committed: bool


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
    refused: bool = Field(default=False, description="None of the preview ran, and force would let it.")


class FileUploaded(EventModel):
    """A client put a file into the working folder."""

    type: Literal["file_uploaded"] = "file_uploaded"
    path: str
    size: int


class CheckpointSaved(EventModel):
    """The state at this point can be restored."""

    type: Literal["checkpoint_saved"] = "checkpoint_saved"
    checkpoint: int


class Restored(Report, EventModel):
    """The session went back to a checkpoint: wholly, if `complete` is true."""

    type: Literal["restored"] = "restored"
    checkpoint: int


class Restarted(EventModel):
    """The session has a fresh kernel and a new conversation."""

    type: Literal["restarted"] = "restarted"


class Parked(EventModel):
    """The session was saved to the state folder, and its streams end. Any request resumes it."""

    type: Literal["parked"] = "parked"
    reason: Literal["requested", "idle", "shutdown"]


class Resumed(EventModel):
    """The session was loaded from the state folder. It has none of its earlier checkpoints."""

    type: Literal["resumed"] = "resumed"
    missing: dict[str, str] = Field(description="Variables that did not come back, with the reasons.")
    problems: list[str] = Field(description="A sentence for anything else that is not as it was left.")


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
    | PreviewStarted
    | CellFinished
    | PreviewClosed
    | QuestionStarted
    | AgentEvent
    | Failed
    | FileUploaded
    | CheckpointSaved
    | Restored
    | Restarted
    | Parked
    | Resumed
    | SessionClosed
    | Gap
)

BEGINNINGS = ("cell_started", "preview_started", "question_started")
ENDINGS = ("cell_finished", "run_finished", "failed")


def event_schema(ref_template: str = "#/$defs/{model}") -> dict[str, Any]:
    """A field with a default is optional, so that events from before it was added still fit."""
    schema = TypeAdapter(Event).json_schema(ref_template=ref_template)
    # A kernel's event is a dataclass, whose `to_json` adds these two fields.
    schema["$defs"][ExecutionEvent.__name__]["properties"] |= {
        "type": {"const": "execution_event", "type": "string"},
        "version": {"const": JSON_VERSION, "type": "integer"},
    }
    for member in schema["anyOf"]:
        event = schema["$defs"][member["$ref"].rpartition("/")[2]]
        event["required"] = ["type", "version", *event.get("required", ())]
    return {"title": "Event", "oneOf": schema["anyOf"], "$defs": schema["$defs"]}
