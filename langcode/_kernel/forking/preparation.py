"""Gets a process ready to be forked, and repairs in each fork what `os.fork` does not copy correctly."""

from __future__ import annotations

import os
import random
import resource
import sys
import weakref
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from . import descriptors, hazards, threads
from .hazards import FoundHazard
from .memory import MemoryMap
from .workers import DuckDBWorkers, OpenMPWorkers, PythonWorkers, stop_idle_helpers

_SPARE_DESCRIPTORS = 16
"""A new kernel briefly needs this many descriptors, on top of those that it inherits."""

_kept_alive: dict[Any, object] = {}
"""The objects that `_keep_temporary_paths` keeps from being collected, by their finalizers."""


class ForkPreparation:
    """What was found and paused before one fork, and the steps that each process takes afterwards.

    Call `prepare` before the fork. Call `resume_original` in the original afterwards, even if `prepare` raised
    or no fork was made. The forks inherit this object, and call `set_up_checkpoint` or `set_up_kernel`.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._duckdb = DuckDBWorkers()
        self._openmp: OpenMPWorkers | None = None
        self.files: list[descriptors.OpenDescriptor] = []

    def prepare(self, is_ours: Callable[[int], bool], *, force: bool = False) -> list[FoundHazard]:
        """Return the hazards. If there are none, or with `force`, the process is left ready to be forked.

        The cheapest checks come first, because a session that cannot be forked tries again after every cell.

        Args:
            is_ours: Tells whether a descriptor is langcode's own. Those are not hazards: a new kernel replaces them.
            force: Get ready even if there are hazards.
        """
        stop_idle_helpers(self._shell)
        self._python_workers, self._memory = PythonWorkers(), MemoryMap()
        opened = descriptors.list_open()
        if len(opened) + _SPARE_DESCRIPTORS > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            raise OSError(f"{len(opened):,} files are open, which leaves no file descriptors for a copy")
        opened_by_cells = {
            number for number in opened - self._python_workers.descriptors if not is_ours(number)
        }
        self.files = descriptors.survey(opened_by_cells)
        found = [
            *hazards.in_files(self.files, hazards.flush_logs(self.files, self._shell.user_ns)),
            *hazards.in_memory(self._memory),
            *hazards.in_interpreters(),
            *hazards.in_children(self._python_workers.processes),
        ]
        unsafe_threads = threads.still_unsafe()
        if not force and (found or unsafe_threads):
            # The fork will probably be refused, so complete the list without pausing any workers.
            pausable = threads.of_library("duckdb", self._memory) if "duckdb" in sys.modules else set()
            found += self._find_threads(pausable - unsafe_threads, wait=not found)
            if found:
                return list(dict.fromkeys(found))
        self._duckdb.pause(self._shell.user_ns, self._memory)
        if threads.may_include("libgomp"):
            self._openmp = OpenMPWorkers(self._memory)
            found += self._openmp.hazards
        found += self._find_threads(set(), wait=True)
        if force or not found:
            if force and any(hazard.kind == "file" for hazard in found):
                descriptors.flush_python_files()
            # Flushing has moved the files' offsets, so they are read again.
            self.files = descriptors.survey({file.descriptor for file in self.files})
            _keep_temporary_paths()
            self._random_state = random.getstate()
        return list(dict.fromkeys(found))

    def _find_threads(self, ignored: set[int], *, wait: bool) -> list[FoundHazard]:
        return threads.find_hazards(
            self._memory, lambda: self._python_workers.note_idle_executors() | ignored, wait=wait
        )

    def resume_original(self) -> None:
        """Start DuckDB's workers again. The other workers that `prepare` ended restart when they are needed."""
        self._duckdb.resume()

    def set_up_checkpoint(self) -> None:
        """In a new checkpoint, let go of the original's file locks and connections, so that it can close them."""
        self._python_workers.leave_trackers()
        kept = {file.descriptor for file in self.files if file.is_still_open}
        descriptors.make_private(self.files)
        self.files = descriptors.survey(kept)

    def set_up_kernel(self, *, from_template: bool) -> None:
        """In a new kernel, repair the files, semaphores, workers and random state.

        A kernel from a template gets new seeds, so that sessions differ. A kernel from a checkpoint gets the
        random state that the checkpoint had.
        """
        descriptors.make_private(self.files)
        self._memory.renew_semaphores()
        self._python_workers.reset_in_fork()
        if self._openmp is not None:
            self._openmp.reset_in_fork()
        self._duckdb.resume()
        if not from_template:
            random.setstate(self._random_state)  # `random` reseeds itself at every fork.
            return
        for name in ("numpy.random", "torch"):
            if name in sys.modules:
                sys.modules[name].seed()
        if processes := sys.modules.get("multiprocessing.process"):
            processes.current_process().authkey = os.urandom(32)


def _keep_temporary_paths() -> None:
    """Keep alive each object that may delete a file or folder when it is collected.

    `tempfile.TemporaryDirectory` is an example. After a fork there are two such objects for one folder, and
    either could delete it while the other kernel uses it. So neither is ever collected, and the folder is
    deleted when the last related kernel runs its exit handlers. We recognise such an object by a
    `weakref.finalize` that has an existing path among its arguments.
    """
    registry = weakref.finalize._registry  # type: ignore[attr-defined]
    for finalizer in _kept_alive.keys() - registry.keys():  # The finalizer has run, or was detached.
        del _kept_alive[finalizer]
    for finalizer, call in list(registry.items()):
        if finalizer not in _kept_alive:
            arguments = [*call.args, *(call.kwargs or {}).values(), getattr(call.func, "__self__", None)]
            if any(map(_is_existing_path, arguments)):
                _kept_alive[finalizer] = call.weakref()


def _is_existing_path(value: Any) -> bool:
    return issubclass(type(value), (str, bytes, PurePath)) and os.path.lexists(value)
