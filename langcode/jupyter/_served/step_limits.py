"""Measures the memory and the disk that a notebook's steps take, and says when there is too little of either.

An exact checkpoint shares the kernel's pages until a cell rewrites or frees them. So its memory grows while later cells
run, and has to be watched. Only Linux has exact checkpoints. A copy takes disk instead.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from langcode._support.kernel_calls import KernelCall, Route
from langcode.errors import LangcodeError
from langcode.jupyter._backends.interface import Kernel
from langcode.jupyter._checkpoints.copied import Copy
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.query import QUERY_SECONDS, evaluate_in
from langcode.jupyter._session.session import Session

T = TypeVar("T")

MEMORY_SHARE = 0.25
"""How much of the machine's or the container's memory the steps may hold while there is no shortage."""
MAX_DISK_BYTES = 4 << 30

_RESERVE_BYTES, _RESERVE_SHARE = 256 << 20, 0.05
_FASTEST_GROWTH = 8 << 30
"""How many bytes a cell is assumed to fill in a second, at most."""
SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_FIRST_VICTIM = "1000"
_MOVED = RestoreReport(
    remaining=(
        "Memory was running out during the cell, so only a copy of the variables was kept from before it.",
    )
)

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
MEMINFO = Path("/proc/meminfo")


class Room(NamedTuple):
    """The bytes of memory under one limit: the machine's, a container's or a sandbox's."""

    total: int
    free: int

    @property
    def reserve(self) -> float:
        return min(max(_RESERVE_BYTES, self.total * _RESERVE_SHARE), self.total / 4)

    @property
    def spare(self) -> float:
        """How much can still be used before steps have to go. It is negative in a shortage."""
        return self.free - self.reserve

    @property
    def pause(self) -> float:
        """How many seconds can safely pass before the next look."""
        return min(max(self.spare / _FASTEST_GROWTH, SHORTEST_PAUSE), _LONGEST_PAUSE)


def system_rooms() -> Iterator[Room]:
    """Yield the machine's room, and that of each cgroup with a limit that this process is in."""
    with contextlib.suppress(OSError, KeyError):
        figures = _figures(MEMINFO)
        yield Room(figures["MemTotal:"] << 10, figures["MemAvailable:"] << 10)
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                # In a container, the root may be the container's own cgroup, and the longer paths may not exist.
                for path in (Path(name), *Path(name).parents):
                    with contextlib.suppress(OSError, ValueError, KeyError):
                        yield _room_in(
                            CGROUP_ROOT / controllers / path.relative_to("/"), is_v2=not controllers
                        )


def _room_in(cgroup: Path, *, is_v2: bool) -> Room:
    """Raises `ValueError` if a v2 cgroup has no limit. Cached files count as free, since Linux drops those first."""
    limit, usage = (
        ("memory.max", "memory.current") if is_v2 else ("memory.limit_in_bytes", "memory.usage_in_bytes")
    )
    total, figures, prefix = (
        int((cgroup / limit).read_text()),
        _figures(cgroup / "memory.stat"),
        "" if is_v2 else "total_",
    )
    cached = figures[f"{prefix}inactive_file"] + figures[f"{prefix}active_file"]
    return Room(total, total - int((cgroup / usage).read_text()) + cached)


