"""Tags, by which every process that a kernel has started can be found, even a daemon.

A daemon leaves its parent, its process group and its session, and may clear its environment. But it keeps its
resource limits. So each kernel stores a random number, its *tag*, as the value of a limit that Linux has ignored
since version 2.4. All its descendants inherit that value, and the supervisor can read it with `prlimit`.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal

_RLIMIT_LOCKS = 10
_SMALLEST_TAG = 1 << 56
"""Tags are so large that a program which does read the limit is never held back by it."""


def _find_unused_limit() -> int | None:
    """Return a limit that can hold a tag, or None if there is none.

    gVisor refuses to set RLIMIT_LOCKS, and an administrator may have capped either limit.
    """
    for limit in (_RLIMIT_LOCKS, resource.RLIMIT_RSS):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            soft, hard = resource.prlimit(os.getpid(), limit)
            if hard == resource.RLIM_INFINITY:
                resource.setrlimit(limit, (soft, hard))
                return limit
    return None


_LIMIT = _find_unused_limit()
AVAILABLE = _LIMIT is not None
"""Whether tags work here. If not, processes are found by their POSIX session, and daemons end only with the host."""


def new() -> int:
    """Return a tag that no process has."""
    return int.from_bytes(os.urandom(7), "big") | _SMALLEST_TAG


def apply(tag: int | None) -> None:
    """Tag this process and its future children. None removes the tag."""
    if _LIMIT is not None:
        resource.setrlimit(_LIMIT, (resource.RLIM_INFINITY if tag is None else tag, resource.RLIM_INFINITY))


def of(pid: int) -> int | None:
    """Return a process's tag, or None if it cannot be read."""
    try:
        return None if _LIMIT is None else resource.prlimit(pid, _LIMIT)[0]
    except OSError:
        return None


def all_pids() -> list[int]:
    """Return the id of every process that /proc shows. In a sandbox, those are the sandbox's own."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def status_of(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat that follow the name: first the state, then the parent's id, and so on.

    A process that has gone is reported as a zombie without a parent.
    """
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(4096).rpartition(b")")[2].split() or [b"Z", b"0"]
    except OSError:
        return [b"Z", b"0"]


def kill(wanted: set[int], number: int = signal.SIGKILL) -> set[int]:
    """Signal every process with one of the `wanted` tags. Return the tags that some process has, even a zombie."""
    found = set()
    for pid in all_pids():
        tag = of(pid)
        if tag is not None and tag in wanted:
            found.add(tag)
            with contextlib.suppress(OSError):
                os.kill(pid, number)
    return found
