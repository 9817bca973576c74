"""Loads the seccomp filter in a kernel. It applies to all threads and future children, and can never be unloaded."""

from __future__ import annotations

import ctypes
import errno
import os

from ...process import libc

_SET_MODE_FILTER, _PR_SET_NO_NEW_PRIVS = 1, 38
_ALL_THREADS, _NEW_LISTENER, _ESRCH_FOR_THREADS, _ONLY_KILLS_INTERRUPT = 1, 8, 16, 32


def load(instructions: bytes, system_call: int) -> int:
    """Load the compiled filter, and return the descriptor on which paused calls arrive.

    `system_call` is the number of the `seccomp` call on this architecture. Raises `OSError` before Linux 5.7, under
    gVisor, and in a process that already has a filter that pauses calls.
    """
    program, flags = libc.filter_program(instructions), _ALL_THREADS | _NEW_LISTENER | _ESRCH_FOR_THREADS
    flags |= _ONLY_KILLS_INTERRUPT if _can_wait_through_signals() else 0
    try:
        return libc.call("syscall", system_call, _SET_MODE_FILTER, flags, ctypes.byref(program))
    except OSError as error:
        if error.errno != errno.EACCES:
            raise
    # Without CAP_SYS_ADMIN, a process must give up gaining privileges first. `sudo` then stops working in it.
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    return libc.call("syscall", system_call, _SET_MODE_FILTER, flags, ctypes.byref(program))


def _can_wait_through_signals() -> bool:
    """Whether Linux can keep a call paused through signals that do not kill, so that it does not fail with EINTR."""
    major, minor = os.uname().release.split(".")[:2]
    return (int(major), int(minor.partition("-")[0])) >= (5, 19)
