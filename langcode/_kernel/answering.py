"""Answers the host's calls of kernel-side functions. `_support/kernel_calls.py` is the host's side.

A request and its answer are JSON. Each may also bring one chunk of bytes, by a route that the host has chosen.
"""

from __future__ import annotations

import base64
import errno
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .transfer.wire import explain

_Function = TypeVar("_Function", bound=Callable[..., Any])

_conditions: dict[object, Callable[..., bool]] = {}


def alone_unless(condition: Callable[..., bool]) -> Callable[[_Function], _Function]:
    """Mark a function that may share a request with others only if `condition` holds for its arguments.

    Use it for a function that is usually quick, but can be slow. It then gets a request and a time limit of its own.
    """

    def mark(function: _Function) -> _Function:
        _conditions[function] = condition
        return function

    return mark


def is_quick(function: Callable[..., Any], namespace: dict[str, Any], request: str) -> bool:
    """Whether this call may share a request with others."""
    if function not in _conditions:
        return True
    given = json.loads(request)
    return _conditions[function](*_arguments(function, namespace, given), **given["kwargs"])


def _arguments(function: Callable[..., Any], namespace: dict[str, Any], request: dict[str, Any]) -> list[Any]:
    takes_namespace = next(iter(inspect.signature(function).parameters), None) == "namespace"
    return [namespace, *request["args"]] if takes_namespace else list(request["args"])


def answer(
    function: Callable[..., Any], namespace: dict[str, Any], request: dict[str, Any]
) -> dict[str, Any]:
    """Call the function. The answer has its `value`, or else the `error` that it raised."""
    args, kwargs, route = _arguments(function, namespace, request), request["kwargs"], request["route"]
    try:
        if request["chunk"] is not None:
            kwargs["chunk"] = _receive(route, request["chunk"])
        value = function(*args, **kwargs)
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], bytes):
            return {"value": value[0], "chunk": _send(route, value[1])}
        return {"value": value}
    except Exception as error:
        if request["raises"]:
            raise
        return {"error": _describe(error)}


def _describe(error: Exception) -> dict[str, Any]:
    described = {"name": type(error).__name__, "message": str(error), "reason": explain(error), "errno": None}
    if isinstance(error, OSError):
        # By name, since the numbers differ between systems.
        described["errno"] = errno.errorcode.get(error.errno or 0, "EIO")
        described["reason"] = error.strerror or described["reason"]
    return described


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
    if route["by"] == "buffer":  # Sent as a widget's message, which the kernel's other clients ignore.
        kernel, content = sys.modules["IPython"].get_ipython().kernel, {"comm_id": "langcode", "data": {}}
        kernel.session.send(
            kernel.iopub_socket, "comm_msg", content, kernel.get_parent("shell"), buffers=[chunk]
        )
        return ""
    return base64.b64encode(chunk).decode()
