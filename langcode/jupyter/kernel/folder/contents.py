"""The store of file contents. Each is kept once, under its SHA-256."""

from __future__ import annotations

import contextlib
import ctypes
import difflib
import hashlib
import os
import shutil
import stat
import struct
import sys
from typing import Any

from .directory import Directory, open_root, reason_for

_DRAFT = "draft"
_BLOCK_BYTES = 1 << 20
_DIFF_BYTES = 1 << 20
_COMPARED_LINES = 2_000
"""Of those that differ. difflib's time can grow with the square."""
_SHOWN_LINES = 40
_LINE_CHARS = 200


def keep(namespace: object, root: str, store: str, paths: list[str]) -> dict[str, Any]:
    """Store files. For each path, return its `content` (a digest, or a link's target) and when it was `born`."""
    kept: dict[str, Any] = {}
    with contextlib.suppress(OSError), open_root(root) as top:
        for path in paths:
            try:
                with top.parent_of(path) as (directory, name):
                    if stat.S_ISLNK(directory.stamp(name)[0]):
                        kept[path] = {"content": os.readlink(directory.at(name), dir_fd=directory.descriptor)}
                    else:
                        kept[path] = _keep_file(directory, name, store)
            except OSError as error:
                kept[path] = {"refusal": reason_for(error)}
                forget(namespace, store, [_DRAFT])  # The disk may be full.
    return kept


def _keep_file(directory: Directory, name: str, store: str) -> dict[str, Any]:
    digest, draft = hashlib.sha256(), os.path.join(store, _DRAFT)
    with open(directory.open(name, os.O_RDONLY), "rb", buffering=0) as source, open(draft, "wb") as copy:
        status = os.fstat(source.fileno())
        left = status.st_size if stat.S_ISREG(status.st_mode) else 0  # A file may grow as fast as it is read.
        while left and (block := source.read(min(left, _BLOCK_BYTES))):
            digest.update(block)
            left -= copy.write(block)
        # A file with another name loses nothing by losing this one.
        born = _birth(source.fileno(), status) if status.st_nlink == 1 else None
    os.replace(draft, os.path.join(store, digest.hexdigest()))
    return {"content": digest.hexdigest(), "born": born}


def _birth(descriptor: int, status: os.stat_result) -> float:
    """When the file was made. Where the system does not record that, this is a later time."""
    if sys.platform == "linux" and hasattr(_LIBC, "statx"):
        empty_path, wants_birth, answer = 0x1000, 0x800, ctypes.create_string_buffer(256)
        if not _LIBC.statx(descriptor, b"", empty_path, wants_birth, answer):
            given, seconds, nanoseconds = struct.unpack_from("I76xqI", answer)
            if given & wants_birth and seconds:
                return float(seconds + nanoseconds / 1e9)
    return max(status.st_ctime, status.st_mtime)


_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


def forget(namespace: object, store: str, digests: list[str] | None) -> None:
    """Delete contents that nothing needs any more, or with None the whole store."""
    if digests is None:
        shutil.rmtree(store, ignore_errors=True)
    for digest in digests or ():
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(store, digest))


def compare(namespace: object, store: str, pairs: list[list[str | None]]) -> list[Any]:
    """For each old and new digest: their numbers of lines and a diff, or None if either is not short text."""
    return [_compare(*(_lines(store, digest) for digest in pair)) for pair in pairs]


def _lines(store: str, digest: str | None) -> list[str] | None:
    if digest is None:
        return []
    with contextlib.suppress(OSError, UnicodeDecodeError), open(os.path.join(store, digest), "rb") as file:
        data = file.read(_DIFF_BYTES + 1)
        if len(data) <= _DIFF_BYTES and b"\0" not in data:
            return data.decode().splitlines()
    return None


def _compare(old: list[str] | None, new: list[str] | None) -> Any:
    if old is None or new is None:
        return None
    same = next((at for at, (a, b) in enumerate(zip(old, new)) if a != b), min(len(old), len(new)))
    start = max(same - 1, 0)
    end = start + _COMPARED_LINES
    # Blank lines stand for the common start, so that the line numbers are the file's own.
    sides = ([""] * start + lines[start:end] for lines in (old, new))
    diff = list(difflib.unified_diff(*sides, n=1, lineterm=""))[2:]  # type: ignore[misc, arg-type]
    is_cut = len(diff) > _SHOWN_LINES or max(len(old), len(new)) > end
    shown = [line[:_LINE_CHARS] for line in diff[:_SHOWN_LINES]] + ["…"] * is_cut
    return [len(old), len(new), "\n".join(shown)]
