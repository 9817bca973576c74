"""Log files: the one kind of file that may be open for writing when a kernel is forked.

Any number of processes can append lines of text to a file. That is not so for a compressor or an archive,
which also opens its file for appending, and whose later bytes depend on its earlier ones. So a file counts
as a log only if the text file that `open` made for it is found.
"""

from __future__ import annotations

import gc
import io
import logging
import os
import weakref
from collections.abc import Iterable
from typing import Any

from .descriptors import OpenDescriptor

_known: weakref.WeakSet[Any] = weakref.WeakSet()
_not_logs: set[tuple[int, int]] = set()
"""The descriptor and inode of files that a search of the whole heap has already failed to find."""


def flush(files: list[OpenDescriptor], namespace: dict[str, Any]) -> set[int]:
    """Flush the logs among these files, so that no fork writes their text again, and return their descriptors."""
    appended = {
        file.descriptor: (file.descriptor, file.inode)
        for file in files
        if file.is_on_disk and file.is_writable and file.flags & os.O_APPEND
    }
    _not_logs.intersection_update(appended.values())
    if not appended:
        return set()
    handlers = [reference() for reference in logging._handlerList]  # type: ignore[attr-defined]
    found = _text_files([*_known, *namespace.values(), *(getattr(each, "stream", None) for each in handlers)])
    if any(number not in found and key not in _not_logs for number, key in appended.items()):
        found.update(_text_files(gc.get_objects()))
        _not_logs.update(key for number, key in appended.items() if number not in found)
    logs = appended.keys() & found.keys()
    for number in logs:
        found[number].flush()
        _known.add(found[number])
    return logs


def _text_files(candidates: Iterable[Any]) -> dict[int, Any]:
    found = {}
    for file in candidates:
        if type(file) is io.TextIOWrapper and type(file.buffer) in (io.BufferedWriter, io.BufferedRandom):
            raw = file.buffer.raw
            if type(raw) is io.FileIO and not raw.closed:
                found[raw.fileno()] = file
    return found
