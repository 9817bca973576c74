"""The ways to fork. The supervisor must be a new process's parent, since only a parent learns how a process ended.

Each fork copies the page tables, and each exit takes them apart again. Both take milliseconds, so the ways differ
in how many they need.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import warnings

_CLONE_PARENT = 0x8000
_CLONE_CALLS = {"x86_64": 56, "aarch64": 220}
_CLONE = _CLONE_CALLS.get(os.uname().machine) if sys.maxsize > 2**32 else None
"""The number of the `clone` system call, if it is known for this processor."""

_LIBC = ctypes.PyDLL(None)  # Unlike `CDLL`, this keeps the GIL during a call.
_LIBC.syscall.argtypes = [ctypes.c_long] * 6
_ALL_SIGNALS = b"\xff" * 128
_SignalSet = ctypes.c_char * len(_ALL_SIGNALS)


def fork() -> int:
    """Call `os.fork` without Python's warning about threads, which `ForkPreparation` has already checked."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def fork_sibling() -> int | None:
    """Fork once, and give the new process this one's parent. Returns None if that cannot be done.

    No fork handler runs, whether Python's or a C library's. So this is done only in a process with one thread,
    whose fork loses no worker and finds no lock held. And the new process must do nothing but wait and fork, as a
    checkpoint does. Its own forks run the handlers.
    """
    if _CLONE is None or len(os.listdir("/proc/self/task")) != 1:
        return None
    # Signals wait meanwhile, or Python could handle one signal in both processes.
    blocked = _SignalSet()
    _LIBC.sigprocmask(signal.SIG_BLOCK, None, blocked)
    try:
        _LIBC.sigprocmask(signal.SIG_BLOCK, _ALL_SIGNALS, None)
        pid: int = _LIBC.syscall(_CLONE, _CLONE_PARENT | signal.SIGCHLD, 0, 0, 0, 0)
    finally:
        _LIBC.sigprocmask(signal.SIG_SETMASK, blocked, None)
    return None if pid < 0 else pid


def fork_orphan() -> int:
    """Fork twice and end the middle process, so that the supervisor adopts the new one.

    Returns 0 in the new process. In the caller it returns the id of the middle process, to pass to `reap`.
    """
    middle = fork()
    if middle == 0:
        orphan = -1
        try:
            orphan = os.fork()
        finally:
            if orphan != 0:
                os._exit(0)
    return middle


def reap(pid: int) -> None:
    """Wait for a child process to end. A SIGCHLD handler that a cell installed may have waited for it already."""
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
