"""What a sandbox's first process gives up before it starts any other. Each step raises if it fails."""

from __future__ import annotations

import ctypes
import errno
import itertools
import os
import re
import resource
from collections.abc import Sequence
from typing import Any

from ..process import libc

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 4, 22, 24, 38
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION_3 = 0x20080522
_COUNTS_BY_NAMESPACE = (5, 14)
"""Before this version of Linux, RLIMIT_NPROC counted all of a user's processes."""


def confine(settings: dict[str, Any], cgroups: Sequence[int]) -> None:
    """Apply the limits, drop every capability, load the filter, and check the outcome."""
    for descriptor in cgroups:
        os.write(descriptor, b"0")
        os.close(descriptor)
    if settings["cores"] is not None:
        os.sched_setaffinity(0, settings["cores"])
    if _has_capabilities():
        _drop_capabilities()
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if settings["processes"] is not None:
        _limit_processes(settings["processes"])
    if instructions := bytes.fromhex(settings["filter"]):
        program = libc.filter_program(instructions)
        libc.call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.byref(program), 0, 0)
    if os.getpid() != 1 or _has_capabilities() or len(os.listdir("/proc/self/task")) != 1:
        raise OSError("its first process is not alone, or still has capabilities")
    set_readable(False)


def set_readable(is_readable: bool) -> None:
    """Set whether other processes can read this one's memory and descriptors."""
    libc.call("prctl", _PR_SET_DUMPABLE, int(is_readable), 0, 0, 0)


def _has_capabilities() -> bool:
    with open("/proc/self/status", "rb", buffering=0) as file:
        sets = [line for line in file.readall().splitlines() if line.startswith(b"Cap")]
    return not sets or any(int(line.split()[1], 16) for line in sets)


def _drop_capabilities() -> None:
    for number in itertools.count():
        try:
            libc.call("prctl", _PR_CAPBSET_DROP, number, 0, 0, 0)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Which comes after the last one.
                raise
            break
    libc.call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)())


def _limit_processes(count: int) -> None:
    refusal = "Limits.processes cannot be enforced here"
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _COUNTS_BY_NAMESPACE:
        raise OSError(f"{refusal}: it needs Linux 5.14 or later.")
    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    count = count if hard == resource.RLIM_INFINITY else min(count, hard)
    resource.setrlimit(resource.RLIMIT_NPROC, (1, count))
    try:
        os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", ""], {}), 0)
    except BlockingIOError:
        resource.setrlimit(resource.RLIMIT_NPROC, (count, count))
    else:
        raise OSError(
            f"{refusal}: root is exempt from it, and has no cgroup with the pids controller that it can write. "
            "Run the host as an ordinary user."
        )
