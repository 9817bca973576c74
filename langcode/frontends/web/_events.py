"""The server's own events, which it streams along with those of kernels and agents, and the schema of all events.

The docstrings and the fields' descriptions are published in that schema, so they are written for the API's users.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, model_validator

from langcode._support.event_model import EventModel
from langcode._support.records import JSON_VERSION
from langcode._support.telemetry import log
from langcode.agent import AgentEvent, Solution
from langcode.errors import LangcodeError, ModelError
from langcode.jupyter import CellException, Changes, ExecutionEvent, ExecutionResult, RestoreReport, Status
from langcode.models import Usage


class Report(BaseModel):
    """What an undo failed to put back, or what the commit of a preview failed to apply."""

    model_config = ConfigDict(frozen=True)

    complete: bool = Field(
        default=True,
        description="True if missing, uncopied, files_left and remaining are all empty. "
        "Events that version 0.2 stored lack this field.",
    )
    missing: dict[str, str] = Field(
        default={}, description="Variables that could not be copied and are now gone, each with the reason."
    )
    uncopied: dict[str, str] = Field(
        default={},
        description="Variables that could not be copied and were not rolled back, each with the reason.",
    )
    files_left: dict[str, str] = Field(
        default={}, description="Files that were left as they are, each with the reason."
    )
    remaining: list[str] = Field(
        default=[],
        description="A sentence for each other effect that was not undone, such as a network connection.",
    )
    kept: dict[str, str] = Field(
        default={},
        description="For each file that someone else may have written, where its other version is kept.",
    )

    @model_validator(mode="before")
    @classmethod
    def _derive_complete(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {"complete": report_of(fields).complete} | fields


def report_of(record: Mapping[str, Any]) -> RestoreReport:
    """Make a report from an event's fields. An event that an older version stored may lack some of them."""
    names = [field.name for field in dataclasses.fields(RestoreReport)]
    return RestoreReport(**{name: record[name] for name in names if name in record})


class CellStarted(EventModel):
    """A cell has started. The events that follow belong to it, up to `cell_finished` or `failed`."""

    type: Literal["cell_started"] = "cell_started"
    code: str


class PreviewStarted(EventModel):
    """A preview has started: a cell that is undone when it ends, and can then be committed."""

    type: Literal["preview_started"] = "preview_started"
    code: str
    force: bool = False


class CellFinished(EventModel):
    """A cell or a preview has ended. Its images and other output came in earlier events."""

    type: Literal["cell_finished"] = "cell_finished"
    status: Status
    text: str
    exception: CellException | None
    duration: float = Field(description="How long the cell ran, in milliseconds.")
    truncated: bool
    state_lost: bool
    exit_code: int | None
    changes: Changes | None = Field(
        default=None,
        description="What the code changed. Only for a preview, or if the request had `changes`.",
    )
    report: Report | None = Field(default=None, description="For a preview: whether it was fully undone.")
    refused: bool = Field(
        default=False,
        description="True if the preview refused an action that cannot be undone. `force` allows it.",
    )
    can_commit: bool = Field(
        default=False, description="For a preview: whether it left a state that can be committed."
    )

    @classmethod
    def of(cls, result: ExecutionResult, changes: Changes | None, **more: Any) -> Self:
        duration = result.duration / timedelta(milliseconds=1)
        return cls.model_validate(vars(result) | {"duration": duration, "changes": changes} | more)


class PreviewClosed(Report, EventModel):
    """The open preview was committed or discarded."""

    type: Literal["preview_closed"] = "preview_closed"
    committed: bool


class ChatMessage(BaseModel):
    """The message of a chat page that a question came from."""

    id: str = Field(description="The page's own id for the message.")
    run_id: str | None = Field(default=None, description="In AG-UI, the run that sent it.")
    answer_id: str = Field(description="The id of the message that answers it.")
    warnings: list[str] = Field(default=[], description="What the person is told before the answer.")


