"""One kernel session as a Model Context Protocol server."""

import base64
import contextlib
import functools
import inspect
import itertools
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from importlib.metadata import version
from typing import Annotated, Any

import anyio
from pydantic import Field

from langcode._durations import describe
from langcode._extras import needs_extra
from langcode.errors import CheckpointError, LangcodeError, WorkspaceError
from langcode.frontends._code_tool import CODE_DESCRIPTION, DESCRIPTION, MAX_IMAGE_CHARS, for_model
from langcode.jupyter import AsyncJupyter, Checkpoint, Limits
from langcode.jupyter.output.terminal import without_codes

with needs_extra("mcp", "langcode mcp"):
    from mcp.server.mcpserver import Context, MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import CallToolResult, ImageContent, TextContent, ToolAnnotations

MAX_CHECKPOINTS = 32
_FILE_BYTES = MAX_IMAGE_CHARS * 3 // 4
_TEXT_CHARS = Limits().text_chars
_IMAGE_TYPES = {b"\x89PNG\r\n": "image/png", b"\xff\xd8\xff": "image/jpeg"}
_PROGRESS_SECONDS = 0.25
_HEARTBEAT_SECONDS = 5
_TAIL_CHARS = 2000

FilePath = Annotated[str, Field(description="Relative to the kernel's working folder.")]


def build_server(jupyter: AsyncJupyter, timeout: timedelta) -> MCPServer[None]:
    server: MCPServer[None] = MCPServer(
        "langcode",
        version=version("langcode"),
        instructions=(
            f"A Python kernel that keeps its state. A cell may run for {describe(timeout.total_seconds())}. "
            "Before a risky step, call checkpoint; restore then brings every variable back."
        ),
        log_level="WARNING",
    )
    tools = _Tools(jupyter, timeout)
    reading = (tools.variables, tools.list_files, tools.read_file)
    for tool in (tools.run_code, tools.restart, tools.checkpoint, tools.restore, *reading, tools.write_file):
        server.add_tool(
            _explaining(tool),
            description=inspect.getdoc(tool) or DESCRIPTION,
            annotations=ToolAnnotations(read_only_hint=tool in reading),
            structured_output=False,
        )
    return server


def _explaining(tool: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """The SDK hides the text of any exception but its own."""

    @functools.wraps(tool)
    async def call(**arguments: Any) -> Any:
        try:
            return await tool(**arguments)
        except LangcodeError as error:
            # The Python API's way out is not one that these tools offer.
            raise ToolError(str(error).replace(", or pass force=True", "")) from error

    return call


class _Tools:
    """The docstrings of its methods are for the model."""

    def __init__(self, jupyter: AsyncJupyter, timeout: timedelta) -> None:
        self._jupyter, self._timeout = jupyter, timeout
        self._checkpoints: dict[int, Checkpoint] = {}
        self._numbers = itertools.count(1)

    async def run_code(
        self, code: Annotated[str, Field(description=CODE_DESCRIPTION)], context: Context[None, Any]
    ) -> CallToolResult:
        progress = _Progress(context)
        async with (
            self._jupyter.stream_cell(code, self._timeout) as stream,
            anyio.create_task_group() as group,
        ):
            group.start_soon(progress.report)
            with contextlib.suppress(LangcodeError):  # `result` has a timeout, and raises any other again.
                async for event in stream:
                    progress.add(event.content if event.msg_type == "stream" else "")
            group.cancel_scope.cancel()
        text, images = for_model(stream.result)
        pictures = [ImageContent(data=image.content, mime_type=image.mime_type) for image in images]
        return CallToolResult(content=[TextContent(text=text), *pictures], is_error=stream.result.error)

    async def restart(self) -> str:
        """Stop any running cell, and start a fresh kernel with no variables. Files and checkpoints stay."""
        await self._jupyter.restart()
        return "The kernel was restarted."

    async def checkpoint(self) -> str:
        """Save the kernel's whole live state, and get a number for restore. It takes milliseconds."""
        point = await self._jupyter.checkpoint()
        number = next(self._numbers)
        self._checkpoints[number] = point
        if len(self._checkpoints) <= MAX_CHECKPOINTS:
            return f"Saved checkpoint {number}."
        oldest = min(self._checkpoints)
        self._checkpoints.pop(oldest).close()
        return f"Saved checkpoint {number}. Checkpoint {oldest} is gone, since {MAX_CHECKPOINTS} are kept."

    async def restore(self, checkpoint: int) -> str:
        """Put all variables and imports back as they were at a checkpoint. Files are not rolled back."""
        if checkpoint not in self._checkpoints:
            kept = ", ".join(map(str, self._checkpoints)) or "none"
            raise CheckpointError(f"There is no checkpoint {checkpoint}. Those kept: {kept}.")
        await self._jupyter.restore(self._checkpoints[checkpoint])
        return f"Restored checkpoint {checkpoint}. It can be used again."

    async def variables(self) -> str:
        """List the kernel's variables, each with its type and a summary."""
        return _clipped("\n".join(map(str, (await self._jupyter.variables()).values()))) or "No variables."

    async def list_files(self, folder: FilePath = ".") -> str:
        """List the files in a folder and its subfolders, with their sizes."""
        files = await self._jupyter.files.list(folder)
        return _clipped("\n".join(f"{file.path} ({file.size:,} bytes)" for file in files)) or "No files."

    async def read_file(self, path: FilePath) -> str | ImageContent:
        """Read a UTF-8 text file, or look at a PNG or JPEG. Open other or larger files with run_code."""
        data = await self._jupyter.files.read(path, max_bytes=_FILE_BYTES)
        for start, mime_type in _IMAGE_TYPES.items():
            if data.startswith(start):
                return ImageContent(data=base64.b64encode(data).decode(), mime_type=mime_type)
        try:
            return _clipped(data.decode("utf-8-sig")) or "[The file is empty.]"
        except UnicodeDecodeError:
            raise WorkspaceError(
                f"{path} is not UTF-8 text, a PNG or a JPEG. Open it with run_code."
            ) from None

    async def write_file(self, path: FilePath, text: str) -> str:
        """Create or replace a text file, and the folders that it needs."""
        await self._jupyter.files.write(path, text)
        return f"Wrote {path}."


class _Progress:
    """The seconds so far, with the last line printed. It goes on in silence too, to keep clients waiting."""

    def __init__(self, context: Context[None, Any]) -> None:
        self._context = context
        self._tail = ""

    def add(self, printed: str) -> None:
        self._tail = (self._tail + printed[-_TAIL_CHARS:])[-_TAIL_CHARS:]

    async def report(self) -> None:
        start, told_at, told = time.monotonic(), 0.0, ""
        while True:
            await anyio.sleep(_PROGRESS_SECONDS)
            seconds = time.monotonic() - start
            line = without_codes(self._tail).rstrip().rpartition("\n")[2]
            if line != told or seconds - told_at >= _HEARTBEAT_SECONDS:
                told_at, told = seconds, line
                await self._context.report_progress(round(seconds, 2), message=line or None)


def _clipped(text: str) -> str:
    rest = len(text) - _TEXT_CHARS
    return f"{text[:_TEXT_CHARS]}\n[... {rest:,} characters left out ...]" if rest > 0 else text
