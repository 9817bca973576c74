"""Reaches the paths that cells wrote, without following a link that a cell may have put in the way.

A tracker has the host's rights. If a cell replaced the folder `data` with a link to `~/.ssh`, restoring `data/config`
must not write there. For a sandbox, paths are also translated from what the cells see to where they are on the host.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from typing import Any, Optional

PRIVATE = "private"
"""The value in `Tree.mounts` for a folder that exists only inside the sandbox."""

Stamp = Optional[tuple[int, ...]]
"""A path's mode, size, time of modification and inode, or None if nothing is there."""

_OPEN_FOLDERS = 32
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class Tree:
    """The file system as a session's cells see it.

    Attributes:
        root: The working folder.
        mounts: None unless there is a sandbox. For each folder that the sandbox shows, its real path on the host, or
            `PRIVATE` if it has none, or None if cells cannot write there. The longest match counts, and a path with
            no match cannot be reached.
    """

    def __init__(self, root: str, mounts: dict[str, str | None] | None = None) -> None:
        self.root, self.mounts = root, mounts
        self._sandbox_root: int | None = None
        self._real_folders: set[str] = set()
        self._descriptors: dict[tuple[bool, str], int] = {}

    def name(self, path: str) -> str:
        """Return a path as reports show it: relative to the working folder if it is inside, and otherwise absolute."""
        if not is_within(path, self.root):
            return path
        return path[len(self.root) :].lstrip(os.sep).replace(os.sep, "/") or "."

    def is_writable(self, path: str) -> bool:
        """Whether the sandbox, if there is one, lets cells write at this path."""
        return self.mounts is None or self._mount_of(path)[1] is not None

    def is_private(self, path: str) -> bool:
        """Whether the path exists only inside a sandbox."""
        return self.mounts is not None and self._mount_of(path)[1] == PRIVATE

    def is_one_mount(self, first: str, second: str) -> bool:
        """Whether both paths' folders exist and are on one mount, as a rename between them requires."""
        if self.mounts is not None and self._mount_of(first)[0] != self._mount_of(second)[0]:
            return False
        try:
            return len({os.stat(os.path.dirname(self.reach(path))).st_dev for path in (first, second)}) == 1
        except OSError:
            return False

    def _mount_of(self, path: str) -> tuple[str, str | None]:
        assert self.mounts is not None
        while path not in self.mounts and path != "/":
            path = os.path.dirname(path)
        return path, self.mounts.get(path)

    def reach(self, path: str) -> str:
        """Return the path to pass to a function of `os`, which must not follow a link at the end of it.

        The result may be invalid after the next call. Raises `OSError` if a folder on the way is missing or has
        become a link.
        """
        if self.mounts is None:
            folder = path[: path.rfind(os.sep) + 1]
            if folder not in self._real_folders:
                if os.path.normcase(os.path.realpath(folder)) != os.path.normcase(os.path.dirname(path)):
                    raise OSError(errno.ELOOP, "a folder above it has been replaced by a link")
                self._real_folders.add(folder)
            return path
        mount, source = self._mount_of(path)
        if source is None or (source == PRIVATE and self._sandbox_root is None):
            raise OSError(errno.ENOENT, "it is out of the sandbox's reach")
        folder, name = os.path.split(path if source == PRIVATE else source + path[len(mount) :])
        key = source == PRIVATE, folder
        if key not in self._descriptors:
            if len(self._descriptors) >= _OPEN_FOLDERS:
                self.forget_folders()
            self._descriptors[key] = _open_folder(folder, self._sandbox_root if source == PRIVATE else None)
        # A sandboxed cell may swap a folder for a link at any moment. A descriptor keeps pointing at the folder.
        return f"/proc/self/fd/{self._descriptors[key]}/{name}"

    def set_sandbox_root(self, descriptor: int | None) -> None:
        """Take over a descriptor of the sandbox's `/`, to reach its private folders. None closes the old one."""
        self.forget_folders()
        if self._sandbox_root is not None:
            os.close(self._sandbox_root)
        self._sandbox_root = descriptor

    def forget_folders(self) -> None:
        """Forget the folders that `reach` has checked. Call this when a folder may have been moved or replaced."""
        self._real_folders.clear()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def status(self, path: str) -> os.stat_result | None:
        """Return a path's `lstat`, or None if nothing is there. Raises `OSError` if that cannot be found out."""
        try:
            return os.lstat(self.reach(path))
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise

    def names_in(self, folder: str) -> list[str]:
        """List the names in a folder."""
        if self.mounts is None:
            return os.listdir(self.reach(folder))
        return os.listdir(self.reach(os.path.join(folder, ".")))

    def walk(self, path: str) -> list[str]:
        """Return the path and everything below it, each folder before its content."""
        found = [path]
        for each in found:
            if is_folder(self.status(each)):
                found += [os.path.join(each, name) for name in self.names_in(each)]
        return found

    def set_mode(self, path: str, mode: int) -> None:
        """Change the permissions of a path, which must not be a link."""
        if self.mounts is None:
            os.chmod(self.reach(path), stat.S_IMODE(mode))
            return
        descriptor = os.open(self.reach(path), _PATH_ONLY)
        try:
            if not stat.S_ISLNK(os.fstat(descriptor).st_mode):
                os.chmod(f"/proc/self/fd/{descriptor}", stat.S_IMODE(mode))
        finally:
            os.close(descriptor)


_PATH_ONLY = getattr(os, "O_PATH", 0) | getattr(os, "O_NOFOLLOW", 0)


def _open_folder(folder: str, top: int | None) -> int:
    """Open a folder one name at a time, starting from `top` or else `/`, and refuse any link on the way."""
    descriptor = os.open("/", _PATH_ONLY) if top is None else os.dup(top)
    for name in filter(None, folder.split("/")):
        try:
            inner = os.open(name, _PATH_ONLY | getattr(os, "O_DIRECTORY", 0), dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    return descriptor


def working_folder(root: str | None) -> str:
    """Return the real path of a kernel's working folder. The host passes None if it does not know the folder."""
    return os.path.realpath(root or sys.modules["IPython"].get_ipython().starting_dir)


def is_within(path: str, folder: str) -> bool:
    """Whether the path is the folder, or below it."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def is_folder(status: os.stat_result | None) -> bool:
    """Whether this is a real folder. Windows reports a junction as a folder, although it is a link."""
    return (
        status is not None
        and stat.S_ISDIR(status.st_mode)
        and getattr(status, "st_reparse_tag", 0) != 0xA0000003
    )


def stamp_of(status: os.stat_result | None) -> Stamp:
    """Return a path's stamp. A folder's has only its mode, since its size and time change with its content."""
    if status is None:
        return None
    if stat.S_ISDIR(status.st_mode):
        return status.st_mode, 0, 0, 0
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino


def full_stamp(status: os.stat_result) -> tuple[int, ...]:
    """Return a path's stamp with its ctime added, which no program can set back."""
    if stat.S_ISDIR(status.st_mode):
        return status.st_mode, 0, 0, 0, 0
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def reason_for(error: Any) -> str:
    """Return an error's message as a phrase that can follow a colon, such as "permission denied"."""
    text = str(getattr(error, "strerror", None) or error)
    return text[:1].lower() + text[1:]
