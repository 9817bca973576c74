"""The kernel's variables, each in a line that a model or a person can read."""

from __future__ import annotations

import datetime as dt
import decimal
import functools
import inspect
import itertools
import pathlib
import types
from typing import Any

from ..copying.variables import is_a, library_class, listed_variables
from .wire import Verbatim

_SUMMARY_CHARS = 1000
_TEXT_CHARS = 80
_ITEMS_SHOWN = 5
_COLUMNS_SHOWN = 40
SHOWN_WHOLE = (type(None), int, float, complex, range, decimal.Decimal, dt.date, dt.time, dt.timedelta)
_BRACKETS = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", dict: "{}"}


def describe(namespace: dict[str, Any]) -> list[list[str]]:
    """The name, the type and a summary of each variable."""
    described = []
    for name, value in listed_variables(namespace).items():
        try:
            summary = _summarise(value)
        except Exception:  # A subclass can break anything.
            summary = ""
        described.append([name, type(value).__name__, cut(summary, _SUMMARY_CHARS)])
    return described


def _summarise(value: Any) -> str:
    """Never an unknown class's `repr`, which may be slow, fetch something or print a secret."""
    if is_a(value, (library_class("pandas", "DataFrame"), library_class("polars", "DataFrame"))):
        pairs = itertools.islice(zip(value.columns, value.dtypes), _COLUMNS_SHOWN)
        columns = ", ".join(f"{cut(str(name), _TEXT_CHARS)} ({dtype})" for name, dtype in pairs)
        left = len(value.columns) - _COLUMNS_SHOWN
        more = f" and {left:,} more" if left > 0 else ""
        return f"{count(len(value), 'row')}; columns {columns or 'none'}{more}"
    if is_a(value, (library_class("pandas", "Series"), library_class("polars", "Series"))):
        return f"{count(len(value), 'row')} of {value.dtype}"
    if is_a(value, library_class("numpy", "ndarray")):
        return f"shape {value.shape} of {value.dtype}"
    if is_a(value, types.FunctionType):
        return _heading(value)
    if is_a(value, (str, bytes)) and len(value) > _TEXT_CHARS:
        return f"{count(len(value), 'character' if is_a(value, str) else 'byte')}: {_preview(value)}"
    if is_a(value, tuple(_BRACKETS)) and len(value) > _ITEMS_SHOWN:
        return f"{count(len(value), 'item')}: {_preview(value)}"
    return _preview(value) or ""


def _heading(function: Any) -> str:
    signature = inspect.signature(function)
    parameters = [
        each if each.default is each.empty else each.replace(default=Verbatim(_mention(each.default)))
        for each in signature.parameters.values()
    ]
    return f"{function.__name__}{signature.replace(parameters=parameters)}"


def _mention(value: Any, depth: int = 1) -> str:
    return _preview(value, depth) or f"<{type(value).__name__}>"


def _preview(value: Any, depth: int = 2) -> str | None:
    if is_a(value, (str, bytes)):
        return repr(value[:_TEXT_CHARS]) + "..." * (len(value) > _TEXT_CHARS)
    if is_a(value, (library_class("numpy", "generic"), pathlib.PurePath)):
        return cut(str(value), _TEXT_CHARS)
    if is_a(value, SHOWN_WHOLE):
        return cut(repr(value), _TEXT_CHARS)
    brackets = next((pair for kind, pair in _BRACKETS.items() if is_a(value, kind)), None)
    if brackets is None:
        return None
    show = functools.partial(_mention, depth=depth - 1)
    shown = map(show, value)
    if is_a(value, dict):
        shown = map(": ".join, zip(shown, map(show, value.values())))
    items = list(itertools.islice(shown, _ITEMS_SHOWN if depth else 0))
    if len(value) > len(items):
        items.append("...")
    elif len(items) == 1 and is_a(value, tuple):
        return f"({items[0]},)"
    elif not items and is_a(value, (set, frozenset)):
        return "set()"
    return brackets[0] + ", ".join(items) + brackets[1]


def count(number: int, noun: str) -> str:
    """A number with its noun, such as "1,200 rows"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def cut(text: str, length: int) -> str:
    """Shorten text to a length, ending it with dots."""
    return text if len(text) <= length else text[: length - 3] + "..."
