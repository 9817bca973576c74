"""The routes of the HTTP API, with their requests and responses.

The docstrings of routes and models, and the fields' descriptions, are published in /openapi.json. A route's name is
its operation id there.
"""

import asyncio
import contextlib
import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

import anyio
from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field
from sse_starlette.sse import EventSourceResponse, SendTimeoutError
from starlette.background import BackgroundTask
from starlette.types import Receive, Scope, Send

from langcode._support.arguments import Duration, from_seconds, to_seconds
from langcode.errors import UsageError, WorkspaceError
from langcode.frontends.web._access import Problem, guarded_router, registry
from langcode.frontends.web._events import Report
from langcode.frontends.web._export import to_notebook
from langcode.frontends.web._served_session import ServedSession
from langcode.frontends.web._settings import SessionOptions
from langcode.jupyter import RestoreReport
from langcode.jupyter.display import markdown_html

router = guarded_router()
upload_router = guarded_router()
"""Uploads have a router of their own, because their limit on the size of a request is larger."""
probe_router = APIRouter(generate_unique_id_function=lambda route: route.name)
"""The routes for load balancers, which need no token."""


class Body(BaseModel):
    """The JSON of a request. An unknown field is refused, since it is probably misspelt."""

    model_config = ConfigDict(extra="forbid")


async def _find_session(request: Request, session_id: str) -> ServedSession:
    session = await registry(request).get(session_id)
    session.last_used = time.monotonic()
    return session


async def _session_for_work(request: Request, session_id: str) -> ServedSession:
    session = await _find_session(request, session_id)
    registry(request).refuse_draining()
    return session


Session = Annotated[ServedSession, Depends(_find_session)]
"""The session that the request's path names. A parked session is resumed."""
SessionForWork = Annotated[ServedSession, Depends(_session_for_work)]
"""Like `Session`, but the request is refused if the server is shutting down."""

_REPORTING: dict[str, Any] = {
    "status_code": 204,
    "responses": {
        200: {
            "model": Report,
            "description": "Something was not undone or applied, or another version of a file was kept.",
        }
    },
}


def _report_response(report: RestoreReport) -> Response:
    """Answer 204 if the report has nothing to say, and otherwise 200 with the report."""
    if report.complete and not report.kept:
        return Response(status_code=204)
    # `json` escapes the lone surrogates in the name of a file that is not UTF-8.
    return Response(json.dumps(Report(**vars(report)).model_dump()), media_type="application/json")


# Sessions and checkpoints


class SessionState(BaseModel):
    id: str
    busy: bool = Field(description="Whether the session is running something, and so refuses other work.")
    checkpoints: list[int] = Field(description="The numbers of the checkpoints that can be restored.")
    last_event_id: int = Field(description="The id of the session's latest event, or 0.")
    read_token: str = Field(
        description="A token that allows reading this session's events, and nothing else."
    )
    options: SessionOptions = Field(description="The options that apply to this session.")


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


def _state(session: ServedSession) -> SessionState:
    model = session.manifest.options.get("model")
    return SessionState(
        id=session.id,
        busy=session.is_busy,
        checkpoints=list(session.checkpoints),
        last_event_id=session.log.last_id,
        read_token=session.manifest.read_token,
        options=session.settings.as_options().model_copy(
            update={"model": model if model in session.settings.allowed_models else None}
        ),
    )


@router.post("/sessions", status_code=201)
async def create_session(request: Request, options: SessionOptions | None = None) -> SessionState:
    """Create a session, and start its kernel."""
    return _state(await registry(request).create(options or SessionOptions()))


@router.get("/sessions/{session_id}")
async def read_session(session: Session) -> SessionState:
    """Get a session's state. Like any request, this resumes a parked session and resets its idle timer."""
    return _state(session)


@router.delete("/sessions/{session_id}", status_code=204)
async def close_session(request: Request, session_id: str) -> None:
    """End the session's kernel, and delete its checkpoints and its files. A shared working folder is kept."""
    await registry(request).delete(session_id)


@router.post("/sessions/{session_id}/park", status_code=204)
async def park_session(request: Request, session_id: str) -> None:
    """Save the session to the state folder and end its kernel, so that any worker can resume it later."""
    await registry(request).park(session_id)


@router.post("/sessions/{session_id}/restart", status_code=204)
async def restart(session: SessionForWork) -> None:
    """Stop any running work, and start a fresh kernel and conversation. Files and checkpoints are kept."""
    await session.restart()


@router.post("/sessions/{session_id}/checkpoints", status_code=201)
async def save_checkpoint(session: SessionForWork, asked: CheckpointRequest | None = None) -> SavedCheckpoint:
    """Take a checkpoint of the variables, the agent's conversation and the files."""
    asked = asked or CheckpointRequest()
    number = await session.checkpoint(exact=asked.exact, files=asked.files)
    point, _ = session.checkpoints[number]
    return SavedCheckpoint(
        checkpoint=number, exact=point.exact, uncopied=dict(point.uncopied), covers_files=point.covers_files
    )


