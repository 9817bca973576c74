"""`jupyter.files`, on the two facades."""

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
    """The session's working folder, wherever its kernel is. No path or link leads out of it.

    Each method raises `WorkspaceError`, with the cause, if it cannot be done.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def _run(self, work: Callable[[Kernels], Awaitable[T]]) -> T:
        return self._handle._run(functools.partial(_in_turn, work))

    def write(self, path: StrPath, data: Content) -> None:
        """Write bytes, text, the host's file at a `Path`, or an open binary file: whole, or not at all.

        `path` is from the working folder, and missing folders are made. A restore does not undo this.
        """
        self._run(lambda kernels: working_folder.write(kernels, path, data))

    def read(self, path: StrPath, *, max_bytes: int = _IN_MEMORY_BYTES) -> bytes:
        """Return a file's content, unless it is longer than `max_bytes`."""
        return self._run(lambda kernels: working_folder.read(kernels, path, max_bytes))

    def download(self, path: StrPath, destination: StrPath, *, max_bytes: int = _ON_DISK_BYTES) -> Path:
        """Copy a file to the host's disk, a chunk at a time, and return the `destination`."""
        return self._run(lambda kernels: working_folder.download(kernels, path, destination, max_bytes))

    def list(self, folder: StrPath = ".", *, hidden: bool = False) -> builtins.list[FileInfo]:
        """The files in a folder and below it. `hidden` adds dot files and `__pycache__`."""
        return self._run(lambda kernels: working_folder.list_files(kernels, folder, hidden))

    def changed(
        self, since: Collection[FileInfo], folder: StrPath = ".", *, hidden: bool = False
    ) -> builtins.list[FileInfo]:
        """The files that were made or changed after `list` returned `since`."""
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

    async def list(self, folder: StrPath = ".", *, hidden: bool = False) -> builtins.list[FileInfo]:
        """Return the files in a folder and below it."""
        return await self._arun(lambda kernels: working_folder.list_files(kernels, folder, hidden))

    async def changed(
        self, since: Collection[FileInfo], folder: StrPath = ".", *, hidden: bool = False
    ) -> builtins.list[FileInfo]:
        """Return the files that were made or changed after `list` returned `since`."""
        return await self._arun(lambda kernels: working_folder.changed(kernels, since, folder, hidden))