def _figures(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


class StepMemory:
    """The memory of one session's kernel and exact checkpoints."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._victims: dict[CheckpointState, list[int]] = {}
        self._tried: CheckpointState | None = None

    def room(self) -> Room:
        """Return the room under the limit that is nearest to being reached."""
        rooms = [*system_rooms()]
        if limit := self._session.settings.limits.total_memory_bytes:
            # The sum of resident sizes is too high, but is much quicker to read.
            used = sum(_resident(pid) for pid in self._all_pids())
            if used > limit / 2:
                used = sum(_mapped(pid).get("Pss:", 0) for pid in self._all_pids())
            rooms.append(Room(limit, limit - used))
        return min(rooms, key=lambda room: room.spare, default=Room(sys.maxsize, sys.maxsize))

    def is_over_share(self) -> bool:
        """Whether the checkpoints hold more than `MEMORY_SHARE`, besides the kernel's own pages. This is slow."""
        total = min((room.total for room in system_rooms()), default=sys.maxsize)
        allowed = MEMORY_SHARE * min(total, self._session.settings.limits.total_memory_bytes or total)
        pids = self._all_pids()
        if sum(map(_resident, pids)) <= allowed:
            return False
        kernel = sum(map(_resident, _pids_of([self._session.kernels.current])))
        return sum(_mapped(pid).get("Pss:", 0) for pid in pids) - kernel > allowed

    async def move_to_disk(self, point: CheckpointState, room: Room) -> None:
        """Turn the running cell's own checkpoint into a copy, if that frees much memory. The cell is paused meanwhile.

        A cell that only grows is not helped by this. It is killed, and the checkpoint brings everything back.
        """
        kernels, fork = self._session.kernels, point.variables
        if isinstance(fork, Copy) or not fork.is_at_rest or point is self._tried or not kernels.is_busy:
            return
        if sum(_mapped(pid).get("Private_Dirty:", 0) for pid in _pids_of([fork])) < room.reserve / 2:
            return
        self._tried, running = point, kernels.current
        with contextlib.suppress(LangcodeError, OSError), _paused(running):
            reader = _OneKernel(await fork.start_kernel())
            try:
                copy = await self._session.checkpoints.copies.take(reader, hold=False)
            finally:
                await reader.kernel.close()
            if (
                running is kernels.current
                and running
                and not running.loss
                and point in self._session.checkpoints.open
            ):
                point.variables, point.irreversible = copy, point.irreversible | _MOVED
                await fork.close()
            else:
                await copy.close()

    def set_victims(self, points: set[CheckpointState]) -> None:
        """Have Linux kill these checkpoints before any kernel, should memory run out faster than it is watched.

        A kernel inherits that from its checkpoint, so leave a checkpoint out before restoring it.
        """
        for point in self._victims.keys() - points:
            pids = self._victims.pop(point)
            with contextlib.suppress(OSError):
                if point in self._session.checkpoints.open and not is_killed(point):
                    _adjust_score(pids, Path("/proc/self/oom_score_adj").read_text())
        for point in points - self._victims.keys():
            self._victims[point] = _pids_of([point.variables])
            _adjust_score(self._victims[point], _FIRST_VICTIM)

    def _all_pids(self) -> list[int]:
        points = list(self._session.checkpoints.open)
        return _pids_of([self._session.kernels.current, *(point.variables for point in points)])


class _OneKernel:
    """The `KernelAccess` of a kernel that is not a session's current one."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    async def ready(self) -> Kernel:
        return self.kernel

    async def call(self, call: KernelCall[T], route: Route | None = None) -> T:
        return await call.run(functools.partial(evaluate_in, self.kernel, seconds=QUERY_SECONDS), route)


@contextlib.contextmanager
def _paused(kernel: Kernel | None) -> Iterator[None]:
    def send(name: str) -> None:
        for pid in _pids_of([kernel]):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.Signals[name])

    send("SIGSTOP")
    try:
        yield
    finally:
        send("SIGCONT")


def is_killed(point: CheckpointState) -> bool:
    """Whether an exact checkpoint's process has ended."""
    return point.is_exact and bool(_process_of(point.variables).ended.done())


def _process_of(holder: object) -> Any:
    """Return the supervised process of a local kernel or an exact checkpoint, or None for anything else."""
    return getattr(holder, "process", None)


def _pids_of(holders: Iterable[object]) -> list[int]:
    """Return the ids of the processes of some kernels and checkpoints. Tags find them in a sandbox too."""
    if sys.platform != "linux":
        return []
    from langcode._kernel.process import tags

    wanted = {getattr(_process_of(holder), "tag", None) for holder in holders} - {None}
    return [pid for pid in tags.all_pids() if tags.of(pid) in wanted] if wanted else []


def _resident(pid: int) -> int:
    with contextlib.suppress(OSError):
        return _figures(Path(f"/proc/{pid}/status")).get("VmRSS:", 0) << 10
    return 0


def _mapped(pid: int) -> dict[str, int]:
    """Return a process's bytes of each kind. "Pss:" divides each shared page among the processes that share it."""
    with contextlib.suppress(OSError):
        return {name: size << 10 for name, size in _figures(Path(f"/proc/{pid}/smaps_rollup")).items()}
    return {}


def _adjust_score(pids: list[int], score: str) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            Path(f"/proc/{pid}/oom_score_adj").write_text(score)


def is_over_disk_limit(points: list[CheckpointState], latest: CheckpointState) -> bool:
    """Whether checkpoints take more than `MAX_DISK_BYTES`, or more than the disk has left. This is slow.

    The copy in the `latest` one does not count, since a crash needs it anyway.
    """
    sizes = {digest: size for point in set(points) for digest, size in _pieces_of(point).items()}
    used = sum(sizes[digest] for digest in sizes.keys() - _pieces_of(latest))
    folders = [tempfile.gettempdir()] if used else []
    for journal in {point.files.journal.folder for point in points if point.files}:
        with contextlib.suppress(OSError), os.scandir(os.path.join(journal, "contents")) as versions:
            used += sum(version.stat(follow_symlinks=False).st_size for version in versions)
            folders.append(journal)
    with contextlib.suppress(OSError):
        return used > min([MAX_DISK_BYTES, *(shutil.disk_usage(folder).free for folder in folders)])
    return False


def _pieces_of(point: CheckpointState) -> dict[str, int]:
    return point.variables.piece_sizes() if isinstance(point.variables, Copy) else {}
