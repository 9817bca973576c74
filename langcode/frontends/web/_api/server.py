"""The routes that belong to no session: the probes, the server's options and Markdown."""

import math
import os
import tempfile

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, Field

from langcode._support.arguments import Duration, to_seconds
from langcode.frontends.web._access import Problem, guarded_router, registry
from langcode.frontends.web._api.arguments import Body
from langcode.frontends.web._settings import SessionOptions
from langcode.jupyter.display import markdown_html

router = guarded_router()
probe_router = APIRouter(generate_unique_id_function=lambda route: route.name)
"""The routes for load balancers, which need no token."""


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
    retention: float | None = Field(
        description="Milliseconds until an unused parked session is deleted, or null if it never is."
    )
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


def _milliseconds(duration: Duration | None) -> float | None:
    seconds = to_seconds(duration) or math.inf
    return None if math.isinf(seconds) else seconds * 1000


@router.get("/options")
async def read_options(request: Request) -> ServerOptions:
    """Get the options that a session may have, and find out what happens to an idle session."""
    sessions = registry(request)
    return ServerOptions(
        session=sessions.settings.as_options(),
        models=list(sessions.settings.allowed_models),
        keeps_sessions=sessions.state_dir is not None,
        shares_folder=sessions.settings.kernel_options.get("cwd") is not None,
        idle=_milliseconds(sessions.limits.idle),
        retention=_milliseconds(sessions.limits.retention),
        file_bytes=sessions.limits.file_bytes,
    )


@router.post("/markdown")
def render_markdown(markdown: Markdown) -> dict[str, str]:
    """Render Markdown and LaTeX. The `html` in the answer runs no scripts and loads nothing."""
    text = markdown.text.encode(errors="replace").decode()
    return {"html": markdown_html(text, allow_html=markdown.allow_html)}
