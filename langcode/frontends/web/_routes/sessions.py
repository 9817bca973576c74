"""The routes that begin, end and rewind sessions."""

from fastapi import Request, Response
from pydantic import BaseModel, Field

from langcode.frontends.web._options import SessionOptions
from langcode.frontends.web._routes.access import Body, Session, SessionForWork, guarded_router, registry
from langcode.frontends.web._routes.reports import REPORTING, answer_with
from langcode.frontends.web._sessions.session import ServedSession

router = guarded_router("/sessions")


class SessionState(BaseModel):
    id: str
    busy: bool
    checkpoints: list[int]
    last_event_id: int
    read_token: str = Field(description="Opens this session's events, and nothing else.")
    options: SessionOptions = Field(description="Those in force.")


class CheckpointRequest(Body):
    exact: bool = Field(
        default=False, description="Refuse if the kernel cannot be forked, instead of copying variables."
    )
    files: bool | None = Field(
        default=None, description="Cover files. Default: yes, unless track_files is false."
    )


class SavedCheckpoint(BaseModel):
    checkpoint: int
    exact: bool = Field(description="True for a fork of the kernel, and false for a copy of its variables.")
    uncopied: dict[str, str] = Field(description="Variables that could not be copied, with the reasons.")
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


@router.post("", status_code=201)
async def create_session(request: Request, options: SessionOptions | None = None) -> SessionState:
    """Start a kernel."""
    return _state(await registry(request).create(options or SessionOptions()))


@router.get("/{session_id}")
async def read_session(session: Session) -> SessionState:
    """Like any request, this resumes a parked session, and keeps a running one from being idle."""
    return _state(session)


@router.delete("/{session_id}", status_code=204)
async def close_session(request: Request, session_id: str) -> None:
    """End the kernel, its work and its checkpoints, and delete its own folder."""
    await registry(request).delete(session_id)


@router.post("/{session_id}/park", status_code=204)
async def park_session(request: Request, session_id: str) -> None:
    """Save the session to the state folder and end its kernel, so that any worker can resume it."""
    await registry(request).park(session_id)


@router.post("/{session_id}/restart", status_code=204)
async def restart(session: SessionForWork) -> None:
    """Stop, and begin again with a fresh kernel and conversation. Checkpoints stay valid."""
    await session.restart()


@router.post("/{session_id}/checkpoints", status_code=201)
async def save_checkpoint(session: SessionForWork, asked: CheckpointRequest | None = None) -> SavedCheckpoint:
    """Save the variables, the agent's conversation and the files."""
    asked = asked or CheckpointRequest()
    number = await session.checkpoint(exact=asked.exact, files=asked.files)
    point, _ = session.checkpoints[number]
    return SavedCheckpoint(
        checkpoint=number, exact=point.exact, uncopied=dict(point.uncopied), covers_files=point.covers_files
    )


@router.post("/{session_id}/checkpoints/{checkpoint}/restore", **REPORTING)
async def restore_checkpoint(session: SessionForWork, checkpoint: int) -> Response:
    """Go back to a checkpoint, which can be used again."""
    return answer_with(await session.restore(checkpoint))


@router.delete("/{session_id}/checkpoints/{checkpoint}", status_code=204)
async def delete_checkpoint(session: Session, checkpoint: int) -> None:
    """Free a checkpoint's memory."""
    session.release(checkpoint)
