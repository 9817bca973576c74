"""Gives a deepagents or LangGraph agent a session, as its sandbox backend and as a tool that runs Python."""

from __future__ import annotations

import errno
from typing import Annotated, Any

from langcode._support.arguments import Duration
from langcode._support.clear_errors import needs_extra
from langcode._support.loops import callers
from langcode.frontends._code_tool import CODE_DESCRIPTION, NAME, afor_model, describe_run_code
from langcode.frontends._steps import FrameworkSteps
from langcode.frontends._system import System
from langcode.jupyter import AsyncJupyter, Jupyter

with needs_extra("deepagents", "langcode.frontends.deepagents"):
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox
    from langchain_core.tools import BaseTool, StructuredTool

__all__ = ["SandboxBackend"]

_TIMED_OUT = 124
_ERRORS = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
}


class SandboxBackend(BaseSandbox):
    """A deepagents backend whose commands and files are on the kernel's machine, with the kernel's rights.

    Pass this as `backend=`, and its `tool` in `tools=`. Despite its name, it confines nothing by itself: give it a
    session that has `sandbox=Sandbox()`, or a remote session.

    Args:
        jupyter: An open session on a POSIX system, which you must close yourself.
        rollback: Undo a call of `tool` that fails, and tell the model so. A command that fails is not undone.
        timeout: The time limit for each command and each call of `tool`. Default: the session's, or else a minute.
    """

    def __init__(
        self, jupyter: Jupyter | AsyncJupyter, *, rollback: bool = False, timeout: Duration | None = None
    ) -> None:
        self._steps = FrameworkSteps(jupyter, rollback, timeout)
        self._system = System(self._steps.jupyter)

    @property
    def id(self) -> str:
        """The session's id."""
        return self._steps.jupyter.id

    @property
    def tool(self) -> BaseTool:
        """The LangChain tool `run_code`, which keeps variables and returns plots. It suits any LangGraph agent.

        Its description names the functions that the session has exposed so far.
        """

        async def arun(code: Annotated[str, CODE_DESCRIPTION]) -> Any:
            text, images = await afor_model(await self._steps.run(code))
            pictures = [
                {"type": "image", "base64": each.content, "mime_type": each.mime_type} for each in images
            ]
            return [{"type": "text", "text": text}, *pictures] if pictures else text

        def run(code: Annotated[str, CODE_DESCRIPTION]) -> Any:
            return callers.run(arun, code)

        return StructuredTool.from_function(run, arun, NAME, describe_run_code(self._steps.jupyter.exposed))

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a shell command in the working folder. `timeout` is in seconds, and 0 means none."""
        return callers.run(lambda: self.aexecute(command, timeout=timeout))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """The async form of `execute`, for asyncio and trio. Cancelling it kills the command."""
        seconds = self._steps.seconds if timeout is None else timeout
        if "\0" in command:
            return ExecuteResponse("A command cannot hold a NUL character.", 2)
        ended = await self._system.run(["sh", "-c", command], {}, seconds, joined=True)
        if ended.timed_out:
            return ExecuteResponse(f"{ended.out}\n[The command timed out after {seconds:g} s.]", _TIMED_OUT)
        return ExecuteResponse(ended.out, ended.code, ended.is_cut)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Write each file at its absolute path. A file that cannot be written has an `error` in its response."""
        return [
            FileUploadResponse(path, self._try(self._system.write, path, data)[1]) for path, data in files
        ]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Read each file, of up to 256 MiB. A file that cannot be read has an `error` in its response."""
        return [FileDownloadResponse(path, *self._try(self._system.read, path)) for path in paths]

    def _try(self, operation: Any, path: str, *data: bytes) -> tuple[bytes | None, str | None]:
        """Run a file operation, and return its result and None, or None and deepagents' name for the error."""
        if not path.startswith("/") or "\0" in path:
            return None, "invalid_path"
        try:
            return callers.run(operation, path, *data), None
        except OSError as error:
            return None, _ERRORS.get(error.errno or 0, error.strerror)
