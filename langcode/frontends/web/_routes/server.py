"""The routes that concern the server, and no one session."""

import math
import os
import tempfile

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, Field

from langcode._support.arguments import to_seconds
from langcode.frontends.web._options import SessionOptions
from langcode.frontends.web._routes.access import Body, Problem, guarded_router, registry
from langcode.jupyter.display import markdown_html

router = guarded_router()
probe_router = APIRouter(generate_unique_id_function=lambda route: route.name)
"""For load balancers, which have no token."""


class ServerOptions(BaseModel):
    session: SessionOptions = Field(description="A session's defaults, which are also its limits.")
    models: list[str] = Field(description="The names that a session may choose its model from.")
    keeps_sessions: bool = Field(description="Whether sessions are parked, instead of being closed.")
    shares_folder: bool = Field(
        description="Whether sessions work in the operator's folder, which is never deleted."
    )
    idle: float | None = Field(description="Milliseconds until an unused session is parked or closed.")
    file_bytes: int


class Markdown(Body):
    text: str
    allow_html: bool = Field(default=False, description="Keep harmless tags. Otherwise they are text.")


@probe_router.get("/health")
async def health() -> dict[str, str]:
    """Answers as long as the server's event loop does."""
    return {"status": "ok"}


@probe_router.get("/ready", responses={503: {"model": Problem}})
def ready(request: Request) -> dict[str, str]:
    """Answers 503 while the server shuts down, or cannot write to its state folder."""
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
    """What the operator allows, and what becomes of a session that is left."""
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
    """Markdown and its LaTeX as `html` that runs no script and fetches nothing."""
    text = markdown.text.encode(errors="replace").decode()
    return {"html": markdown_html(text, allow_html=markdown.allow_html)}
