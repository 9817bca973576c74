"""Gathering what the model is told about the kernel before it writes. `agent/_prompts/survey.py` is the host's side."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import queue
import re
import sys
import sysconfig
from collections.abc import Collection, Iterator
from typing import Any

from ..introspection import user_variables
from . import columns, data_files, handles, secrets

_CELL_IDS = "_langcode_cells"
_LIBRARIES = ("pandas", "polars", "numpy", "scipy", "scikit-learn", "statsmodels", "matplotlib", "seaborn")
_VERSION = re.compile(r"^Version: (\w+(?:\.\w+)?)", re.M)


def survey(namespace: dict[str, Any], paths: list[list[str]], question: str) -> dict[str, Any]:
    """Return the fields of the host's `Survey`, apart from the variables.

    Args:
        namespace: The cells' variables.
        paths: For each file that the question mentions, the paths that it could mean.
        question: The question, whose words decide which details are worth telling.
    """
    described = data_files.describe_files(paths, question)
    frames = columns.describe_frames(namespace, question)
    listing, has_data = ("", True) if described else data_files.list_folder()
    found, passwords = handles.search(dict(reversed(user_variables(namespace).items())))
    databases = _describe_databases(found, question, passwords)
    return {
        "data_files": described,
        "listing": listing,
        "frames": frames,
        "databases": databases,
        "libraries": _libraries() if has_data or frames or databases else "",
        "secrets": [*secrets.values(), *passwords],
        "cell_ids": list(namespace.get(_CELL_IDS, ())),
    }


def _describe_databases(found: dict[str, Any], question: str, passwords: list[str]) -> dict[str, str]:
    public = {source: handle for source, handle in found.items() if source[0] != "_" and "._" not in source}
    if public or "duckdb" in sys.modules:
        with contextlib.suppress(
            Exception
        ):  # A handle may be of any version, or a subclass that does anything.
            from . import connections

            return connections.describe(public, question, passwords)
    return {}


def record_cell(namespace: dict[str, Any], cell_id: str) -> None:
    """Record that one of the agent's cells is about to run.

    The record is itself a variable, so a restore or a restart that undoes the cell removes its id too. That is
    how an exported script knows which earlier cells to include.
    """
    namespace[_CELL_IDS] = (*namespace.get(_CELL_IDS, ()), cell_id)


def library_objects(namespace: dict[str, Any], names: list[str]) -> list[str]:
    """Return the variables that hold an installed library's object, such as an HTTP client, other than containers."""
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
            # `version()` would parse the library's whole licence and README, which takes many times as long.
            package = importlib.metadata.distribution(name)
            text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
            if version := _VERSION.search(text):
                found.append(f"{name} {version[1]}")
    return ", ".join(found)
