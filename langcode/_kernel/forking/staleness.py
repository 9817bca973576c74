"""Records the files and environment variables that a template's imports depended on.

A kernel that is forked from a template should be the same as one that is started from scratch. That stops being
true when a package is installed, a preloaded module is edited, or a session sets a variable that an import
read. The host then starts a new template.
"""

from __future__ import annotations

import contextlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

from ..confinement import packages

EVERY_VARIABLE = "*"
"""Recorded in place of a name when code lists the whole environment."""


class ImportedFiles:
    """The modification times of the places that this process has imported modules from.

    Installing or removing a package changes its site-packages folder, so one time covers all the modules in
    there. The standard library and langcode are assumed not to change. Every other module's file is checked by
    itself.
    """

    def __init__(self) -> None:
        sites = [*site.getsitepackages(), site.getusersitepackages()]
        sites += [entry for entry in sys.path if entry.endswith("-packages")]
        sites += filter(None, [packages.site_folder()])
        covered_folders = (*sites, sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)))
        files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
        others = [file for file in files if isinstance(file, str) and not file.startswith(covered_folders)]
        self._times = {path: _modification_time(path) for path in (*sites, *others)}

    def have_changed(self) -> bool:
        return any(_modification_time(path) != time for path, time in self._times.items())


def _modification_time(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


@contextlib.contextmanager
def recording_environment_reads() -> Iterator[set[str]]:
    """Yield a set that collects the names of the environment variables that Python code reads in the block."""
    names: set[str] = set()
    mapping: Any = type(os.environ)
    get, listing = mapping.__getitem__, mapping.__iter__

    def note_name(self: object, name: Any) -> Any:
        if isinstance(name, (str, bytes)):
            names.add(os.fsdecode(name))
        return get(self, name)

    def note_listing(self: object) -> Any:
        names.add(EVERY_VARIABLE)
        return listing(self)

    mapping.__getitem__, mapping.__iter__ = note_name, note_listing
    try:
        yield names
    finally:
        mapping.__getitem__, mapping.__iter__ = get, listing
