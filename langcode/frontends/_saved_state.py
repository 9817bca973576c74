"""Keeps variables in a file from one run to the next, for `--state` and for parked web sessions.

A variable in a saved state may fail to load, for example because its module is missing just now. The next save would
then replace the file with one that lacks the variable. To lose nothing, a copy of the earlier file is kept first.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from langcode._support.files import replacing
from langcode._support.text import printable
from langcode.jupyter import left_out_of

LoadOrSave = Callable[[Path], Mapping[str, str]]
"""A session's `load` or `save`. It returns the variables that it left out, each with the reason."""


def failed_to_load(path: Path, missing: Iterable[str]) -> list[str]:
    """Return those of the `missing` variables that the file holds.

    `load` also reports as missing the variables that `save` could not write. The file never had those.
    """
    names = list(missing)
    if not names:
        return []
    never_saved = left_out_of(path)
    return [name for name in names if name not in never_saved]


def keep_copy(path: Path) -> Path:
    """Copy `work.state` to `work.kept-1.state`, or the next such name that is free, and return that path."""
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    with path.open("rb") as source, replacing(kept) as target:
        shutil.copymode(path, target.name)
        shutil.copyfileobj(source, target)
    return kept


class StateFile:
    """The file that a command's `--state` names, or None without that flag, in which case the methods do nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._not_loaded: list[str] = []

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the file for the block, so that two commands do not overwrite each other's variables."""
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
            # Deleting the lock file is safe: a waiting command notices that it has gone, and locks a new one.
            with contextlib.suppress(OSError):
                os.unlink(lock.lock_file)
            lock.release()

    def load(self, load: LoadOrSave) -> None:
        """Load the variables if the file exists, and print the names of those that are missing."""
        if self._path is None or not self._path.exists():
            return
        missing = load(self._path)
        self._not_loaded = failed_to_load(self._path, missing)
        for name, reason in missing.items():
            if name in self._not_loaded:
                _tell(f"{name} could not be loaded from {self._path}: {reason}")
            else:
                _tell(f"{self._path} lacks {name}: {reason}")

    def save(self, save: LoadOrSave) -> None:
        """Save the variables. If some of the file's variables failed to load, keep a copy of the file first."""
        if self._path is None:
            return
        if self._not_loaded and self._path.exists():
            kept, names = keep_copy(self._path), ", ".join(self._not_loaded)
            _tell(
                f"the earlier saved state, which still has {names}, is kept as {kept}. --state can load it."
            )
            self._not_loaded = []
        for name, reason in save(self._path).items():
            _tell(f"{self._path} was saved without {name}: {reason}")


def _tell(text: str) -> None:
    print(printable(f"langcode: {text}"), file=sys.stderr, flush=True)
