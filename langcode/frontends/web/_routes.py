"""The HTTP API."""

import contextlib
import math
import time
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field
from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.types import Receive, Scope, Send

from langcode._durations import from_seconds, to_seconds
from langcode.errors import UsageError
from langcode.frontends.web._guard import is_same
from langcode.frontends.web._session import ServedSession
from langcode.frontends.web._sessions import Sessions


class Cell(BaseModel):
    model_config = ConfigDict(extra="forbid")

    code: str
    timeout: float | None = Field(None, ge=1, le=1e12, description="Milliseconds, capped by the server.")
    stdin: str | None = Field(None, description="Text for input() and sys.stdin.")


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid")

    question: str
    mode: Literal["run", "chat"] = Field("run", description="run gives checked code, and chat gives prose.")
    tests: str | None = Field(None, description="Python source that the code must pass. Not for chat.")


class SessionState(BaseModel):
    id: str
    busy: bool
    checkpoints: list[int]
    last_event_id: int
    read_token: str = Field(description="Opens this session's events, and nothing else.")


class SavedCheckpoint(BaseModel):
    checkpoint: int


class Problem(BaseModel):
    detail: str


class _GuardedRoute(APIRoute):
    """The token is checked here, since FastAPI reads and parses a body before it runs dependencies."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            is_owner = scheme.lower() == "bearer" and is_same(token.strip(), request.app.state.token)
            if not is_owner and not (self.endpoint is follow_events and _is_reader(request)):
                detail = "Send the server's token in the header 'Authorization: Bearer TOKEN'."
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
            return await handle(request)

        return guarded


def _is_reader(request: Request) -> bool:
    session = _sessions(request).find(request.path_params["session_id"])
    return session is not None and is_same(request.query_params.get("read_token", ""), session.read_token)


def _sessions(request: Request) -> Sessions:
    sessions: Sessions = request.app.state.sessions
    return sessions


async def _session(request: Request, session_id: str) -> ServedSession:
    session = _sessions(request).find(session_id)
    if session is None:
        raise HTTPException(404, "There is no such session. It may have been closed for being idle.")
    session.last_used = time.monotonic()
    return session


Session = Annotated[ServedSession, Depends(_session)]
LastEventId = Annotated[int | None, Header(ge=0, description="Go on after the event that had this id.")]


class _Events(EventSourceResponse):
    def __init__(self, session: ServedSession, after: int, work: int | None = None) -> None:
        if after > session.log.last_id:
            raise UsageError(f"Last-Event-ID is {after}, but this session's last is {session.log.last_id}.")
        super().__init__(
            session.log.read(after, work), sep="\n", send_timeout=to_seconds(session.limits.stall)
        )
        self._session = session

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._session.streams += 1
        try:
            with contextlib.suppress(SendTimeoutError):
                await super().__call__(scope, receive, send)
        finally:
            self._session.streams -= 1


async def _streamable(session: Session) -> ServedSession:
    if session.streams >= session.limits.streams:
        raise HTTPException(429, f"A session may have {session.limits.streams} streams open. Close one.")
    return session


Streamable = Annotated[ServedSession, Depends(_streamable)]


def _begin_or_resume(session: ServedSession, last_event_id: int | None, begin: Callable[[], int]) -> _Events:
    """SSE clients reconnect by sending the same request again, which must not run its code twice."""
    if last_event_id is not None:
        if last_event_id == 0:
            raise UsageError("Last-Event-ID must be the id of an event that was received. Or leave it out.")
        return _Events(session, last_event_id, last_event_id)
    first = begin()
    return _Events(session, first - 1, first)


def _state(session: ServedSession) -> SessionState:
    return SessionState(
        id=session.id,
        busy=session.is_busy,
        checkpoints=list(session.checkpoints),
        last_event_id=session.log.last_id,
        read_token=session.read_token,
    )


_STREAM: dict[str, Any] = {
    "response_class": Response,
    "responses": {
        200: {
            "description": "Server-Sent Events. Each has an id, and as its data one Event in JSON.",
            "content": {"text/event-stream": {"schema": {"$ref": "#/components/schemas/Event"}}},
        }
    },
}

router = APIRouter(
    prefix="/sessions",
    route_class=_GuardedRoute,
    dependencies=[Depends(HTTPBearer(auto_error=False))],  # For OpenAPI to tell of.
    responses={"4XX": {"model": Problem}, 503: {"model": Problem}},
    generate_unique_id_function=lambda route: route.name,
)


@router.post("", status_code=201)
async def create_session(request: Request) -> SessionState:
    """Start a kernel."""
    return _state(await _sessions(request).open())


@router.get("/{session_id}")
async def read_session(session: Session) -> SessionState:
    """Like any request, this keeps the session from being closed as idle."""
    return _state(session)


@router.delete("/{session_id}", status_code=204)
async def close_session(request: Request, session: Session) -> None:
    """End the kernel, its work and its checkpoints."""
    await _sessions(request).close(session, "requested")


@router.post("/{session_id}/cells", **_STREAM)
async def run_cell(
    request: Request, session: Streamable, cell: Cell, last_event_id: LastEventId = None
) -> Response:
    """Run code, which goes on if the connection drops. With Last-Event-ID, resume and run nothing."""
    seconds = min(request.app.state.cell_seconds, (cell.timeout or math.inf) / 1000)
    timeout = from_seconds(seconds)
    return _begin_or_resume(session, last_event_id, lambda: session.run_cell(cell.code, timeout, cell.stdin))


@router.post("/{session_id}/questions", **_STREAM)
async def ask_agent(session: Streamable, asked: Question, last_event_id: LastEventId = None) -> Response:
    """Put a question to the session's agent. With Last-Event-ID, resume and ask nothing."""
    if asked.tests is not None and asked.mode == "chat":
        raise UsageError("tests are for the mode 'run'. A chat has no solution to test.")
    return _begin_or_resume(
        session, last_event_id, lambda: session.ask(asked.question, asked.mode, asked.tests)
    )


@router.get("/{session_id}/events", **_STREAM)
async def follow_events(
    session: Streamable,
    last_event_id: LastEventId = None,
    after: Annotated[int, Query(ge=0, description="Where to begin if there is no Last-Event-ID.")] = 0,
    read_token: Annotated[str | None, Query(description="For EventSource, which takes no headers.")] = None,
) -> Response:
    """Every event from the session's first, or from Last-Event-ID, until the session closes."""
    return _Events(session, after if last_event_id is None else last_event_id)


@router.post("/{session_id}/stop", status_code=204)
async def stop(session: Session) -> None:
    """Stop the running cell or question, if there is one."""
    session.stop()


@router.post("/{session_id}/restart", status_code=204)
async def restart(session: Session) -> None:
    """Stop, and begin again with a fresh kernel and conversation. Checkpoints stay valid."""
    await session.restart()


@router.post("/{session_id}/checkpoints", status_code=201)
async def save_checkpoint(session: Session) -> SavedCheckpoint:
    """Save the live interpreter, and the agent's conversation."""
    return SavedCheckpoint(checkpoint=await session.checkpoint())


@router.post("/{session_id}/checkpoints/{checkpoint}/restore", status_code=204)
async def restore_checkpoint(session: Session, checkpoint: int) -> None:
    """Go back to a checkpoint, which can be used again. Files are not rolled back."""
    await session.restore(checkpoint)


@router.delete("/{session_id}/checkpoints/{checkpoint}", status_code=204)
async def delete_checkpoint(session: Session, checkpoint: int) -> None:
    """Free a checkpoint's memory."""
    session.release(checkpoint)
