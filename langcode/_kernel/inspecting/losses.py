"""Noticing a call that silently loses data, such as `dropna()`, and saying what was lost and how to keep it.

Comparing the variables before and after a cell cannot find such a loss if the same cell loaded the table.
"""

from __future__ import annotations

import ast
import contextlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

from .. import tables
from ..changes.tables import loss, measure
from .columns import how_to_convert
from .flow import called_name

_LOSSY_METHODS = ("cut", "dropna", "drop_nulls", "drop_nans", "map", "merge", "reindex")
_LOSSY_OPTIONS = (("errors", "coerce"), ("strict", False))
"""Keyword arguments that turn a value which cannot be converted into a gap, rather than an error."""
_DATE_OPTIONS: tuple[dict[str, Any], ...] = ({"dayfirst": True}, {"format": "ISO8601"}, {"format": "mixed"})
_LABEL_CHARS = 120
_MAX_LOSSES = 5
_SHOWN = 3
_SAMPLE = 100

found: list[str] = []
"""A text for each such call in the last program."""


def label(call: ast.Call) -> str:
    """Return the call's source if it is a call that can lose data, or else an empty string."""
    # In Polars a conversion is only an expression. The call that is given it has the table.
    parts = ast.walk(call) if called_name(call) == "with_columns" else call.keywords
    options = [
        (each.arg, getattr(each.value, "value", None)) for each in parts if isinstance(each, ast.keyword)
    ]
    if getattr(call.func, "attr", "") in _LOSSY_METHODS or any(each in _LOSSY_OPTIONS for each in options):
        return ast.unparse(call)[-_LABEL_CHARS:]
    return ""


def watch(function: Callable[..., Any], label: str) -> Callable[..., Any]:
    """Wrap a function or method, so that it adds to `found` if it loses data of the table that it works on."""
    name = str(getattr(function, "__name__", ""))

    def watched(*args: Any, **kwargs: Any) -> Any:
        table = getattr(function, "__self__", args[0] if args else None)
        before = None
        # A table can hold any object, and watching must never fail the cell.
        with contextlib.suppress(Exception):
            before = measure(table) if len(found) < _MAX_LOSSES else None
        result = function(*args, **kwargs)
        if before is not None:
            with contextlib.suppress(Exception):
                # With `inplace=True`, the result is None.
                if lost := _describe(name, before, table, table if result is None else result):
                    found.append(f"{label} lost data: {lost}")
        return result

    return watched


def _describe(function: str, before: dict[str, Any], table: Any, result: Any) -> str:
    """Say what a call lost and how to keep it, or return an empty string if it lost nothing that matters."""
    if (after := measure(result)) is None:
        return ""
    lost = loss(before, after)
    if function.startswith("drop"):  # Dropping one column's gaps loses no values.
        return f"{lost}.{_mend_for_drop(before)}" if lost and before["width"] > 1 else ""
    if function not in ("merge", "reindex") and len(table) == len(result):
        with contextlib.suppress(Exception):
            return _describe_conversion(function, lost, table, result)
    return lost and f"{lost}."


def _mend_for_drop(before: dict[str, Any]) -> str:
    gaps = sorted(((each["missing"], name) for name, each in before["columns"].items()), reverse=True)
    listed = ", ".join(f"{name[:60]!r} ({count:,})" for count, name in gaps[:_SHOWN] if count)
    return (
        listed
        and f" Most gaps are in {listed}. Drop rows only for the columns that you need, with `subset=[...]`."
    )


def _describe_conversion(function: str, lost: str, table: Any, result: Any) -> str:
    """Quote values that became gaps. Even a few matter if they have digits, since "1,200" is no placeholder."""
    sources, results = tables.columns_of(table), tables.columns_of(result)
    for name, source in sources.items():
        column = results.get(name) if tables.is_frame(result) else result
        if column is None or tables.count_nulls(column) <= tables.count_nulls(source):
            continue
        if tables.is_polars(source):
            gone = source.filter(source.is_not_null() & column.is_null())
        else:
            gone = source[source.notna().to_numpy() & column.isna().to_numpy()]
        values = list(dict.fromkeys(tables.first_values(gone, 100 * _SAMPLE)))
        with_digits = [each for each in values if any(map(str.isdigit, str(each)))]
        if not lost and (function == "map" or not with_digits):
            continue
        examples = (with_digits or values)[:_SAMPLE]
        quoted = ", ".join(repr(each)[:40] for each in examples[:_SHOWN])
        amount = lost or f"{f'`{name[:60]}`' if name else 'it'} lost {len(gone):,} of {len(source):,} values"
        if function == "map":
            mend = ". The mapping has nothing for those: add them, spelled exactly so"
        elif function == "cut":
            mend = ". Those are in no bin. To keep a left edge, pass `include_lowest=True` or `right=False`"
        elif "date" in str(column.dtype).lower():
            mend = _mend_for_dates([*tables.first_values(source, _SAMPLE), *examples], source)
        elif with_digits:
            # Advice for '80,5' alone would turn the '1.250' beside it into 1.25.
            sample = [*tables.first_values(source, 100 * _SAMPLE), *examples]
            mend = how_to_convert(sample) or ". Take the number out of such text first, with `.str.extract`"
        else:
            mend = ". Those are not numbers: unless they stand for gaps, keep the column as text"
        return f"{amount}, such as {quoted}{mend}."
    return lost and f"{lost}."


def _mend_for_dates(values: list[Any], source: Any) -> str:
    """Name an option of `to_datetime` that reads all of these dates, by trying each."""
    dates = [each for each in values if any(map(str.isdigit, str(each)))]
    for options in () if tables.is_polars(source) else _DATE_OPTIONS:
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            sys.modules["pandas"].to_datetime(dates, **options)
            ((option, value),) = options.items()
            day_first = ", with `dayfirst=True` if the day comes first" if value == "mixed" else ""
            return f". Pass `{option}={value!r}`{day_first}"
    return ". Pass the `format` that they have"