class QuestionStarted(EventModel):
    """The agent has started on a question. Its events follow, up to `run_finished` or `failed`."""

    type: Literal["question_started"] = "question_started"
    question: str
    mode: Literal["run", "chat"]
    message: ChatMessage | None = None


class ApprovalRequested(EventModel):
    """An attempt has passed, and waits for a chat page to say whether it is kept. The fields are as in `Attempt`."""

    type: Literal["approval_requested"] = "approval_requested"
    approval: str = Field(description="The id by which the page answers.")
    attempt: int
    candidate: int
    solution: Solution | None
    changes: Changes | None
    warnings: list[str]


class MessagesDropped(EventModel):
    """A chat page edited or regenerated a message, so that message and those after it are no longer in the chat."""

    type: Literal["messages_dropped"] = "messages_dropped"
    kept: int = Field(description="How many of the person's messages remain.")


class Failed(EventModel):
    """A cell or a question was ended by a problem outside its code, such as a model that cannot be reached."""

    type: Literal["failed"] = "failed"
    error: str
    message: str
    refused: bool = Field(
        default=False, description="True if a preview was refused before any code ran. `force` allows it."
    )
    usage: Usage | None = Field(default=None, description="For a question: the tokens that it had used.")

    @classmethod
    def of(cls, error: Exception, usage: Usage | None = None) -> Self:
        message = str(error)
        if not isinstance(error, LangcodeError):
            # This came from the operator's own model or check. Its text may hold secrets, so it is not sent.
            log.getChild("web").error("A question or a cell failed.", exc_info=error)
            message = "The server's log has the details."
        if isinstance(error, ModelError):
            usage = error.usage or usage
        return cls(error=type(error).__name__, message=message, usage=usage)


class FileUploaded(EventModel):
    """A client put a file into the working folder."""

    type: Literal["file_uploaded"] = "file_uploaded"
    path: str
    size: int


class FileDeleted(EventModel):
    """A client deleted a file from the working folder."""

    type: Literal["file_deleted"] = "file_deleted"
    path: str


class CheckpointSaved(EventModel):
    """A checkpoint was taken."""

    type: Literal["checkpoint_saved"] = "checkpoint_saved"
    checkpoint: int


class Restored(Report, EventModel):
    """The session went back to a checkpoint. `complete` says whether everything was undone."""

    type: Literal["restored"] = "restored"
    checkpoint: int


class Restarted(EventModel):
    """The session was restarted, with a fresh kernel and a new conversation."""

    type: Literal["restarted"] = "restarted"


class Parked(EventModel):
    """The session was saved to the state folder, and its streams end. Any request resumes it."""

    type: Literal["parked"] = "parked"
    reason: Literal["requested", "idle", "shutdown"]


class Resumed(EventModel):
    """A parked session was loaded from the state folder. Its earlier checkpoints are gone."""

    type: Literal["resumed"] = "resumed"
    missing: dict[str, str] = Field(description="Variables that did not come back, each with the reason.")
    problems: list[str] = Field(description="A sentence for anything else that is not as it was left.")
    lost_after: int | None = Field(
        default=None,
        description="If the latest variables were not saved, as after a kill: the id of the last event whose "
        "effects they have. What later cells and questions did to variables is gone.",
    )


class SessionClosed(EventModel):
    """The session was closed. This is its last event."""

    type: Literal["session_closed"] = "session_closed"
    reason: Literal["requested", "idle", "shutdown"]


class Gap(EventModel):
    """The stream skips `missed` events here, because the server no longer has them."""

    type: Literal["gap"] = "gap"
    missed: int


Event = (
    CellStarted
    | PreviewStarted
    | CellFinished
    | PreviewClosed
    | QuestionStarted
    | AgentEvent
    | ApprovalRequested
    | MessagesDropped
    | Failed
    | FileUploaded
    | FileDeleted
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
"""Each cell, preview or question starts with one of `BEGINNINGS`, and ends with one of these."""


def event_schema(ref_template: str = "#/$defs/{model}") -> dict[str, Any]:
    """Return the JSON Schema of an event.

    A field that has a default is optional, so that events which were stored before it was added are still valid.
    """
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
