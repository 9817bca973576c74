"""What a template's imports depended on. A fork of it is right only while none of that differs."""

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


class Imports:
    """Installing a package changes its site folder. Modules loaded from anywhere else are watched singly."""

    def __init__(self) -> None:
        sites = [*site.getsitepackages(), site.getusersitepackages()]
        sites += [entry for entry in sys.path if entry.endswith("-packages")]
        sites += filter(None, [packages.site_folder()])
        settled = (*sites, sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)))
        files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
        others = [file for file in files if isinstance(file, str) and not file.startswith(settled)]
        self._times = {path: _modified(path) for path in (*sites, *others)}

    def are_stale(self) -> bool:
        return any(_modified(path) != time for path, time in self._times.items())


def _modified(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


@contextlib.contextmanager
def noting_variables() -> Iterator[set[str]]:
    """Collect the names of the environment variables that Python code reads. A listing adds `EVERY_VARIABLE`."""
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
