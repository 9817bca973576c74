"""How a journal differs when it serves a notebook's kernel, whose header has `"notebook": true`.

- A notebook that exists is never written or removed by a restore, since it may be open in a browser. A kernel cannot
  know which one is its own: notebooks are renamed while their kernels run.
- What Jupyter writes beside notebooks counts as a cache.
- Every cell runs under a mark, so a write that cannot be recorded still goes ahead, except in a preview.
- A scan runs around every cell, so it covers only a small folder, and copies only its smaller files beforehand.
"""

from __future__ import annotations

import os

REASON = "it is a notebook, which may be open"
MAX_SCANNED_FILES = 2_000
MAX_SCANNED_BYTES = 512 << 20
MAX_COPIED_BYTES = 128 << 20
"""A scan does not copy a larger file. The audit hook does, if Python is about to write it."""

_SERVERS_NAMES = (".ipynb_checkpoints", ".virtual_documents", ".jupyter")
_SERVERS_BEGINNINGS = (".~", ".jupyter_ystore.db")
"""The copy that Jupyter makes while it saves a file, and the store of a shared document's edits."""
_SERVERS_ENDINGS = (os.path.join("", ".local", "share", "jupyter"), os.path.join("", "Library", "Jupyter"))


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def is_servers(path: str, name: str) -> bool:
    """Whether a path, whose last part is `name`, is one that Jupyter writes for itself."""
    return name in _SERVERS_NAMES or name.startswith(_SERVERS_BEGINNINGS) or path.endswith(_SERVERS_ENDINGS)
