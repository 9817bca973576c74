"""Describing a table's columns, so that the model need not guess their names, types, gaps or spelling."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

SAMPLE_ROWS = 1_000
COLUMNS_SHOWN = 60
_FRAMES = 5
_CELLS_COUNTED = 2_000_000
_CATEGORIES = 6
_VALUE_CHARS = 40

_GAPS = {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "#N/A"}
_WHOLE = re.compile(r"\s*[-+]?\d+\s*")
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
    """A line for each column. With `is_text`, as in a CSV file, a reader would turn plain numbers into numbers."""
    lines = []
    for at, name in enumerate(header[:COLUMNS_SHOWN]):
        cells = [row[at] if at < len(row) else None for row in rows]
        values = [cell for cell in cells if cell is not None and not (is_text and cell in _GAPS)]
        kinds = {type(value).__name__ for value in values}
        if not values:
            kind = "empty"
        elif is_text and all(map(_NUMBER.fullmatch, values)):
            kind = "int" if all(map(_WHOLE.fullmatch, values)) else "float"
        elif "str" in kinds:
            kind = _describe_text(list(map(str, values)))
        else:
            kind = "float" if kinds == {"int", "float"} else " or ".join(sorted(kinds))
        lines.append(_line(name, kind, len(cells) - len(values)))
    return column_list(lines, len(header))


def ends_in_total(rows: Sequence[Sequence[Any]]) -> bool:
    """Whether the last row is labelled as a total, or has a gap and a number that is its column's sum."""
    if len(rows) < 3:
        return False
    *data, last = rows
    for at, cell in enumerate(last):
        column = [str(row[at]) for row in data if at < len(row) and row[at] is not None]
        if _TOTAL.fullmatch(str(cell)) and not any(map(_TOTAL.fullmatch, column)):
            return True
        if _NUMBER.fullmatch(str(cell)) and (None in last or "" in last):
            terms = [float(text) for text in column if _NUMBER.fullmatch(text) and float(text)]
            # A few small whole numbers add up to the next by chance.
            if len(terms) > 2 and float(cell) > 20 and math.isclose(sum(terms), float(cell)):
                return True
    return False


def describe_frames(namespace: dict[str, Any]) -> dict[str, str]:
    """The newest pandas and Polars DataFrames among the variables, by name."""
    described: dict[str, str] = {}
    for name, value in reversed(list(namespace.items())):
        library = type(value).__module__.partition(".")[0]
        is_frame = type(value).__name__ == "DataFrame" and library in ("pandas", "polars")
        if is_frame and not name.startswith("_") and len(described) < _FRAMES:
            with contextlib.suppress(Exception):  # A column can hold anything.
                described[name] = (
                    f"{name} ({library} DataFrame): {len(value):,} rows, {describe_frame(value)}"
                )
    return described


def describe_frame(frame: Any) -> str:
    """A line for each column of a pandas or Polars DataFrame."""
    is_pandas, is_small = hasattr(frame, "iloc"), len(frame) * len(frame.columns) <= _CELLS_COUNTED
    lines = []
    for at, name in enumerate(itertools.islice(frame.columns, COLUMNS_SHOWN)):
        column = frame.iloc[:, at] if is_pandas else frame[name]
        sample = column.head(SAMPLE_ROWS)
        values = (sample.dropna() if is_pandas else sample.drop_nulls()).to_list()
        kind = str(column.dtype)
        if values and all(isinstance(value, str) for value in values):
            # The values of a variable are the user's, and go to the model only if its code prints them.
            look, examples = _look_of(values)
            kind += look and f", {look}{how_to_convert(examples)}"
        lines.append(_line(name, kind, len(column) - int(column.count()) if is_small else 0))
    return column_list(lines, len(frame.columns))


def column_list(lines: Iterable[str], count: int) -> str:
    """The lines of the first columns under a heading, with the number of those that are left out."""
    more = [f"- and {count - COLUMNS_SHOWN:,} more"] * (count > COLUMNS_SHOWN)
    return "\n".join(["with the columns:", *lines, *more])


def edge_space(name: Any) -> str:
    """A remark on a space at either end of a name, which a model overlooks even between quotes."""
    text = str(name)
    ends = [end for end, sign in (("begins", text[:1]), ("ends", text[-1:])) if sign.isspace()]
    return f" (this name {' and '.join(ends)} with a space)" if ends else ""


def _line(name: Any, kind: str, gaps: int) -> str:
    return f"- {repr(name)[:100]}{edge_space(name)}: {kind}" + (f" ({gaps:,} missing)" if gaps else "")


def _describe_text(values: list[str]) -> str:
    look, examples = _look_of(values)
    if look:
        return f"{look}, such as {_quoted(examples[:2])}{how_to_convert(examples)}"
    distinct = list(dict.fromkeys(values))
    return (
        f"text, one of {_quoted(distinct)}" if len(distinct) <= min(_CATEGORIES, len(values) // 2) else "text"
    )


def how_to_convert(examples: Sequence[Any]) -> str:
    """Advice on the signs that keep these texts from being read as numbers, if they are numbers otherwise."""
    texts = [each for each in examples if isinstance(each, str) and not _DATE.match(each)]
    numbers = [text.strip() for text in texts if _FORMATTED_NUMBER.fullmatch(text)]
    has_decimal_comma = any(_DECIMAL_COMMA.search(text) for text in numbers)
    needless = " \xa0$€£¥%" + ("." if has_decimal_comma else ",")
    signs = sorted({sign for text in numbers for sign in text if sign in needless})
    calls = "".join(f".str.replace({sign!r}, '')" for sign in signs)
    if has_decimal_comma:
        return f" (the comma is a decimal point: apply {calls}.str.replace(',', '.') before converting)"
    return f" (apply {calls} before converting)" if calls else ""


def _look_of(values: list[str]) -> tuple[str, list[str]]:
    """What most of these strings seem to be, with those that a plain conversion would stumble on first."""
    sample = values[:SAMPLE_ROWS]
    if sum(bool(_DATE.match(value)) for value in sample) > 0.8 * len(sample):
        day_first = list(filter(_DAY_FIRST.match, sample))
        return "dates as text" + " with the day first" * bool(day_first), (day_first or sample)[:1]
    if sum(bool(_FORMATTED_NUMBER.fullmatch(value)) for value in sample) > 0.6 * len(sample):
        odd = [value for value in dict.fromkeys(values) if not _NUMBER.fullmatch(value)]
        odd.sort(key=lambda value: not _FORMATTED_NUMBER.fullmatch(value))
        return "numbers as text", list(dict.fromkeys([*odd[:1], *odd[-1:]])) or sample
    return "", []


def _quoted(values: Iterable[str]) -> str:
    return ", ".join(repr(value[:_VALUE_CHARS]) for value in values)
