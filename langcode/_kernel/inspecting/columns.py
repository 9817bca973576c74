"""Describing a table's columns to the model, so that it need not guess their names, types, gaps or formats.

The table is either rows that were read from a file, or a DataFrame in a variable. Example values are quoted only
from files, which the question named. A variable's values reach the model only if its code prints them.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from .. import tables

SAMPLE_ROWS = 1_000
COLUMNS_SHOWN = 60
_MAX_FRAMES = 5
_CELLS_COUNTED = 2_000_000
_MAX_CATEGORIES = 6
_VALUE_CHARS = 40

_GAPS = {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "#N/A"}
_INTEGER = re.compile(r"\s*[-+]?\d+\s*")
_NUMBER = re.compile(r"\s*[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[Ii]nf)\s*")
_FORMATTED_NUMBER = re.compile(r"\s*[-+(]?[$€£¥]?\s?-?\d[\d,. \xa0]*\s?[%$€£)]?\s*")
_DECIMAL_COMMA = re.compile(r",(\d{1,2}|\d{4,})\D*$")
_DAY_FIRST = re.compile(r"\s*(1[3-9]|2\d|3[01])[-/.]\d\d?[-/.]\d{4}")
_TOTAL = re.compile(
    r"\W*(grand |sub)?(totals?|totale?|totaal|summ?[ea]?|gesamt|итого|合计|合計|总计)\W*", re.I
)
_DATE = re.compile(
    r"\s*(\d{4}-\d\d\b|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|(\d\d?[ -])?[A-Z][a-z]{2,8}[ -]\d\d?,? ?\d{2,4}\b)"
)


def describe_rows(header: Sequence[Any], rows: Sequence[Sequence[Any]], *, is_text: bool = False) -> str:
    """Describe each column of these rows in a line.

    With `is_text`, every cell is a string, as in a CSV file. A column is then described as pandas would read it:
    "12" counts as a number, and "NA" as missing.
    """
    lines = []
    for at, name in enumerate(header[:COLUMNS_SHOWN]):
        cells = [row[at] if at < len(row) else None for row in rows]
        values = [cell for cell in cells if cell is not None and not (is_text and cell in _GAPS)]
        kinds = {type(value).__name__ for value in values}
        if not values:
            kind = "empty"
        elif is_text and all(map(_NUMBER.fullmatch, values)):
            kind = "int" if all(map(_INTEGER.fullmatch, values)) else "float"
        elif "str" in kinds:
            kind = _describe_text(list(map(str, values)))
        else:
            kind = "float" if kinds == {"int", "float"} else " or ".join(sorted(kinds))
        lines.append(_column_line(name, kind, len(cells) - len(values)))
    return column_list(lines, len(header))


def ends_in_total(rows: Sequence[Sequence[Any]]) -> bool:
    """Whether the last row seems to hold totals: it has a label such as "Total", or a gap and a column's sum."""
    if len(rows) < 3:
        return False
    *data, last = rows
    for at, cell in enumerate(last):
        column = [str(row[at]) for row in data if at < len(row) and row[at] is not None]
        if _TOTAL.fullmatch(str(cell)) and not any(map(_TOTAL.fullmatch, column)):
            return True
        if _NUMBER.fullmatch(str(cell)) and (None in last or "" in last):
            terms = [float(text) for text in column if _NUMBER.fullmatch(text) and float(text)]
            # With few or small numbers, such as 1, 2 and 3, the last may be the sum by chance.
            if len(terms) > 2 and float(cell) > 20 and math.isclose(sum(terms), float(cell)):
                return True
    return False


def describe_frames(namespace: dict[str, Any], question: str) -> dict[str, str]:
    """Describe the newest pandas and Polars DataFrames among the variables, and return the descriptions by name."""
    described: dict[str, str] = {}
    for name, value in reversed(list(namespace.items())):
        if (
            type(value) in tables.frame_classes()
            and not name.startswith("_")
            and len(described) < _MAX_FRAMES
        ):
            library = "polars" if tables.is_polars(value) else "pandas"
            with contextlib.suppress(Exception):  # A column can hold any object.
                columns = describe_frame(value)
                described[name] = f"{name} ({library} DataFrame): {len(value):,} rows, {columns}"
    return described


