"""Listing a folder, with a stamp for each thing in it."""

from __future__ import annotations

import contextlib
import fnmatch
import operator
import os
import re
import stat
import sys
import tempfile
import time
from typing import Any

from .directory import Directory, open_root, reason_for

MAX_DEPTH = 100
_CLOCK_TICK_SECONDS = 0.016 if os.name == "nt" else 0.011
"""Files are stamped with a clock that may advance only this often."""


class _TooLargeError(Exception):
    pass


def locate(namespace: object, root: str | None) -> list[str]:
    """Return the working folder's real path, and a new private folder in which to store copies."""
    root = root or sys.modules["IPython"].get_ipython().starting_dir
    return [os.path.realpath(root), os.path.realpath(tempfile.mkdtemp(prefix="langcode-files-"))]


def scan(namespace: object, root: str, exclude: list[str], max_files: int) -> dict[str, Any]:
    """Return `stamps` by path, `skipped` folders, `excluded` paths and the `time`; or else a `refusal`."""
    walk = _Walk(exclude, max_files)
    try:
        with open_root(root) as directory:
            walk.visit(directory, "", 0)
    except (OSError, _TooLargeError) as error:
        return {"refusal": reason_for(error)}
    # So that a change right after this scan cannot get the stamp that the file has in it.
    newest = max(map(operator.itemgetter(2 if os.name == "nt" else 4), walk.stamps.values()), default=0) / 1e9
    if 0 < (wait := newest + _CLOCK_TICK_SECONDS - time.time()) <= _CLOCK_TICK_SECONDS:
        time.sleep(wait)
    return {
        "stamps": walk.stamps,
        "skipped": walk.skipped,
        "excluded": walk.excluded,
        "time": time.time() - _CLOCK_TICK_SECONDS,
    }


class _Walk:
    def __init__(self, exclude: list[str], max_files: int) -> None:
        self.stamps: dict[str, tuple[int, ...]] = {}
        self.skipped: list[str] = []
        self.excluded: list[str] = []
        self._max_files = max_files
        self._is_excluded_name = _matcher([each for each in exclude if "/" not in each])
        self._is_excluded_path = _matcher(
            [each.strip("/") for each in exclude if "/" in each and each[:3] != "**/"]
        )
        self._markers = {each[3:] for each in exclude if each[:3] == "**/"}

    def visit(self, directory: Directory, prefix: str, depth: int) -> None:
        names = directory.names()
        if depth and not self._markers.isdisjoint(names):
            self.skipped.append(prefix)
            self.excluded.append(prefix[:-1])
            return
        if len(self.stamps) + len(names) > self._max_files:
            raise _TooLargeError(f"it holds more than {self._max_files:,} files")
        if depth > MAX_DEPTH:
            raise _TooLargeError(f"its folders are nested more than {MAX_DEPTH} deep")
        # This loop is nearly all of a checkpoint's time, so an ordinary file takes the shortest way through it.
        stamps, lstat, descriptor, is_file = self.stamps, os.lstat, directory.descriptor, stat.S_ISREG
        is_excluded_name, is_excluded_path = self._is_excluded_name, self._is_excluded_path
        for name in names:
            path = prefix + name
            if is_excluded_name(name) or is_excluded_path(path):
                self.excluded.append(path)
                continue
            try:
                it = lstat(name, dir_fd=descriptor) if descriptor is not None else lstat(directory.at(name))
                if is_file(it.st_mode):
                    stamps[path] = it.st_mode, it.st_size, it.st_mtime_ns, it.st_ino, it.st_ctime_ns
                    continue
                stamp = stamps[path] = directory.stamp(name)
                if stat.S_ISDIR(stamp[0]):
                    with directory.enter(name) as folder:
                        self.visit(folder, f"{path}/", depth + 1)
            except FileNotFoundError:
                self.stamps.pop(path, None)
            except PermissionError:
                self.skipped.append(f"{path}/" if path in self.stamps else prefix)


def _matcher(patterns: list[str]) -> Any:
    if not any(re.search(r"[*?\[]", pattern) for pattern in patterns):
        return frozenset(patterns).__contains__  # Several times quicker.
    return re.compile("|".join(map(fnmatch.translate, patterns))).match


def open_for_writing(namespace: object, root: str, paths: list[str], let_go: bool) -> list[str]:
    """In the kernel: those of the paths that it has open for writing. Windows protects such files itself."""
    if sys.platform == "win32":
        return []
    import fcntl
    import gc

    def find() -> list[str]:
        writable, found = set(), []
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                status = os.fstat(descriptor)
                if stat.S_ISREG(status.st_mode) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
                    writable.add((status.st_dev, status.st_ino))
        for path in paths if writable else ():
            with contextlib.suppress(OSError):
                status = os.lstat(os.path.join(root, path))
                found += [path] * ((status.st_dev, status.st_ino) in writable)
        return found

    if let_go and find():  # Perhaps only the last error's traceback, or `Out`, still refers to the file.
        with contextlib.suppress(Exception):
            shell = sys.modules["IPython"].get_ipython()
            shell.last_execution_result = None
            shell.displayhook.flush()
            for name in [name for name in shell.user_ns_hidden if re.fullmatch(r"_{1,3}|_\d+", name)]:
                shell.user_ns_hidden[name] = None
        for name in ("last_exc", "last_type", "last_value", "last_traceback"):
            vars(sys).pop(name, None)
        gc.collect()
    return find()
