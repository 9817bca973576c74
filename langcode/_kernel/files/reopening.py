"""In a kernel that was forked before a restore: taking up the files and folders that the restore made anew."""

from __future__ import annotations

import contextlib
import fcntl
import os

_GONE = " (deleted)"


def reopen(paths: list[str]) -> None:
    """Point each descriptor of a file that was at one of these paths, and the working folder, to what is there now."""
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
