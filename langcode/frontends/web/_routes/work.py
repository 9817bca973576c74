"""The routes that run cells, previews and questions, and stream their events."""

import contextlib
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import Header, HTTPException, Query, Request, Response
from pydantic import Field
from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.types import Receive, Scope, Send

from langcode._support.arguments import Duration, from_seconds, to_seconds
from langcode.errors import UsageError
from langcode.frontends.web._routes.access import (
    Body,
    Session,
    SessionForWork,
    find_session,
    guarded_router,
    registry,
)
from langcode.frontends.web._routes.reports import REPORTING, answer_with
from langcode.frontends.web._sessions.session import ServedSession

router = guarded_router("/sessions/{session_id}")

LastEventId = Annotated[int | None, Header(ge=0, description="Go on after the event that had this id.")]

_STREAM: dict[str, Any] = {
    "response_class": Response,
    "responses": {
        200: {
            "description": "Server-Sent Events. Each has an id, and as its data one Event in JSON.",
            "content": {"text/event-stream": {"schema": {"$ref": "#/components/schemas/Event"}}},
        }
    },
}


class CodeRequest(Body):
    code: str
    timeout: float | None = Field(
        default=None, ge=1, le=1e12, description="Milliseconds, capped by the server."
    )

    def timeout_in(self, session: ServedSession) -> Duration:
        return from_seconds(min(session.settings.cell_seconds, (self.timeout or math.inf) / 1000))


class CellRequest(CodeRequest):
    stdin: str | None = Field(default=None, description="Text for input() and sys.stdin.")
    changes: bool = Field(default=False, description="Say in cell_finished what the cell changed.")


class PreviewRequest(CodeRequest):
    force: bool = Field(
        default=False, description="Let through what cannot be undone, such as a network connection."
    )


class QuestionRequest(Body):
    question: str
    mode: Literal["run", "chat"] = Field(
        default="run", description="run gives checked code, and chat gives prose."
    )
    tests: str | None = Field(
        default=None, description="Python source that the code must pass. Not for chat."
    )


class _EventStream(EventSourceResponse):
    def __init__(
        self, session: ServedSession, after: int, work: int | None = None, full: bool = False
    ) -> None:
        if after > session.log.last_id:
            raise UsageError(f"Last-Event-ID is {after}, but this session's last is {session.log.last_id}.")
        super().__init__(
            session.log.read(after, work, full=full),
            sep="\n",
            send_timeout=to_seconds(session.limits.stall),
            # An ASGI server waits for open responses before its lifespan ends, and only work has an end.
            shutdown_grace_period=(work and to_seconds(session.limits.grace)) or 0,
        )
        self._session = session

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._session.streams += 1
        try:
            with contextlib.suppress(SendTimeoutError):
                await super().__call__(scope, receive, send)
        finally:
            self._session.streams -= 1


def _refuse_more_streams(session: ServedSession) -> None:
    if session.streams >= session.limits.streams:
        raise HTTPException(429, f"A session may have {session.limits.streams} streams open. Close one.")


def _begin_or_resume(
    request: Request, session: ServedSession, last_event_id: int | None, begin: Callable[[], int]
) -> Response:
    """SSE clients reconnect by sending the same request again, which must not run its code twice."""
    _refuse_more_streams(session)
    if last_event_id is not None:
        if last_event_id == 0:
            raise UsageError("Last-Event-ID must be the id of an event that was received. Or leave it out.")
        return _EventStream(session, last_event_id, last_event_id)
    registry(request).refuse_draining()
    first = begin()
    return _EventStream(session, first - 1, first)


@router.post("/cells", **_STREAM)
async def run_cell(
    request: Request, session: Session, cell: CellRequest, last_event_id: LastEventId = None
) -> Response:
    """Run code, which goes on if the connection drops. With Last-Event-ID, resume and run nothing."""
    return _begin_or_resume(
        request,
        session,
        last_event_id,
        lambda: session.run_cell(cell.code, cell.timeout_in(session), cell.stdin, with_changes=cell.changes),
    )


@router.post("/preview", **_STREAM)
async def preview_cell(
    request: Request, session: Session, cell: PreviewRequest, last_event_id: LastEventId = None
) -> Response:
    """Run code, say what it changed, and undo that. Any later work discards the preview."""
    return _begin_or_resume(
        request,
        session,
        last_event_id,
        lambda: session.preview_cell(cell.code, cell.timeout_in(session), force=cell.force),
    )


@router.post("/preview/commit", **REPORTING)
async def commit_preview(session: SessionForWork) -> Response:
    """Take the open preview's outcome, without running its code again."""
    return answer_with(await session.close_preview(commit=True))


@router.delete("/preview", **REPORTING)
async def discard_preview(session: Session) -> Response:
    """Drop the open preview's outcome."""
    return answer_with(await session.close_preview(commit=False))


@router.post("/questions", **_STREAM)
async def ask_agent(
    request: Request, session: Session, asked: QuestionRequest, last_event_id: LastEventId = None
) -> Response:
    """Put a question to the session's agent. With Last-Event-ID, resume and ask nothing."""
    if asked.tests is not None and asked.mode == "chat":
        raise UsageError("tests are for the mode 'run'. A chat has no solution to test.")
    return _begin_or_resume(
        request, session, last_event_id, lambda: session.ask(asked.question, asked.mode, asked.tests)
    )


@router.post("/stop", status_code=204)
async def stop(session: Session) -> None:
    """Stop the running cell or question, if there is one."""
    session.stop()


@router.get("/events", **_STREAM)
async def follow_events(
    request: Request,
    session_id: str,
    last_event_id: LastEventId = None,
    after: Annotated[int, Query(ge=0, description="Where to begin if there is no Last-Event-ID.")] = 0,
    full: Annotated[bool, Query(description="Take old events from the session's history on disk.")] = False,
    read_token: Annotated[str | None, Query(description="For EventSource, which takes no headers.")] = None,
) -> Response:
    """Every event from the session's first, or from Last-Event-ID, until the session is closed or parked."""
    manifest = registry(request).manifest(session_id)
    if manifest is not None and last_event_id is not None and last_event_id == manifest.parked_at:
        return Response(status_code=204)  # Or an EventSource would reconnect, and resume the session.
    session = await find_session(request, session_id)
    _refuse_more_streams(session)
    return _EventStream(session, after if last_event_id is None else last_event_id, full=full)
