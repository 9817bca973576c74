"""Where the host's requests come in. `workspace/_requests.py` is the other side.

A request and its answer are JSON, and each may bring a chunk of bytes by one of `workspace/_routes.py`.
"""

from __future__ import annotations

import base64
import sys
from importlib import import_module
from typing import Any

from .wire import explain


def serve(
    namespace: dict[str, Any],
    module: str,
    function: str,
    arguments: dict[str, Any],
    route: dict[str, str],
    text: str | None,
) -> Any:
    """`text` is None if no chunk comes. A function that has a chunk to give returns it in a tuple."""
    serving = getattr(import_module(f"{__name__.partition('.')[0]}.{module}"), function)
    try:
        if text is not None:
            arguments["chunk"] = _receive(route, text)
        value, text = serving(**arguments), None
        if isinstance(value, tuple):
            value, text = value[0], _send(route, value[1])
    except OSError as error:
        return {"refusal": error.strerror or explain(error)}
    except Exception as error:
        return {"refusal": explain(error)}
    return {"value": value, "text": text}


def _receive(route: dict[str, str], text: str) -> Any:
    if route["by"] == "file":
        with open(route["path"], "rb") as file:
            return file.read()
    if route["by"] == "buffer":
        return sys.modules["IPython"].get_ipython().kernel.get_parent("shell")["buffers"][0]
    return base64.b64decode(text)


def _send(route: dict[str, str], chunk: bytes) -> str:
    if route["by"] == "file":
        with open(route["path"], "r+b") as file:
            file.write(chunk)
            file.truncate()
        return ""
    if route["by"] == "buffer":  # As the kind of message that widgets use, which other clients pass over.
        kernel, content = sys.modules["IPython"].get_ipython().kernel, {"comm_id": "langcode", "data": {}}
        kernel.session.send(
            kernel.iopub_socket, "comm_msg", content, kernel.get_parent("shell"), buffers=[chunk]
        )
        return ""
    return base64.b64encode(chunk).decode()
