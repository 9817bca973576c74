"""Finding every process that a kernel started, however it has tried to get away.

A process group, a session, a parent and an environment variable are all lost by an ordinary daemon. Resource
limits are inherited through all of that, and Linux has ignored RLIMIT_LOCKS since 2.4.25. So each kernel
puts a random number there, its brand. Other systems have only the process group.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import sys

SUPPORTED = sys.platform == "linux"

_RLIMIT_LOCKS = 10


def wear(brand: int | None) -> None:
    """Brand this process and its future children. `None` takes the brand off."""
    if SUPPORTED:
        _, hard = resource.getrlimit(_RLIMIT_LOCKS)
        resource.setrlimit(_RLIMIT_LOCKS, (hard if brand is None else brand, hard))


def invent() -> int:
    ceiling = resource.getrlimit(_RLIMIT_LOCKS)[1] if SUPPORTED else -1
    return int.from_bytes(os.urandom(7), "big") % (ceiling if ceiling > 0 else 1 << 56)


def brand_of(pid: int) -> int | None:
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except OSError:
        return None


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()] if SUPPORTED else []


def status_of(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on. A process that has gone reads as a zombie."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(4096).rpartition(b")")[2].split() or [b"Z", b"0"]
    except OSError:
        return [b"Z", b"0"]


def kill(brand: int) -> bool:
    """Signal every process that has a brand, and say whether there were any. Zombies count."""
    bearers = [pid for pid in all_pids() if brand_of(pid) == brand]
    for pid in bearers:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    return bool(bearers)