def describe_frame(frame: Any) -> str:
    """Describe each column of a pandas or Polars DataFrame in a line, without quoting its values."""
    is_small = len(frame) * tables.width(frame) <= _CELLS_COUNTED
    lines = []
    for name, column in itertools.islice(tables.each_column(frame), COLUMNS_SHOWN):
        values = tables.first_values(column, SAMPLE_ROWS)
        kind = str(column.dtype)
        if values and all(isinstance(value, str) for value in values):
            text_format, examples = _guess_format(values)
            if text_format:
                kind += f", {text_format}{how_to_convert(examples)}"
        lines.append(_column_line(name, kind, tables.count_nulls(column) if is_small else 0))
    return column_list(lines, tables.width(frame))


def column_list(lines: Iterable[str], count: int) -> str:
    """Put the lines for the first columns under a heading, and say how many of the `count` columns are left out."""
    more = [f"- and {count - COLUMNS_SHOWN:,} more"] if count > COLUMNS_SHOWN else []
    return "\n".join(["with the columns:", *lines, *more])


def remark_on_spaces(name: Any) -> str:
    """Return a remark if a name begins or ends with a space, which a model overlooks even between quotes."""
    text = str(name)
    ends = [end for end, sign in (("begins", text[:1]), ("ends", text[-1:])) if sign.isspace()]
    return f" (this name {' and '.join(ends)} with a space)" if ends else ""


def _column_line(name: Any, kind: str, gaps: int) -> str:
    return f"- {repr(name)[:100]}{remark_on_spaces(name)}: {kind}" + (f" ({gaps:,} missing)" if gaps else "")


def _describe_text(values: list[str]) -> str:
    text_format, examples = _guess_format(values)
    if text_format:
        return f"{text_format}, such as {_quoted(examples[:2])}{how_to_convert(examples)}"
    distinct = list(dict.fromkeys(values))
    if len(distinct) <= min(_MAX_CATEGORIES, len(values) // 2):
        return f"text, one of {_quoted(distinct)}"
    return "text"


def how_to_convert(examples: Sequence[Any]) -> str:
    """Say which `.str.replace` calls make texts such as "$1,200" or "3,5" convertible to numbers, if any are needed."""
    texts = [each for each in examples if isinstance(each, str) and not _DATE.match(each)]
    numbers = [text.strip() for text in texts if _FORMATTED_NUMBER.fullmatch(text)]
    has_decimal_comma = any(_DECIMAL_COMMA.search(text) for text in numbers)
    needless = " \xa0$€£¥%" + ("." if has_decimal_comma else ",")
    signs = sorted({sign for text in numbers for sign in text if sign in needless})
    calls = "".join(f".str.replace({sign!r}, '')" for sign in signs)
    if has_decimal_comma:
        return f" (the comma is a decimal point: apply {calls}.str.replace(',', '.') before converting)"
    return f" (apply {calls} before converting)" if calls else ""


def _guess_format(values: list[str]) -> tuple[str, list[str]]:
    """Return "dates as text", "numbers as text" or nothing, for most of these strings, with some examples.

    The examples are those that a plain conversion would get wrong, such as "31/01/2024" or "1,200", if there are
    any.
    """
    sample = values[:SAMPLE_ROWS]
    if sum(bool(_DATE.match(value)) for value in sample) > 0.8 * len(sample):
        day_first = list(filter(_DAY_FIRST.match, sample))
        if day_first:
            return "dates as text with the day first", day_first[:1]
        return "dates as text", sample[:1]
    if sum(bool(_FORMATTED_NUMBER.fullmatch(value)) for value in sample) > 0.6 * len(sample):
        odd = [value for value in dict.fromkeys(values) if not _NUMBER.fullmatch(value)]
        odd.sort(key=lambda value: not _FORMATTED_NUMBER.fullmatch(value))
        return "numbers as text", list(dict.fromkeys([*odd[:1], *odd[-1:]])) or sample
    return "", []


def _quoted(values: Iterable[str]) -> str:
    return ", ".join(repr(value[:_VALUE_CHARS]) for value in values)
