"""Turns a cell's result or a file's content into a tool's answer, of a size that clients accept."""

from __future__ import annotations

import base64
import contextlib
import json
import mimetypes
from pathlib import PurePosixPath
from urllib.parse import quote

from mcp.types import BlobResourceContents, CallToolResult, EmbeddedResource, ImageContent, TextContent

from langcode._support.loops import call_user
from langcode._support.text import clip
from langcode.errors import WorkspaceError
from langcode.frontends._code_tool import afor_model, fitted
from langcode.jupyter import ExecutionResult, ImageString, Limits

TEXT_CHARS = Limits().text_chars
MAX_FILE_BYTES = 50_000_000
"""The largest file that is read. Text is then cut, and an image is scaled down."""
MAX_RESOURCE_BYTES = 700_000
"""The largest file that is given as it is. Base64 makes it a third larger."""
_ANSWER_BYTES = 990_000
"""Claude's clients refuse a message of over 1 MB. The rest is left for our notes and the protocol's fields."""
_TYPES = {
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    ".pptx": "application/vnd.openxmlformats-officedocument.presentationml.presentation",
    ".parquet": "application/vnd.apache.parquet",
}
"""`mimetypes` knows these only on some systems."""


async def cell_answer(result: ExecutionResult, remark: str = "") -> CallToolResult:
    """Return a cell's text, followed by `remark`, and its images."""
    text, images = await afor_model(result, _ANSWER_BYTES - len(json.dumps(result.text + remark)))
    return CallToolResult(
        content=[TextContent(text=text + remark), *map(_picture, images)], is_error=result.error
    )


async def file_answer(path: str, data: bytes) -> CallToolResult:
    """Return a PNG or a JPEG as an image, UTF-8 as text, and any other file as a resource."""
    if data.startswith((b"\x89PNG\r\n", b"\xff\xd8\xff")):
        content = base64.b64encode(data).decode()
        image = ImageString("base64.png" if data.startswith(b"\x89") else "base64.jpeg", content)
        images, note = await call_user(fitted, [image], _ANSWER_BYTES)
        notes = [TextContent(text=note)] if note else []
        return CallToolResult(content=[*map(_picture, images), *notes], is_error=not images)
    if b"\0" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            text = clip(data.decode("utf-8-sig"), TEXT_CHARS) or "[The file is empty.]"
            return CallToolResult(content=[TextContent(text=text)])
    return _resource_answer(path, data)


def _resource_answer(path: str, data: bytes) -> CallToolResult:
    if len(data) > MAX_RESOURCE_BYTES:
        raise WorkspaceError(
            f"{path} has {len(data):,} bytes, and the limit is {MAX_RESOURCE_BYTES:,} for a file that is not "
            "UTF-8 text, a PNG or a JPEG. Open it with run_code."
        )
    suffix = PurePosixPath(path).suffix.lower()
    resource = BlobResourceContents(
        uri=f"langcode:///{quote(path.lstrip('/'), errors='backslashreplace')}",
        mime_type=_TYPES.get(suffix)
        or mimetypes.guess_type(f"file{suffix}")[0]
        or "application/octet-stream",
        blob=base64.b64encode(data).decode(),
    )
    note = f"[{path} ({len(data):,} bytes) is attached as a resource. To see what it holds, open it with run_code.]"
    return CallToolResult(content=[TextContent(text=note), EmbeddedResource(resource=resource)])


def _picture(image: ImageString) -> ImageContent:
    return ImageContent(data=image.content, mime_type=image.mime_type)
