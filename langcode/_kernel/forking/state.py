"""Forking this process: what is checked before, and what each copy puts right afterwards."""

from __future__ import annotations

import contextlib
import os
import random
import resource
import sys
import warnings
from collections.abc import Callable
from typing import Any

from . import children, descriptors, finalizers, hazards, logs, threads
from .databases import DuckDBWorkers
from .hazards import FoundHazard
from .memory import Memory
from .openmp import OpenMP
from .pools import Pools, stop_helpers

_SPARE_DESCRIPTORS = 16
"""What a new kernel needs for a moment, beyond those that the old one had."""


class ForkState:
    """What a fork does not keep by itself.

    Call `prepare` before the fork, and `resume` afterwards in the original, even if `prepare` raised.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._duckdb = DuckDBWorkers()
        self._openmp: OpenMP | None = None
        self.files: list[descriptors.OpenDescriptor] = []

    def prepare(self, is_ours: Callable[[int], bool], *, force: bool = False) -> list[FoundHazard]:
        """Return what makes a fork unsafe. If nothing does, or with `force`, the process is ready for one.

        `is_ours` knows the descriptors that a new kernel replaces anyway. The checks that cost least come
        first, since a session that cannot be forked asks again after every cell.
        """
        stop_helpers(self._shell)
        self._pools, self._memory = Pools(), Memory()
        opened = descriptors.list_open()
        if len(opened) + _SPARE_DESCRIPTORS > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            raise OSError(f"{len(opened):,} files are open, which leaves no file descriptors for a copy")
        theirs = {number for number in opened - self._pools.descriptors if not is_ours(number)}
        self.files = descriptors.survey(theirs)
        found = [
            *hazards.in_files(self.files, logs.flush(self.files, self._shell.user_ns)),
            *hazards.in_memory(self._memory),
            *children.find_hazards(self._pools.processes),
        ]
        refused = threads.still_refused()
        if not force and (found or refused):
            pausable = threads.of_library("duckdb", self._memory) if "duckdb" in sys.modules else set()
            found += self._find_threads(pausable - refused, wait=not found)
            if found:
                return list(dict.fromkeys(found))
        self._duckdb.pause(self._shell.user_ns, self._memory)
        self._openmp = OpenMP(self._memory)
        found += self._openmp.hazards + self._find_threads(set(), wait=True)
        if force or not found:
            if force and any(hazard.kind == "file" for hazard in found):
                descriptors.flush_python_files()
            self.files = descriptors.survey({file.descriptor for file in self.files})  # Flushes move offsets.
            finalizers.keep_owners_of_paths()
            self._random_state = random.getstate()
        return list(dict.fromkeys(found))

    def _find_threads(self, ignored: set[int], *, wait: bool) -> list[FoundHazard]:
        return threads.find_hazards(
            self._memory, lambda: self._pools.note_idle_executors() | ignored, wait=wait
        )

    def resume(self) -> None:
        """In the original: start again the workers that `prepare` ended."""
        self._duckdb.resume()

    def detach(self) -> None:
        """In the checkpoint, which must not hold the original's locks and connections open."""
        self._pools.leave_trackers()
        kept = {file.descriptor for file in self.files if file.is_current}
        descriptors.make_private(self.files)
        self.files = descriptors.survey(kept)

    def revive(self, *, fresh: bool) -> None:
        """In a new kernel. A fresh one has seeds of its own; a restored one has the saved state."""
        descriptors.make_private(self.files)
        self._memory.renew_semaphores()
        self._pools.revive()
        if self._openmp is not None:
            self._openmp.revive()
        self.resume()
        if not fresh:
            random.setstate(self._random_state)  # `random` reseeds itself at every fork.
            return
        for name in ("numpy.random", "torch"):
            if name in sys.modules:
                sys.modules[name].seed()
        if processes := sys.modules.get("multiprocessing.process"):
            processes.current_process().authkey = os.urandom(32)


def fork() -> int:
    """`os.fork`, without its warning about threads, which `ForkState` has judged."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def fork_orphan() -> int:
    """Fork twice, so that the new process's parent is the supervisor.

    Returns 0 in the new process. Here it returns the id of the short-lived one between them, to `reap`.
    """
    middle = fork()
    if middle == 0:
        orphan = -1
        try:
            orphan = os.fork()
        finally:
            if orphan != 0:
                os._exit(0)
    return middle


def reap(pid: int) -> None:
    """Wait for a child, unless a cell's handler of SIGCHLD has done so."""
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
