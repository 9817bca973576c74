"""Counts one user's running cells and disk space across workers, and refuses a session's work if either is used up.

A folder on disk cannot be capped without privileges, so it is measured. Each running session measures its own folder,
and writes the result in the file `size` there. A user's total is the sum of those files.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from langcode.frontends.web._session_folder import SessionFolder
from langcode.frontends.web._settings import WebLimits
from langcode.frontends.web._slots import take_slot

_FASTEST_WRITING = 2 << 30
"""Bytes a second. A session is measured again before it could have used up its user's room at this speed."""
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5
_PAUSE_PER_SECOND_OF_MEASURING = 4
_SMALLEST_FILE_BYTES = 4096
"""An empty file counts as this much, since a disk can also run out of inodes."""
_SIZE_DIGITS = 20
_DOWNLOADS = 8
_REPLACED_MEANWHILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
"""The errors from opening a folder that a cell has just deleted or replaced."""


class Quota:
    """One running session's part in its user's limits.

    Args:
        folder: The session's folder.
        home: The folder that has all of the user's sessions, or links to them.
        limits: The server's limits.

    Attributes:
        written_bytes: At the last measurement, the size of what cells had written: files, and their earlier versions.
    """

    def __init__(self, folder: SessionFolder, home: Path, limits: WebLimits) -> None:
        self._folder, self._home, self._limits = folder, home, limits
        self.written_bytes = self._total_bytes = self._arriving_bytes = 0
        self._recorded_bytes: int | None = None
        self._measured_at, self._measuring_seconds = -math.inf, 0.0
        self.measuring = asyncio.Lock()

    # Running cells

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """During the block, the session counts as running a cell. Answers 429 or 507 if it may not."""
        self.refuse_full()
        most = self._limits.running_per_user
        detail = f"You have your limit of {most} cells or questions running. Wait for one to end, or stop it."
        with self._counted("running", most, detail):
            yield

    @contextlib.contextmanager
    def _counted(self, name: str, most: int, detail: str) -> Iterator[None]:
        if (slot := take_slot(self._home / "slots", name, most)) is None:
            raise HTTPException(429, detail, {"Retry-After": "1"})
        try:
            yield
        finally:
            slot.release()

    # Disk space

    @property
    def is_full(self) -> bool:
        return self._room <= 0

    @property
    def explanation(self) -> str:
        most = self._limits.disk_bytes_per_user / 2**20
        return (
            f"Your sessions may take {most:,.0f} MiB of disk in all. Delete files or sessions to make room."
        )

    @property
    def pause_seconds(self) -> float:
        """How long the next measurement can wait."""
        seconds = min(max(self._room / _FASTEST_WRITING, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        return max(seconds, self._measuring_seconds * _PAUSE_PER_SECOND_OF_MEASURING)

    def refuse_full(self) -> None:
        if self.is_full:
            raise HTTPException(507, self.explanation)

    @contextlib.contextmanager
    def receiving(self) -> Iterator[Callable[[int], None]]:
        """For an upload: yield a function to call with each chunk's size, which answers 507 if there is no room."""
        received = 0

        def count(size: int) -> None:
            nonlocal received
            received += size
            self._arriving_bytes += size
            if self._arriving_bytes >= self._room:
                raise HTTPException(507, f"There is no room for this file. {self.explanation}")

        try:
            yield count
        finally:
            self._arriving_bytes -= received
            self._measured_at = -math.inf

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """For a download, which has a copy of its file on disk during the block. Answers 429 if there are too many."""
        detail = f"You have your limit of {_DOWNLOADS} downloads under way. Wait for one to end."
        with self._counted("download", _DOWNLOADS, detail):
            yield

    async def refresh(self) -> None:
        """Measure again, unless the user cannot have run out of room since the last time."""
        if self._room <= (time.monotonic() - self._measured_at) * _FASTEST_WRITING:
            await self.measure()

    async def measure(self) -> None:
        asked_at = time.monotonic()
        async with self.measuring:
            if self._measured_at < asked_at:  # Otherwise another task has just done it.
                began = time.monotonic()
                # If measuring fails, as when the server is out of descriptors, the last figures stay.
                with contextlib.suppress(OSError):
                    self.written_bytes, self._total_bytes = await run_in_threadpool(self._measure)
                self._measured_at, self._measuring_seconds = began, time.monotonic() - began

    @property
    def _room(self) -> int:
        return self._limits.disk_bytes_per_user - self._total_bytes

    def _measure(self) -> tuple[int, int]:
        """Record the session's size. Return the size of what its cells have written, and the user's total."""
        files, most = str(self._folder.files), self._limits.disk_bytes_per_user
        written = _size_of(files, most) + _size_of(str(self._folder.journals), most)
        own = written + _size_of(str(self._folder.path), most, without=files)
        if (recorded := own + self._arriving_bytes) != self._recorded_bytes:
            # One write of a fixed length, so that a reader never sees half of it, and a full disk does not refuse it.
            with open(os.open(self._folder.path / "size", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(b"%*d" % (_SIZE_DIGITS, recorded))
            self._recorded_bytes = recorded
        others = (name for name in os.listdir(self._home) if name != self._folder.id)
        return written, own + sum(_recorded_size(os.path.join(self._home, name, "size")) for name in others)


def _recorded_size(path: str) -> int:
    try:
        with open(path, "rb", buffering=0) as file:
            return int(file.read(_SIZE_DIGITS))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return 0


def _size_of(top: str, if_hidden: int, without: str | None = None) -> int:
    """Return the space that everything in a folder takes. Links are not followed, and a file counts once.

    A cell can make a folder that the server cannot look into, by its mode or its depth. That counts as `if_hidden`.
    """
    if sys.platform == "win32":
        raise NotImplementedError("Users' kernels need a sandbox, which needs Linux.")
    total, pending, seen = 0, [top], set()
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        is_counted = status.st_ino in seen
                        if status.st_nlink > 1:
                            seen.add(status.st_ino)
                        total += max(0 if is_counted else status.st_blocks * 512, _SMALLEST_FILE_BYTES)
                    if entry.is_dir(follow_symlinks=False) and entry.path != without:
                        pending.append(entry.path)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.ENAMETOOLONG):
                total += if_hidden
            elif error.errno not in _REPLACED_MEANWHILE:
                raise
    return total
