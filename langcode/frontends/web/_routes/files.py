"""The routes that move files into and out of a session's working folder, and give its notebook."""

import asyncio
import tempfile
from datetime import datetime
from pathlib import Path, PurePosixPath

import anyio
from fastapi import HTTPException, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel
from starlette.background import BackgroundTask

from langcode.errors import WorkspaceError
from langcode.frontends.web._routes.access import Session, SessionForWork, guarded_router
from langcode.frontends.web._sessions.notebook import to_notebook

router = guarded_router("/sessions/{session_id}")
upload_router = guarded_router("/sessions/{session_id}")
"""Apart from the rest, since it has a larger limit on the size of a request."""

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


@router.get("/files")
async def list_files(session: Session) -> list[ListedFile]:
    """The files in the working folder and below it, without hidden ones. This waits for a running cell."""
    with session.in_use():
        files = await session.jupyter.files.list()
    return [
        ListedFile(path=file.path.encode(errors="replace").decode(), size=file.size, modified=file.modified)
        for file in files
    ]


@upload_router.put("/files/{path:path}", status_code=204, openapi_extra={"requestBody": {"content": _BYTES}})
async def upload_file(request: Request, session: SessionForWork, path: str) -> None:
    """Write the request's body to a file, whole or not at all. This waits for a running cell."""
    with session.in_use(), tempfile.TemporaryFile() as content:
        async for chunk in request.stream():
            await anyio.wrap_file(content).write(chunk)
        size = content.tell()
        content.seek(0)
        await session.upload(path, content, size)


@router.get("/files/{path:path}", response_class=Response, responses={200: {"content": _BYTES}})
async def download_file(session: Session, path: str) -> Response:
    """A file's content. This waits for a running cell."""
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
    "/notebook", response_class=Response, responses={200: {"content": {"application/x-ipynb+json": {}}}}
)
async def export_notebook(session: Session) -> Response:
    """The session's cells, questions and answers as a Jupyter notebook, without what was undone."""
    kernel_name = session.settings.kernel_options.get("kernel_name")
    notebook = await asyncio.to_thread(to_notebook, session.log.history(), kernel_name)
    headers = _DOWNLOAD | {"Content-Disposition": 'attachment; filename="session.ipynb"'}
    return Response(notebook, headers=headers, media_type="application/x-ipynb+json")
