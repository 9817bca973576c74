"""Scores questions that have an `expected_value`: which type to ask for, and whether the answer matches."""

import math
from typing import Any

from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses the one in `typing`.

TOLERANCE = 1e-6


def as_data(value: Any) -> Any:
    """Convert a value to JSON data. A pydantic model becomes a dict, and a DataFrame becomes a list of rows."""
    return to_jsonable_python(value, fallback=_convert)


def _convert(value: Any) -> Any:
    if hasattr(value, "columns") and hasattr(value, "to_dict"):
        return value.to_dict("records")
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def type_of(expected: Any) -> Any:
    """Return the type to ask the agent for, given the expected value as JSON data.

    For example, `{"total": 3}` gives a `TypedDict` with a float `total`. So the agent learns the keys, but
    none of the values.
    """
    match expected:
        case bool() | str():
            return type(expected)
        case int() | float():
            return float
        case dict():
            return TypedDict("Answer", {key: type_of(each) for key, each in expected.items()})  # type: ignore[operator]
        case [first, *rest] if all(_shape(each) == _shape(first) for each in rest):
            return list[type_of(first)]  # type: ignore[misc]
        case list():
            return list
    return Any


def _shape(data: Any) -> Any:
    """Return the data with each number, string and other leaf replaced by its type. Integers count as floats."""
    if isinstance(data, dict):
        return {key: _shape(each) for key, each in data.items()}
    if isinstance(data, list):
        return list(map(_shape, data))
    return float if type(data) is int else type(data)


def matches(actual: Any, expected: Any) -> bool:
    """Compare JSON data. Numbers may differ by `TOLERANCE`, and a dict may have keys that are not expected."""
    match actual, expected:
        case (bool(), _) | (_, bool()):
            return actual is expected
        case int() | float(), int() | float():
            is_nan = actual != actual and expected != expected
            return is_nan or actual == expected or _is_close(actual, expected)
        case dict(), dict():
            return all(key in actual and matches(actual[key], each) for key, each in expected.items())
        case list(), list():
            return len(actual) == len(expected) and all(map(matches, actual, expected))
    return bool(actual == expected)


def _is_close(actual: float, expected: float) -> bool:
    try:
        # Above a few billion, the gap between two floats is wider than the tolerance.
        return math.isclose(actual, expected, rel_tol=1e-15, abs_tol=TOLERANCE)
    except OverflowError:
        return False
