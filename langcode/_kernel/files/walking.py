"""Listing the working folder, with a stamp for each thing in it."""

from __future__ import annotations

import errno
import os
import stat

from .excluding import Exclusions
from .journal import full_stamp
from .tree import Tree, is_folder

MAX_DEPTH = 100


class FolderListing:
    """One listing. Making it raises `OSError` if the folder is past a limit.

    Attributes:
        stamps: By path, as `full_stamp` gives them.
        excluded: The outermost paths that are left out, each with its kind.
        hidden: How the paths start that were not looked at, and so have not thereby been deleted.
        bytes: The size of the files.
    """

    def __init__(self, tree: Tree, exclusions: Exclusions, max_files: int) -> None:
        self._tree, self._exclusions, self._max_files = tree, exclusions, max_files
        self.stamps: dict[str, tuple[int, ...]] = {}
        self.excluded: dict[str, str] = {}
        self.hidden: list[str] = []
        if (status := tree.status(tree.root)) is not None:
            self.stamps[tree.root] = full_stamp(status)
            if is_folder(status):
                self._visit(tree.root, 0)
        self.bytes = sum(stamp[1] for stamp in self.stamps.values())

    def _visit(self, folder: str, depth: int) -> None:
        prefix = os.path.join(folder, "")
        if (marked := self._exclusions.for_content_of(folder)) is not None:
            self.excluded[folder] = marked[0]
            self.hidden.append(prefix)
            return
        try:
            names = self._tree.names_in(folder)
        except (FileNotFoundError, NotADirectoryError):
            return
        except PermissionError:
            self.hidden.append(prefix)
            return
        if len(self.stamps) + len(names) > self._max_files + 1:
            raise OSError(errno.EFBIG, f"it holds more than {self._max_files:,} files")
        if depth > MAX_DEPTH:
            raise OSError(errno.EFBIG, f"its folders are nested more than {MAX_DEPTH} deep")
        # This loop is nearly all of a scan's time, so an ordinary file takes the shortest way through it.
        stamps, kind_of, reach, folders = self.stamps, self._exclusions.kind_of, self._tree.reach, []
        start = os.path.join(os.path.dirname(reach(prefix + names[0])), "") if names else ""
        for name in names:
            path = prefix + name
            if kind := kind_of(path, name):
                self.excluded[path] = kind
                continue
            try:
                it = os.lstat(start + name)
            except FileNotFoundError:
                continue
            except PermissionError:
                self.hidden.append(prefix)
                return
            if stat.S_ISREG(it.st_mode):
                stamps[path] = it.st_mode, it.st_size, it.st_mtime_ns, it.st_ino, it.st_ctime_ns
                continue
            stamps[path] = full_stamp(it)
            if is_folder(it):
                folders.append(path)
        for path in folders:
            self._visit(path, depth + 1)
