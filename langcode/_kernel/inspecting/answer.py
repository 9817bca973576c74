"""Reading the value that `returns=` asked for. `agent/_checks/returns.py` is the host's side.

Analysis code rarely makes exactly the type that was asked for: a sum is a NumPy integer, and a list is a Series.
So the value is converted to fit the type's JSON Schema before it is sent, and the host then validates it.
"""

from __future__ import annotations

import base64
import dataclasses
import enum
from collections.abc import Iterator, Mapping, MappingView
from typing import Any

from ..answering import alone_unless
from ..introspection import is_a, library_class
from ..transfer import codec

MAX_BYTES = 64 << 20
_SCALARS = {"number", "integer", "string", "boolean"}
_SMALL = 2_000
"""How many items and characters a value may have, and still be read along with other calls."""


def _is_small(namespace: dict[str, Any], names: Any, schema: dict[str, Any], arrow: bool) -> bool:
    """Whether the value is a little plain data. Reading anything else may take long, or run the user's code."""
    pending: list[Any] = [namespace.get(name) for name in (names if isinstance(names, list) else [names])]
    numbers = (library_class("numpy", "number"), library_class("numpy", "bool_"))
    room = _SMALL
    while pending:
        value = pending.pop()
        if type(value) in (str, list, tuple, dict):
            if (room := room - len(value)) < 0:
                return False
            if type(value) is not str:
                pending += [*value, *value.values()] if type(value) is dict else value
        elif type(value) not in (int, float, bool, type(None)) and not is_a(value, numbers):
            return False
    return True


@alone_unless(_is_small)
def read(namespace: dict[str, Any], names: Any, schema: dict[str, Any], arrow: bool) -> dict[str, str]:
    """Return `{"value": ...}` with the encoded value in base64, or `{"problem": ...}` with a message for the model.

    Args:
        namespace: The cells' variables.
        names: The variable that holds the value, or a list of variables that make up a dict.
        schema: The JSON Schema of the type that was asked for.
        arrow: Whether the host can read tables in Arrow's format.
    """
    missing = [name for name in (names if isinstance(names, list) else [names]) if name not in namespace]
    if missing:
        return {"problem": f"the code did not set `{missing[0]}`"}
    value = {name: namespace[name] for name in names} if isinstance(names, list) else namespace[names]
    try:
        message = b"".join(codec.encode(_fit(value, schema, schema.get("$defs", {})), arrow=arrow))
    except Exception as error:
        return {"problem": str(error)[:500]}
    if len(message) > MAX_BYTES:
        return {"problem": f"it is larger than the limit of {MAX_BYTES >> 20} MiB"}
    return {"value": base64.b64encode(message).decode()}


def _choices(schema: Any, definitions: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each alternative of a schema, following references and splitting unions."""
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        yield from _choices(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    elif "anyOf" in schema or "oneOf" in schema:
        for choice in schema.get("anyOf") or schema["oneOf"]:
            yield from _choices(choice, definitions)
    elif isinstance(schema.get("type"), list):
        yield from ({**schema, "type": each} for each in schema["type"])
    else:
        yield schema


def _fit(value: Any, schema: Any, definitions: dict[str, Any]) -> Any:
    """Convert a value, and all the items inside it, to the plain types that the schema has in their places."""
    if type(value) in (int, float, str, bool, type(None)):
        return value
    choices = {str(each.get("type", "any")): each for each in _choices(schema, definitions)}
    if "class" in choices:
        wants_frame = choices["class"]["title"] == "DataFrame" and type(value).__name__ == "Series"
        return value.to_frame() if wants_frame else value
    value = _convert(value, set(choices))
    if isinstance(value, Mapping):
        record = choices.get("object", {})
        fields, others = record.get("properties", {}), record.get("additionalProperties")
        pairs = ((_fit(key, None, definitions), item) for key, item in value.items())
        return {key: _fit(item, fields.get(key, others), definitions) for key, item in pairs}
    if isinstance(value, (list, tuple, set, frozenset, MappingView)):
        array = choices.get("array", {})
        leading = dict(enumerate(array.get("prefixItems", ())))
        kind: Any = type(value) if type(value) in (tuple, set, frozenset) else list
        items: Any = value
        return kind(
            _fit(item, leading.get(at, array.get("items")), definitions) for at, item in enumerate(items)
        )
    return value


def _convert(value: Any, wanted: set[str]) -> Any:
    """Convert an enum, a record, or a NumPy, pandas or Polars object to plain data, without converting its items.

    `wanted` has the JSON types that would fit. For example, a Series becomes a list for "array", a dict for
    "object", and a number for "number" if it has only one value.
    """
    library, kind = type(value).__module__.partition(".")[0], type(value).__name__
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_dump"):
        return value.model_dump()
    if hasattr(type(value), "_asdict") and "object" in wanted:
        return value._asdict()
    if library not in ("numpy", "pandas", "polars"):
        return value
    if kind in ("NAType", "NaTType"):
        return None
    if kind == "datetime64":
        return value.astype("datetime64[us]").item()
    if getattr(value, "shape", None) == ():
        return value.item()
    if wanted <= {"any"} or not hasattr(value, "shape"):
        return value
    if wanted - {"null"} <= _SCALARS:
        if set(value.shape) != {1}:
            return value
        return _convert((value if library == "numpy" else value.to_numpy()).item(), wanted)
    if kind == "DataFrame":
        rows = value.to_dicts() if library == "polars" else value.to_dict("records")
        if "array" in wanted:
            return rows
        return rows[0] if len(rows) == 1 else value
    if "array" not in wanted and hasattr(value, "to_dict"):
        return value.to_dict()
    return value.to_list() if library == "polars" else value.tolist()
