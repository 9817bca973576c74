"""`jupyter.files`, on the two facades."""

from __future__ import annotations

import builtins
from collections.abc import Collection
from pathlib import Path

from langcode.jupyter.client._handle import Handle
from langcode.jupyter.workspace import _folder
from langcode.jupyter.workspace._folder import Content, StrPath
from langcode.jupyter.workspace._records import FileInfo

_IN_MEMORY_BYTES = 2 << 30
_ON_DISK_BYTES = 64 << 30


class Files:
    """The session's working folder, wherever its kernel is. No path or link leads out of it."""

    def __init__(self, handle: Handle) -> None:
        self._run = handle._run

    def write(self, path: StrPath, data: Content) -> None:
        """Write bytes, text, the host's file at a `Path`, or an open binary file: whole, or not at all."""
        self._run(lambda session: _folder.write(session, path, data))

    def read(self, path: StrPath, *, max_bytes: int = _IN_MEMORY_BYTES) -> bytes:
        """A file's content."""
        return self._run(lambda session: _folder.read(session, path, max_bytes))

    def download(self, path: StrPath, destination: StrPath, *, max_bytes: int = _ON_DISK_BYTES) -> Path:
        """Copy a file to the host's disk, a chunk at a time."""
        return self._run(lambda session: _folder.download(session, path, destination, max_bytes))

    def list(self, folder: StrPath = ".", *, hidden: bool = False) -> builtins.list[FileInfo]:
        """The files in a folder and below it. `hidden` adds dot files and `__pycache__`."""
        return self._run(lambda session: _folder.survey(session, folder, hidden))

    def changed(
        self, since: Collection[FileInfo], folder: StrPath = ".", *, hidden: bool = False
    ) -> builtins.list[FileInfo]:
        """The files that were made or changed after `list` returned `since`."""
        return self._run(lambda session: _folder.changed(session, since, folder, hidden))


class AsyncFiles:
    """`Files` for asyncio and trio."""

    def __init__(self, handle: Handle) -> None:
        self._arun = handle._arun

    async def write(self, path: StrPath, data: Content) -> None:
        await self._arun(lambda session: _folder.write(session, path, data))

    async def read(self, path: StrPath, *, max_bytes: int = _IN_MEMORY_BYTES) -> bytes:
        return await self._arun(lambda session: _folder.read(session, path, max_bytes))

    async def download(self, path: StrPath, destination: StrPath, *, max_bytes: int = _ON_DISK_BYTES) -> Path:
        return await self._arun(lambda session: _folder.download(session, path, destination, max_bytes))

    async def list(self, folder: StrPath = ".", *, hidden: bool = False) -> builtins.list[FileInfo]:
        return await self._arun(lambda session: _folder.survey(session, folder, hidden))

    async def changed(
        self, since: Collection[FileInfo], folder: StrPath = ".", *, hidden: bool = False
    ) -> builtins.list[FileInfo]:
        return await self._arun(lambda session: _folder.changed(session, since, folder, hidden))
