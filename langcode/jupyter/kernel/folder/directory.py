"""Reaching what is in a folder without ever following a link out of it."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import Any

_BY_DESCRIPTOR = os.open in os.supports_dir_fd
_NO_LINK = getattr(os, "O_NOFOLLOW", 0)
_JUNCTION = 0xA0000003
"""The tag of Windows' link to a folder, which `lstat` reports as a folder."""


class Directory:
    """An open directory. Names are looked up in its descriptor, so swapping it for a link has no effect.

    Windows has no such descriptors. There each step of a path is checked, which suffices without a sandbox.
    """

    def __init__(self, path: str, descriptor: int | None) -> None:
        self._path, self.descriptor = path, descriptor

    def at(self, name: str) -> str:
        """What to pass, with `dir_fd=self.descriptor`, to a function of `os`."""
        return name if self.descriptor is not None else os.path.join(self._path, name)

    def names(self) -> list[str]:
        return os.listdir(self._path if self.descriptor is None else self.descriptor)

    def stamp(self, name: str) -> tuple[int, ...]:
        """Mode, size, time of modification, inode and time of change. Any change to a file alters one.

        A folder's stamp is its mode alone, since the rest follows what is in it.
        """
        status = os.lstat(self.at(name), dir_fd=self.descriptor)
        mode = status.st_mode
        if stat.S_ISDIR(mode):
            if getattr(status, "st_reparse_tag", 0) != _JUNCTION:
                return mode, 0, 0, 0, 0
            mode = stat.S_IFLNK
        return mode, status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns

    def open(self, name: str, flags: int, mode: int = 0o600) -> int:
        """Open something that is not a link. A named pipe in its place does not block."""
        flags |= _NO_LINK | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
        return os.open(self.at(name), flags, mode, dir_fd=self.descriptor)

    def set_mode(self, name: str, mode: int) -> None:
        """Change the permissions of a folder in this one."""
        if _BY_DESCRIPTOR:
            try:
                os.chmod(name, mode, dir_fd=self.descriptor, follow_symlinks=False)
            except (NotImplementedError, ValueError):  # An old C library cannot, and none can for a link.
                with self.enter(name) as folder:
                    os.chmod(folder.descriptor or 0, mode)

    @contextlib.contextmanager
    def enter(self, name: str) -> Iterator[Directory]:
        if not _BY_DESCRIPTOR:
            if not stat.S_ISDIR(self.stamp(name)[0]):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            yield Directory(self.at(name), None)
            return
        descriptor = self.open(name, os.O_RDONLY | getattr(os, "O_DIRECTORY", 0))
        try:
            yield Directory("", descriptor)
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def parent_of(self, path: str) -> Iterator[tuple[Directory, str]]:
        """The directory that holds a path below this one, and its name there."""
        *folders, name = path.split("/")
        with contextlib.ExitStack() as stack:
            directory = self
            for folder in folders:
                directory = stack.enter_context(directory.enter(folder))
            yield directory, name


def open_root(root: str) -> contextlib.AbstractContextManager[Directory]:
    """Open the working folder, given by its real path, and make it again if a cell removed it."""
    if os.path.realpath(root) != root:
        raise OSError(errno.ELOOP, "the working folder has been replaced by a link")
    os.makedirs(root, exist_ok=True)
    return Directory("", None).enter(root)


def reason_for(error: Any) -> str:
    """Why an operation failed, as a phrase."""
    text = str(getattr(error, "strerror", None) or error)
    return text[:1].lower() + text[1:]
