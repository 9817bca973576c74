"""`Limits`: how much output, memory, disk and CPU a session's cells may use."""

import math
from dataclasses import dataclass

from langcode._support.arguments import check_count
from langcode.errors import UsageError

_SMALLEST = {"text_chars": 100, "output_bytes": 4096, "code_bytes": 1}
"""The smallest value of each field that cannot be None."""
_SMALLEST_IF_GIVEN = {
    "memory_bytes": 32 << 20,
    "total_memory_bytes": 32 << 20,
    "disk_bytes": 1 << 20,
    "processes": 8,
    "tmp_bytes": 1 << 20,
}
"""The smallest value of each whole-number field that can be None."""
_FEWEST_CPUS = 0.01

SANDBOX_LIMITS = ("disk_bytes", "processes", "cpus", "total_memory_bytes", "tmp_bytes", "output_share")
"""The fields that only a sandbox can enforce."""


@dataclass(frozen=True)
class Limits:
    """Limits on a session's output and resources. None means no limit.

    The limits from `disk_bytes` on need a `Sandbox`. All but `output_share` apply to the sandbox as a whole, which
    includes the session's forks and checkpoints. If this machine cannot enforce a limit, the session refuses to start.

    Attributes:
        text_chars: The length of a result's `text`. Longer text keeps its beginning and its end.
        output_bytes: How much output a result keeps, and how much can wait for a slow reader of a stream.
        code_bytes: The size of one cell's code.
        memory_bytes: The resident memory of one local kernel and its child processes. A kernel that uses more is
            killed. Each fork of the session is counted separately.
        disk_bytes: The total size of the files in the working folder and `/tmp`. Writes beyond it fail. With this
            limit, the files are kept in memory, and the session cannot have a `cwd` or `Sandbox.write`.
        processes: The number of processes and threads at one time. Starting more fails.
        cpus: How many cores' worth of time the sandbox gets. A fraction needs a cgroup that the host can write.
        total_memory_bytes: The memory of all the sandbox's processes. If they use more, the largest kernel is killed.
        tmp_bytes: The total size of the files in `/tmp`, which are then kept in memory. Writes beyond it fail. The
            working folder stays on disk. `disk_bytes` overrides this.
        output_share: The share of the host's time, above 0 and up to 1, that reading one Python kernel's output may
            take. A cell that prints faster waits, so that it does not hold up the host's other sessions.

    Raises:
        UsageError: If a value is of the wrong type, or too small to run a kernel in.
    """

    text_chars: int = 40_000
    output_bytes: int = 64 << 20
    code_bytes: int = 8 << 20
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    processes: int | None = None
    cpus: float | None = None
    total_memory_bytes: int | None = None
    tmp_bytes: int | None = None
    output_share: float | None = None

    def __post_init__(self) -> None:
        for name, least in (_SMALLEST | _SMALLEST_IF_GIVEN).items():
            if (value := getattr(self, name)) is not None or name in _SMALLEST:
                check_count(f"Limits.{name}", value, least)
        if self.cpus is not None and not (_is_number(self.cpus) and _FEWEST_CPUS <= self.cpus < math.inf):
            raise UsageError(f"Limits.cpus must be a number of at least {_FEWEST_CPUS}, not {self.cpus!r}.")
        share = self.output_share
        if share is not None and not (_is_number(share) and 0 < share <= 1):
            raise UsageError(f"Limits.output_share must be a number above 0 and up to 1, not {share!r}.")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
