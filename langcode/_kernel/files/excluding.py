"""Decides which paths are not tracked, and so are not undone.

There are three kinds of excluded path:

- `CACHE`: a cache, or one of langcode's own folders. Changes to it are not reported.
- `ENVIRONMENT`: a Python environment or `node_modules`. Any change to it makes a restore incomplete.
- `BY_USER`: a match of `FileTracking.exclude`. Removing or moving it makes a restore incomplete.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Sequence

from . import notebooks
from .tree import Tree, is_within

CACHE, ENVIRONMENT, BY_USER = "cache", "environment", "chosen"

BUILT_CACHES = frozenset({"__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"})
"""Caches that are built from the files beside them. They do not stop a restore from removing their folder."""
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
    """Applies the options of a `FileTracking` to paths. `ours` lists langcode's own folders, which count as caches."""

    def __init__(
        self,
        tree: Tree,
        exclude: Sequence[str],
        default_excludes: bool,
        ours: Sequence[str],
        is_for_notebook: bool = False,
    ) -> None:
        self._is_for_notebook = is_for_notebook
        self._tree, self._has_defaults, self._ours = tree, default_excludes, {*ours, *_SYSTEM}
        self._is_excluded_name = _matcher([each for each in exclude if "/" not in each])
        self._is_excluded_path = _matcher(
            [each.strip("/") for each in exclude if "/" in each and each[:3] != "**/"]
        )
        self._has_paths = any("/" in each for each in exclude)
        self._markers = dict.fromkeys(_ENVIRONMENT_MARKERS if default_excludes else (), ENVIRONMENT)
        self._markers.update({each[3:]: BY_USER for each in exclude if each[:3] == "**/"})
        self._folders: dict[str, tuple[str, str] | None] = {}

    def find(self, path: str) -> tuple[str, str] | None:
        """Return an excluded path's kind and the outermost path that is excluded with it. None if it is tracked.

        For `/data/.venv/bin/python` that is `(ENVIRONMENT, "/data/.venv")`. A cache inside an environment is a cache.
        """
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
        """Return the kind of exclusion that applies to this very path, ignoring the folders above it, or None."""
        if path in self._ours:
            return None if path == self._tree.root else CACHE
        if self._is_excluded_name(name) or (
            self._has_paths and self._is_excluded_path(self._tree.name(path))
        ):
            kind = BY_USER
        elif (self._has_defaults and (name in _CACHES or path.endswith(_CACHE_ENDINGS))) or (
            self._is_for_notebook and notebooks.is_servers(path, name)
        ):
            kind = CACHE
        elif self._has_defaults and name in _ENVIRONMENTS:
            kind = ENVIRONMENT
        else:
            return None
        return None if is_within(self._tree.root, path) else kind

    def for_content_of(self, folder: str) -> tuple[str, str] | None:
        """Return what `find` would for everything inside a folder. The working folder is never excluded."""
        if folder not in self._folders:
            if folder == self._tree.root or folder == os.path.dirname(folder):
                self._folders[folder] = None
            else:
                self._folders[folder] = self.find(folder) or self._by_marker(folder)
        return self._folders[folder]

    def _by_marker(self, folder: str) -> tuple[str, str] | None:
        """Exclude a folder's content if the folder holds a marker file, as a virtual environment holds `pyvenv.cfg`."""
        for marker, kind in self._markers.items():
            try:
                if not is_within(self._tree.root, folder) and self._tree.status(os.path.join(folder, marker)):
                    return kind, folder
            except OSError:
                return None
        return None

    def describe_loss(self, kind: str, top: str) -> str:
        """Return the sentence that a report has about a change to the excluded path `top`, which is not a cache."""
        if kind == ENVIRONMENT:
            return f"The cells changed the environment in {self._tree.name(top)}, which is not undone."
        return f"The cells removed or moved {self._tree.name(top)}, which is excluded, and so is not kept."

    def forget_folders(self) -> None:
        """Forget which folders are excluded, since a marker file may have appeared or gone."""
        self._folders.clear()


def _matcher(patterns: list[str]) -> Callable[[str], object]:
    if not any(re.search(r"[*?\[]", pattern) for pattern in patterns):
        return frozenset(patterns).__contains__  # A set is several times quicker than a regular expression.
    return re.compile("|".join(map(fnmatch.translate, patterns))).match
