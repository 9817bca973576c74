"""Chooses how to enforce a sandbox's `Limits` on this machine. `_kernel/confinement/confining.py` applies the choice.

- `processes` is RLIMIT_NPROC, which counts within a user namespace. Root is exempt from that, and needs a cgroup.
- `cpus` is a set of cores, which the seccomp filter keeps the sandbox from changing. A fraction also needs a cgroup.

The other limits need no choice. `disk_bytes` and `tmp_bytes` are the size of a tmpfs (`running.py`), and the sandbox's
supervisor checks `total_memory_bytes` many times a second.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import tempfile
from pathlib import Path
from typing import Any

from langcode._kernel.confinement import cgroups
from langcode.errors import SandboxError
from langcode.jupyter._limits import Limits

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ATTEMPTS = 2
"""The end of another sandbox can turn a controller off just as this one has turned it on."""
_PERIOD_MICROSECONDS = 100_000
_POOL_SIZE_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS")
_POOLS_EXPECTED = 8
"""One thread pool gets an eighth of `Limits.processes`, since a cell may load several libraries that each have one."""

_next_core = itertools.count()
"""Sandboxes take the cores in turn, so that they do not all get the first one."""


def pool_sizes(limits: Limits) -> dict[str, str]:
    """Return the variables that keep numerical libraries from starting a thread for each of the host's cores."""
    cores = len(os.sched_getaffinity(0))
    size = min(math.ceil(limits.cpus or cores), (limits.processes or math.inf) / _POOLS_EXPECTED)
    return dict.fromkeys(_POOL_SIZE_VARIABLES, str(int(size))) if size < cores else {}


class Resources:
    """The cores and cgroups of one sandbox.

    Attributes:
        settings: What the sandbox's first process must apply to itself: its `cores` and its limit on `processes`.
        cgroups: The folders of the cgroups that were made for the sandbox.

    Raises:
        SandboxError: If a limit cannot be enforced.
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
                    "with the cpu controller that this process can write. Use a whole number, or start the program "
                    "with: systemd-run --user --scope --property=Delegate=yes"
                )

    def _add_cgroup(self, controller: str, values: dict[str, int]) -> bool:
        """Make a cgroup with this controller under the host's own, and return whether that worked.

        `values` has a value for each name that the limit's file may have, since cgroups v1 and v2 name it differently.
        """
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            parent = CGROUP_ROOT / controllers / path.lstrip("/")
            for _ in range(_CGROUP_ATTEMPTS):
                with contextlib.suppress(OSError):
                    if self._add_cgroup_in(parent, controller, values, is_v2=not controllers):
                        return True
        return False

    def _add_cgroup_in(self, parent: Path, controller: str, values: dict[str, int], *, is_v2: bool) -> bool:
        if not (parent / "cgroup.procs").exists():
            return False
        if is_v2 and controller not in (parent / "cgroup.controllers").read_text().split():
            return False
        with contextlib.ExitStack() as on_failure:
            # A process can be in only one cgroup of a hierarchy, so two controllers there share a folder.
            folder = next((each for each in self.cgroups if Path(each).parent == parent), None)
            if folder is None:
                folder = tempfile.mkdtemp(prefix=f"langcode-{os.getpid()}-", dir=parent)
                on_failure.callback(cgroups.remove, folder)
            if is_v2:
                cgroups.enable(controller, Path(folder))
            for name, value in values.items():
                if Path(folder, name).exists():
                    Path(folder, name).write_text(str(value))
                    self.cgroups = sorted({*self.cgroups, folder})
                    on_failure.pop_all()
                    return True
        return False

    def remove(self) -> None:
        """Remove the cgroups. This works only once the sandbox's processes have ended."""
        for folder in self.cgroups:
            cgroups.remove(folder)
