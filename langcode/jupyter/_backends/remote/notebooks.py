"""Finds the kernel of a notebook that is open on a Jupyter server, by the notebook's path."""

from __future__ import annotations

import posixpath
from typing import NamedTuple

from langcode.errors import RemoteError, UsageError
from langcode.jupyter._backends.remote.api import Api

_LISTED = 10


class OpenNotebook(NamedTuple):
    path: str
    kernel_id: str


def normalize_path(path: object) -> str:
    """Return a notebook's path as a server lists it: with forward slashes, and from the server's root folder."""
    if not isinstance(path, str) or not path.strip("./\\ "):
        raise UsageError(
            f'notebook is the path of an open notebook, such as "work/analysis.ipynb", not {path!r}.'
        )
    return posixpath.normpath(path.replace("\\", "/")).lstrip("/")


async def find_notebook(api: Api, path: str) -> OpenNotebook:
    """Return the open notebook that has this path, or else the only one whose path ends with it."""
    notebooks = sorted({OpenNotebook(*each) for each in await api.list_notebooks()})
    found = [each for each in notebooks if each.path == path]
    if not found and not await api.has_file(path):  # A file that has the very path is the one that was meant.
        found = [each for each in notebooks if each.path.endswith(f"/{path}")]
    if not found:
        others = f"These are open: {_listing(notebooks)}." if notebooks else "No notebook is."
        raise RemoteError(
            f"The notebook {path!r} is not open on the server at {api.root}. {others} "
            "Open it there, and give its path from the server's root folder."
        )
    if len({each.kernel_id for each in found}) > 1:
        raise RemoteError(
            f"Several open notebooks match {path!r}: {_listing(found, with_kernels=True)}. "
            "Give the whole path from the server's root folder, or a kernel_id."
        )
    return found[0]


def _listing(notebooks: list[OpenNotebook], *, with_kernels: bool = False) -> str:
    names = [f"{each.path} (kernel {each.kernel_id})" if with_kernels else each.path for each in notebooks]
    more = f", and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
