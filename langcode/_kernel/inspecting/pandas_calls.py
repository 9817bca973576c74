"""Working out the pandas call that loads a CSV file or a sheet rightly, and making that call.

The file's cells are looked at only to choose the arguments: `layout.py` finds the rows, and `cell_options.py` how
to read them. Whatever the model is told about the table comes from the DataFrame that the call returns.
"""

from __future__ import annotations

import csv
import functools
import io
import itertools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import notation
from .cell_options import choose_options
from .layout import Layout, find_layout

_ROWS_LISTED = 20
"""How many blank rows `skiprows` may list. More are dropped after reading."""
_REMARKS = 4
_ROW_CHARS = 100


class LoadedTable(NamedTuple):
    """A call as source code, and the DataFrame that it gave.

    Attributes:
        is_whole: If false, the call was made with `nrows`, and the table has more rows than `frame`.
        remarks: Sentences on the rows that the call leaves out, and on other readings that fit.
    """

    call: str
    frame: Any
    is_whole: bool
    remarks: list[str]


def load_csv(path: str, text: str, *, is_whole: bool) -> LoadedTable | None:
    """Load a CSV file that begins with this text. None if it has no filled cell."""
    import pandas

    separator = _find_separator(text)
    options: dict[str, Any] = {} if separator == "," else {"sep": separator}
    starts = [cell[0] for row in itertools.islice(_split(text, separator), 50) for cell in row[1:] if cell]
    if starts.count(" ") > 0.8 * len(starts):
        options["skipinitialspace"] = True
    rows = list(_split(text, separator, skipinitialspace="skipinitialspace" in options))
    if not is_whole:
        del rows[-1:]  # It may end inside a quoted cell.
    read = functools.partial(pandas.read_csv, os.path.expanduser(path))
    return _load(f"pd.read_csv({path!r}", read, options, rows, separator, is_whole)


def load_sheet(path: str, book: Any, sheet: str, max_rows: int) -> LoadedTable | None:
    """Load a sheet of an open `pandas.ExcelFile`, or its first `max_rows` rows. None if it has no filled cell."""
    cells = book.parse(sheet, header=None, dtype=object, na_filter=False, nrows=max_rows + 1)
    options = {"sheet_name": sheet} if len(book.sheet_names) > 1 else {}
    rows = cells.to_numpy().tolist()
    return _load(f"pd.read_excel({path!r}", book.parse, options, rows[:max_rows], None, len(rows) <= max_rows)


def _split(text: str, separator: str, *, skipinitialspace: bool = False) -> Any:
    # Before Python 3.11, the `csv` module refuses a NUL.
    lines = io.StringIO(text.replace("\0", ""), newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=skipinitialspace)


def _find_separator(text: str) -> str:
    """Return the separator that splits the most rows into the same number of cells."""
    start = text[:100_000]
    lines = [line for line in start.splitlines()[:200] if line.strip()]
    if not lines:
        return ","
    if len(lines) > 1 and "," not in lines[0] and all(map(notation.is_number, lines[1:])):
        return (
            ";" if any("," in line for line in lines) else ","
        )  # One column, whose commas are in its numbers.

    def fit(separator: str) -> int:
        widths = Counter(len(row) for row in itertools.islice(_split(start, separator), 200) if row)
        count = max((count for width, count in widths.items() if width > 1), default=0)
        # Lines that are not split may be titles and notes. If they are most of a long file, it has one column.
        is_one_column = widths[1] > count and (count < 2 or separator not in lines[-1])
        return 0 if is_one_column and separator not in lines[0] else count

    # The comma loses a tie, since cells hold commas far more often than the others.
    best = max("\t;|,", key=fit)
    if fit(best):
        return best
    # There is one column. If its cells have commas outside quotes, any other separator keeps them whole.
    return "\t" if any(len(row) > 1 for row in itertools.islice(_split(start, ","), 200)) else ","


