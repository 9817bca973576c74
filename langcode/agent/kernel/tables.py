"""The first lines of the tables that a question names, so that the model need not guess their columns."""

from __future__ import annotations

import contextlib
import os
from typing import Any

_TABLES = 5
_LINES = 3
_LINE_CHARS = 500


def main(user_ns: dict[str, Any], paths: list[list[str]]) -> str:
    """Each item of `paths` lists the ways to read one mention, since a name may have spaces in it."""
    heads: dict[str, str] = {}
    for readings in paths:
        path = next((each for each in readings if os.path.isfile(os.path.expanduser(each))), None)
        if path is None or len(heads) == _TABLES:
            continue
        with contextlib.suppress(OSError, UnicodeError), open(os.path.expanduser(path), "rb") as file:
            lines = file.read(65_536).splitlines()[:_LINES]
            heads[path] = "\n".join(line.decode("utf-8-sig")[:_LINE_CHARS] for line in lines)
    return "\n\n".join(f"{path} begins:\n{head}" for path, head in heads.items())
