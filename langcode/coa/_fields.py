"""One field of a tool's result, as a plan names it: `y1.price`, `y1["price"]` or `y1[0]`."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from types import ModuleType
from typing import Any


def fields_of(value: Any) -> Any:
    """Something to subscript for the value's fields or items, or None if it has none.

    Only data is offered. A plan cannot reach methods, properties, or private or hidden attributes.
    """
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):  # Many tools return their records as JSON.
            return json.loads(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(enumerate(value, -len(value))) | dict(enumerate(value)) | value._asdict()  # type: ignore[attr-defined]
    if callable(value) or isinstance(value, ModuleType):
        return None
    if isinstance(value, Mapping | list | tuple) or all(hasattr(value, it) for it in ("keys", "__getitem__")):
        return value
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.repr]
    elif isinstance(declared := getattr(type(value), "model_fields", None), dict):
        names = [name for name, field in declared.items() if field.repr]
    else:
        names = list(getattr(value, "__dict__", ()))
    return {name: getattr(value, name) for name in names if not name.startswith("_")} or None


def field(value: Any, key: Any) -> Any:
    """Return one field or item, or raise `LookupError`."""
    try:
        return fields_of(value)[key]
    except TypeError:
        raise LookupError(key) from None
