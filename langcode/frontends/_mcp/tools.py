"""The MCP server's tools."""

import contextlib
import itertools
from datetime import timedelta
from typing import Annotated, Any

from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, TextContent
from pydantic import Field

from langcode._support.text import clip
from langcode.errors import CheckpointError, LangcodeError
from langcode.frontends._code_tool import CODE_DESCRIPTION, checkpoint_for_undo, describe_restore
from langcode.frontends._mcp.answers import MAX_FILE_BYTES, TEXT_CHARS, cell_answer, file_answer
from langcode.frontends._mcp.running_cells import ClientCells, RunningCell
from langcode.jupyter import AsyncJupyter, AsyncPreview, Checkpoint

MAX_CHECKPOINTS = 32
_REFUSED = (
    "The preview tool refused a step that cannot be undone, and you cannot force that tool. "
    "Ask the user before you do it for real, as with run_code."
)

Code = Annotated[str, Field(description=CODE_DESCRIPTION)]
FilePath = Annotated[str, Field(description="A path, relative to the kernel's working folder.")]


class KernelTools:
    """The tools of one client, which all work on that client's session.

    Each public method is a tool, and its docstring is the description that the model reads. `run_code` has no
    docstring, because `build_server` writes its description to include the exposed functions.
    """

    def __init__(self, jupyter: AsyncJupyter, timeout: timedelta, wait: timedelta) -> None:
        self.cells = ClientCells(wait.total_seconds())
        self._jupyter, self._timeout = jupyter, timeout
        self._checkpoints: dict[int, Checkpoint] = {}
        self._numbers = itertools.count(1)
        self._preview: AsyncPreview | None = None

    def _session_if_free(self) -> AsyncJupyter:
        self.cells.refuse_if_busy()
        return self._jupyter

    async def run_code(self, code: Code, context: Context[Any, Any]) -> CallToolResult:
        async def work(cell: RunningCell) -> CallToolResult:
            async with self._jupyter.stream_cell(code, self._timeout) as stream:
                cell.stop = stream.stop
                # A timeout is reported in `stream.result`, which also raises any other error again.
                with contextlib.suppress(LangcodeError):
                    async for event in stream:
                        if event.msg_type == "stream":
                            cell.add_output(event.content)
            return await cell_answer(stream.result)

        return await self.cells.start(work, context)

    async def wait(self, context: Context[Any, Any], cell: int | None = None) -> CallToolResult:
        """Get the result of a cell that an earlier call reported as still running.

        Give the cell's number, or leave it out to wait for the oldest such cell.
        """
        return await self.cells.wait(cell, context)

    async def stop(self, context: Context[Any, Any]) -> CallToolResult:
        """Interrupt the running cell, cancel any queued cells, and get their output so far. Variables are kept."""
        return await self.cells.stop(context)

    async def preview(self, code: Code, context: Context[Any, Any]) -> CallToolResult:
        """Try Python code: run it, list the variables and files that it changed, and undo those changes.

        Use it before a step that could destroy data, and then call commit if the changes are right. Actions
        that cannot be undone, such as a network connection or a call of a function that may write, are
        refused. The answer says whether everything was undone.
        """
        return await self._start_preview(code, context, force=False)

    async def force_preview(self, code: Code, context: Context[Any, Any]) -> CallToolResult:
        """Like preview, but allows network connections and calls of functions that may write.

        Those actions really happen, and are NOT undone. Use this tool only if the user wants their effects.
        """
        return await self._start_preview(code, context, force=True)

    async def _start_preview(self, code: str, context: Context[Any, Any], *, force: bool) -> CallToolResult:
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
            # The text of `changes` includes the report, so the report is not added again.
            changes = clip(str(preview.changes), TEXT_CHARS)
            answer = await cell_answer(preview.result, f"\n\n[{outcome} {advice}]\n{changes}")
            answer.is_error = answer.is_error or not report.complete
            return answer

        return await self.cells.start(work, context)

    async def commit(self) -> str:
        """Apply the changes that the last preview made to variables and files, without running its code again."""
        self.cells.refuse_if_busy()
        if self._preview is None:
            raise CheckpointError("There is no preview to commit. Call preview first.")
        report = await self._preview.commit()
        return f"Committed {'the' if report.complete else 'only part of the'} preview. {report}".strip()

    async def restart(self) -> str:
        """Stop all cells, and start a fresh kernel with no variables. Files and checkpoints are kept."""
        self.cells.stop_all()
        await self._jupyter.restart()
        return "The kernel was restarted."

    async def checkpoint(self) -> str:
        """Take a checkpoint of the variables and files, and get its number to give to restore. This is fast."""
        point = await checkpoint_for_undo(self._session_if_free())
        number = next(self._numbers)
        self._checkpoints[number] = point
        said = f"Saved checkpoint {number}."
        if not point.covers_files:
            said += " It does not cover files."
        if point.uncopied:
            reasons = ", ".join(f"{name} ({reason})" for name, reason in point.uncopied.items())
            said += f" These could not be copied, and will not be rolled back: {clip(reasons, TEXT_CHARS)}."
        if len(self._checkpoints) > MAX_CHECKPOINTS:
            oldest = min(self._checkpoints)
            self._checkpoints.pop(oldest).close()
            said += f" Checkpoint {oldest} is gone, since only the last {MAX_CHECKPOINTS} are kept."
        return said

    async def restore(self, checkpoint: int) -> CallToolResult:
        """Go back to a checkpoint: undo what cells have done to variables and files since it was taken.

        Files that write_file wrote are not undone. The answer names anything else that could not be undone.
        """
        if checkpoint not in self._checkpoints:
            kept = ", ".join(map(str, self._checkpoints)) or "none"
            raise CheckpointError(f"There is no checkpoint {checkpoint}. Those kept: {kept}.")
        point = self._checkpoints[checkpoint]
        report = await self._session_if_free().restore(point)
        outcome = f"Restored checkpoint {checkpoint}{'' if report.complete else ' only in part'}."
        text = f"{outcome} {describe_restore(point, report)} The checkpoint can be used again."
        return CallToolResult(content=[TextContent(text=text)], is_error=not report.complete)

    async def variables(self) -> str:
        """List the kernel's variables, each with its type and a summary."""
        variables = await self._session_if_free().variables()
        return clip("\n".join(map(str, variables.values())), TEXT_CHARS) or "No variables."

    async def list_files(self, folder: FilePath = ".") -> str:
        """List the files in a folder and its subfolders, with their sizes."""
        files = await self._session_if_free().files.list(folder)
        lines = [f"{file.path} ({file.size:,} bytes)" for file in files]
        return clip("\n".join(lines), TEXT_CHARS) or "No files."

    async def read_file(self, path: FilePath) -> CallToolResult:
        """Read a UTF-8 text file, look at a PNG or JPEG image, or get any other file as a resource.

        Long text is cut, and a large image is scaled down. The limit is 50 MB for those, and 700 kB for a resource,
        such as a workbook or a PDF. Use run_code for larger files, and to see what such a file holds.
        """
        return await file_answer(
            path, await self._session_if_free().files.read(path, max_bytes=MAX_FILE_BYTES)
        )

    async def write_file(self, path: FilePath, text: str) -> str:
        """Create or replace a text file. Any missing folders in its path are created."""
        await self._session_if_free().files.write(path, text)
        return f"Wrote {path}."
