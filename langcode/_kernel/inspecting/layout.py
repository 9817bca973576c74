"""Finding where the table is among the rows of a CSV file or a sheet: its header, and the rows that are not data.

Nothing is known about the columns, so this goes by the shape of the rows. The model is told of every row that is
left out. `_support/sheets.py` has a different job: it searches for a column whose name it knows.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from . import notation

Row = Sequence[str]

MISSING = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None"}
    | {"NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)
"""The texts that pandas reads as missing, unless it is told otherwise."""
PLACEHOLDER = re.compile(r"\s*([-\u2013\u2014?.*]*|#[A-Z/0]+[!?]|(?i:n[./]?a\.?|nan|null))\s*")
"""What people and spreadsheets put in place of a number that they do not have."""
TOTAL = re.compile(
    r"\W*(grand |sub)?(totals?|totale?|totaal|summ?[ea]?|gesamt|итого|合计|合計|总计)\W*", re.I
)

_TOP_ROWS = 50
_BOTTOM_ROWS = 10
_YEAR = re.compile(r"(19|20)\d\d")
_NOTE = re.compile(r"\W|.*: ")
_BESIDE_UNITS = re.compile(r"|-|[\[(].*[\])]|units?", re.I)


class Layout(NamedTuple):
    """Where a table is. Rows are counted from 0.

    Attributes:
        header: The row of column names, or None if there is none.
        names: The columns' names, if they had to be put together from two rows.
        data: The rows that hold data.
        left_out: The rows that are neither data, header nor blank, each with what it seems to be.
        doubt: Another reading of the first row that fits too, as a sentence.
    """

    header: int | None
    names: list[str]
    data: list[int]
    left_out: dict[int, str]
    doubt: str


def find_layout(cells: Sequence[Row], *, is_whole: bool) -> Layout:
    """Find the table in rows of which at least one is not blank. `is_whole` says whether no more rows follow."""
    top = [[cell.strip() for cell in row] for row in cells[: _first_filled(cells) + 2 * _TOP_ROWS]]
    width = max(map(len, top))
    top = [row + [""] * (width - len(row)) for row in top]
    header = _find_header(top)
    names: list[str] = []
    if header + 1 < len(top) and _continues_header(top[header], top[header + 1], top[header + 2 :]):
        header += 1
    if header and _needs_row_above(top[header - 1], top[header]):
        names = _join_names(top[header - 1], top[header])
    left_out = {at: "above the header" for at in range(header - bool(names)) if any(top[at])}
    data = [at for at in range(header + 1, len(cells)) if "".join(cells[at]).strip()]
    if data and data[0] < len(top) and _holds_units(top[data[0]], top[data[0] + 1 :]):
        left_out[data.pop(0)] = "units"
    if is_whole:
        left_out.update(_find_footer(cells, data))
    could_be_data = not names and _could_be_data(top[header], top[header + 1 :])
    if not could_be_data and _count(top[header]) > 1:
        left_out.update({at: "the header again" for at in data if cells[at] == cells[header]})
    data = [at for at in data if at not in left_out]
    if not could_be_data:
        return Layout(header, names, data, left_out, "")
    if _is_scale(top[header]):
        return Layout(header, [], data, left_out, "If the column names are really data, add header=None.")
    return Layout(None, [], [header, *data], left_out, "If the first row is a header, remove header=None.")


def _first_filled(rows: Sequence[Row]) -> int:
    return next(at for at, row in enumerate(rows) if "".join(row).strip())


def _count(row: Row) -> int:
    return sum(1 for cell in row if cell.strip())


def _is_value(cell: str) -> bool:
    return notation.is_number(cell) or notation.is_date(cell)


def _is_gap(cell: str) -> bool:
    return cell in MISSING or bool(PLACEHOLDER.fullmatch(cell))


def _value_columns(rows: Sequence[Row]) -> list[int]:
    """Return the positions of the columns that hold mostly numbers or dates."""
    columns = ([cell for cell in column if not _is_gap(cell)] for column in zip(*rows[:20]))
    return [at for at, column in enumerate(columns) if sum(map(_is_value, column)) > 0.6 * len(column)]


def _labels_values(row: Row, below: Sequence[Row]) -> bool:
    """Whether the row has only words, and one of them stands over a column of numbers or dates."""
    return not any(map(_is_value, row)) and any(not _is_gap(row[at]) for at in _value_columns(below))


def _find_header(rows: Sequence[Row]) -> int:
    """Return the first row that is more than half full, unless a fuller row of labels follows it."""
    counts = [_count(row) for row in rows]
    # An empty first cell counts as filled, since the header of a table that was saved with its index has one.
    first = next(
        at for at, count in enumerate(counts) if count and count + (not rows[at][0]) > max(counts) / 2
    )
    for at in range(first + 1, min(len(rows), first + _TOP_ROWS)):
        if counts[at] > max(counts[:at]) and _labels_values(rows[at], rows[at + 1 :]):
            # A header may leave some columns unnamed. Then it is followed by data, and has no blank row under it.
            is_complete = all(rows[first][column] for column in _value_columns(rows[at + 1 :]) if column)
            if not is_complete or not all(counts[first:at]):
                return at
    # A header that leaves half of its columns unnamed is still a better one than a row of data.
    is_data = first and counts[first - 1] > 1 and _could_be_data(rows[first], rows[first + 1 :])
    if is_data and not _is_scale(rows[first]) and _labels_values(rows[first - 1], rows[first:]):
        return first - 1
    return first


def _continues_header(upper: Row, lower: Row, below: Sequence[Row]) -> bool:
    """Whether the upper row names groups of columns, as merged cells do, and the lower row the columns in them."""
    spanned = [at for at in range(1, len(upper)) if lower[at] and upper[at] in ("", upper[at - 1])]
    if not spanned or not any(upper[: spanned[0]]):
        return False
    labels = [cell for cell in lower if cell]
    is_years = all(_YEAR.fullmatch(lower[at]) and _YEAR.fullmatch(lower[at - 1]) for at in spanned)
    return _labels_values(lower, below) or (is_years and (not lower[0] or len(set(labels)) < len(labels)))


def _needs_row_above(upper: Row, lower: Row) -> bool:
    """Whether names are repeated or absent in the lower row, and the upper row is more than a title."""
    labels = [cell for cell in lower if cell]
    is_lacking = len(set(labels)) < len(labels) or any(
        above and not name for above, name in zip(upper, lower)
    )
    return is_lacking and any(upper[1:])


def _join_names(upper: Row, lower: Row) -> list[str]:
    """Name each column after its group and itself, such as "2024 Q1". A merged cell's text is in its first column."""
    names: list[str] = []
    group = ""
    for at, (above, own) in enumerate(zip(upper, lower)):
        group = above or (group if own and at and lower[at - 1] else "")
        name = f"{group} {own}".strip() or f"Unnamed: {at}"
        names.append(f"{name}.{at}" if name in names else name)
    return names


