"""Reads, writes and describes files for the host, in the kernel and with the kernel's rights.

There are two callers:

- The adapters of agent frameworks (`frontends/_system.py`) may use any path that a cell could. They call the
  functions in the first half of this module.
- `jupyter.files` (`jupyter/_workspace/working_folder.py`) is confined to the working folder. The functions in the
  second half check the path with `_confine`, and then use the same code.

An upload by `jupyter.files` is also written to a draft that is renamed at the end, because it is promised to arrive
whole or not at all. A framework's write stands for a command such as `cat > path`, so it writes in place: the file
keeps its owner and hard links, and a read-only file is refused.

No file stays open between two calls, because an open file would prevent an exact checkpoint.

`list_files` shares its stamps with the scan of `files/scanning.py`, but not its walk, because the two differ in
trust. A scan may run in the host, with the host's rights, so it never follows a link, and it must know which folders
it could not see. `list_files` can reach nothing that a cell could not, so it follows links to files and skips what
it cannot read.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from typing import IO, Optional

from ..files.audit_hook import not_reported
from ..files.tree import full_stamp, is_within, working_folder
from .wire import CHUNK_BYTES, Refusal

MAX_FILES = 100_000
_CLOCK_TICK_SECONDS = 0.011
"""Linux stamps files with a clock that advances only 100 to 1,000 times a second."""

Description = tuple[str, bool, Optional[int], float, str]
"""A path, whether it is a folder, its size if it is an ordinary file, its time of modification, and its stamp."""


# Any path


def home() -> str:
    """Return the real path of the folder that the kernel started in, even if a cell has changed folder since."""
    return str(os.path.realpath(sys.modules["IPython"].get_ipython().history_manager.dir_hist[0]))


def read(path: str, offset: int) -> tuple[Description, bytes]:
    """Return a file's description and its chunk at `offset`. The description shows a change between two chunks."""
    with open(_open(path, os.O_RDONLY), "rb") as file:
        file.seek(offset)
        chunk = file.read(CHUNK_BYTES)
        return _description(path, os.fstat(file.fileno())), chunk


def write(path: str, offset: int, chunk: bytes) -> None:
    """Write a chunk in place. The chunk at offset 0 creates or empties the file, and creates missing folders."""
    with _open_for_chunk(path, offset) as file:
        file.write(chunk)


def describe(path: str) -> Description:
    return _description(path, os.stat(path))


def list_folder(path: str) -> list[Description]:
    """Describe the files and folders that are directly in a folder, in the order of their names."""
    entries = []
    for name in sorted(os.listdir(path)):
        try:
            entries.append(describe(os.path.join(path, name)))
        except OSError:  # A broken link.
            entries.append((os.path.join(path, name), False, None, 0, ""))
    return entries


def remove(path: str) -> bool:
    """Remove a file, a link or a whole folder. Returns False, and removes nothing, if the working folder would go."""
    if os.path.islink(path) or not os.path.isdir(path):
        os.unlink(path)
    elif is_within(home(), os.path.realpath(path)):
        return False
    else:
        shutil.rmtree(path)
    return True


def make_folder(path: str) -> None:
    os.makedirs(path, exist_ok=True)


def exists(path: str) -> bool:
    return os.path.exists(path)


def realpath(path: str) -> str:
    return os.path.realpath(path)


def _description(path: str, status: os.stat_result) -> Description:
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    return path, stat.S_ISDIR(status.st_mode), size, status.st_mtime, str(full_stamp(status))


