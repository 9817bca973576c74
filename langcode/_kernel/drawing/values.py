"""The values of a chart or a table, as JSON data of bounded size."""

from __future__ import annotations

import datetime
import decimal
import math
import numbers
from typing import Any

MAX_POINTS = 1_000
_TEXT_CHARS = 200


def plain(value: Any) -> Any:
    """A number, a bool, text or None. Dates are in ISO 8601."""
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
    """Up to `MAX_POINTS` values, evenly spaced, with the first and the last."""
    values, count = getattr(values, "array", values), len(values)  # A Series is indexed by its labels.
    if count <= MAX_POINTS:
        return [values[index] for index in range(count)]
    return [values[index * (count - 1) // (MAX_POINTS - 1)] for index in range(MAX_POINTS)]
