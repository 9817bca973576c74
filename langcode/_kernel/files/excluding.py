"""Which paths are left out of the journal."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Sequence

from .tree import Tree, is_within

CACHE, ENVIRONMENT, CHOSEN = "cache", "environment", "chosen"

BUILT_CACHES = frozenset({"__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"})
"""They are made from the files beside them, and so go when their folder does."""
_CACHES = BUILT_CACHES | {
    ".cache",
    ".ipynb_checkpoints",
    ".ipython",
    ".matplotlib",
    ".duckdb",
    ".nv",
    ".triton",
}
_CACHE_ENDINGS = (f"{os.sep}Library{os.sep}Caches", f"{os.sep}.config{os.sep}matplotlib")
_ENVIRONMENTS = frozenset({".venv", "site-packages", "dist-packages", "node_modules", ".tox", ".nox"})
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_SYSTEM = ("/proc", "/sys", "/dev")


class Exclusions:
    """Applies a `FileTracking`. `ours` are langcode's own folders, which count as caches."""

    def __init__(
        self, tree: Tree, exclude: Sequence[str], default_excludes: bool, ours: Sequence[str]
    ) -> None:
        self._tree, self._has_defaults, self._ours = tree, default_excludes, {*ours, *_SYSTEM}
        self._is_chosen_name = _matcher([each for each in exclude if "/" not in each])
        self._is_chosen_path = _matcher(
            [each.strip("/") for each in exclude if "/" in each and each[:3] != "**/"]
        )
        self._has_paths = any("/" in each for each in exclude)
        self._markers = dict.fromkeys(_ENVIRONMENT_MARKERS if default_excludes else (), ENVIRONMENT)
        self._markers.update({each[3:]: CHOSEN for each in exclude if each[:3] == "**/"})
        self._folders: dict[str, tuple[str, str] | None] = {}

    def find(self, path: str) -> tuple[str, str] | None:
        """For a path that is left out: of which kind it is, and the outermost path that is left out with it."""
        folder, _, name = path.rpartition(os.sep)
        folder = folder if os.sep in folder else os.path.dirname(path)
        above = self.for_content_of(folder)
        if above is not None and above[0] != ENVIRONMENT:
            return above
        kind = self.kind_of(path, name)
        if above is not None and kind != CACHE:
            return above
        return None if kind is None else (kind, path)

    def is_cache(self, path: str) -> bool:
        found = self.find(path)
        return found is not None and found[0] == CACHE

    def kind_of(self, path: str, name: str) -> str | None:
        """As `find`, for something in a folder that is not left out."""
        if path in self._ours:
            return None if path == self._tree.root else CACHE
        if self._is_chosen_name(name) or (self._has_paths and self._is_chosen_path(self._tree.name(path))):
            kind = CHOSEN
        elif self._has_defaults and (name in _CACHES or path.endswith(_CACHE_ENDINGS)):
            kind = CACHE
        elif self._has_defaults and name in _ENVIRONMENTS:
            kind = ENVIRONMENT
        else:
            return None
        return None if is_within(self._tree.root, path) else kind

    def for_content_of(self, folder: str) -> tuple[str, str] | None:
        """As `find`, for everything in a folder. The working folder is never left out, wherever it is."""
        if folder not in self._folders:
            if folder == self._tree.root or folder == os.path.dirname(folder):
                self._folders[folder] = None
            else:
                self._folders[folder] = self.find(folder) or self._by_marker(folder)
        return self._folders[folder]

    def _by_marker(self, folder: str) -> tuple[str, str] | None:
        for marker, kind in self._markers.items():
            try:
                if not is_within(self._tree.root, folder) and self._tree.status(os.path.join(folder, marker)):
                    return kind, folder
            except OSError:
                return None
        return None

    def describe_loss(self, kind: str, top: str) -> str:
        """A sentence for a change to something that is left out, and is no cache."""
        if kind == ENVIRONMENT:
            return f"The cells changed the environment in {self._tree.name(top)}, which is not undone."
        return f"The cells removed or moved {self._tree.name(top)}, which is excluded, and so is not kept."

    def forget_folders(self) -> None:
        """Look for the files that mark an environment again."""
        self._folders.clear()


def _matcher(patterns: list[str]) -> Callable[[str], object]:
    if not any(re.search(r"[*?\[]", pattern) for pattern in patterns):
        return frozenset(patterns).__contains__  # Several times quicker.
    return re.compile("|".join(map(fnmatch.translate, patterns))).match
