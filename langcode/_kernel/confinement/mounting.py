"""Shows the user's folders in a sandbox that was started ahead, before anyone knew which folders it would need.

bubblewrap makes mounts only as it starts, and no process in a sandbox can see the host's files or mount anything. So a
short-lived fork of the host's supervisor does it from outside, before the sandbox's first cell. It needs Linux 5.12.
"""

from __future__ import annotations

import fcntl
import os
import resource
import stat
import struct
from collections.abc import Mapping

from ..process import libc, tags
from ..process.link import Link

NS_GET_USERNS = 0xB701
"""The `ioctl` request that opens the user namespace which owns another namespace."""
_CLONE_NEWNS = 0x20000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
"""System calls that older C libraries have no function for."""
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = 1, 4
_READ_ONLY, _NO_SETUID, _NO_DEVICES = 1, 2, 4


def start(tag: int, pid: int, paths: Mapping[str, bool], reply: int) -> None:
    """Fork a process that makes the mounts, and do not wait for it.

    Args:
        tag: The sandbox's tag. The new process takes it, so that it ends with the sandbox if it hangs.
        pid: The sandbox's first process.
        paths: For each path to show, whether the sandbox may write it.
        reply: A link on which the process sends `{"error": None}`, or the reason for a failure. After a failure,
            the sandbox is half made and must not be used.
    """
    if os.fork():
        return
    try:
        tags.apply(tag)
        os.dup2(reply, 0)
        os.closerange(3, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        link = Link(0)
        try:
            _mount(pid, paths)
        except OSError as error:
            link.send({"error": str(error)})
        else:
            link.send({"error": None})
    finally:
        os._exit(0)


def _mount(pid: int, paths: Mapping[str, bool]) -> None:
    """Make the mounts as bubblewrap would. The descriptors are left for the exit to close."""
    sandbox = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    # A mount can be copied only by the owner of its namespace, so this process takes a namespace of its own, with
    # the same mounts as the host's. It keeps that open, since Linux takes milliseconds to free one.
    libc.call("setns", fcntl.ioctl(sandbox, NS_GET_USERNS), 0)
    libc.call("unshare", _CLONE_NEWNS)
    os.open("/proc/self/ns/mnt", os.O_RDONLY)
    copies = {path: _copy_mounts(path, is_writable) for path, is_writable in paths.items()}
    libc.call("setns", sandbox, 0)
    _change_mount(_AT_FDCWD, b"/", 0, clear=_READ_ONLY)
    for path, copy in copies.items():
        os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
        if stat.S_ISDIR(os.fstat(copy).st_mode):
            os.mkdir(path, 0o755)
        else:
            os.mknod(path)
        libc.call("syscall", _MOVE_MOUNT, copy, b"", _AT_FDCWD, os.fsencode(path), _MOVE_MOUNT_F_EMPTY_PATH)
    _change_mount(_AT_FDCWD, b"/", 0, add=_READ_ONLY)


def _copy_mounts(path: str, is_writable: bool) -> int:
    """Return a descriptor for a new mount of the path, with all the mounts below it. It is not attached anywhere."""
    copy = libc.call("syscall", _OPEN_TREE, _AT_FDCWD, os.fsencode(path), _OPEN_TREE_CLONE | _AT_RECURSIVE)
    restrictions = _NO_SETUID | _NO_DEVICES | (0 if is_writable else _READ_ONLY)
    _change_mount(copy, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, add=restrictions)
    return copy


def _change_mount(descriptor: int, path: bytes, flags: int, *, add: int = 0, clear: int = 0) -> None:
    attributes = struct.pack("4Q", add, clear, 0, 0)  # This is `struct mount_attr`.
    libc.call("syscall", _MOUNT_SETATTR, descriptor, path, flags, attributes, len(attributes))
