"""A small wrapper of inotify, which reports changes in folders whoever makes them."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterator

from ...process import libc
from ..tree import Tree, is_within

MODIFIED, CLOSED, OVERFLOWED = 0x2, 0x8, 0x4000
MOVED_AWAY, MOVED_HERE, CREATED, DELETED = 0x40, 0x80, 0x100, 0x200
IS_FOLDER = 0x40000000

_ENDED, _ONLY_FOLDERS, _NOT_UNLINKED = 0x8000, 0x1000000, 0x4000000
_NOT_THROUGH_LINKS, _ONLY_NEW, _ONCE = 0x2000000, 0x10000000, 0x80000000
_WANTED = MODIFIED | CLOSED | MOVED_AWAY | MOVED_HERE | CREATED | DELETED | _ONLY_FOLDERS | _NOT_UNLINKED
_HEAD = struct.Struct("iIII")
_READ_BYTES = 1 << 14
_LONGEST_EVENT = _HEAD.size + 256


class FolderEvents:
    """One inotify instance, which is opened at the first `watch`.

    Linux limits how many instances and watches a user may have. A folder that cannot be watched has no events.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.descriptor: int | None = None
        self._folders: dict[int, str] = {}
        self._tried: set[str] = set()
        self._leaving = 0, ""

    def watch(self, folder: str) -> None:
        if folder in self._tried:
            return
        self._tried.add(folder)
        with contextlib.suppress(OSError):
            if self.descriptor is None:
                self.descriptor = libc.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
            place = os.fsencode(self._tree.reach(os.path.join(folder, ".")))
            self._folders[libc.call("inotify_add_watch", self.descriptor, place, _WANTED)] = folder

    def count_closes(self, path: str) -> None:
        """Make two closes of this file in a row arrive as two events.

        Linux merges equal events that follow each other. A second watch, on the file itself, puts an event between.
        """
        if self.descriptor is not None:
            with contextlib.suppress(OSError):
                place = os.fsencode(self._tree.reach(path))
                libc.call(
                    "inotify_add_watch",
                    self.descriptor,
                    place,
                    CLOSED | _ONCE | _NOT_THROUGH_LINKS | _ONLY_NEW,
                )

    def forget_folders(self) -> None:
        """Let `watch` try every folder again. Call this when a folder may have been moved or replaced."""
        self._tried.clear()

    def _follow(self, path: str, what: int, pair: int) -> None:
        """Update the paths of watched folders after a rename. Its two events have the same `pair` number."""
        if what & MOVED_AWAY:
            self._leaving = pair, path
        elif what & MOVED_HERE and pair == self._leaving[0]:
            source = self._leaving[1]
            for number, folder in self._folders.items():
                if is_within(folder, source):
                    self._folders[number] = path + folder[len(source) :]

    def read(self) -> Iterator[tuple[str, int]]:
        """Yield the events since the last call, each as a path and a mask of the constants above."""
        while self.descriptor is not None:
            try:
                data, offset = os.read(self.descriptor, _READ_BYTES), 0
            except BlockingIOError:
                return
            while offset < len(data):
                number, what, pair, size = _HEAD.unpack_from(data, offset)
                offset += _HEAD.size + size
                if size and number in self._folders:
                    name = os.fsdecode(data[offset - size : offset].rstrip(b"\0"))
                    path = f"{self._folders[number].rstrip('/')}/{name}"
                    if what & IS_FOLDER:
                        self._follow(path, what, pair)
                    yield path, what
                elif what & _ENDED:
                    self._folders.pop(number, None)
                elif what & OVERFLOWED:
                    yield "", OVERFLOWED
            if len(data) < _READ_BYTES - _LONGEST_EVENT:
                return

    def stop(self) -> None:
        """Remove all watches but keep the instance, since closing that takes Linux many milliseconds."""
        while self._folders:
            with contextlib.suppress(OSError):
                libc.call("inotify_rm_watch", self.descriptor, self._folders.popitem()[0])
        self._tried.clear()

    def close(self) -> None:
        self.stop()
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