def _check_is_file(path: str) -> int:
    """Return the mode of an ordinary file. Raises `OSError` for anything else."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "it is a folder")
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "it is not an ordinary file")
    return mode


def _open(path: str, flags: int) -> int:
    """Open an ordinary file, and refuse anything else. Opening a named pipe, for example, would wait for ever."""
    with contextlib.suppress(FileNotFoundError):
        _check_is_file(path)
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0), 0o666)


@contextlib.contextmanager
def _open_for_chunk(path: str, offset: int, *, is_draft: bool = False) -> Iterator[IO[bytes]]:
    """Open a file at `offset`, creating it for the first chunk. A draft must be a new file, and is never a link."""
    flags = os.O_WRONLY | (getattr(os, "O_NOFOLLOW", 0) if is_draft else 0)
    if offset == 0:
        flags |= os.O_CREAT | (os.O_EXCL if is_draft else os.O_TRUNC)
        # If a file has the name of one of the folders, opening gives the clearer error.
        with contextlib.suppress(FileExistsError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(_open(path, flags), "wb") as file:
        file.seek(offset)
        yield file


# Confined to the working folder. `root` is as in `working_folder`, and `path` is relative to that folder.


def download(root: str | None, path: str, offset: int) -> tuple[Description, bytes]:
    """Do `read` in the working folder."""
    return read(_confine(root, path), offset)


def upload(root: str | None, path: str, transfer: str, offset: int, more: bool, chunk: bytes) -> None:
    """Write a chunk to the transfer's draft. Unless `more` chunks follow, the draft then replaces the file."""
    target = _confine(root, path)
    mode = stat.S_IMODE(_check_is_file(target)) if os.path.lexists(target) else None
    draft = _draft(target, transfer)
    with not_reported():
        with _open_for_chunk(draft, offset, is_draft=True) as file:
            # The mode comes before the content, which may be private. The next chunk must still be able to open it.
            if mode is not None:
                os.chmod(draft, mode | stat.S_IWUSR if more else mode)
            file.write(chunk)
        if not more:
            os.replace(draft, target)


def abandon_upload(root: str | None, path: str, transfer: str) -> None:
    """Delete the draft of an upload that will not be finished."""
    with not_reported():
        os.unlink(_draft(_confine(root, path), transfer))


def delete(root: str | None, path: str) -> None:
    """Delete a file. If it is a link, the link goes and its target stays."""
    folder, name = os.path.split(path)
    target = os.path.join(_confine(root, folder), name)
    if not os.path.islink(target):
        _check_is_file(target)
    with not_reported():
        os.unlink(target)


def list_files(root: str | None, path: str, hidden: bool) -> list[Description]:
    """Describe the files in a folder and below it, by paths relative to the working folder.

    `hidden` includes the names that start with a dot, and `__pycache__`.
    """
    root = working_folder(root)
    start, prefix = _confine(root, path), os.path.join(root, "")
    if start == root and not os.path.exists(root):  # A cell removed the working folder.
        return []
    os.scandir(start).close()  # The walk skips folders that it cannot open, which would hide a mistyped name.
    found: list[Description] = []
    newest = 0.0
    for file, status in _walk(root, start, hidden):
        if len(found) == MAX_FILES:
            raise Refusal(f"it holds more than {MAX_FILES:,} files. List a folder inside it")
        found.append(_description(file[len(prefix) :].replace(os.sep, "/"), status))
        newest = max(newest, status.st_ctime)
    # Wait for the file system's clock to advance, so that a write just after this listing gets a new stamp.
    time.sleep(min(max(newest + _CLOCK_TICK_SECONDS - time.time(), 0), _CLOCK_TICK_SECONDS))
    return found


def _confine(root: str | None, path: str) -> str:
    """Return the real path of something in the working folder. Raises `Refusal` if `..` or a link leads out."""
    root = working_folder(root)
    real = os.path.realpath(os.path.join(root, path))
    if not is_within(real, root):
        raise Refusal("it leads outside the working folder")
    return real


def _draft(target: str, transfer: str) -> str:
    return os.path.join(os.path.dirname(target), f".{transfer}.part")


def _walk(root: str, start: str, hidden: bool) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each file below `start`. A link counts if it points to a file in the working folder."""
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
                            _confine(root, entry.path)
                        yield entry.path, entry.stat()
