"""The response that streams a session's events, and the route that follows all of them."""

import contextlib
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Header, HTTPException, Query, Request, Response
from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.types import Receive, Scope, Send

from langcode._support.arguments import to_seconds
from langcode.errors import UsageError
from langcode.frontends.web._access import guarded_router, registry
from langcode.frontends.web._served_session import ServedSession

router = guarded_router()


LastEventId = Annotated[
    int | None,
    Header(
        ge=0, description="To reconnect: the id of the last event received. The stream continues after it."
    ),
]

STREAM: dict[str, Any] = {
    "response_class": Response,
    "responses": {
        200: {
            "description": "A stream of Server-Sent Events. Each has an id, and its data is an Event in JSON.",
            "content": {"text/event-stream": {"schema": {"$ref": "#/components/schemas/Event"}}},
        }
    },
}


class EventStream(EventSourceResponse):
    """A response that streams a session's events. `after`, `work` and `full` are as for `EventLog.read`."""

    def __init__(
        self, session: ServedSession, after: int, work: int | None = None, full: bool = False
    ) -> None:
        if after > session.log.last_id:
            raise UsageError(f"Last-Event-ID is {after}, but this session's last is {session.log.last_id}.")
        # At shutdown, an ASGI server waits for open responses. The stream of a cell or a question gets time to
        # finish. A stream of all events would never finish, so it is closed at once.
        grace_seconds = to_seconds(session.limits.grace) if work else 0
        super().__init__(
            session.log.read(after, work, full=full),
            sep="\n",
            send_timeout=to_seconds(session.limits.stall),
            shutdown_grace_period=grace_seconds or 0,
        )
        self._session = session

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._session.streams += 1
        try:
            with contextlib.suppress(SendTimeoutError):
                await super().__call__(scope, receive, send)
        finally:
            self._session.streams -= 1


def refuse_more_streams(session: ServedSession) -> None:
    if session.streams >= session.limits.streams:
        raise HTTPException(
            429, f"This session has its limit of {session.limits.streams} open streams. Close one first."
        )


def begin_or_resume(
    request: Request, session: ServedSession, last_event_id: int | None, begin: Callable[[], int]
) -> Response:
    """Call `begin` to start the work, and stream its events. With Last-Event-ID, only stream them.

    An SSE client reconnects by sending the same request again with that header, and the code must not run twice.
    """
    refuse_more_streams(session)
    if last_event_id is not None:
        if last_event_id == 0:
            raise UsageError(
                "Last-Event-ID cannot be 0. Give the id of an event that you received, or leave it out."
            )
        return EventStream(session, last_event_id, last_event_id)
    registry(request).refuse_draining()
    first = begin()
    return EventStream(session, first - 1, first)


@router.get("/sessions/{session_id}/events", **STREAM)
async def follow_events(
    request: Request,
    session_id: str,
    last_event_id: LastEventId = None,
    after: Annotated[
        int, Query(ge=0, description="Start after the event with this id. Last-Event-ID overrides it.")
    ] = 0,
    full: Annotated[
        bool, Query(description="Read events that are no longer in memory from the history on disk.")
    ] = False,
    read_token: Annotated[
        str | None,
        Query(
            description="The session's read_token, for clients such as EventSource that cannot send headers."
        ),
    ] = None,
) -> Response:
    """Stream all of a session's events, from the first or from Last-Event-ID, until it is closed or parked."""
    manifest = registry(request).manifest(session_id)
    if manifest is not None and last_event_id is not None and last_event_id == manifest.parked_at:
        # An EventSource reconnects when its stream ends, which would resume the session. Status 204 makes it stop.
        return Response(status_code=204)
    session = await registry(request).get(session_id)
    refuse_more_streams(session)
    return EventStream(session, after if last_event_id is None else last_event_id, full=full)
