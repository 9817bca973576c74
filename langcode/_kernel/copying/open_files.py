"""File objects from `open`. A checkpoint holds each one's path, mode and position, and not its content."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import stat
import uuid
import weakref
from typing import Any, NamedTuple

from ..files.descriptors import Descriptor, open_for_writing
from ..transfer.wire import Refusal
from .variables import is_a, portable_path

PLAIN = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
OPEN_FILE = "it holds an open file"
"""The reason why a value is uncopied."""
_NEWLINES = ("", "\n", "\r", "\r\n")


_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""What copies call each file object. A file that a cell lets go of must close, so nothing here keeps it alive."""
_writers: list[weakref.ref[Any]] = []
_searched: set[Descriptor] = set()
"""The descriptors that were open for writing when the heap was last searched for file objects."""


class OpenFile(NamedTuple):
    """How to find a file object again, or to make another like it.

    Attributes:
        options: Further arguments of `open`.
        position: As `tell` gives it, or None for a writer at the end of its file. That one goes on at the end
            even if the file is not put back, where it would otherwise write over a part of what is there.
    """

    token: str
    path: str
    name: Any
    mode: str
    options: dict[str, Any]
    position: int | None


def describe(file: Any, root: str) -> OpenFile:
    """Flush an open file object and describe it. Raises `Refusal` if it could not be opened again."""
    raw = _raw_of(file)
    if raw is None or not isinstance(raw.name, (str, bytes, os.PathLike)) or (path := path_of(file)) is None:
        raise Refusal(OPEN_FILE)
    try:
        position = file.tell()
    except OSError:  # A text file loses count while a loop or `next` reads its lines.
        raise Refusal(f"{OPEN_FILE} whose position is not known") from None
    if file.writable():
        file.flush()
    options: dict[str, Any] = {"buffering": 0 if file is raw else -1}
    if type(file) is io.TextIOWrapper:
        options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline_of(file, position)}
        options["buffering"] = 1 if file.line_buffering else -1
    is_at_end = file.writable() and ("a" in raw.mode or position >= os.fstat(file.fileno()).st_size)
    token, mode = _tokens.setdefault(file, uuid.uuid4().hex), getattr(file, "mode", raw.mode.replace("b", ""))
    return OpenFile(
        token, portable_path(path, root), raw.name, mode, options, None if is_at_end else position
    )


def _raw_of(file: Any) -> Any:
    """The `FileIO` beneath, unless something with a state of its own is in between, as in `gzip.open`."""
    buffer = file.buffer if type(file) is io.TextIOWrapper else file
    raw = getattr(buffer, "raw", buffer) if type(buffer) in PLAIN else None
    return raw if type(raw) is io.FileIO else None


def _newline_of(file: Any, position: int) -> str | None:
    """A text file has no attribute for this argument, but refers to the string."""
    file.seek(position)  # It also refers to the text that it has read ahead, until now.
    return next((each for each in gc.get_referents(file) if type(each) is str and each in _NEWLINES), None)


def path_of(file: Any) -> str | None:
    """The real path at which an open file object's file is now, if it is a regular file that has one."""
    with contextlib.suppress(Exception):
        status = os.fstat(file.fileno())
        for path in (f"/proc/self/fd/{file.fileno()}", file.name):
            with contextlib.suppress(OSError, TypeError):
                real = os.fsdecode(os.path.realpath(path))
                if stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.stat(real)):
                    return real
    return None


def find(described: OpenFile, root: str) -> Any:
    """The very file object, if this kernel still has it open on the file at its path."""
    path = os.path.realpath(os.path.join(root, described.path))
    for file, token in list(_tokens.items()):
        if token == described.token and path_of(file) == path:
            return file
    return None


def reopen(described: OpenFile, root: str, *, may_overwrite: bool) -> Any:
    """The file object at its old position. One that has been closed is opened again, and never truncated."""
    file = find(described, root)
    if file is None:
        if not may_overwrite and "a" not in described.mode and described.mode.strip("rbt"):
            raise Refusal("it holds a file that another session has open for writing")
        path, changing = os.path.join(root, described.path), os.O_TRUNC | os.O_CREAT | os.O_EXCL
        file = open(  # noqa: SIM115
            described.name,
            described.mode,
            opener=lambda _, flags: os.open(path, flags & ~changing),
            **described.options,
        )
        _tokens[file] = described.token
    rewind(file, described)
    return file


def rewind(file: Any, described: OpenFile) -> None:
    """Going by way of the end drops what has been read ahead, which the file may no longer hold."""
    file.seek(0, os.SEEK_END)
    if described.position is not None:
        file.seek(described.position)


def writers(descriptors: set[Descriptor]) -> list[Any]:
    """The file objects that write to these descriptors, each before those that it writes through."""
    numbers = {number for number, _, _ in descriptors}
    # After a writer has closed, another may have opened the same file under the same number.
    if not descriptors <= _searched or any(_number_of(each()) is None for each in _writers):
        heap = gc.get_objects()
        kinds = {kind for kind in set(map(type, heap)) if io.IOBase.__base__ in kind.__mro__}
        _searched.clear()
        _searched.update(open_for_writing())
        files = (each for each in heap if type(each) in kinds and _number_of(each) is not None)
        _writers[:] = map(weakref.ref, files)
    found = [file for file in (each() for each in _writers) if _number_of(file) in numbers]
    return sorted(found, key=lambda file: (not is_a(file, io.TextIOBase), type(file) in PLAIN, _is_raw(file)))


def _is_raw(file: Any) -> bool:
    return type(file) is io.FileIO


def _number_of(file: Any) -> int | None:
    with contextlib.suppress(Exception):
        if file.writable():
            return int(file.fileno())
    return None


def flush_all() -> set[Descriptor]:
    """Write out what file objects have buffered, and return what is open for writing."""
    descriptors = open_for_writing()
    for file in writers(descriptors):
        with contextlib.suppress(Exception):
            if type(file) in PLAIN:  # Flushing a compressor would change the bytes that it writes.
                file.tell()  # It fails while lines are being read, when a flush would lose the position.
                file.flush()
    return descriptors
