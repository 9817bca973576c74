"""What the agent asks of a kernel before the model writes, and the mark that each of its cells leaves there."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
from typing import Any

from ...jupyter.kernel.workspace import summaries
from . import files, secrets, tables

_MARKS = "_langcode_cells"
_LIBRARIES = ("pandas", "polars", "numpy", "scipy", "scikit-learn", "statsmodels", "matplotlib", "seaborn")


def survey(user_ns: dict[str, Any], paths: list[list[str]]) -> dict[str, Any]:
    """Each item of `paths` lists the ways to read one mention of a file, since a name may have spaces in it."""
    previews, frames = files.previews(paths), tables.describe_frames(user_ns)
    listing, has_data = ("", True) if previews else files.listing()
    return {
        "previews": previews,
        "listing": listing,
        "frames": frames,
        "libraries": _libraries() if has_data or frames else "",
        "secrets": secrets.values(),
        "marks": list(user_ns.get(_MARKS, ())),
    }


def variables(user_ns: dict[str, Any]) -> list[list[str]]:
    """The name, type and summary of each variable, for an executor that cannot list them itself."""
    return summaries.describe(user_ns)


def mark(user_ns: dict[str, Any], cell_id: str) -> None:
    """Note that a cell is about to run. The mark is a variable, so it goes whenever the cell's effects do."""
    user_ns[_MARKS] = (*user_ns.get(_MARKS, ()), cell_id)


@functools.cache
def _libraries() -> str:
    found = []
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {'.'.join(importlib.metadata.version(name).split('.')[:2])}")
    return ", ".join(found)
