"""Measuring a table, and saying how it differs from an earlier measurement.

`loss` is the one rule for when a table has lost data. It is applied to the variables before and after a cell
(`variables.py`), and to the input and result of single calls such as `dropna` (`inspecting/cell.py`).
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from ..introspection import library_class
from ..tables import (
    MAX_COLUMNS,
    columns_of,
    count_gaps,
    is_polars,
    is_table,
    sample_columns,
    width,
)
from ..transfer.summaries import count, cut

COUNTED_VALUES = 4_000_000
_LARGE_PART = 1 / 3
_NAMES_SHOWN = 5

Measure = dict[str, Any]
"""What `measure` returns. It is JSON data, with these keys:

- `rows` and `width`: the numbers of rows and columns.
- `columns`: by name, each column's `type` and its number of `missing` values, or None if they were not counted.
- `estimated`: whether the missing values were counted in a sample.
- `index`, for pandas only: the names and the type of the index, as text.
- `has_labels`, for pandas only: whether the index is anything other than 0, 1, 2 and so on.
"""


def measure(
    value: Any, *, max_values: float = COUNTED_VALUES, uncounted: Container[str] = ()
) -> Measure | None:
    """Return a table's size, types and missing values, or None if the value is not a table.

    In a table of more than `max_values`, the missing ones are estimated from a sample, which takes milliseconds. In
    the columns that are named in `uncounted`, they are not counted at all.
    """
    if not is_table(value):
        return None
    rows = len(value)
    is_estimated = rows * min(width(value), MAX_COLUMNS) > max_values
    columns = {
        name: {
            "type": cut(str(column.dtype), 40),
            "missing": None if name in uncounted else round(count_gaps(column) * rows / (len(column) or 1)),
        }
        for name, column in (sample_columns if is_estimated else columns_of)(value).items()
    }
    measured = {"rows": rows, "width": width(value), "columns": columns, "estimated": is_estimated}
    if not is_polars(value):
        measured["index"] = f"{list(value.index.names)} {value.index.dtype}"
        # The last label usually settles this, without the reading of a large index.
        index, numbers = value.index, library_class("pandas", "RangeIndex")(rows)
        measured["has_labels"] = not (index[-1:].equals(numbers[-1:]) and index.equals(numbers))
    return measured


def count_missing(measured: Measure, table: Any, names: Iterable[str]) -> None:
    """Add the numbers of missing values that `measure` left uncounted, for some of a table's columns."""
    columns = columns_of(table)
    for name in names:
        measured["columns"][name]["missing"] = count_gaps(columns[name])


def counts_needed(before: Measure, after: Measure) -> list[str]:
    """Return the uncounted columns of `before` that `loss` needs. One that has no gaps afterwards has lost nothing."""
    old, new = before["columns"], after["columns"]
    return [name for name in new if new[name]["missing"] and name in old and old[name]["missing"] is None]


def may_have_lost_values(column: Any, written_rows: int) -> bool:
    """Whether writing to this many of a column's rows could be a `loss`. It is not if enough values are left."""
    enough = written_rows / _LARGE_PART
    head = column.iloc[: round(4 * enough)]
    return len(head) - count_gaps(head) < enough


def loss(before: Measure, after: Measure) -> str:
    """Say what was lost, such as "900 → 12 rows", if that is over a third of the rows or of a column's values.

    Return an empty string if less was lost.
    """
    phrases = _lost_values(before, after)
    if after["rows"] < before["rows"] * (1 - _LARGE_PART):
        phrases.insert(0, _row_change(before, after))
    return ", ".join(phrases)


def is_derived(source: Measure, table: Measure) -> bool:
    """Whether a table seems to be made of the source's rows, rather than being a summary of them or other data.

    If a cell makes `clean` from `orders`, the two are compared to see whether rows were lost. That would be a false
    alarm for `orders.groupby("city").sum()`, which has few rows on purpose and is told by its different index.
    """
    source_names, names = source["columns"].keys(), table["columns"].keys()
    if not names or table["rows"] > source["rows"] or names == {""}:
        return False
    if table.get("index") != source.get("index") and table.get("has_labels", True):
        return False
    keeps_its_rows = table["rows"] == source["rows"] or bool(table.get("has_labels"))
    return bool(source_names <= names or (names <= source_names and keeps_its_rows))


def describe(table: Measure) -> str:
    """A table's size in words, such as "1,200 rows, 4 columns"."""
    return f"{count(table['rows'], 'row')}, {count(table['width'], 'column')}"


def differences(before: Measure, after: Measure, rewritten: list[str]) -> list[str]:
    """Return a phrase for each difference, such as "column `net` added".

    A measurement holds no values, so the caller names the columns whose values have changed in `rewritten`.
    """
    old, new = before["columns"], after["columns"]
    phrases = []
    if before["rows"] != after["rows"]:
        phrases.append(_row_change(before, after))
    if max(before["width"], after["width"]) <= MAX_COLUMNS:
        phrases += _column_change([name for name in new if name not in old], "added")
        phrases += _column_change([name for name in old if name not in new], "removed")
    elif before["width"] != after["width"]:  # Not all the names were measured.
        phrases.append(f"{before['width']:,} → {after['width']:,} columns")
    retyped = [name for name in new if name in old and new[name]["type"] != old[name]["type"]][:_NAMES_SHOWN]
    phrases += [f"{_quoted(name)} {old[name]['type']} → {new[name]['type']}" for name in retyped]
    phrases += _lost_values(before, after)
    if before["rows"] == after["rows"]:
        phrases += _column_change([name for name in rewritten if name not in retyped], "changed")
    return phrases


def _row_change(before: Measure, after: Measure) -> str:
    return f"{before['rows']:,} → {count(after['rows'], 'row')}"


def _lost_values(before: Measure, after: Measure) -> list[str]:
    """Return a phrase for each column in which many values became missing, and each new one that is mostly empty.

    Values that went with their rows do not count, so a column is named only if it has more gaps than before.
    """
    rows, phrases = after["rows"], []
    about = "about " if before["estimated"] or after["estimated"] else ""
    for name, column in after["columns"].items():
        if column["missing"] is None or before["columns"].get(name, column)["missing"] is None:
            continue
        present = rows - column["missing"]
        if name in before["columns"] and before["rows"]:
            had = before["rows"] - before["columns"][name]["missing"]
            is_emptier = present < had * min(rows / before["rows"], 1) * (1 - _LARGE_PART)
            if is_emptier and had - present >= 1 and column["missing"] > before["rows"] - had:
                phrases.append(f"{_quoted(name)} lost {about}{had - present:,} of {count(had, 'value')}")
        elif present < rows * _LARGE_PART and before["width"] <= MAX_COLUMNS:
            phrases.append(f"{_quoted(name)} lacks {about}{column['missing']:,} of {count(rows, 'value')}")
    return phrases[:_NAMES_SHOWN]


def _quoted(name: str) -> str:
    """A column's name for a phrase. The one column of a Series may have no name."""
    return f"`{cut(name, 60)}`" if name else "it"


def _column_change(names: list[str], verb: str) -> list[str]:
    """One phrase such as "columns `a`, `b` added", or no phrase if there are no names."""
    if not names:
        return []
    if names == [""]:
        return [f"values {verb}"]
    listed = ", ".join(map(_quoted, names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        listed += f" and {len(names) - _NAMES_SHOWN:,} more"
    return [f"{'column' if len(names) == 1 else 'columns'} {listed} {verb}"]
