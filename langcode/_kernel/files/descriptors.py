"""The files that this process has open for writing."""

from __future__ import annotations

import contextlib
import os
import stat
import sys

_DESCRIPTORS = 256
"""How many are tried where the system does not list them."""

Descriptor = tuple[int, int, int]
"""Its number, and the device and the inode of its file."""

of_journals: set[int] = set()
"""The descriptors of a journal that is kept in this process. They are no cell's."""


def open_for_writing() -> set[Descriptor]:
    """The descriptors of the regular files, with a name, that this process can write to."""
    found = set()
    for number in map(int, os.listdir("/dev/fd")) if os.path.isdir("/dev/fd") else range(_DESCRIPTORS):
        with contextlib.suppress(OSError):
            status = os.fstat(number)
            if number > 2 and stat.S_ISREG(status.st_mode) and status.st_nlink and _is_writable(number):
                found.add((number, status.st_dev, status.st_ino))
    return {each for each in found if each[0] not in of_journals}


def _is_writable(number: int) -> bool:
    if sys.platform == "win32":  # It cannot be asked. `writers` asks the file objects.
        return True
    else:  # noqa: RET505
        import fcntl

        return bool(fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE)


def by_inode() -> dict[tuple[int, int], int]:
    """The same files, each with one of its descriptors."""
    return {(device, inode): number for number, device, inode in open_for_writing()}
