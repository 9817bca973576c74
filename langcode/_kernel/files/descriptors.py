"""Finds the files that this process has open for writing."""

from __future__ import annotations

import contextlib
import os
import stat
import sys

_DESCRIPTORS = 256
"""How many descriptor numbers are tried on a system that has no /dev/fd to list them."""

Descriptor = tuple[int, int, int]
"""A descriptor's number, and the device and the inode of its file."""

of_journals: set[int] = set()
"""The descriptors that journals in this process have open. They are left out, since no cell opened them."""


def open_for_writing() -> set[Descriptor]:
    """Return the descriptors through which this process can write to a regular file that has not been deleted."""
    found = set()
    for number in map(int, os.listdir("/dev/fd")) if os.path.isdir("/dev/fd") else range(_DESCRIPTORS):
        with contextlib.suppress(OSError):
            status = os.fstat(number)
            if number > 2 and stat.S_ISREG(status.st_mode) and status.st_nlink and _is_writable(number):
                found.add((number, status.st_dev, status.st_ino))
    return {each for each in found if each[0] not in of_journals}


def _is_writable(number: int) -> bool:
    if sys.platform == "win32":  # Windows does not tell a descriptor's mode.
        return True
    else:  # noqa: RET505
        import fcntl

        return bool(fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE)


def by_inode() -> dict[tuple[int, int], int]:
    """Map the device and inode of each file that is open for writing to one of its descriptors."""
    return {(device, inode): number for number, device, inode in open_for_writing()}
