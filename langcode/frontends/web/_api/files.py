"""The routes for a session's files, and for its notebook."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

import anyio
from fastapi import HTTPException, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from langcode.errors import WorkspaceError
from langcode.frontends.web._access import guarded_router
from langcode.frontends.web._api.arguments import Session, SessionForWork
from langcode.frontends.web._export import to_notebook
from langcode.frontends.web._served_session import ServedSession

router = guarded_router()
upload_router = guarded_router()
"""Uploads have a router of their own, because their limit on the size of a request is larger."""


_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
# A cell wrote the content, so a browser must never show it as a page of this site.
_DOWNLOAD = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox",
    "Cache-Control": "no-store",
}


class _CopyResponse(FileResponse):
    """Sends a copy of a file. It then closes `scratch`, even if a bad range keeps a background task from running."""

    def __init__(self, scratch: contextlib.ExitStack, path: Path, **options: Any) -> None:
        super().__init__(path, **options)
        self._scratch = scratch

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await asyncio.to_thread(self._scratch.close)


class ListedFile(BaseModel):
    path: str
    size: int
    modified: datetime


@contextlib.asynccontextmanager
async def _not_found_if_missing(session: ServedSession, path: str) -> AsyncIterator[None]:
    try:
        yield
    except WorkspaceError as error:
        if all(file.path != path for file in await session.jupyter.files.list(hidden=True)):
            raise HTTPException(404, str(error)) from None
        raise


@router.get("/sessions/{session_id}/files")
async def list_files(session: Session) -> list[ListedFile]:
    """List the files in the working folder and its subfolders, except hidden ones. This waits for a running cell."""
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
    receiving = session.quota.receiving() if session.quota else contextlib.nullcontext(lambda _: None)
    with receiving as count, tempfile.TemporaryFile() as content:
        async for chunk in request.stream():
            count(len(chunk))
            await anyio.wrap_file(content).write(chunk)
        size = content.tell()
        content.seek(0)
        await session.upload(path, content, size)


@router.get(
    "/sessions/{session_id}/files/{path:path}", response_class=Response, responses={200: {"content": _BYTES}}
)
async def download_file(session: Session, path: str) -> Response:
    """Download a file. This waits for a running cell."""
    with contextlib.ExitStack() as stack:
        if session.quota is not None:
            stack.enter_context(session.quota.sending())
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "content")
        async with _not_found_if_missing(session, path):
            await session.jupyter.files.download(path, copy, max_bytes=session.limits.file_bytes)
        scratch = stack.pop_all()
    return _CopyResponse(
        scratch,
        copy,
        headers=_DOWNLOAD,
        media_type="application/octet-stream",
        filename=PurePosixPath(path).name,
    )


@router.delete("/sessions/{session_id}/files/{path:path}", status_code=204)
async def delete_file(session: SessionForWork, path: str) -> None:
    """Delete a file. Restoring a checkpoint does not bring it back. This waits for a running cell."""
    async with _not_found_if_missing(session, path):
        await session.delete_file(path)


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
