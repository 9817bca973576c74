"""Where the host's requests come in. `workspace/_requests.py` is the other side.

A request and its answer are JSON, and each may bring one chunk of bytes: in a file that a local host has
made for the purpose, its `hatch`, or else in base64.
"""

from __future__ import annotations

import base64
from collections.abc import Callable
from typing import Any

from .wire import explain


def serve(
    function: Callable[..., Any], arguments: dict[str, Any], hatch: str | None, text: str | None
) -> Any:
    """`text` is None if no chunk comes. A function that has a chunk to give returns it in a tuple."""
    try:
        if text is not None:
            arguments["chunk"] = base64.b64decode(text) if hatch is None else _read(hatch)
        value, text = function(**arguments), None
        if isinstance(value, tuple):
            value, chunk = value
            text = base64.b64encode(chunk).decode() if hatch is None else _write(hatch, chunk)
    except OSError as error:
        return {"refusal": error.strerror or explain(error)}
    except Exception as error:
        return {"refusal": explain(error)}
    return {"value": value, "text": text}


def _read(hatch: str) -> bytes:
    with open(hatch, "rb") as file:
        return file.read()


def _write(hatch: str, chunk: bytes) -> str:
    with open(hatch, "r+b") as file:
        file.write(chunk)
        file.truncate()
    return ""
