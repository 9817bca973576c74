"""Putting files back. Each is written beside its place and renamed into it, so none is ever half there.

A rename also leaves alone whatever else a cell has made the old file a hard link to.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable
from typing import Any

from .directory import Directory, open_root, reason_for

Step = dict[str, Any]
"""`stamp` is what a path must still be. `mode`, `content` and `modified` are what it is to become.

None for the stamp or the mode means that nothing is there.
"""


def restore(namespace: object, root: str, store: str, steps: dict[str, Step]) -> dict[str, Any]:
    """Return the new `stamps` of the paths that went back, and the reason for each that was `left`."""
    left: dict[str, str] = {}
    stamps: dict[str, Any] = {}
    outermost_first = sorted(steps)

    def for_each(paths: list[str], act: Callable[[Directory, str, Step], Any]) -> None:
        for path in paths:
            try:
                if path not in left:
                    with top.parent_of(path) as (directory, name):
                        stamps[path] = act(directory, name, steps[path])
            except OSError as error:
                left[path] = "it holds other files" if error.errno == errno.ENOTEMPTY else reason_for(error)

    try:
        with open_root(root) as top:
            for_each([path for path in outermost_first if steps[path]["stamp"]], _check_and_unlock)
            for_each([path for path in outermost_first[::-1] if _is_in_the_way(steps[path])], _remove)
            wanted = [path for path in outermost_first if steps[path]["mode"] is not None]
            for_each(wanted, lambda directory, name, step: _make(directory, name, step, store))
            for_each(wanted[::-1], _finish)
    except OSError as error:
        left = dict.fromkeys(steps, reason_for(error))
    return {"stamps": {path: stamp for path, stamp in stamps.items() if path not in left}, "left": left}


def _is_in_the_way(step: Step) -> bool:
    if step["stamp"] is None:
        return False
    return step["mode"] is None or stat.S_ISDIR(step["stamp"][0]) != stat.S_ISDIR(step["mode"])


def _check_and_unlock(directory: Directory, name: str, step: Step) -> None:
    stamp = directory.stamp(name)
    if list(stamp[:4]) != list(step["stamp"][:4]):
        raise OSError("it was changed just now")
    if stat.S_ISDIR(stamp[0]) and stamp[0] & stat.S_IRWXU != stat.S_IRWXU:
        directory.set_mode(name, stat.S_IMODE(stamp[0]) | stat.S_IRWXU)
    elif os.name == "nt" and stat.S_ISREG(stamp[0]):  # Windows does not delete a read-only file.
        os.chmod(directory.at(name), stat.S_IWRITE)


def _remove(directory: Directory, name: str, step: Step) -> None:
    if not stat.S_ISDIR(step["stamp"][0]):
        os.unlink(directory.at(name), dir_fd=directory.descriptor)
        return
    with directory.enter(name) as folder:
        if folder.names() == ["__pycache__"]:  # It is not tracked, and is nobody's work.
            with folder.enter("__pycache__") as cache:
                for each in cache.names():
                    os.unlink(cache.at(each), dir_fd=cache.descriptor)
            os.rmdir(folder.at("__pycache__"), dir_fd=folder.descriptor)
    os.rmdir(directory.at(name), dir_fd=directory.descriptor)


def _make(directory: Directory, name: str, step: Step, store: str) -> None:
    is_new, here = step["stamp"] is None or _is_in_the_way(step), directory.descriptor
    if stat.S_ISDIR(step["mode"]):
        if is_new:
            os.mkdir(directory.at(name), 0o700, dir_fd=here)
        return
    draft = f".{uuid.uuid4().hex}.langcode-draft"
    try:
        if stat.S_ISLNK(step["mode"]):
            os.symlink(step["content"], directory.at(draft), dir_fd=here)
        else:
            _write(directory, draft, step, store)
        with contextlib.suppress(FileNotFoundError):
            stamp = directory.stamp(name)
            if is_new or list(stamp[1:4]) != list(step["stamp"][1:4]):
                raise OSError("it was changed just now")
        os.replace(directory.at(draft), directory.at(name), src_dir_fd=here, dst_dir_fd=here)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(directory.at(draft), dir_fd=here)
        raise


def _write(directory: Directory, name: str, step: Step, store: str) -> None:
    with open(directory.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
        with open(os.path.join(store, step["content"]), "rb") as content:
            shutil.copyfileobj(content, file, 1 << 20)
        file.flush()
        target = directory.at(name) if directory.descriptor is None else file.fileno()
        os.utime(target, ns=(step["modified"], step["modified"]))
        os.chmod(target, stat.S_IMODE(step["mode"]))


def _finish(directory: Directory, name: str, step: Step) -> tuple[int, ...]:
    """A folder gets its mode last, since that may forbid writing in it."""
    if stat.S_ISDIR(step["mode"]):
        directory.set_mode(name, stat.S_IMODE(step["mode"]))
    return directory.stamp(name)
