"""How a checkpoint holds the file objects that `open` returns: by path, mode and position, without the content."""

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
from ..introspection import is_a, portable_path
from ..transfer.wire import Refusal

PLAIN = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
"""The classes that `open` returns. Other file objects, such as a `GzipFile`, have state that cannot be copied."""
OPEN_FILE = "it holds an open file"
"""The reason to report for a variable with an open file that cannot be copied."""
_NEWLINES = ("", "\n", "\r", "\r\n")


_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""The random name by which copies know each file object. It is weak, so that a file that a cell drops still closes."""
_writers: list[weakref.ref[Any]] = []
"""The file objects that were open for writing when the heap was last searched."""
_searched: set[Descriptor] = set()
"""The descriptors that were open for writing when the heap was last searched for file objects."""


class OpenFile(NamedTuple):
    """What is needed to find a file object again, or to open another like it.

    Attributes:
        token: Identifies the file object in the kernel that has it.
        path: The file's path, which is relative if it is in the session's folder.
        name: The file object's `name` attribute.
        mode: The mode to pass to `open`.
        options: Further arguments for `open`.
        position: What `tell` returned, or None for a writer at the end of its file. Such a writer continues at
            the end. So if the file itself is not restored, the writer does not overwrite what has been added.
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
    except OSError:  # `tell` is disabled on a text file while a loop or `next` reads its lines.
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
    """Return a file object's `FileIO`, or None if a layer with its own state is in between, as with `gzip.open`."""
    buffer = file.buffer if type(file) is io.TextIOWrapper else file
    raw = getattr(buffer, "raw", buffer) if type(buffer) in PLAIN else None
    return raw if type(raw) is io.FileIO else None


def _newline_of(file: Any, position: int) -> str | None:
    """Return the `newline` that a text file was opened with. No attribute has it, but the file refers to the string."""
    file.seek(position)  # Drop the text that was read ahead, which could be mistaken for that string.
    return next((each for each in gc.get_referents(file) if type(each) is str and each in _NEWLINES), None)


def path_of(file: Any) -> str | None:
    """Return the present real path of an open file, or None if it is deleted or is not a regular file."""
    with contextlib.suppress(Exception):
        status = os.fstat(file.fileno())
        for path in (f"/proc/self/fd/{file.fileno()}", file.name):
            with contextlib.suppress(OSError, TypeError):
                real = os.fsdecode(os.path.realpath(path))
                if stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.stat(real)):
                    return real
    return None


def find(described: OpenFile, root: str) -> Any:
    """Return the original file object, if this kernel still has it open on the file that is now at its path."""
    path = os.path.realpath(os.path.join(root, described.path))
    for file, token in list(_tokens.items()):
        if token == described.token and path_of(file) == path:
            return file
    return None


def reopen(described: OpenFile, root: str, *, may_overwrite: bool) -> Any:
    """Return the described file object at its old position. If it was closed, open it again without truncating.

    Without `may_overwrite`, as in a forked session, a file is opened only for reading or appending.
    """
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
    """Seek to the described position. Seeking to the end first drops bytes that were read ahead and may be stale."""
    file.seek(0, os.SEEK_END)
    if described.position is not None:
        file.seek(described.position)


def writers(descriptors: set[Descriptor]) -> list[Any]:
    """Return the file objects that write to these descriptors, with each wrapper before the object that it wraps."""
    numbers = {number for number, _, _ in descriptors}
    # Searching the heap is slow, so the last result is reused if it is still true. If a writer has closed, it may
    # not be: another may have opened the same file with the same descriptor number.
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
    """Return the descriptor number of a file object that is open for writing, and otherwise None."""
    with contextlib.suppress(Exception):
        if file.writable():
            return int(file.fileno())
    return None


def flush_all() -> set[Descriptor]:
    """Flush the kernel's ordinary file objects, and return the descriptors that are open for writing."""
    descriptors = open_for_writing()
    for file in writers(descriptors):
        with contextlib.suppress(Exception):
            if type(file) in PLAIN:  # Flushing a compressor would change the bytes that it writes.
                file.tell()  # This raises while a loop reads the lines, when a flush would lose the position.
                file.flush()
    return descriptors
