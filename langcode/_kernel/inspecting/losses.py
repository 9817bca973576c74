"""Noticing calls that silently lose much of a table, such as a `dropna` or a conversion that coerces errors.

Comparing variables before and after a cell cannot see these when the same cell loaded the table.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable
from typing import Any

from ..changes.tables import loss, measure
from .tables import how_to_convert

_METHODS = ("dropna", "drop_nulls", "drop_nans", "map", "merge", "reindex")
_LENIENT = (("errors", "coerce"), ("strict", False))
_LABEL_CHARS = 120
_NOTED = 5


def label(call: ast.Call) -> str:
    """The call's source if it is one that can lose data, or else an empty string."""
    is_lenient = any((each.arg, getattr(each.value, "value", None)) in _LENIENT for each in call.keywords)
    if is_lenient or getattr(call.func, "attr", "") in _METHODS:
        return ast.unparse(call)[-_LABEL_CHARS:]
    return ""


def watch(notes: list[str], function: Callable[..., Any], source: str) -> Callable[..., Any]:
    """Wrap a function so that it adds a sentence to `notes` if it loses much of the table that it works on."""

    def watched(*args: Any, **kwargs: Any) -> Any:
        table = getattr(function, "__self__", args[0] if args else None)
        before = _measured(table) if len(notes) < _NOTED else None
        result = function(*args, **kwargs)
        # Dropping a single column's gaps loses no value.
        if before is None or (before["width"] == 1 and function_name.startswith("drop")):
            return result
        after = _measured(table if result is None else result)
        if after is not None and (lost := loss(before, after)):
            notes.append(f"{source} lost data: {lost}{_examples(table, result)}.")
        return result

    function_name = str(getattr(function, "__name__", ""))
    return watched


def _measured(value: Any) -> Any:
    with contextlib.suppress(Exception):  # A table can hold anything, and the cell must not fail for this.
        return measure(value)
    return None


def _examples(before: Any, after: Any) -> str:
    """Some values of a pandas Series that became gaps."""
    with contextlib.suppress(Exception):
        if before.ndim == 1 and len(before) == len(after):
            lost = before[before.notna().to_numpy() & after.isna().to_numpy()].head(100).unique().tolist()
            return ", such as " + ", ".join(repr(value)[:40] for value in lost[:3]) + how_to_convert(lost)
    return ""
