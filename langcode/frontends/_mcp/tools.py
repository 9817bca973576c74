"""The tools that one MCP client has over its kernel."""

import base64
import contextlib
import itertools
from collections.abc import Awaitable
from datetime import timedelta
from typing import Annotated, Any

from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, ImageContent, TextContent
from pydantic import Field

from langcode._support.text import clip
from langcode.errors import CheckpointError, LangcodeError, WorkspaceError
from langcode.frontends._code_tool import CODE_DESCRIPTION, MAX_IMAGE_CHARS
from langcode.frontends._mcp.cells import Cells, RunningCell, as_tool_result
from langcode.frontends._undo import checkpoint_for_undo, describe_restore
from langcode.jupyter import AsyncJupyter, AsyncPreview, Checkpoint, Limits
from langcode.jupyter._adapter import ExecutorAdapter

MAX_CHECKPOINTS = 32
_FILE_BYTES = MAX_IMAGE_CHARS * 3 // 4
_TEXT_CHARS = Limits().text_chars
_IMAGE_TYPES = {b"\x89PNG\r\n": "image/png", b"\xff\xd8\xff": "image/jpeg"}
_REFUSED = (
    "The preview tool refused a step that cannot be undone, and you cannot force that tool. "
    "Ask the user before you do it for real, as with run_code."
)

Code = Annotated[str, Field(description=CODE_DESCRIPTION)]
FilePath = Annotated[str, Field(description="Relative to the kernel's working folder.")]


