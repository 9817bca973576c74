"""How each of a sandbox's limits is enforced on this machine. `_kernel/confinement/confining.py` applies them.

disk_bytes          the size of a tmpfs (see `bubblewrap.py`)
processes           RLIMIT_NPROC, which counts within a user namespace. Root is exempt, and needs a cgroup.
cpus                a set of cores that the filter keeps it on. A fraction of one needs a cgroup.
total_memory_bytes  the sandbox's supervisor, which looks many times a second
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import tempfile
from pathlib import Path
from typing import Any

from langcode.errors import SandboxError
from langcode.jupyter._limits import Limits

CGROUP_ROOT = Path("/sys/fs/cgroup")
_PERIOD_MICROSECONDS = 100_000
_POOL_SIZES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS")
_THREADS_FOR_A_POOL = 8
"""A pool gets this share of `processes`, since a cell may load several libraries that each have one."""

_next_core = itertools.count()


def pool_sizes(limits: Limits) -> dict[str, str]:
    """Return the variables that keep numerical libraries from starting a thread for each of the host's cores."""
    cores = len(os.sched_getaffinity(0))
    size = min(math.ceil(limits.cpus or cores), (limits.processes or math.inf) / _THREADS_FOR_A_POOL)
    return dict.fromkeys(_POOL_SIZES, str(int(size))) if size < cores else {}


class Resources:
    """One sandbox's share. Raises `SandboxError` for a limit that cannot be enforced.

    Attributes:
        settings: For the sandbox's first process.
        cgroups: Folders that were made for it, to be removed when it has ended.
    """

    def __init__(self, limits: Limits) -> None:
        self.cgroups: list[str] = []
        self.settings: dict[str, Any] = {"cores": None, "processes": limits.processes}
        if limits.processes and os.getuid() == 0 and self._add_cgroup("pids", {"pids.max": limits.processes}):
            self.settings["processes"] = None
        cores = sorted(os.sched_getaffinity(0))
        if limits.cpus and limits.cpus < len(cores):
            turns = itertools.islice(_next_core, math.ceil(limits.cpus))
            self.settings["cores"] = [cores[turn % len(cores)] for turn in turns]
            quota = round(limits.cpus * _PERIOD_MICROSECONDS)
            if limits.cpus % 1 and not self._add_cgroup("cpu", {"cpu.max": quota, "cpu.cfs_quota_us": quota}):
                self.remove()
                raise SandboxError(
                    f"Limits.cpus is {limits.cpus}, and a fraction cannot be enforced here: it needs a cgroup "
                    "with the cpu controller that this process can write. Use a whole number."
                )

    def _add_cgroup(self, controller: str, values: dict[str, int]) -> bool:
        """Make a cgroup under this process's own, and set whichever of the files its version has."""
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            parent = CGROUP_ROOT / controllers / path.lstrip("/")
            with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
                if not (parent / "cgroup.procs").exists():
                    continue
                # A process can be in only one cgroup of a hierarchy, which may have both controllers.
                folder = next((each for each in self.cgroups if Path(each).parent == parent), None)
                if folder is None:
                    folder = tempfile.mkdtemp(prefix=f"langcode-{os.getpid()}-", dir=parent)
                    on_failure.callback(os.rmdir, folder)
                for name, value in values.items():
                    if Path(folder, name).exists():
                        Path(folder, name).write_text(str(value))
                        self.cgroups = sorted({*self.cgroups, folder})
                        on_failure.pop_all()
                        return True
        return False

    def remove(self) -> None:
        for folder in self.cgroups:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