@router.post("/sessions/{session_id}/checkpoints/{checkpoint}/restore", **_REPORTING)
async def restore_checkpoint(session: SessionForWork, checkpoint: int) -> Response:
    """Go back to a checkpoint. It can be restored again later."""
    return _report_response(await session.restore(checkpoint))


@router.delete("/sessions/{session_id}/checkpoints/{checkpoint}", status_code=204)
async def delete_checkpoint(session: Session, checkpoint: int) -> None:
    """Delete a checkpoint, and free its memory."""
    session.delete_checkpoint(checkpoint)


# Cells, previews, questions and their events

LastEventId = Annotated[
    int | None,
    Header(
        ge=0, description="To reconnect: the id of the last event received. The stream continues after it."
    ),
]

_STREAM: dict[str, Any] = {
    "response_class": Response,
    "responses": {
        200: {
            "description": "A stream of Server-Sent Events. Each has an id, and its data is an Event in JSON.",
            "content": {"text/event-stream": {"schema": {"$ref": "#/components/schemas/Event"}}},
        }
    },
}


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


class QuestionRequest(Body):
    question: str
    mode: Literal["run", "chat"] = Field(
        default="run",
        description="With run, the answer is code that has been run and checked. With chat, it is text.",
    )
    tests: str | None = Field(
        default=None, description="The source of Python tests that the code must pass. Only for the mode run."
    )


class _EventStream(EventSourceResponse):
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


def _refuse_more_streams(session: ServedSession) -> None:
    if session.streams >= session.limits.streams:
        raise HTTPException(
            429, f"This session has its limit of {session.limits.streams} open streams. Close one first."
        )


def _begin_or_resume(
    request: Request, session: ServedSession, last_event_id: int | None, begin: Callable[[], int]
) -> Response:
    """Call `begin` to start the work, and stream its events. With Last-Event-ID, only stream them.

    An SSE client reconnects by sending the same request again with that header, and the code must not run twice.
    """
    _refuse_more_streams(session)
    if last_event_id is not None:
        if last_event_id == 0:
            raise UsageError(
                "Last-Event-ID cannot be 0. Give the id of an event that you received, or leave it out."
            )
        return _EventStream(session, last_event_id, last_event_id)
    registry(request).refuse_draining()
    first = begin()
    return _EventStream(session, first - 1, first)


@router.post("/sessions/{session_id}/cells", **_STREAM)
async def run_cell(
    request: Request, session: Session, cell: CellRequest, last_event_id: LastEventId = None
) -> Response:
    """Run code, and stream its events.

    The code keeps running if the connection drops. To reconnect, send the same request with Last-Event-ID. The
    code is not run again.
    """
    return _begin_or_resume(
        request,
        session,
        last_event_id,
        lambda: session.run_cell(cell.code, cell.timeout_in(session), cell.stdin, with_changes=cell.changes),
    )


@router.post("/sessions/{session_id}/preview", **_STREAM)
async def preview_cell(
    request: Request, session: Session, cell: PreviewRequest, last_event_id: LastEventId = None
) -> Response:
    """Run code, list what it changed, and undo those changes.

    The preview can then be committed or discarded. Any later cell or question discards it.
    """
    return _begin_or_resume(
        request,
        session,
        last_event_id,
        lambda: session.preview_cell(cell.code, cell.timeout_in(session), force=cell.force),
    )


@router.post("/sessions/{session_id}/preview/commit", **_REPORTING)
async def commit_preview(session: SessionForWork) -> Response:
    """Apply the changes of the open preview, without running its code again."""
    return _report_response(await session.close_preview(commit=True))


@router.delete("/sessions/{session_id}/preview", **_REPORTING)
async def discard_preview(session: Session) -> Response:
    """Discard the open preview, so that it can no longer be committed."""
    return _report_response(await session.close_preview(commit=False))


@router.post("/sessions/{session_id}/questions", **_STREAM)
async def ask_agent(
    request: Request, session: Session, asked: QuestionRequest, last_event_id: LastEventId = None
) -> Response:
    """Ask the session's agent a question, and stream its events.

    To reconnect, send the same request with Last-Event-ID. The question is not asked again.
    """
    if asked.tests is not None and asked.mode == "chat":
        raise UsageError(
            "tests can be given only with the mode 'run'. A chat answers in words, with no code to test."
        )
    return _begin_or_resume(
        request, session, last_event_id, lambda: session.ask(asked.question, asked.mode, asked.tests)
    )


@router.post("/sessions/{session_id}/stop", status_code=204)
async def stop(session: Session) -> None:
    """Stop the running cell or question, if there is one."""
    session.stop()


@router.get("/sessions/{session_id}/events", **_STREAM)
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
    session = await _find_session(request, session_id)
    _refuse_more_streams(session)
    return _EventStream(session, after if last_event_id is None else last_event_id, full=full)


# Files

_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
# A cell wrote the content, so a browser must never show it as a page of this site.
_DOWNLOAD = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox",
    "Cache-Control": "no-store",
}


