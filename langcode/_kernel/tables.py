"""Recognising the tables of pandas, Polars and PyArrow, and reading their shape, columns, types, gaps and rows.

This module hides the differences between the libraries. It imports none of them: if a library is not loaded, no
value can be one of its tables. A "table" is a pandas or Polars DataFrame or Series, and a Series counts as one
column. Only `first_rows` also takes a PyArrow table.

Four modules put what is read here into words. They are separate because each has a different reader and budget:

- `transfer/summaries.py` gives every variable one line, so it reads no values.
- `inspecting/columns.py` tells a model how to use each column, so it looks at a sample of the values.
- `changes/tables.py` compares a table with its earlier self, and is the only judge of whether data was lost.
- `drawing/values.py` turns the first rows of a displayed table into JSON for a front end.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .introspection import is_a, library_class

MAX_COLUMNS = 200
"""`columns_of` leaves out the columns after this many."""
SAMPLE_ROWS = 5000
"""Roughly how many rows `sample_columns` takes from a large table."""


def frame_classes() -> tuple[Any, ...]:
    """The DataFrame classes of pandas and Polars, for `is_a`."""
    return library_class("pandas", "DataFrame"), library_class("polars", "DataFrame")


def table_classes() -> tuple[Any, ...]:
    """The DataFrame and Series classes of pandas and Polars, for `is_a`."""
    return (*frame_classes(), library_class("pandas", "Series"), library_class("polars", "Series"))


def is_table(value: Any) -> bool:
    """Whether the value is a pandas or Polars DataFrame or Series."""
    return is_a(value, table_classes())


def is_frame(value: Any) -> bool:
    """Whether the value is a pandas or Polars DataFrame."""
    return is_a(value, frame_classes())


def is_polars(table: Any) -> bool:
    """Whether a table is from Polars, rather than from pandas."""
    return is_a(table, (library_class("polars", "DataFrame"), library_class("polars", "Series")))


def width(table: Any) -> int:
    """The number of columns."""
    return int(table.shape[1]) if len(table.shape) > 1 else 1


def column_types(frame: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the name and the dtype of each column of a DataFrame. No values are read."""
    return zip(frame.columns, frame.dtypes)


def each_column(frame: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the name and the Series of each column of a DataFrame. In pandas, names may repeat."""
    if is_polars(frame):
        yield from ((column.name, column) for column in frame.get_columns())
    else:
        yield from frame.items()


def columns_of(table: Any) -> dict[str, Any]:
    """The first `MAX_COLUMNS` columns as Series, by name. A repeated name gets its position added: "net (3)"."""
    if len(table.shape) == 1:
        return {str(table.name or ""): table}
    columns: dict[str, Any] = {}
    for number, (name, column) in zip(range(MAX_COLUMNS), each_column(table)):
        columns[f"{name} ({number})" if str(name) in columns else str(name)] = column
    return columns


def count_nulls(column: Any) -> int:
    """How many values the column's own library takes for missing. pandas counts NaN, and Polars does not."""
    return len(column) - int(column.count())


def count_gaps(column: Any) -> int:
    """How many of the column's values are null or NaN, whichever its library is."""
    if is_polars(column) and column.dtype.is_float():
        return count_nulls(column) + int(column.is_nan().sum() or 0)
    return count_nulls(column)


def first_values(column: Any, rows: int) -> list[Any]:
    """The values in the column's first rows, without the nulls."""
    head = column.head(rows)
    return list((head.drop_nulls() if is_polars(column) else head.dropna()).to_list())


def sample_step(table: Any) -> int:
    """The distance between sampled rows. It is odd, or it would miss every other row of data that alternates."""
    return len(table) // SAMPLE_ROWS | 1


def sample_columns(table: Any) -> dict[str, Any]:
    """Like `columns_of`, but with only some evenly spaced rows."""
    step = sample_step(table)
    if is_polars(table):
        return columns_of(table.gather_every(step))
    if not any(map(is_in_arrow, table.dtypes if is_frame(table) else [table.dtype])):
        return columns_of(table.iloc[::step])
    return {name: _every(step, column) for name, column in columns_of(table).items()}


def is_in_arrow(dtype: Any) -> bool:
    """Whether pandas keeps the values of this type in PyArrow's arrays."""
    return bool(getattr(dtype, "storage", "").startswith("pyarrow"))


def _every(step: int, column: Any) -> Any:
    """Return `column.iloc[::step]`, for which PyArrow would first copy all of the column's chunks into one."""
    if not is_in_arrow(column.dtype):
        return column.iloc[::step]
    chunked, parts, start = column.array.__arrow_array__(), [], 0
    for chunk in chunked.chunks:
        parts.append(chunk[-start % step :][::step])
        start += len(chunk)
    values = column.dtype.__from_arrow__(sys.modules["pyarrow"].chunked_array(parts, chunked.type))
    return sys.modules["pandas"].Series(values, copy=False)


def metadata(table: Any) -> dict[str, Any]:
    """What a table has apart from its values and its index, such as `attrs`. The keys are shown to the user."""
    parts = {"name": table.name} if len(table.shape) == 1 else {}
    if is_polars(table):
        return parts if parts else {"column labels": table.columns}
    # pandas 2 stores an accessor, such as `str`, as an attribute once it has been used. The user did not set that.
    own = {
        name: each for name, each in vars(table).items() if name[:1] != "_" and not hasattr(type(table), name)
    }
    return {**parts, "`attrs`": table.attrs, "flags": table.flags.allows_duplicate_labels, "attributes": own}


class FirstRows(NamedTuple):
    """The top left corner of a table, with the `shape` of the whole."""

    names: Sequence[Any]
    types: Iterable[Any]
    rows: Iterable[Sequence[Any]]
    shape: Sequence[int]


def first_rows(value: Any, max_rows: int, max_columns: int) -> FirstRows | None:
    """Read the first rows and columns of a table, a PyArrow table or a pandas Styler. None for any other value.

    A pandas index becomes the first columns, unless it only numbers the rows.
    """
    if is_a(value, library_class("pandas.io.formats.style", "Styler")):
        value = value.data
    if is_a(value, library_class("pyarrow", "Table")):
        head = value.slice(0, max_rows).select(range(min(value.num_columns, max_columns)))
        rows = zip(*(column.to_pylist() for column in head.columns))
        return FirstRows(head.column_names, head.schema.types, rows, value.shape)
    if not is_table(value):
        return None
    frame = value if is_frame(value) else value.to_frame()
    if is_polars(frame):
        head = frame[:max_rows, :max_columns]
        return FirstRows(head.columns, head.dtypes, head.iter_rows(), frame.shape)
    head = frame.iloc[:max_rows, :max_columns]
    if head.index.name is not None or list(head.index) != list(range(len(head))):
        head = head.reset_index(allow_duplicates=True)
    names = [" ".join(filter(None, map(str, name))) if isinstance(name, tuple) else name for name in head]
    return FirstRows(names, head.dtypes, head.itertuples(index=False, name=None), frame.shape)
