"""Lists the system calls that the filter pauses, and reads a paused call's paths from the calling process."""

from __future__ import annotations

import ctypes
import errno
import os
import socket
import stat
import struct
import sys
from typing import NamedTuple

OPEN, CREATE, REMOVE, MOVE, LINK = "open", "create", "remove", "move", "link"
WRITE, ADJUST, BIND, CONNECT = "write", "adjust", "bind", "connect"


class Form(NamedTuple):
    """What a system call does, and where its arguments are.

    Attributes:
        action: One of the constants above. `WRITE` changes a file's content or times without opening it, and `ADJUST`
            changes its mode, owner or attributes.
        paths: For each path, the indexes of two arguments: the descriptor that the path is relative to, and the
            path's text. An index is None if the call has no such argument.
        flags: The index of the argument that has the flags, if any.
        follows: Whether a link at the end of the first path is followed, unless the flags say otherwise.
    """

    action: str
    paths: tuple[tuple[int | None, int | None], ...]
    flags: int | None = None
    follows: bool = False


_PATH, _AT, _DESCRIPTOR = ((None, 0),), ((0, 1),), ((0, None),)
FORMS = {
    "open": Form(OPEN, _PATH, 1, True),
    "creat": Form(OPEN, _PATH, None, True),
    "openat": Form(OPEN, _AT, 2, True),
    "openat2": Form(OPEN, _AT, 2, True),
    **dict.fromkeys(("mkdir", "mknod"), Form(CREATE, _PATH)),
    **dict.fromkeys(("mkdirat", "mknodat"), Form(CREATE, _AT)),
    "symlink": Form(CREATE, ((None, 1),)),
    "symlinkat": Form(CREATE, ((1, 2),)),
    **dict.fromkeys(("unlink", "rmdir"), Form(REMOVE, _PATH)),
    "unlinkat": Form(REMOVE, _AT),
    "rename": Form(MOVE, ((None, 0), (None, 1))),
    "renameat": Form(MOVE, ((0, 1), (2, 3))),
    "renameat2": Form(MOVE, ((0, 1), (2, 3)), 4),
    "link": Form(LINK, ((None, 0), (None, 1))),
    "linkat": Form(LINK, ((0, 1), (2, 3)), 4),
    **dict.fromkeys(("truncate", "truncate64", "utime", "utimes"), Form(WRITE, _PATH, None, True)),
    "futimesat": Form(WRITE, _AT, None, True),
    "utimensat": Form(WRITE, _AT, 3, True),
    **dict.fromkeys(("chmod", "chown", "setxattr", "removexattr"), Form(ADJUST, _PATH, None, True)),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), Form(ADJUST, _PATH)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), Form(ADJUST, _DESCRIPTOR)),
    "fchmodat": Form(ADJUST, _AT, None, True),
    "fchmodat2": Form(ADJUST, _AT, 3, True),
    "fchownat": Form(ADJUST, _AT, 4, True),
    **dict.fromkeys(("setxattrat", "removexattrat"), Form(ADJUST, _AT, 2, True)),
    "bind": Form(BIND, ()),
    "connect": Form(CONNECT, ()),
}
WRITE_FLAGS = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)
NO_REPLACING, EXCHANGE = 1, 2

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW = 2**32 - 100, 0x100, 0x400
_PATH_BYTES, _MAX_LINKS = 4096, 40
_NEW_ONLY = os.O_CREAT | os.O_EXCL


def opens_new_only(flags: int) -> bool:
    """Whether an `open` with these flags fails if anything is at the path already, even a link."""
    return flags & _NEW_ONLY == _NEW_ONLY


