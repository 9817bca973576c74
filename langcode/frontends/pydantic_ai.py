"""Gives a pydantic-ai agent a session, as its workspace and as a tool that runs Python."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from langcode._support.arguments import Duration
from langcode._support.clear_errors import needs_extra
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode.errors import SessionClosedError
from langcode.frontends._code_tool import NAME, afor_model, describe_run_code
from langcode.frontends._steps import FrameworkSteps
from langcode.frontends._system import OUTPUT_BYTES, System
from langcode.jupyter import AsyncJupyter, Jupyter

if TYPE_CHECKING:
    from langcode._kernel.transfer.file_access import Description

T = TypeVar("T")

with needs_extra("pydantic-ai", "langcode.frontends.pydantic_ai"):
    from pydantic_ai import BinaryContent, FunctionToolset, RunContext, Tool, workspaces
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.workspaces import CommandResult, FileEntry, WorkspaceRef
    from pydantic_ai.workspaces.protocol import validate_timeout

__all__ = ["Capability", "WorkspaceBackend"]


class Capability(AbstractCapability[Any]):
    """Gives the model the tool `run_code`, and gives runs the session as their workspace.

    Pass this in an agent's `capabilities=`.

    Args:
        jupyter: An open session, which you must close yourself. The model is told of its exposed functions.
        rollback: Undo a call of `run_code` that fails, and tell the model so.
        timeout: The time limit for each call of `run_code`. Default: the session's, or else a minute.
    """

    def __init__(
        self, jupyter: Jupyter | AsyncJupyter, *, rollback: bool = False, timeout: Duration | None = None
    ) -> None:
        super().__init__()
        self._steps = FrameworkSteps(jupyter, rollback, timeout)

    def get_toolset(self) -> FunctionToolset[Any]:
        """Return the toolset that holds `run_code`."""

        async def run_code(code: str) -> Any:
            text, images = await afor_model(await self._steps.run(code))
            pictures = [BinaryContent(each.to_bytes(), media_type=each.mime_type) for each in images]
            return [text, *pictures] if pictures else text

        def describe(_: RunContext[Any], definition: Any) -> Any:
            definition.description = describe_run_code(self._steps.jupyter.exposed)
            return definition

        return FunctionToolset([Tool(run_code, name=NAME, prepare=describe, sequential=True)])

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> WorkspaceBackend | None:
        """Return the session's workspace, or None if `ref` names another workspace."""
        jupyter = self._steps.jupyter
        return WorkspaceBackend(jupyter, ref) if ref in (None, _ref_of(jupyter)) else None


class WorkspaceBackend:
    """A pydantic-ai workspace whose commands and files are on the kernel's machine, with the kernel's rights.

    Pass this as `workspace=`. It implements pydantic-ai's protocols for commands, files and `realpath`, and raises the
    errors that they specify. Once the session is closed, every operation raises `WorkspaceUnavailableError`.

    Args:
        jupyter: An open session on a POSIX system, which you must close yourself.
        ref: The `ref` of an earlier backend. If it names another session, this workspace is unavailable.
    """

    def __init__(self, jupyter: Jupyter | AsyncJupyter, ref: WorkspaceRef | None = None) -> None:
        self._system = System(jupyter)
        self._own_ref, self._ref = _ref_of(jupyter), ref

    @property
    def ref(self) -> WorkspaceRef | None:
        """The reference that names this session. Unless one was given, it is None until the first operation."""
        return self._ref

    async def working_dir(self) -> str:
        """Return the session's working folder."""
        return str(await self._call(KernelCall(kernel_side.transfer.file_access.home)))

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Run a list of arguments, or a string if `shell` is set. `timeout` is in seconds, as in pydantic-ai."""
        if isinstance(command, str) != shell:
            raise TypeError("A command is a string with shell=True, or else a list of arguments.")
        argv = ["sh", "-c", command] if isinstance(command, str) else list(command)
        if not argv or "\0" in "".join([*argv, *(env or {}), *(env or {}).values()]):
            raise ValueError("A command cannot be empty, or hold a NUL character.")
        validate_timeout(timeout)
        with self._attached():
            ended = await self._system.run(argv, env or {}, timeout)
        if ended.timed_out:
            message = f"The command timed out after {timeout:g} s."
            raise workspaces.WorkspaceTimeoutError(message, stdout=ended.out, stderr=ended.err)
        if ended.is_cut:
            message = f"The command put out more than {OUTPUT_BYTES >> 20} MiB."
            raise workspaces.WorkspaceOutputLimitError(
                message, limit=OUTPUT_BYTES, stdout=ended.out, stderr=ended.err
            )
        return CommandResult(exit_code=ended.code, stdout=ended.out, stderr=ended.err)

    async def read_bytes(self, path: str) -> bytes:
        """Return a file's content, of up to 256 MiB."""
        with self._attached():
            return await self._system.read(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        """Write a file, and make the folders that it needs."""
        with self._attached():
            await self._system.write(path, data)

    async def stat(self, path: str) -> FileEntry:
        """Describe a file or a folder."""
        return _to_entry(await self._call(KernelCall(kernel_side.transfer.file_access.describe, path), path))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        """Describe what is directly in a folder."""
        return [
            _to_entry(entry)
            for entry in await self._call(
                KernelCall(kernel_side.transfer.file_access.list_folder, path), path
            )
        ]

    async def make_dir(self, path: str) -> None:
        """Make a folder, with its parents."""
        await self._call(KernelCall(kernel_side.transfer.file_access.make_folder, path), path)

    async def remove(self, path: str) -> None:
        """Remove a file, a link, or a folder with its content."""
        if not await self._call(KernelCall(kernel_side.transfer.file_access.remove, path), path):
            raise ValueError(f"{path} is the working folder or holds it, and cannot be removed.")

    async def exists(self, path: str) -> bool:
        """Return whether there is a file or a folder at the path."""
        return bool(await self._call(KernelCall(kernel_side.transfer.file_access.exists, path), path))

    async def realpath(self, path: str) -> str:
        """Return the path with its links resolved."""
        return str(await self._call(KernelCall(kernel_side.transfer.file_access.realpath, path), path))

    async def _call(self, call: KernelCall[T], path: str | None = None) -> T:
        with self._attached():
            return await self._system.call(call, path)

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        """Surround an operation. Raises `WorkspaceUnavailableError` if the session is closed or is not `ref`'s."""
        self._ref = self._ref or self._own_ref
        if self._ref != self._own_ref:
            raise workspaces.WorkspaceUnavailableError(f"{self._ref} does not name this session.")
        try:
            yield
        except SessionClosedError as error:
            raise workspaces.WorkspaceUnavailableError(str(error)) from error


def _to_entry(description: Description) -> FileEntry:
    path, is_folder, size, _, _ = description
    return FileEntry(name=posixpath.basename(path), path=path, is_dir=is_folder, size=size)


def _ref_of(jupyter: Jupyter | AsyncJupyter) -> WorkspaceRef:
    return WorkspaceRef(provider="langcode", id=jupyter.id)
