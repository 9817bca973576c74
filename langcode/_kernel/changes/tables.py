"""Measuring pandas and Polars tables, and saying how one differs from what it was. A Series is one column."""

from __future__ import annotations

from typing import Any

from ..copying.variables import is_a, library_class
from ..transfer.summaries import count, cut

MAX_COLUMNS = 200
"""Columns after these are counted, but not looked into."""
SAMPLE_ROWS = 5000
_COUNTED_CELLS = 4_000_000
_LARGE_PART = 1 / 3
_NAMES_SHOWN = 5

Measure = dict[str, Any]
"""JSON data: the number of `rows`, the `width`, the `columns` by name with their `type` and `missing` values,
whether those are `estimated`, and for pandas the `index`'s names and type and whether it `has_labels`."""


def table_classes() -> tuple[Any, ...]:
    """For `is_a`: the DataFrame and the Series of pandas and of Polars."""
    libraries, names = ("pandas", "polars"), ("DataFrame", "Series")
    return tuple(library_class(library, name) for library in libraries for name in names)


def is_table(value: Any) -> bool:
    """Whether the value is a pandas or Polars DataFrame or Series."""
    return is_a(value, table_classes())


def is_polars(table: Any) -> bool:
    """Whether a table is Polars' rather than pandas'."""
    return is_a(table, (library_class("polars", "DataFrame"), library_class("polars", "Series")))


def sample(table: Any) -> Any:
    """Evenly spaced rows. The step is odd, so that it does not fall in with a pattern in the data."""
    step = len(table) // SAMPLE_ROWS | 1
    return table.gather_every(step) if is_polars(table) else table.iloc[::step]


def columns_of(table: Any) -> dict[str, Any]:
    """The first columns, each as a Series, by a name that is unique."""
    if len(table.shape) == 1:
        return {str(table.name or ""): table}
    pairs = ((column.name, column) for column in table.get_columns()) if is_polars(table) else table.items()
    columns: dict[str, Any] = {}
    for number, (name, column) in zip(range(MAX_COLUMNS), pairs):
        columns[f"{name} ({number})" if str(name) in columns else str(name)] = column
    return columns


def metadata(table: Any) -> dict[str, Any]:
    """What a table has beside its values and its labels, each part by its name in a summary."""
    parts = {"name": table.name} if len(table.shape) == 1 else {}
    if is_polars(table):
        return parts if parts else {"column labels": table.columns}
    # pandas 2 keeps an accessor, such as `str`, as an attribute once it has been used.
    own = {
        name: each for name, each in vars(table).items() if name[:1] != "_" and not hasattr(type(table), name)
    }
    return {**parts, "`attrs`": table.attrs, "flags": table.flags.allows_duplicate_labels, "attributes": own}


def measure(value: Any, *, exact: bool = False) -> Measure | None:
    """A table's size and gaps, or None for any other value.

    Unless `exact`, a table of millions of values has its gaps estimated from a sample, in milliseconds.
    """
    if not is_table(value):
        return None
    rows, width = len(value), value.shape[1] if len(value.shape) > 1 else 1
    seen = value if exact or rows * min(width, MAX_COLUMNS) <= _COUNTED_CELLS else sample(value)
    columns = {
        name: {
            "type": cut(str(column.dtype), 40),
            "missing": round(_missing(column) * rows / (len(seen) or 1)),
        }
        for name, column in columns_of(seen).items()
    }
    measured = {"rows": rows, "width": width, "columns": columns, "estimated": seen is not value}
    if not is_polars(value):
        measured["index"] = f"{list(value.index.names)} {value.index.dtype}"
        measured["has_labels"] = not value.index.equals(library_class("pandas", "RangeIndex")(rows))
    return measured


def _missing(column: Any) -> int:
    if not is_polars(column):
        return len(column) - int(column.count())
    return int(column.null_count() + ((column.is_nan().sum() or 0) if column.dtype.is_float() else 0))


def loss(before: Measure, after: Measure) -> str:
    """Say what was lost, if that is over a third of the rows or of a column's values. Otherwise ""."""
    lost_rows = after["rows"] < before["rows"] * (1 - _LARGE_PART)
    return ", ".join([_rows(before, after)] * lost_rows + _lost_values(before, after))


def is_derived(source: Measure, table: Measure) -> bool:
    """Whether a table looks like some of the source's rows, rather than a summary of them or other data."""
    names, own = source["columns"].keys(), table["columns"].keys()
    if not own or table["rows"] > source["rows"] or own == {""}:
        return False
    if table.get("index") != source.get("index") and table.get("has_labels", True):
        return False
    return bool(
        names <= own or (own <= names and (table["rows"] == source["rows"] or table.get("has_labels")))
    )


def describe(table: Measure) -> str:
    """Such as "1,200 rows, 4 columns"."""
    return f"{count(table['rows'], 'row')}, {count(table['width'], 'column')}"


def differences(before: Measure, after: Measure, rewritten: list[str]) -> list[str]:
    """Phrases for all that differs. `rewritten` names the columns whose values are not the same."""
    old, new = before["columns"], after["columns"]
    phrases = [_rows(before, after)] * (before["rows"] != after["rows"])
    if max(before["width"], after["width"]) > MAX_COLUMNS:
        phrases += [f"{before['width']:,} → {after['width']:,} columns"] * (before["width"] != after["width"])
    else:
        phrases += _columns([name for name in new if name not in old], "added")
        phrases += _columns([name for name in old if name not in new], "removed")
    retyped = [name for name in new if name in old and new[name]["type"] != old[name]["type"]]
    phrases += [
        f"{_quoted(name)} {old[name]['type']} → {new[name]['type']}" for name in retyped[:_NAMES_SHOWN]
    ]
    phrases += _lost_values(before, after)
    if before["rows"] == after["rows"]:
        phrases += _columns([name for name in rewritten if name not in retyped[:_NAMES_SHOWN]], "changed")
    return phrases


def _rows(before: Measure, after: Measure) -> str:
    return f"{before['rows']:,} → {count(after['rows'], 'row')}"


def _lost_values(before: Measure, after: Measure) -> list[str]:
    """Rows that went are allowed for: a column is named only if it has more gaps than it had."""
    rows, phrases = after["rows"], []
    about = "about " * (before["estimated"] or after["estimated"])
    for name, column in after["columns"].items():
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
    return f"`{cut(name, 60)}`" if name else "it"


def _columns(names: list[str], verb: str) -> list[str]:
    if names == [""]:
        return [f"values {verb}"]
    more = f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
    listed = ", ".join(map(_quoted, names[:_NAMES_SHOWN]))
    return [f"column{'s' * (len(names) > 1)} {listed}{more} {verb}"] * bool(names)
