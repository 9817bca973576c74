"""The routes that create, list, rename, park and delete sessions."""

import json
from datetime import datetime
from typing import Annotated, Any

from fastapi import HTTPException, Query, Request
from pydantic import AfterValidator, BaseModel, Field

from langcode.frontends.web._access import caller, guarded_router, registry
from langcode.frontends.web._api.arguments import Body, Session, SessionForWork
from langcode.frontends.web._served_session import ServedSession
from langcode.frontends.web._session_folder import SessionManifest
from langcode.frontends.web._settings import SessionOptions

_METADATA_BYTES = 1 << 14

router = guarded_router()


def _check_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Refuse what a response could not hold, since one such session would break its user's whole list."""
    if len(json.dumps(metadata, ensure_ascii=False, allow_nan=False).encode()) > _METADATA_BYTES:
        raise ValueError(f"metadata may take up to {_METADATA_BYTES} bytes as JSON")
    SessionLabels.model_construct(metadata=metadata).model_dump_json()  # This refuses very deep nesting.
    return metadata


class SessionLabels(Body):
    title: str | None = Field(
        default=None,
        min_length=1,
        max_length=200,
        description="Default: the start of the first question or cell.",
    )
    metadata: Annotated[dict[str, Any], AfterValidator(_check_metadata)] | None = Field(
        default=None, description="Any JSON object of up to 16 KiB. The server only keeps it."
    )


class NewSession(SessionLabels, SessionOptions):
    """A session's title, metadata and options. A limit can only be made stricter than the server's."""


class ListedSession(BaseModel):
    id: str
    name: str | None = Field(description="The chat's `id` or `threadId`, if a chat created the session.")
    title: str | None = Field(description="Null until it is given, or the first question or cell sets it.")
    metadata: dict[str, Any]
    created: datetime
    updated: datetime = Field(description="When the session last ran something or got a file.")
    parked: bool = Field(description="Whether the session has no kernel, and waits on disk to be resumed.")


class SessionState(ListedSession):
    busy: bool = Field(description="Whether the session is running something, and so refuses other work.")
    checkpoints: list[int] = Field(description="The numbers of the checkpoints that can be restored.")
    last_event_id: int = Field(description="The id of the session's latest event, or 0.")
    read_token: str = Field(
        description="A token that allows reading this session's events, and nothing else."
    )
    options: SessionOptions = Field(description="The options that apply to this session.")


def _listed(session_id: str, manifest: SessionManifest, is_running: bool) -> ListedSession:
    return ListedSession(
        id=session_id,
        name=manifest.name,
        title=manifest.title,
        metadata=manifest.metadata,
        created=manifest.created,
        updated=manifest.updated,
        parked=not is_running,
    )


def _state(session: ServedSession) -> SessionState:
    model = session.manifest.options.get("model")
    return SessionState(
        **vars(_listed(session.id, session.manifest, is_running=True)),
        busy=session.is_busy,
        checkpoints=list(session.checkpoints),
        last_event_id=session.log.last_id,
        read_token=session.manifest.read_token,
        options=session.settings.as_options().model_copy(
            update={"model": model if model in session.settings.allowed_models else None}
        ),
    )


@router.post("/sessions", status_code=201)
async def create_session(request: Request, asked: NewSession | None = None) -> SessionState:
    """Create a session, and start its kernel."""
    asked = asked or NewSession()
    options = asked.model_dump(exclude_none=True, exclude={"title", "metadata"})
    manifest = SessionManifest(options, caller(request), title=asked.title, metadata=asked.metadata or {})
    return _state(await registry(request).create(manifest))


@router.get("/sessions")
async def list_sessions(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=1000, description="The most sessions to answer with.")] = 100,
    offset: Annotated[int, Query(ge=0, description="How many sessions to skip.")] = 0,
    user: Annotated[
        str | None, Query(description="List this user's sessions. Only the server's token may do that.")
    ] = None,
) -> list[ListedSession]:
    """List the caller's sessions, running or parked, with the latest `updated` first. This resumes none of them."""
    if user is not None and caller(request) not in (None, user):
        raise HTTPException(403, "Only the server's token may list another user's sessions.")
    found = await registry(request).sessions_of(caller(request) if user is None else user)
    listed = [_listed(session_id, *each) for session_id, each in found.items()]
    listed.sort(key=lambda each: (each.updated, each.id), reverse=True)
    return listed[offset : offset + limit]


@router.get("/sessions/{session_id}")
async def read_session(session: Session) -> SessionState:
    """Get a session's state. This resumes a parked session and resets its idle timer."""
    return _state(session)


@router.patch("/sessions/{session_id}")
async def update_session(request: Request, session_id: str, labels: SessionLabels) -> ListedSession:
    """Replace the title, the metadata or both. This does not resume a parked session."""
    return _listed(session_id, *await registry(request).relabel(session_id, labels.title, labels.metadata))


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
