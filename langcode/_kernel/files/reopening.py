"""Reopens the files that a restore has created anew, in the kernel that takes over after the restore.

An exact checkpoint is a fork that has kept its descriptors. If a cell deleted one of those files and the restore made
it again, the descriptor still points to the deleted file, and writes through it would be lost.
"""

from __future__ import annotations

import contextlib
import os
import sys

_GONE = " (deleted)"


def reopen(paths: list[str]) -> None:
    """Point the descriptors of deleted files at these paths to the new files. Do the same for the current folder."""
    if sys.platform != "linux":  # Only Linux has exact checkpoints.
        return
    import fcntl

    wanted = {path + _GONE: path for path in paths}
    with contextlib.suppress(OSError, KeyError):
        os.chdir(wanted[os.readlink("/proc/self/cwd")])
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError, KeyError):
            path = wanted[os.readlink(f"/proc/self/fd/{descriptor}")]
            fresh = os.open(path, fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND))
            try:
                os.lseek(fresh, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(fresh, descriptor, inheritable=os.get_inheritable(descriptor))
            finally:
                os.close(fresh)
