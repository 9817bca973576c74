"""The kernel's variables, each in a line that a model or a person can read."""

from __future__ import annotations

import datetime as dt
import decimal
import functools
import inspect
import itertools
import pathlib
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

from .wire import Verbatim

_SUMMARY_CHARS = 1000
_TEXT_CHARS = 80
_ITEMS_SHOWN = 5
_COLUMNS_SHOWN = 40
_SHOWN_WHOLE = (type(None), int, float, complex, range, decimal.Decimal, dt.date, dt.time, dt.timedelta)
_BRACKETS = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", dict: "{}"}


def describe() -> list[list[str]]:
    described = []
    for name, value in visible():
        try:
            summary = _summarise(value)
        except Exception:  # A subclass can break anything.
            summary = ""
        described.append([name, type(value).__name__, _cut(summary, _SUMMARY_CHARS)])
    return described


def visible() -> Iterator[tuple[str, Any]]:
    shell = sys.modules["IPython"].get_ipython()
    hidden = shell.user_ns_hidden
    for name, value in list(shell.user_ns.items()):
        is_ours = name in hidden and hidden[name] is value
        is_import = _is(value, types.ModuleType) or (
            name in typing.__all__ and vars(typing).get(name) is value
        )
        if isinstance(name, str) and name[:1] != "_" and not is_ours and not is_import:
            yield name, value


def _is(value: Any, kind: Any) -> bool:
    """`isinstance` would ask a lazy proxy for its `__class__`, which sets it to work."""
    return issubclass(type(value), kind)


def _library_class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def _summarise(value: Any) -> str:
    """Never an unknown class's `repr`, which may be slow, fetch something or print a secret."""
    if _is(value, (_library_class("pandas", "DataFrame"), _library_class("polars", "DataFrame"))):
        pairs = itertools.islice(zip(value.columns, value.dtypes), _COLUMNS_SHOWN)
        columns = ", ".join(f"{_cut(str(name), _TEXT_CHARS)} ({dtype})" for name, dtype in pairs)
        left = len(value.columns) - _COLUMNS_SHOWN
        more = f" and {left:,} more" if left > 0 else ""
        return f"{_count(len(value), 'row')}; columns {columns or 'none'}{more}"
    if _is(value, (_library_class("pandas", "Series"), _library_class("polars", "Series"))):
        return f"{_count(len(value), 'row')} of {value.dtype}"
    if _is(value, _library_class("numpy", "ndarray")):
        return f"shape {value.shape} of {value.dtype}"
    if _is(value, types.FunctionType):
        return _heading(value)
    if _is(value, (str, bytes)) and len(value) > _TEXT_CHARS:
        return f"{_count(len(value), 'character' if _is(value, str) else 'byte')}: {_preview(value)}"
    if _is(value, tuple(_BRACKETS)) and len(value) > _ITEMS_SHOWN:
        return f"{_count(len(value), 'item')}: {_preview(value)}"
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
    if _is(value, (str, bytes)):
        return repr(value[:_TEXT_CHARS]) + "..." * (len(value) > _TEXT_CHARS)
    if _is(value, (_library_class("numpy", "generic"), pathlib.PurePath)):
        return _cut(str(value), _TEXT_CHARS)
    if _is(value, _SHOWN_WHOLE):
        return _cut(repr(value), _TEXT_CHARS)
    brackets = next((pair for kind, pair in _BRACKETS.items() if _is(value, kind)), None)
    if brackets is None:
        return None
    show = functools.partial(_mention, depth=depth - 1)
    shown = map(show, value)
    if _is(value, dict):
        shown = map(": ".join, zip(shown, map(show, value.values())))
    items = list(itertools.islice(shown, _ITEMS_SHOWN if depth else 0))
    if len(value) > len(items):
        items.append("...")
    elif len(items) == 1 and _is(value, tuple):
        return f"({items[0]},)"
    elif not items and _is(value, (set, frozenset)):
        return "set()"
    return brackets[0] + ", ".join(items) + brackets[1]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
