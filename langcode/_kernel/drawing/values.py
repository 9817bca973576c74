"""Turning the values of a displayed chart or table into JSON data of limited size."""

from __future__ import annotations

import datetime
import decimal
import math
import numbers
from typing import Any

from .. import tables

MAX_POINTS = 1_000
_TABLE_ROWS = 50
_TABLE_COLUMNS = 100
_TEXT_CHARS = 200


def describe_table(value: Any) -> dict[str, Any] | None:
    """Return the fields of the host's `Table` for a displayed value, or None if the value is not a table."""
    head = tables.first_rows(value, _TABLE_ROWS, _TABLE_COLUMNS)
    if head is None:
        return None
    return {
        "columns": [plain(str(name)) for name in head.names],
        "types": [plain(str(kind)) for kind in head.types],
        "rows": [[plain(cell) for cell in row] for row in head.rows],
        "shape": list(head.shape),
    }


def plain(value: Any) -> Any:
    """Convert one value to a number, a bool, text or None. Dates become ISO 8601 text, and NaN becomes None."""
    kind = type(value).__name__
    if value is None or kind in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if kind in ("bool", "bool_"):
        return bool(value)
    if isinstance(value, numbers.Integral) and kind != "timedelta64":
        return int(value)
    if isinstance(value, (numbers.Real, decimal.Decimal)) and kind != "timedelta64":
        return float(value) if math.isfinite(value) else None
    if kind == "datetime64":
        return plain(value.astype("datetime64[us]").item())
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat().removesuffix("+00:00").removesuffix("T00:00:00")
    return str(value)[:_TEXT_CHARS]


def sample(values: Any) -> list[Any]:
    """Return up to `MAX_POINTS` of the values, evenly spaced, including the first and the last."""
    # Indexing a pandas Series would look up labels, so its array is indexed instead.
    values, count = getattr(values, "array", values), len(values)
    if count <= MAX_POINTS:
        return [values[index] for index in range(count)]
    return [values[index * (count - 1) // (MAX_POINTS - 1)] for index in range(MAX_POINTS)]
