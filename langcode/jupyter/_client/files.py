"""`jupyter.files`, in its sync and its async form. `jupyter/_workspace/working_folder.py` does the work."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import TypeVar

from langcode.jupyter._client.handle import Handle
from langcode.jupyter._session.kernels import Kernels
from langcode.jupyter._session.session import Session
from langcode.jupyter._workspace import working_folder
from langcode.jupyter._workspace.records import FileInfo
from langcode.jupyter._workspace.working_folder import Content, StrPath

T = TypeVar("T")

_IN_MEMORY_BYTES = 2 << 30
_ON_DISK_BYTES = 64 << 30


async def _in_turn(work: Callable[[Kernels], Awaitable[T]], session: Session) -> T:
    async with session.files.for_host():
        return await work(session.kernels)


class Files:
    """The files in the session's working folder, even if the kernel is in a sandbox or on another machine.

    Paths are relative to the working folder, and a path or a link that leads out of it is refused. A method that
    fails raises `WorkspaceError`, with the cause.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def _run(self, work: Callable[[Kernels], Awaitable[T]]) -> T:
        return self._handle._run(functools.partial(_in_turn, work))

    def write(self, path: StrPath, data: Content) -> None:
        """Write a file, either whole or not at all. Missing folders are created. A restore does not undo this.

        `data` is bytes, text, the `Path` of a file on the host, or a file that is open in binary mode.
        """
        self._run(lambda kernels: working_folder.write(kernels, path, data))

    def read(self, path: StrPath, *, max_bytes: int = _IN_MEMORY_BYTES) -> bytes:
        """Return a file's content. A file that is larger than `max_bytes` is refused."""
        return self._run(lambda kernels: working_folder.read(kernels, path, max_bytes))

    def download(self, path: StrPath, destination: StrPath, *, max_bytes: int = _ON_DISK_BYTES) -> Path:
        """Copy a file to the host's disk, a chunk at a time, and return the `destination`."""
        return self._run(lambda kernels: working_folder.download(kernels, path, destination, max_bytes))

    def delete(self, path: StrPath) -> None:
        """Delete a file. A folder is refused. A restore does not undo this."""
        self._run(lambda kernels: working_folder.delete(kernels, path))

    def list(self, folder: StrPath = ".", *, hidden: bool = False) -> builtins.list[FileInfo]:
        """Return the files in a folder and its subfolders. `hidden` includes dot files and `__pycache__`."""
        return self._run(lambda kernels: working_folder.list_files(kernels, folder, hidden))

    def changed(
        self, since: Collection[FileInfo], folder: StrPath = ".", *, hidden: bool = False
    ) -> builtins.list[FileInfo]:
        """Return the files that were created or changed since an earlier `list`, whose result is `since`."""
        return self._run(lambda kernels: working_folder.changed(kernels, since, folder, hidden))


class AsyncFiles:
    """`Files` for asyncio and trio."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    async def _arun(self, work: Callable[[Kernels], Awaitable[T]]) -> T:
        return await self._handle._arun(functools.partial(_in_turn, work))

    async def write(self, path: StrPath, data: Content) -> None:
        """Write a file: whole, or not at all."""
        await self._arun(lambda kernels: working_folder.write(kernels, path, data))

    async def read(self, path: StrPath, *, max_bytes: int = _IN_MEMORY_BYTES) -> bytes:
        """Return a file's content."""
        return await self._arun(lambda kernels: working_folder.read(kernels, path, max_bytes))

    async def download(self, path: StrPath, destination: StrPath, *, max_bytes: int = _ON_DISK_BYTES) -> Path:
        """Copy a file to the host's disk, and return the `destination`."""
        return await self._arun(
            lambda kernels: working_folder.download(kernels, path, destination, max_bytes)
        )

    async def delete(self, path: StrPath) -> None:
        """Delete a file."""
        await self._arun(lambda kernels: working_folder.delete(kernels, path))

    async def list(self, folder: StrPath = ".", *, hidden: bool = False) -> builtins.list[FileInfo]:
        """Return the files in a folder and below it."""
        return await self._arun(lambda kernels: working_folder.list_files(kernels, folder, hidden))

    async def changed(
        self, since: Collection[FileInfo], folder: StrPath = ".", *, hidden: bool = False
    ) -> builtins.list[FileInfo]:
        """Return the files that were created or changed since an earlier `list`, whose result is `since`."""
        return await self._arun(lambda kernels: working_folder.changed(kernels, since, folder, hidden))
