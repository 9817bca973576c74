"""Files in the working folder. None stays open between two requests, or checkpoints would refuse."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from typing import Any

from .wire import CHUNK_BYTES, Refusal

MAX_FILES = 100_000
_CLOCK_TICK_SECONDS = 0.011
"""Linux stamps files with a clock that advances only 100 to 1,000 times a second."""


def _locate(root: str | None, path: str) -> tuple[str, str]:
    """The real paths of the working folder and of something in it. Only a local host knows the `root`."""
    root = os.path.realpath(root or sys.modules["IPython"].get_ipython().starting_dir)
    real = os.path.realpath(os.path.join(root, path))
    if not (real + os.sep).startswith(os.path.join(root, "")):
        raise Refusal("it leads outside the working folder")
    return root, real


def _draft(target: str, transfer: str) -> str:
    return os.path.join(os.path.dirname(target), f".{transfer}.part")


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _check_is_file(path: str) -> None:
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):  # Opening a named pipe would wait for ever.
        raise Refusal("it is a folder" if stat.S_ISDIR(mode) else "it is not an ordinary file")


def write(root: str | None, path: str, transfer: str, offset: int, more: bool, chunk: bytes) -> None:
    _, target = _locate(root, path)
    exists = os.path.lexists(target)
    if exists:
        _check_is_file(target)
    draft = _draft(target, transfer)
    if not offset:
        with contextlib.suppress(FileExistsError):  # A file is in the way, and `open` says so better.
            os.makedirs(os.path.dirname(target), exist_ok=True)
    with open(draft, "r+b" if offset else "xb") as file:
        if exists:
            shutil.copymode(target, draft)
        file.seek(offset)
        file.write(chunk)
    if not more:
        os.replace(draft, target)


def abandon(root: str | None, path: str, transfer: str) -> None:
    os.unlink(_draft(_locate(root, path)[1], transfer))


def read(root: str | None, path: str, offset: int) -> tuple[list[Any], bytes]:
    _, real = _locate(root, path)
    _check_is_file(real)
    with open(real, "rb") as file:
        file.seek(offset)
        chunk = file.read(CHUNK_BYTES)
        status = os.fstat(file.fileno())
    return [status.st_size, _stamp(status)], chunk


def survey(root: str | None, path: str, hidden: bool) -> list[list[Any]]:
    root, start = _locate(root, path)
    if start == root and not os.path.exists(root):  # A cell removed it.
        return []
    os.scandir(start).close()  # The walk passes over what it cannot open, which would hide a mistyped name.
    found: list[list[Any]] = []
    newest = 0.0
    for file, status in _walk(root, start, hidden):
        if len(found) == MAX_FILES:
            raise Refusal(f"it holds more than {MAX_FILES:,} files. List a folder inside it")
        name = file[len(os.path.join(root, "")) :].replace(os.sep, "/")
        found.append([name, status.st_size, status.st_mtime, _stamp(status)])
        newest = max(newest, status.st_ctime)
    # So that a change right after this listing cannot get the stamp that the file has in it.
    time.sleep(min(max(newest + _CLOCK_TICK_SECONDS - time.time(), 0), _CLOCK_TICK_SECONDS))
    return found


def _walk(root: str, start: str, hidden: bool) -> Iterator[tuple[str, os.stat_result]]:
    folders = [start]
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if not hidden and (entry.name.startswith(".") or entry.name == "__pycache__"):
                    continue
                with contextlib.suppress(OSError, Refusal):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif entry.is_file():
                        if entry.is_symlink():
                            _locate(root, entry.path)
                        yield entry.path, entry.stat()
