"""Summarising each of the kernel's variables in one line, for a model or a person to read."""

from __future__ import annotations

import datetime as dt
import decimal
import functools
import itertools
import pathlib
import types
from typing import Any

from .. import tables
from ..introspection import get_shell, is_a, library_class, listed_variables, read_signature
from .wire import Verbatim

_SUMMARY_CHARS = 1000
_TEXT_CHARS = 80
_ITEMS_SHOWN = 5
_COLUMNS_SHOWN = 40
SHOWN_WHOLE = (type(None), int, float, complex, range, decimal.Decimal, dt.date, dt.time, dt.timedelta)
_BRACKETS = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", dict: "{}"}


def describe(namespace: dict[str, Any]) -> list[list[str]]:
    """Return the name, the type's name and a summary of each variable."""
    shell = get_shell()
    if shell is not None and namespace is shell.user_global_ns:
        namespace = shell.user_ns  # An embedded kernel keeps the cells' variables apart from their globals.
    described = []
    for name, value in listed_variables(namespace).items():
        try:
            summary = _summarise(value)
        except Exception:  # A subclass may have overridden any method that the summary calls.
            summary = ""
        described.append([name, type(value).__name__, cut(summary, _SUMMARY_CHARS)])
    return described


def _summarise(value: Any) -> str:
    """Summarise a value of a known type. An unknown class's `repr` may be slow or print a secret, so none is called."""
    if tables.is_frame(value):
        pairs = itertools.islice(tables.column_types(value), _COLUMNS_SHOWN)
        columns = ", ".join(f"{cut(str(name), _TEXT_CHARS)} ({dtype})" for name, dtype in pairs)
        left = tables.width(value) - _COLUMNS_SHOWN
        more = f" and {left:,} more" if left > 0 else ""
        return f"{count(len(value), 'row')}; columns {columns or 'none'}{more}"
    if tables.is_table(value):
        return f"{count(len(value), 'row')} of {value.dtype}"
    if is_a(value, library_class("numpy", "ndarray")):
        return f"shape {value.shape} of {value.dtype}"
    if is_a(value, types.FunctionType):
        return _signature(value)
    if is_a(value, (str, bytes)) and len(value) > _TEXT_CHARS:
        return f"{count(len(value), 'character' if is_a(value, str) else 'byte')}: {_short_repr(value)}"
    if is_a(value, tuple(_BRACKETS)) and len(value) > _ITEMS_SHOWN:
        return f"{count(len(value), 'item')}: {_short_repr(value)}"
    return _short_repr(value) or ""


def _signature(function: Any) -> str:
    signature = read_signature(function)
    parameters = [
        each
        if each.default is each.empty
        else each.replace(default=Verbatim(_short_repr_or_type(each.default)))
        for each in signature.parameters.values()
    ]
    return f"{function.__name__}{signature.replace(parameters=parameters)}"


def _short_repr_or_type(value: Any, depth: int = 1) -> str:
    return _short_repr(value, depth) or f"<{type(value).__name__}>"


def _short_repr(value: Any, depth: int = 2) -> str | None:
    """Write a value as `repr` would, but shortened, or return None if its type is unknown.

    The items of containers are shown down to `depth` levels.
    """
    if is_a(value, (str, bytes)):
        return repr(value[:_TEXT_CHARS]) + ("..." if len(value) > _TEXT_CHARS else "")
    if is_a(value, (library_class("numpy", "generic"), pathlib.PurePath)):
        return cut(str(value), _TEXT_CHARS)
    if is_a(value, SHOWN_WHOLE):
        return cut(repr(value), _TEXT_CHARS)
    brackets = next((pair for kind, pair in _BRACKETS.items() if is_a(value, kind)), None)
    if brackets is None:
        return None
    show = functools.partial(_short_repr_or_type, depth=depth - 1)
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
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def cut(text: str, length: int) -> str:
    """Shorten text to at most `length` characters. Text that was cut ends with "..."."""
    return text if len(text) <= length else text[: length - 3] + "..."
