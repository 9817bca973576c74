"""Finding every process that a kernel started, even a daemon.

A daemon leaves its parent, its process group and its session, and may clear its environment. It keeps its
resource limits. So each kernel puts a random number, its tag, in a limit that Linux has ignored since 2.4.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal

_RLIMIT_LOCKS = 10
_SMALLEST_TAG = 1 << 56
"""So large that a program which does read the limit takes it for none."""


def _find_unused_limit() -> int | None:
    """gVisor refuses to set RLIMIT_LOCKS, and an administrator may have capped either limit."""
    for limit in (_RLIMIT_LOCKS, resource.RLIMIT_RSS):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            soft, hard = resource.prlimit(os.getpid(), limit)
            if hard == resource.RLIM_INFINITY:
                resource.setrlimit(limit, (soft, hard))
                return limit
    return None


_LIMIT = _find_unused_limit()
AVAILABLE = _LIMIT is not None
"""If not, a kernel's processes are known only by their session, and a daemon lasts as long as the host."""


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
    """Return the id of every process in sight."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def status_of(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat from the state on. A process that has gone reads as a zombie."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(4096).rpartition(b")")[2].split() or [b"Z", b"0"]
    except OSError:
        return [b"Z", b"0"]


def kill(wanted: set[int], number: int = signal.SIGKILL) -> set[int]:
    """Signal every process that has one of these tags, and return the tags that were found. Zombies count."""
    found = set()
    for pid in all_pids():
        tag = of(pid)
        if tag is not None and tag in wanted:
            found.add(tag)
            with contextlib.suppress(OSError):
                os.kill(pid, number)
    return found
