"""Bounds on what cells can cost their host."""

import math
from dataclasses import dataclass

from langcode._support.arguments import check_count
from langcode.errors import UsageError

_SMALLEST = {"text_chars": 100, "output_bytes": 4096, "code_bytes": 1}
_SMALLEST_IF_GIVEN = {
    "memory_bytes": 32 << 20,
    "total_memory_bytes": 32 << 20,
    "disk_bytes": 1 << 20,
    "processes": 8,
}
_FEWEST_CPUS = 0.01

SANDBOX_LIMITS = ("disk_bytes", "processes", "cpus", "total_memory_bytes")
"""The fields that only a sandbox can enforce."""


@dataclass(frozen=True)
class Limits:
    """Bounds on a session's output and resources. None means no bound.

    The last four need a `Sandbox`, and cover it with all its forks and checkpoints. A limit that this machine
    cannot enforce is refused when the session starts.

    Attributes:
        text_chars: Past this, a result's `text` keeps its head and its tail.
        output_bytes: What a result retains, and what waits for a slow consumer.
        code_bytes: The size of one cell.
        memory_bytes: The resident memory of one local kernel and its children. Past it, that kernel is killed.
            Each fork has a limit of its own.
        disk_bytes: What the private working folder and `/tmp` hold together. Past it, writes fail. The files
            are then kept in memory, and the session can have no `cwd` or `Sandbox.write`.
        processes: Processes and threads at one time. Past it, starting another fails.
        cpus: How many cores' worth of time the sandbox gets. A fraction needs a cgroup that the host can write.
        total_memory_bytes: The memory of all the sandbox's processes. Past it, the largest kernel is killed.

    Raises:
        UsageError: A value is of the wrong type, or too small to run a kernel in.
    """

    text_chars: int = 40_000
    output_bytes: int = 64 << 20
    code_bytes: int = 8 << 20
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    processes: int | None = None
    cpus: float | None = None
    total_memory_bytes: int | None = None

    def __post_init__(self) -> None:
        for name, least in (_SMALLEST | _SMALLEST_IF_GIVEN).items():
            if (value := getattr(self, name)) is not None or name in _SMALLEST:
                check_count(f"Limits.{name}", value, least)
        is_number = isinstance(self.cpus, int | float) and not isinstance(self.cpus, bool)
        if self.cpus is not None and not (is_number and _FEWEST_CPUS <= self.cpus < math.inf):
            raise UsageError(f"Limits.cpus must be a number of at least {_FEWEST_CPUS}, not {self.cpus!r}.")
