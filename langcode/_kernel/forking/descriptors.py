"""Lists this process's open file descriptors, and stops a fork from sharing them with the original."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import io
import os
import socket
import stat
from collections.abc import Iterator
from typing import NamedTuple

_HARMLESS_DEVICES = {"/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"}


def list_open() -> set[int]:
    """Return the open descriptors, without the one that is opened just to list them."""
    return {number for number in map(int, os.listdir("/dev/fd")) if is_open(number)}


def is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def as_socket(descriptor: int) -> Iterator[socket.socket]:
    """Yield a socket object for a descriptor, to read its addresses. The descriptor stays open afterwards.

    `SOCK_NONBLOCK` stops the constructor from changing the descriptor's blocking mode.
    """
    view = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        yield view
    finally:
        view.detach()


def replace(descriptor: int, fresh: int) -> None:
    """Make `descriptor` refer to the file that `fresh` refers to, and close `fresh`."""
    os.dup2(fresh, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(fresh)


class OpenDescriptor(NamedTuple):
    """What a descriptor referred to at one moment. `target` is a path, or a name such as "pipe:[123]"."""

    descriptor: int
    target: str
    mode: int
    inode: int
    flags: int
    offset: int
    locked: bool

    @property
    def is_still_open(self) -> bool:
        """Whether the descriptor still refers to the same file.

        A library's fork handler may have closed it, and its number may have been used again.
        """
        return is_open(self.descriptor) and os.fstat(self.descriptor).st_ino == self.inode

    @property
    def is_on_disk(self) -> bool:
        return stat.S_ISREG(self.mode) or stat.S_ISDIR(self.mode)

    @property
    def is_writable(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY


def survey(descriptors: set[int]) -> list[OpenDescriptor]:
    """Describe each descriptor. Devices that are safe to share, such as /dev/null, are left out."""
    files = []
    for descriptor in sorted(descriptors):
        try:
            target = os.readlink(f"/proc/self/fd/{descriptor}")
            if target in _HARMLESS_DEVICES:
                continue
            mode, inode = os.fstat(descriptor)[:2]
            flags, offset, locked = fcntl.fcntl(descriptor, fcntl.F_GETFL), 0, False
            if (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and not flags & os.O_PATH:
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                with open(f"/proc/self/fdinfo/{descriptor}", "rb") as info:
                    locked = b"lock:" in info.read()
            files.append(OpenDescriptor(descriptor, target, mode, inode, flags, offset, locked))
        except OSError:
            if is_open(descriptor):  # Otherwise another thread has just closed it.
                raise
    return files


def internal_pipes(files: list[OpenDescriptor]) -> list[list[OpenDescriptor]]:
    """Return the ends of each pipe that has both ends in this process. Libraries use these to wake threads."""
    ends: dict[str, list[OpenDescriptor]] = {}
    for file in files:
        if file.target.startswith("pipe:"):
            ends.setdefault(file.target, []).append(file)
    return [pipe for pipe in ends.values() if len({end.is_writable for end in pipe}) == 2]


def flush_python_files() -> None:
    """Flush every open file object. This searches all objects, so it is slow when there are many."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for candidate in gc.get_objects():
        if type(candidate) in kinds:
            with contextlib.suppress(Exception):
                candidate.flush()


def make_private(files: list[OpenDescriptor]) -> None:
    """In a fork, replace each descriptor with one that the original process does not share.

    A file is opened again at its recorded offset. An internal pipe becomes a new pipe. A socket, or a pipe to
    another process, becomes a closed connection, so that the fork cannot take the original's data.
    """
    files = [file for file in files if file.is_still_open]
    pipes = internal_pipes(files)
    for pipe in pipes:
        read, write = os.pipe()
        for end in pipe:
            replace(end.descriptor, os.dup(write if end.is_writable else read))
            fcntl.fcntl(end.descriptor, fcntl.F_SETFL, end.flags)
        os.close(read)
        os.close(write)
    for file in files:
        if file.is_on_disk and not file.flags & os.O_PATH:
            flags = file.flags & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC)
            replace(file.descriptor, os.open(f"/proc/self/fd/{file.descriptor}", flags))
            os.lseek(file.descriptor, file.offset, os.SEEK_SET)
        elif stat.S_ISSOCK(file.mode) or (stat.S_ISFIFO(file.mode) and not any(file in p for p in pipes)):
            dead, peer = socket.socketpair()
            peer.close()
            replace(file.descriptor, dead.detach())