class KernelTools:
    """Each public method is a tool, and its docstring is for the model."""

    def __init__(self, jupyter: AsyncJupyter, timeout: timedelta, wait: timedelta) -> None:
        self.cells = Cells(wait.total_seconds())
        self._jupyter, self._timeout = jupyter, timeout
        self._checkpoints: dict[int, Checkpoint] = {}
        self._numbers = itertools.count(1)
        self._preview: AsyncPreview | None = None

    @property
    def _idle(self) -> AsyncJupyter:
        self.cells.refuse_if_busy()
        return self._jupyter

    async def run_code(self, code: Code, context: Context[Any, Any]) -> CallToolResult:
        async def work(cell: RunningCell) -> CallToolResult:
            async with self._jupyter.stream_cell(code, self._timeout) as stream:
                cell.stop = stream.stop
                with contextlib.suppress(
                    LangcodeError
                ):  # `result` has a timeout, and raises any other again.
                    async for event in stream:
                        cell.add(event.content if event.msg_type == "stream" else "")
            return as_tool_result(stream.result)

        return await self.cells.start(work, context)

    async def wait(self, context: Context[Any, Any], cell: int | None = None) -> CallToolResult:
        """Wait for a cell that was still running, and get its result. By default, for the earliest."""
        return await self.cells.wait(cell, context)

    async def stop(self, context: Context[Any, Any]) -> CallToolResult:
        """Interrupt the running cell and any that wait behind it, and get their output. Variables are kept."""
        return await self.cells.stop(context)

    async def preview(self, code: Code, context: Context[Any, Any]) -> CallToolResult:
        """Run Python, list the variables and files that it changed, and undo those changes.

        Use it before a step that could destroy data. What could not be undone, such as a network connection
        or a call of a function that may write, is refused. The answer says whether anything remains.
        """
        return await self._start_preview(code, context, force=False)

    async def force_preview(self, code: Code, context: Context[Any, Any]) -> CallToolResult:
        """As preview, but network connections and calls of functions that may write are let through.

        They really happen, and are NOT undone. Use it only if the user wants those effects.
        """
        return await self._start_preview(code, context, force=True)

    def _start_preview(
        self, code: str, context: Context[Any, Any], *, force: bool
    ) -> Awaitable[CallToolResult]:
        async def work(cell: RunningCell) -> CallToolResult:
            if self._preview is not None:
                self._preview.discard()
            try:
                self._preview = preview = await self._jupyter.preview(code, self._timeout, force=force)
            except CheckpointError as error:
                if error.hazards:
                    raise CheckpointError(f"{error}\n[{_REFUSED}]") from None
                raise
            report = preview.report
            outcome = "A preview, now undone." if report.complete else "This preview was NOT fully undone."
            advice = "Call commit to keep this outcome without running the code again."
            if preview.refused:
                advice = _REFUSED
            # A preview's changes end with all that its report says.
            answer = as_tool_result(preview.result, f"\n\n[{outcome} {advice}]\n{preview.changes}")
            answer.is_error = answer.is_error or not report.complete
            return answer

        return self.cells.start(work, context)

    async def commit(self) -> str:
        """Keep the outcome of the last preview, without running its code again."""
        self.cells.refuse_if_busy()
        if self._preview is None:
            raise CheckpointError("There is no preview to commit.")
        report = await self._preview.commit()
        return f"Committed {'the' if report.complete else 'only part of the'} preview. {report}".strip()

    async def restart(self) -> str:
        """Stop all cells, and start a fresh kernel with no variables. Files and checkpoints stay."""
        self.cells.stop_all()
        await self._jupyter.restart()
        return "The kernel was restarted."

    async def checkpoint(self) -> str:
        """Save the kernel's live state, and get a number for restore. It takes milliseconds."""
        point = await checkpoint_for_undo(ExecutorAdapter(self._idle))
        number = next(self._numbers)
        self._checkpoints[number] = point
        said = f"Saved checkpoint {number}."
        if not point.covers_files:
            said += " It does not cover files."
        if point.uncopied:
            reasons = ", ".join(f"{name} ({reason})" for name, reason in point.uncopied.items())
            said += f" These could not be copied, and will not be rolled back: {clip(reasons, _TEXT_CHARS)}."
        if len(self._checkpoints) > MAX_CHECKPOINTS:
            oldest = min(self._checkpoints)
            self._checkpoints.pop(oldest).close()
            said += f" Checkpoint {oldest} is gone, since {MAX_CHECKPOINTS} are kept."
        return said

    async def restore(self, checkpoint: int) -> CallToolResult:
        """Undo what cells did to variables and files since a checkpoint. What write_file wrote stays.

        The answer says whether anything else remains.
        """
        if checkpoint not in self._checkpoints:
            kept = ", ".join(map(str, self._checkpoints)) or "none"
            raise CheckpointError(f"There is no checkpoint {checkpoint}. Those kept: {kept}.")
        point = self._checkpoints[checkpoint]
        report = await self._idle.restore(point)
        outcome = f"Restored checkpoint {checkpoint}{'' if report.complete else ' only in part'}."
        text = f"{outcome} {describe_restore(point, report)} The checkpoint can be used again."
        return CallToolResult(content=[TextContent(text=text)], is_error=not report.complete)

    async def variables(self) -> str:
        """List the kernel's variables, each with its type and a summary."""
        return (
            clip("\n".join(map(str, (await self._idle.variables()).values())), _TEXT_CHARS) or "No variables."
        )

    async def list_files(self, folder: FilePath = ".") -> str:
        """List the files in a folder and its subfolders, with their sizes."""
        files = await self._idle.files.list(folder)
        return (
            clip("\n".join(f"{file.path} ({file.size:,} bytes)" for file in files), _TEXT_CHARS)
            or "No files."
        )

    async def read_file(self, path: FilePath) -> str | ImageContent:
        """Read a UTF-8 text file, or look at a PNG or JPEG. Open other or larger files with run_code."""
        data = await self._idle.files.read(path, max_bytes=_FILE_BYTES)
        for start, mime_type in _IMAGE_TYPES.items():
            if data.startswith(start):
                return ImageContent(data=base64.b64encode(data).decode(), mime_type=mime_type)
        try:
            return clip(data.decode("utf-8-sig"), _TEXT_CHARS) or "[The file is empty.]"
        except UnicodeDecodeError:
            raise WorkspaceError(
                f"{path} is not UTF-8 text, a PNG or a JPEG. Open it with run_code."
            ) from None

    async def write_file(self, path: FilePath, text: str) -> str:
        """Create or replace a text file, and the folders that it needs."""
        await self._idle.files.write(path, text)
        return f"Wrote {path}."
