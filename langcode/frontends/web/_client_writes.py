"""Keeps a client's own uploads and deletions out of the report of an undo.

If a cell writes `a.csv` and the client then uploads another `a.csv`, a restore leaves the upload in place, and reports
that the file did not go back. But nothing of the cell remains in that file, so the undo is complete.
"""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
import io
import tempfile
from pathlib import Path
from typing import IO, cast

from langcode.errors import WorkspaceError
from langcode.jupyter import AsyncJupyter, RestoreReport


class ClientWrites:
    """The files that clients have uploaded to one session, or deleted from it."""

    def __init__(self, jupyter: AsyncJupyter) -> None:
        self._files = jupyter.files
        self._writes: dict[str, tuple[int, bytes | None]] = {}
        """For each path, the number of the last checkpoint before the write, and the content's digest."""

    async def add(self, path: str, content: IO[bytes] | None, checkpoint: int) -> None:
        """Record an upload, or with None a deletion. `checkpoint` is the number of the latest one, or 0."""
        if checkpoint:
            digest = None if content is None else await asyncio.to_thread(_digest, content)
            self._writes[path] = checkpoint, digest

    async def omit_from(self, report: RestoreReport, checkpoint: int) -> RestoreReport:
        """Return the report of a restore, without the files that are as a client left them after that checkpoint."""
        left = dict(report.files_left)
        for path in left.keys() & self._writes.keys():
            written_after, digest = self._writes[path]
            if written_after >= checkpoint and await self._still_holds(path, digest):
                del left[path]
        return dataclasses.replace(report, files_left=left)

    async def _still_holds(self, path: str, digest: bytes | None) -> bool:
        try:
            if digest is None:
                return all(file.path != path for file in await self._files.list(hidden=True))
            with tempfile.TemporaryDirectory() as folder:
                copy = await self._files.download(path, Path(folder, "copy"))
                with copy.open("rb") as content:
                    return await asyncio.to_thread(_digest, content) == digest
        except WorkspaceError:
            return False


def _digest(content: IO[bytes]) -> bytes:
    content.seek(0)
    return hashlib.file_digest(cast(io.BufferedIOBase, content), "sha256").digest()
