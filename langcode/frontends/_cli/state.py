"""`--state`: variables that last from one command to the next."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from langcode._support.text import printable
from langcode.frontends._saved_variables import keep_copy, only_in_file

Transfer = Callable[[Path], Mapping[str, str]]
"""A session's `load` or `save`."""


class StateFile:
    """The file that `--state` names. With no path, nothing is loaded or saved."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._not_loaded: list[str] = []

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for any other command that may save the file, and keep later ones waiting."""
        if self._path is None:
            yield
            return
        import filelock

        target = self._path.resolve()
        lock = filelock.FileLock(target.with_name(f".{target.name}.lock"))
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            _tell(f"waiting for another command that uses {self._path}")
            lock.acquire()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # filelock tries again if the file that it locked has gone.
                os.unlink(lock.lock_file)
            lock.release()

    def load(self, load: Transfer) -> None:
        """Load the variables if the file exists, and name those that are missing."""
        if self._path is None or not self._path.exists():
            return
        missing = load(self._path)
        self._not_loaded = only_in_file(self._path, missing)
        for name, reason in missing.items():
            if name in self._not_loaded:
                _tell(f"{name} could not be loaded from {self._path}: {reason}")
            else:
                _tell(f"{self._path} lacks {name}: {reason}")

    def save(self, save: Transfer) -> None:
        """Save the variables. If the file has some that could not be loaded, a copy of it is kept first."""
        if self._path is None:
            return
        if self._not_loaded and self._path.exists():
            kept, names = keep_copy(self._path), ", ".join(self._not_loaded)
            _tell(f"the earlier state, which has {names}, is kept as {kept}. Give that file to --state.")
            self._not_loaded = []
        for name, reason in save(self._path).items():
            _tell(f"{self._path} was saved without {name}: {reason}")


def _tell(text: str) -> None:
    print(printable(f"langcode: {text}"), file=sys.stderr, flush=True)
