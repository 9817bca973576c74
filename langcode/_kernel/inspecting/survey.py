"""What the agent asks of a kernel before the model writes, and the mark that each of its cells leaves there."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import queue
import sys
import sysconfig
from collections.abc import Collection, Iterator
from typing import Any

from ..transfer import summaries
from . import files, secrets, tables

_MARKS = "_langcode_cells"
_LIBRARIES = ("pandas", "polars", "numpy", "scipy", "scikit-learn", "statsmodels", "matplotlib", "seaborn")


def survey(namespace: dict[str, Any], paths: list[list[str]]) -> dict[str, Any]:
    """Each item of `paths` lists the ways to read one mention of a file, since a name may have spaces in it."""
    previews, frames = files.previews(paths), tables.describe_frames(namespace)
    listing, has_data = ("", True) if previews else files.listing()
    return {
        "previews": previews,
        "listing": listing,
        "frames": frames,
        "libraries": _libraries() if has_data or frames else "",
        "secrets": secrets.values(),
        "marks": list(namespace.get(_MARKS, ())),
    }


def variables(namespace: dict[str, Any]) -> list[list[str]]:
    """The name, type and summary of each variable, for an executor that cannot list them itself."""
    return summaries.describe(namespace)


def mark(namespace: dict[str, Any], cell_id: str) -> None:
    """Note that a cell is about to run. The mark is a variable, so it goes whenever the cell's effects do."""
    namespace[_MARKS] = (*namespace.get(_MARKS, ()), cell_id)


def library_objects(namespace: dict[str, Any], names: list[str]) -> list[str]:
    """Those of the variables that are an installed library's objects and no containers, such as an HTTP client."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    found = []
    for name in names:
        kind = type(namespace.get(name))
        path = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        is_installed = path.startswith(libraries) or "site-packages" in path or "dist-packages" in path
        is_container = issubclass(kind, (Collection, Iterator, queue.Queue))
        if is_installed and not is_container:
            found.append(name)
    return found


@functools.cache
def _libraries() -> str:
    found = []
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {'.'.join(importlib.metadata.version(name).split('.')[:2])}")
    return ", ".join(found)