class PausedCallReader:
    """Reads the arguments of paused calls. It reuses one buffer, so each thread needs a reader of its own."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_PATH_BYTES + 1)
        self._ours = (ctypes.c_size_t * 2)(ctypes.addressof(self._buffer), 0)
        self._theirs = (ctypes.c_size_t * 2)()
        self._read = ctypes.CDLL(None, use_errno=True).process_vm_readv
        self._one, self._none = ctypes.c_ulong(1), ctypes.c_ulong(0)
        self._encoding = sys.getfilesystemencoding()
        self.is_in_sandbox = True
        """Whether the paused process may have mounts of its own."""
        self._folders: dict[str, str | None] = {}

    def forget_folders(self) -> None:
        """Forget the real paths of folders. Call this when a folder or a link may have changed."""
        self._folders.clear()

    def memory(self, pid: int, address: int, size: int) -> int:
        """Copy a process's memory into the buffer, and return how many bytes were read. Raises `OSError`."""
        self._ours[1], self._theirs[0], self._theirs[1] = size, address, size
        count: int = self._read(pid, self._ours, self._one, self._theirs, self._one, self._none)
        if count < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return count

    def flags(self, pid: int, name: str, form: Form, arguments: tuple[int, ...]) -> int:
        if name == "openat2":
            self.memory(pid, arguments[2], 8)
            return int(struct.unpack_from("Q", self._buffer)[0])
        if name == "creat":
            return os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        return 0 if form.flags is None else arguments[form.flags] & 0xFFFFFFFF

    def paths(self, pid: int, form: Form, flags: int, arguments: tuple[int, ...]) -> list[str | None]:
        """Return the call's real paths, as the process sees them. None stands for a pipe or a missing folder."""
        if form.action == OPEN:
            follows = not flags & os.O_NOFOLLOW and not opens_new_only(flags)
        elif form.action == LINK:
            follows = bool(flags & _AT_SYMLINK_FOLLOW)
        else:
            follows = form.follows and not flags & _AT_SYMLINK_NOFOLLOW
        found: list[str | None] = []
        for folder, text in form.paths:
            given = self._text(pid, arguments[text]) if text is not None and arguments[text] else ""
            descriptor = _AT_FDCWD if folder is None else arguments[folder] & 0xFFFFFFFF
            found.append(self.resolve(pid, descriptor, given, follows and not found))
        return found

    def _text(self, pid: int, address: int) -> str:
        self._buffer[self.memory(pid, address, _PATH_BYTES)] = b"\0"
        return self._buffer.value.decode(self._encoding, "surrogateescape")

    def resolve(self, pid: int, descriptor: int, given: str, follows: bool) -> str | None:
        """Return the real path of `given`, which is relative to one of the process's descriptors, or None."""
        if given[:1] != "/":
            start = _target(f"/proc/{pid}/cwd" if descriptor == _AT_FDCWD else f"/proc/{pid}/fd/{descriptor}")
            if start is None or not given:
                return start
            given = f"{start}/{given}"
        folder, _, name = given.rstrip("/").rpartition("/")
        if name in ("", ".", ".."):
            return self._walk(pid, given)
        real = self._folders.get(folder) or self._walk(pid, folder)
        if real is None:
            return None
        if not folder.startswith(("/proc", "/dev")):  # /proc/self and /dev/fd differ between processes.
            self._folders[folder] = real
        path = f"{real}/{name}" if real != "/" else f"/{name}"
        return self._walk(pid, path) if follows and self._is_link(pid, path) else path

    def _is_link(self, pid: int, path: str) -> bool:
        place = _place(pid, path) if self.is_in_sandbox or path.startswith("/proc") else path
        # `access` answers without the cost of an exception, and most paths that are written are new.
        return os.access(place, os.F_OK, follow_symlinks=False) and stat.S_ISLNK(os.lstat(place).st_mode)

    def _walk(self, pid: int, given: str) -> str | None:
        """Do `realpath` with the process's own mounts. Returns None if any part but the last is missing."""
        real, pending, links = "", given.split("/")[::-1], 0
        while pending:
            name = pending.pop()
            if name == "..":
                real = real.rpartition("/")[0]
            elif name not in ("", "."):
                real += "/self" if real == "/proc" and name == "thread-self" else f"/{name}"
                try:
                    target = None if real == "/proc/self" else os.readlink(_place(pid, real))
                except OSError as error:
                    if error.errno != errno.EINVAL and (pending or error.errno != errno.ENOENT):
                        return None
                    continue
                if target is not None:
                    if (links := links + 1) > _MAX_LINKS or (real[:6] == "/proc/" and not _is_path(target)):
                        return None
                    real = "" if target[0] == "/" else real.rpartition("/")[0]
                    pending += target.split("/")[::-1]
        return real or "/"

    def address(self, pid: int, arguments: tuple[int, ...]) -> tuple[str, int | None]:
        """Return the host and port of a `bind` or `connect`, or a Unix socket's path and None, or else "" and None."""
        size = self.memory(pid, arguments[1], min(arguments[2] & 0xFFFFFFFF, 128))
        data = self._buffer.raw[:size]
        family, port = int.from_bytes(data[:2], sys.byteorder), int.from_bytes(data[2:4], "big")
        if family == socket.AF_UNIX:
            return os.fsdecode(data[2:].partition(b"\0")[0]), None
        if family == socket.AF_INET and len(data) >= 8:
            return socket.inet_ntop(family, data[4:8]), port
        if family == socket.AF_INET6 and len(data) >= 24:
            return f"[{socket.inet_ntop(family, data[8:24])}]", port
        return "", None

    def socket_path(self, pid: int, given: str, follows: bool) -> str | None:
        return self.resolve(pid, _AT_FDCWD, given, follows)


def _place(pid: int, path: str) -> str:
    """Return the path through which the supervisor reaches what process `pid` sees at `path`."""
    return f"/proc/{pid}{path[10:]}" if path.startswith("/proc/self/") else f"/proc/{pid}/root{path}"


def _is_path(target: str) -> bool:
    """Whether the target of a link in /proc is a usable path. For a pipe or a deleted file it is not."""
    return target[:1] == "/" and not target.endswith(" (deleted)")


def _target(link: str) -> str | None:
    try:
        target = os.readlink(link)
    except FileNotFoundError:  # The descriptor is not open.
        return None
    return target if _is_path(target) else None