def _holds_units(row: Row, below: Sequence[Row]) -> bool:
    """Whether the row has words over the numbers, and is not a record such as "Ann, absent, absent"."""
    if any(map(_is_value, row)) or not _labels_values(row, below):
        return False
    columns = _value_columns(below)
    units = {row[at] for at in columns if not _is_gap(row[at])}
    if any(other[at] in units for other in below for at in columns):
        return False
    beside = [cell for at, cell in enumerate(row) if at not in columns]
    are_symbols = len(units) > 1 and all(
        len(unit) < 4 or not unit.replace(" ", "").isalpha() for unit in units
    )
    return len(row) > 1 and (are_symbols or all(map(_BESIDE_UNITS.fullmatch, beside)))


def _could_be_data(header: Row, below: Sequence[Row]) -> bool:
    columns = _value_columns(below)
    return bool(columns) and all(_is_value(header[at]) for at in columns)


def _is_scale(header: Row) -> bool:
    """Whether the row's numbers could name columns: they are years, dates, or a series such as 0, 1, 2."""
    values = [cell for cell in header if _is_value(cell)]
    if all(_YEAR.fullmatch(cell) or notation.is_date(cell) for cell in values):
        return True
    numbers = [float(cell) for cell in values if notation.is_plain_number(cell)]
    steps = {round(after - before, 6) for before, after in zip(numbers, numbers[1:])}
    rises = all(step > 0 for step in steps)
    return values == ["0"] or (
        rises and (steps == {1} or len(numbers) > 3 or (len(steps) > 0 and not _is_value(header[0])))
    )


def _find_footer(cells: Sequence[Row], data: list[int]) -> dict[int, str]:
    """Find the notes and the row of totals with which a table may end."""
    end = len(data)
    is_wide = any(_count(cells[at]) > 1 for at in data[:_TOP_ROWS])
    while is_wide and end > max(1, len(data) - _BOTTOM_ROWS) and _is_note(cells[data[end - 1]]):
        end -= 1
    if _holds_totals([cells[at] for at in data[:end]]):
        return {data[end - 1]: "totals", **dict.fromkeys(data[end:], "a note")}
    # A record may have only its first cell filled too. A note is set apart, or is a line such as "Source: us".
    for at in range(end, len(data)):
        row = cells[data[at]]
        if data[at] > data[at - 1] + 1 or (len(row) == 1 and _NOTE.match(row[0])):
            return dict.fromkeys(data[at:], "a note")
    return {}


def _is_note(row: Row) -> bool:
    return _count(row) == 1 and not any(map(_is_value, row))


def _holds_totals(rows: Sequence[Row]) -> bool:
    """Whether the last row has a column's sum, and a label such as "Total" or a gap where no other row has one."""
    if len(rows) < 3:
        return False
    *records, last = rows

    def column(at: int) -> list[str]:
        return [row[at] for row in records if at < len(row)]

    is_labelled = any(TOTAL.fullmatch(cell) and cell not in column(at) for at, cell in enumerate(last))
    if not is_labelled and not any(not cell and all(column(at)) for at, cell in enumerate(last)):
        return False
    for at, cell in enumerate(last):
        for mark in notation.decimal_marks(cell):
            total = notation.to_number(cell, mark) or 0
            terms = list(filter(None, (notation.to_number(text, mark) for text in column(at))))
            if is_labelled and terms and math.isclose(sum(terms), total, rel_tol=0.01):
                return True
            # With few or small numbers, such as 1, 2 and 3, the last may be the sum by chance.
            if len(terms) > 2 and total > 20 and math.isclose(sum(terms), total):
                return True
    return False
