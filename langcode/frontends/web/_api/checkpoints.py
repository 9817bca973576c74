"""The routes that take, restore and delete checkpoints."""

import json
from typing import Any

from fastapi import Response
from pydantic import BaseModel, Field

from langcode.frontends.web._access import guarded_router
from langcode.frontends.web._api.arguments import Body, Session, SessionForWork
from langcode.frontends.web._events import Report
from langcode.jupyter import RestoreReport

router = guarded_router()


REPORTING: dict[str, Any] = {
    "status_code": 204,
    "responses": {
        200: {
            "model": Report,
            "description": "Something was not undone or applied, or another version of a file was kept.",
        }
    },
}


def report_response(report: RestoreReport) -> Response:
    """Answer 204 if the report has nothing to say, and otherwise 200 with the report."""
    if report.complete and not report.kept:
        return Response(status_code=204)
    # `json` escapes the lone surrogates in the name of a file that is not UTF-8.
    return Response(json.dumps(Report(**vars(report)).model_dump()), media_type="application/json")


class CheckpointRequest(Body):
    exact: bool = Field(
        default=False,
        description="If the kernel cannot be forked, answer 409 instead of copying its variables.",
    )
    files: bool | None = Field(
        default=None,
        description="Whether a restore should put files back too. Default: yes, unless track_files is false.",
    )


class SavedCheckpoint(BaseModel):
    checkpoint: int = Field(description="The number to restore or delete the checkpoint by.")
    exact: bool = Field(description="True for a fork of the kernel, and false for a copy of its variables.")
    uncopied: dict[str, str] = Field(description="Variables that could not be copied, each with the reason.")
    covers_files: bool = Field(description="Whether a restore undoes what cells wrote to files.")


@router.post("/sessions/{session_id}/checkpoints", status_code=201)
async def save_checkpoint(session: SessionForWork, asked: CheckpointRequest | None = None) -> SavedCheckpoint:
    """Take a checkpoint of the variables, the agent's conversation and the files."""
    asked = asked or CheckpointRequest()
    number = await session.checkpoint(exact=asked.exact, files=asked.files)
    point, _ = session.checkpoints[number]
    return SavedCheckpoint(
        checkpoint=number, exact=point.exact, uncopied=dict(point.uncopied), covers_files=point.covers_files
    )


@router.post("/sessions/{session_id}/checkpoints/{checkpoint}/restore", **REPORTING)
async def restore_checkpoint(session: SessionForWork, checkpoint: int) -> Response:
    """Go back to a checkpoint. It can be restored again later."""
    return report_response(await session.restore(checkpoint))


@router.delete("/sessions/{session_id}/checkpoints/{checkpoint}", status_code=204)
async def delete_checkpoint(session: Session, checkpoint: int) -> None:
    """Delete a checkpoint, and free its memory."""
    session.delete_checkpoint(checkpoint)
