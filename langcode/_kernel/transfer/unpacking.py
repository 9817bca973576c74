"""Reads a value that the host has sent, as a pickle or as data. `jupyter/_workspace/packing.py` is the other side."""

from __future__ import annotations

import base64
import builtins
import dataclasses
import functools
import keyword
import pickle
import sys
import types
from typing import Any

from . import codec
from .wire import Refusal, explain

RECORD_KEY = "\0class"
"""A dict with this key stands for a pydantic model or a dataclass on the host. Its value is the class's name."""


def unpack(message: bytearray, form: str) -> Any:
    """Return the value in a message. Raises `Refusal` if this kernel cannot load it.

    `form` is one of:

    - "data": the format of `codec.py`.
    - "records": the same, where dicts that have `RECORD_KEY` become dataclasses.
    - "pickle": a pickle without bytecode.
    - A cache tag such as "cpython-311": a pickle with bytecode for that version of Python.
    """
    if form == "data":
        return codec.decode(message)
    if form == "records":
        return _with_dataclasses(codec.decode(message))
    if form not in (
        "pickle",
        sys.implementation.cache_tag,
    ):  # Another version's bytecode could crash the kernel.
        raise Refusal(
            f"it holds code compiled for {form}, and the kernel runs {sys.implementation.cache_tag}. "
            "Define it in a cell, or use expose()"
        )
    try:
        return pickle.loads(message)
    except ModuleNotFoundError as error:
        raise Refusal(
            f"it needs the module {error.name!r}, which the kernel cannot import. "
            "Install that, or send plain data"
        ) from None
    except Exception as error:
        raise Refusal(f"the kernel could not load it ({explain(error)})") from None


def _with_dataclasses(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_with_dataclasses, value))
    if type(value) is not dict:
        return value
    fields = {key: _with_dataclasses(item) for key, item in value.items()}
    name = fields.pop(RECORD_KEY, None)
    if name is None or not all(key.isidentifier() and not keyword.iskeyword(key) for key in fields):
        return fields
    return _dataclass(name, tuple(fields))(*fields.values())


@functools.cache
def _dataclass(name: str, fields: tuple[str, ...]) -> type:
    """Make a dataclass that stands in for a class of the host's. It also has `record["field"]` and `model_dump`."""

    def as_dict(self: Any, **_: Any) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def as_image(self: Any, **_: Any) -> dict[str, str]:
        return {self.mime_type: base64.b64encode(self.data).decode()} if "image/" in self.mime_type else {}

    methods: dict[str, Any] = {"__getitem__": lambda self, key: vars(self)[key], "model_dump": as_dict}
    if fields == ("mime_type", "data"):  # An image or other binary content from an MCP server.
        methods["_repr_mimebundle_"] = as_image
        methods["__repr__"] = lambda self: f"<{self.mime_type}, {len(self.data):,} bytes in .data>"
    # The methods get globals of their own, so that a saved state can pickle them without referring to this module.
    scope = {"__name__": "__main__", "__builtins__": builtins, "base64": base64, "dataclasses": dataclasses}
    members = {key: types.FunctionType(method.__code__, scope) for key, method in methods.items()}
    home: dict[str, Any] = {"module": "__main__"} if sys.version_info >= (3, 12) else {}
    kind = dataclasses.make_dataclass(name, fields, namespace={"__module__": "__main__", **members}, **home)
    kind.__module__ = "__main__"
    return kind
