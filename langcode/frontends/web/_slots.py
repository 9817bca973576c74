"""Counts things across workers, with numbered lock files. The system frees a worker's slots if it dies."""

import contextlib
from pathlib import Path

import filelock


def take_slot(folder: Path, name: str, count: int) -> filelock.BaseFileLock | None:
    """Lock the first free one of the `count` slots that have this name. Return its lock, or None if all are taken."""
    folder.mkdir(0o700, exist_ok=True)
    for number in range(count):
        lock = filelock.FileLock(folder / f"{name}-{number}.lock", blocking=False, thread_local=False)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire()
            return lock
    return None
