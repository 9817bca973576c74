"""Copying this process: what is checked before a fork, and what each copy puts right after it."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import warnings
from collections.abc import Callable
from typing import Any

from . import descriptors, hazards
from .pools import ParkedPools


class Snapshot:
    """What a fork does not keep by itself. `is_ours` knows the descriptors that the kernel replaces anyway."""

    def __init__(self, shell: Any, is_ours: Callable[[int], bool]) -> None:
        self.pools = ParkedPools(shell)
        theirs = {
            number for number in descriptors.list_open() - self.pools.descriptors if not is_ours(number)
        }
        self._files = descriptors.survey(theirs)
        if any(file.is_on_disk and file.is_writable for file in self._files):
            descriptors.flush_python_files()
            self._files = descriptors.survey(theirs)
        self.hazards = list(dict.fromkeys(hazards.find(self.pools, self._files)))
        self._random_state = random.getstate()

    def settle(self) -> None:
        """In the checkpoint, which must not hold the original's locks and connections open."""
        self.pools.leave_trackers()
        kept = {file.descriptor for file in self._files if file.is_current}
        descriptors.make_private(self._files)
        self._files = descriptors.survey(kept)

    def revive(self, *, fresh: bool) -> None:
        """In a new kernel. A fresh one has seeds of its own; a restored one has the saved state."""
        descriptors.make_private(self._files)
        self.pools.revive()
        if not fresh:
            random.setstate(self._random_state)  # `random` reseeds itself at every fork.
            return
        for name in ("numpy.random", "torch"):
            if name in sys.modules:
                sys.modules[name].seed()


def fork_orphan() -> int:
    """Fork a process whose parent is the supervisor. Gives 0 in it, and here a go-between to `reap`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads, which `hazards` has judged.
        go_between = os.fork()
        if go_between == 0:
            orphan = -1
            try:
                orphan = os.fork()
            finally:
                if orphan != 0:
                    os._exit(0)
    return go_between


def reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