def _load(
    opening: str,
    read: Callable[..., Any],
    options: dict[str, Any],
    rows: Sequence[Sequence[Any]],
    separator: str | None,
    is_whole: bool,
) -> LoadedTable | None:
    """Add the arguments that these rows need to `options`, and call `read`. `separator` is None for a sheet."""
    texts = rows if separator else [[str(cell) for cell in row] for row in rows]
    if not any("".join(row).strip() for row in texts):
        return None
    layout = find_layout(texts, is_whole=is_whole)
    # pandas passes over the empty lines of a CSV file, and makes a row of gaps from any other blank row.
    seen = [at for at, row in enumerate(texts) if not separator or len(row) > 1 or "".join(row).strip()]
    row_options, row_count, ending = _choose_rows(layout, seen)
    options = {**options, **row_options}
    remarks = _remark_on_rows(layout, texts)
    records = [rows[at] for at in layout.data]
    width = len(layout.names) or len(rows[layout.data[0] if layout.header is None else layout.header])
    if any(len(row) > width for row in records):
        if not any("".join(row[width:]).strip() for row in records):
            options["index_col"] = (
                False  # Or a separator at each line's end would shift all the columns by one.
            )
        elif all(len(row) == width + 1 for row in records):
            records = [row[1:] for row in records]
            remarks.append("The rows have one more cell than the header, so their first cell is the index.")
        else:
            number = next(at + 1 for at in layout.data if len(rows[at]) > width)
            raise ValueError(f"row {number:,} has more cells than the header, which has {width}")
    if short := sum(len(row) < width for row in records):
        remarks.append(
            f"Rows with fewer cells than the header: {short:,}. Their last columns are read as missing."
        )
    names = read(**{**options, "nrows": 1}).columns
    columns = dict(zip(names, map(list, itertools.zip_longest(*records, fillvalue=""))))
    cell_options, doubts = choose_options(columns, separator, is_whole=is_whole)
    options.update(cell_options)
    if not is_whole:
        options.pop("nrows", None)
    frame = read(**(options if is_whole else {**options, "nrows": row_count}))
    arguments = "".join(f", {name}={_as_source(value)}" for name, value in options.items())
    call = f"{opening}{arguments}){ending}"
    return LoadedTable(call, frame.dropna(how="all") if ending else frame, is_whole, remarks + _first(doubts))


def _choose_rows(layout: Layout, seen: list[int]) -> tuple[dict[str, Any], int, str]:
    """Return the arguments that select the header and the data, the number of rows to read, and a call to append.

    `seen` has the rows that pandas would read if it skipped none.
    """
    first = layout.data[0] if layout.header is None else layout.header
    last = max(layout.data, default=first)
    data = set(layout.data)
    skipped = [at for at in seen if first < at < last and at not in data]
    ending = ""
    if sum(at not in layout.left_out for at in skipped) > _ROWS_LISTED:
        skipped, ending = [at for at in skipped if at in layout.left_out], ".dropna(how='all')"
    options: dict[str, Any] = {}
    if skipped:
        options["skiprows"] = [*range(first), *skipped]
    elif seen[0] < first:
        options["skiprows"] = first
    if layout.header is None:
        options["header"] = None
    elif layout.names:
        options.update(header=0, names=layout.names)
    count = sum(first <= at <= last for at in seen) - len(skipped) - (layout.header is not None)
    if seen[-1] > last:
        options["nrows"] = count
    return options, count, ending


def _remark_on_rows(layout: Layout, rows: Sequence[Sequence[str]]) -> list[str]:
    def quote(at: int) -> str:
        return repr(", ".join(cell for cell in rows[at] if cell.strip())[:_ROW_CHARS])

    # Rows above the header come last, so that a long preamble does not crowd out a row of totals.
    ranked = sorted(layout.left_out.items(), key=lambda item: item[0] < (layout.header or 0))
    remarks = [f"The call leaves out row {at + 1} ({kind}): {quote(at)}" for at, kind in ranked]
    return [*_first(remarks), *filter(None, [layout.doubt])]


def _first(remarks: list[str]) -> list[str]:
    if len(remarks) <= _REMARKS:
        return remarks
    return [*remarks[: _REMARKS - 1], f"There are {len(remarks) - _REMARKS + 1:,} more such cases."]


def _as_source(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_as_source(item)}" for key, item in value.items()) + "}"
    return value.__name__ if isinstance(value, type) else repr(value)