class ListedFile(BaseModel):
    path: str
    size: int
    modified: datetime


@router.get("/sessions/{session_id}/files")
async def list_files(session: Session) -> list[ListedFile]:
    """List the files in the working folder and its subfolders, except hidden ones. This waits for a running cell."""
    with session.in_use():
        files = await session.jupyter.files.list()
    return [
        ListedFile(path=file.path.encode(errors="replace").decode(), size=file.size, modified=file.modified)
        for file in files
    ]


@upload_router.put(
    "/sessions/{session_id}/files/{path:path}",
    status_code=204,
    openapi_extra={"requestBody": {"content": _BYTES}},
)
async def upload_file(request: Request, session: SessionForWork, path: str) -> None:
    """Write the request's body to a file. A failed upload changes nothing. This waits for a running cell."""
    with session.in_use(), tempfile.TemporaryFile() as content:
        async for chunk in request.stream():
            await anyio.wrap_file(content).write(chunk)
        size = content.tell()
        content.seek(0)
        await session.upload(path, content, size)


@router.get(
    "/sessions/{session_id}/files/{path:path}", response_class=Response, responses={200: {"content": _BYTES}}
)
async def download_file(session: Session, path: str) -> Response:
    """Download a file. This waits for a running cell."""
    scratch = tempfile.TemporaryDirectory()
    copy, files = Path(scratch.name, "content"), session.jupyter.files
    try:
        with session.in_use():
            try:
                await files.download(path, copy, max_bytes=session.limits.file_bytes)
            except WorkspaceError as error:
                if all(file.path != path for file in await files.list(hidden=True)):
                    raise HTTPException(404, str(error)) from None
                raise
    except BaseException:
        scratch.cleanup()
        raise
    return FileResponse(
        copy,
        headers=_DOWNLOAD,
        media_type="application/octet-stream",
        filename=PurePosixPath(path).name,
        background=BackgroundTask(scratch.cleanup),
    )


@router.get(
    "/sessions/{session_id}/notebook",
    response_class=Response,
    responses={200: {"content": {"application/x-ipynb+json": {}}}},
)
async def export_notebook(session: Session) -> Response:
    """Download the session's cells, questions and answers as a Jupyter notebook. Undone steps are left out."""
    kernel_name = session.settings.kernel_options.get("kernel_name")
    notebook = await asyncio.to_thread(to_notebook, session.log.history(), kernel_name)
    headers = _DOWNLOAD | {"Content-Disposition": 'attachment; filename="session.ipynb"'}
    return Response(notebook, headers=headers, media_type="application/x-ipynb+json")


# The server itself


class ServerOptions(BaseModel):
    session: SessionOptions = Field(
        description="The default options of a session. They are also the most that it can ask for."
    )
    models: list[str] = Field(description="The names that a session may choose its model from.")
    keeps_sessions: bool = Field(
        description="Whether an idle session is parked on disk, instead of being closed."
    )
    shares_folder: bool = Field(
        description="Whether all sessions work in one folder, which the server never deletes."
    )
    idle: float | None = Field(description="Milliseconds until an unused session is parked or closed.")
    file_bytes: int = Field(description="The largest file that can be uploaded or downloaded.")


class Markdown(Body):
    text: str
    allow_html: bool = Field(
        default=False, description="Keep harmless HTML tags. Otherwise all tags are shown as text."
    )


@probe_router.get("/health")
async def health() -> dict[str, str]:
    """Check that the server is alive."""
    return {"status": "ok"}


@probe_router.get("/ready", responses={503: {"model": Problem}})
def ready(request: Request) -> dict[str, str]:
    """Check that the server can take work. Answers 503 if it is shutting down or cannot write to its state folder."""
    sessions = registry(request)
    sessions.refuse_draining()
    if sessions.state_dir is not None:
        try:
            with tempfile.TemporaryFile(dir=sessions.state_dir) as file:
                os.write(file.fileno(), b"ready")
        except OSError as error:
            raise HTTPException(503, f"The state folder cannot be written: {error.strerror}.") from None
    return {"status": "ok"}


@router.get("/options")
async def read_options(request: Request) -> ServerOptions:
    """Get the options that a session may have, and find out what happens to an idle session."""
    sessions = registry(request)
    idle = to_seconds(sessions.limits.idle) or math.inf
    return ServerOptions(
        session=sessions.settings.as_options(),
        models=list(sessions.settings.allowed_models),
        keeps_sessions=sessions.state_dir is not None,
        shares_folder=sessions.settings.kernel_options.get("cwd") is not None,
        idle=None if math.isinf(idle) else idle * 1000,
        file_bytes=sessions.limits.file_bytes,
    )


@router.post("/markdown")
def render_markdown(markdown: Markdown) -> dict[str, str]:
    """Render Markdown and LaTeX. The `html` in the answer runs no scripts and loads nothing."""
    text = markdown.text.encode(errors="replace").decode()
    return {"html": markdown_html(text, allow_html=markdown.allow_html)}
