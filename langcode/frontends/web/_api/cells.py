"""The routes that run, preview and stop code."""

import math

from fastapi import Request, Response
from pydantic import Field

from langcode._support.arguments import Duration, from_seconds
from langcode.frontends.web._access import guarded_router
from langcode.frontends.web._api.arguments import Body, Session, SessionForWork
from langcode.frontends.web._api.checkpoints import REPORTING, report_response
from langcode.frontends.web._api.streams import STREAM, LastEventId, begin_or_resume
from langcode.frontends.web._served_session import ServedSession

router = guarded_router()


class CodeRequest(Body):
    code: str
    timeout: float | None = Field(
        default=None,
        ge=1,
        le=1e12,
        description="The longest that the code may run, in milliseconds. It cannot raise the session's limit.",
    )

    def timeout_in(self, session: ServedSession) -> Duration:
        return from_seconds(min(session.settings.cell_seconds, (self.timeout or math.inf) / 1000))


class CellRequest(CodeRequest):
    stdin: str | None = Field(default=None, description="Text for input() and sys.stdin.")
    changes: bool = Field(
        default=False, description="List the variables and files that the cell changed, in cell_finished."
    )


class PreviewRequest(CodeRequest):
    force: bool = Field(
        default=False, description="Allow actions that cannot be undone, such as a network connection."
    )


@router.post("/sessions/{session_id}/cells", **STREAM)
async def run_cell(
    request: Request, session: Session, cell: CellRequest, last_event_id: LastEventId = None
) -> Response:
    """Run code, and stream its events.

    The code keeps running if the connection drops. To reconnect, send the same request with Last-Event-ID. The
    code is not run again.
    """
    return begin_or_resume(
        request,
        session,
        last_event_id,
        lambda: session.run_cell(cell.code, cell.timeout_in(session), cell.stdin, with_changes=cell.changes),
    )


@router.post("/sessions/{session_id}/preview", **STREAM)
async def preview_cell(
    request: Request, session: Session, cell: PreviewRequest, last_event_id: LastEventId = None
) -> Response:
    """Run code, list what it changed, and undo those changes.

    The preview can then be committed or discarded. Any later cell or question discards it.
    """
    return begin_or_resume(
        request,
        session,
        last_event_id,
        lambda: session.preview_cell(cell.code, cell.timeout_in(session), force=cell.force),
    )


@router.post("/sessions/{session_id}/preview/commit", **REPORTING)
async def commit_preview(session: SessionForWork) -> Response:
    """Apply the changes of the open preview, without running its code again."""
    return report_response(await session.close_preview(commit=True))


@router.delete("/sessions/{session_id}/preview", **REPORTING)
async def discard_preview(session: Session) -> Response:
    """Discard the open preview, so that it can no longer be committed."""
    return report_response(await session.close_preview(commit=False))


@router.post("/sessions/{session_id}/stop", status_code=204)
async def stop(session: Session) -> None:
    """Stop the running cell or question, if there is one."""
    session.stop()
