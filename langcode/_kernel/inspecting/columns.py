"""Describing a table's columns to the model, so that it need not guess their names, types, gaps or formats.

The table is a DataFrame, from a file or in a variable, or the records of a JSON file. Example values are quoted
only from files, which the question named. Of a variable's values, the model gets only those of a text column that
has few, and only if the question names that column.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import tables
from . import notation, secrets
from .layout import TOTAL

SAMPLE_ROWS = 1_000
_MAX_FRAMES = 5
_CELLS_COUNTED = 2_000_000
_ROWS_SEARCHED = 100_000
"""In how many of a text column's rows its distinct values are looked for."""
_COLUMNS_WITH_OWN_LINE = 40
_COLUMNS_CHARS = 3_400
_FEW_VALUES = 6
_FEW_VALUES_IF_NAMED = 20
_VALUE_CHARS = 60
_DATE_NAME = re.compile(r"date|day|datum|fecha", re.I)
_SERIAL_DAYS = (20_000, 60_000)
"""The numbers under which a spreadsheet stores the dates from 1954 to 2064."""
_MAX_REMEMBERED = 1_000

_remembered: dict[tuple[int, bool, bool, bool], str] = {}
"""The descriptions of columns of text, by the hash of their values and the options of `_describe_text`."""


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
                columns = describe_frame(value, question, is_file=False)
                described[name] = f"{name} ({library} DataFrame): {len(value):,} rows, {columns}"
    return described


def describe_frame(frame: Any, question: str, *, is_file: bool) -> str:
    """Describe the columns of a pandas or Polars DataFrame, and its index if that has a name."""
    is_small = is_file or len(frame) * tables.width(frame) <= _CELLS_COUNTED
    is_polars = tables.is_polars(frame)
    names = list(frame.columns)

    def describe(at: int, is_named: bool) -> tuple[str, int]:
        column = frame.to_series(at) if is_polars else frame.iloc[:, at]
        details = [str(column.dtype)]
        if _may_hold_text(column):
            values = _text_values(column, _ROWS_SEARCHED if is_small or is_named else SAMPLE_ROWS)
            may_list = is_named and (is_file or not secrets.NAME.search(str(names[at])))
            details.append(_describe_text(values, may_list, is_file, len(column) <= _ROWS_SEARCHED))
        elif is_file and _may_be_serial_dates(names[at], column):
            details.append("perhaps a spreadsheet's dates (parse with unit='D', origin='1899-12-30')")
        return ", ".join(filter(None, details)), tables.count_nulls(column) if is_small else 0

    levels = [] if is_polars else [name for name in frame.index.names if name is not None]
    index = f"with the index {', '.join(map(_quote_name, levels))} (not a column), and " if levels else ""
    return index + _list_columns(names, question, describe)


def describe_records(records: Sequence[dict[str, Any]], question: str) -> str:
    """Describe the keys of a list of JSON objects as columns."""
    keys = list(dict.fromkeys(key for record in records[:SAMPLE_ROWS] for key in record))

    def describe(at: int, is_named: bool) -> tuple[str, int]:
        values = [value for record in records if (value := record.get(keys[at])) is not None]
        kinds = {type(value).__name__ for value in values}
        kind = "float" if kinds == {"int", "float"} else " or ".join(sorted(kinds)) or "empty"
        text = _describe_text(values[:_ROWS_SEARCHED], is_named, True, len(values) <= _ROWS_SEARCHED)
        return ", ".join(filter(None, [kind, text])), len(records) - len(values)

    return _list_columns(keys, question, describe)


def is_named_in(question: str, name: Any) -> bool:
    """Whether the question has this name, in any case, with spaces or underscores, and perhaps in the plural."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)[:100]).casefold())
    text = question.casefold()
    if not words or words[0][:-1] not in text:
        return False
    pattern = r"[\W_]*".join(words)
    plural = f"{pattern[:-1]}(y|ies)" if pattern.endswith("y") else f"{pattern}(e?s)?"
    # Only Latin letters continue a word, since Chinese and Japanese put no spaces around one.
    return bool(re.search(f"(?<![a-z0-9]){plural}(?![a-z0-9])", text))


def remark_on_spaces(name: Any) -> str:
    """Return a remark if a name begins or ends with a space, which a model overlooks even between quotes."""
    text = str(name)
    ends = [end for end, sign in (("begins", text[:1]), ("ends", text[-1:])) if sign.isspace()]
    return f" (this name {' and '.join(ends)} with a space)" if ends else ""


def how_to_convert(examples: Sequence[Any]) -> str:
    """Say which replacements make texts such as "$1,200" or "3,5" convertible to numbers, if any are needed.

    The advice is right for these examples. Give all of a column's values, since one may rule out a reading.
    """
    texts = [each for each in examples if isinstance(each, str)]
    numbers = list(filter(notation.is_number, texts))
    advice = notation.conversion_advice(numbers, is_all_text=len(texts) == len(examples))
    return f" ({advice})" if advice else ""


def _list_columns(names: list[Any], question: str, describe: Callable[[int, bool], tuple[str, int]]) -> str:
    """Give each column a line. In a wide table, the columns of one kind share a line.

    `describe` takes a column's position and whether the question names it. It returns the column's kind and its
    number of gaps. If not all columns fit, those that the question names are kept.
    """
    named = {at for at, name in enumerate(names) if is_named_in(question, name)}
    is_wide = len(names) > _COLUMNS_WITH_OWN_LINE
    found: dict[int, tuple[str, str, str]] = {}
    kinds = set()
    room = _COLUMNS_CHARS
    for at in sorted(range(len(names)), key=lambda at: at not in named):
        kind, gaps = describe(at, at in named)
        name, missing = _quote_name(names[at]), f" ({gaps:,} missing)" if gaps else ""
        room -= len(name) + len(missing) + 2 + (0 if is_wide and kind in kinds else len(kind) + 3)
        if room < 0:
            break
        kinds.add(kind)
        found[at] = name, kind, missing
    shown = [found[at] for at in sorted(found)]
    if is_wide:
        groups: dict[str, list[str]] = {}
        for name, kind, missing in shown:
            groups.setdefault(kind, []).append(name + missing)
        lines = [f"- {', '.join(group)}: {kind}" for kind, group in groups.items()]
    else:
        lines = [f"- {name}: {kind}{missing}" for name, kind, missing in shown]
    if rest := [name for at, name in enumerate(names) if at not in found]:
        lines.append(f"- and {len(rest):,} more, from {_quote_name(rest[0])} to {_quote_name(rest[-1])}")
    return "\n".join([f"with {len(names):,} columns:" if is_wide else "with the columns:", *lines])


def _quote_name(name: Any) -> str:
    return f"{repr(name)[:200]}{remark_on_spaces(name)}"


def _may_hold_text(column: Any) -> bool:
    """Whether the dtype is one for text or categories, in pandas, Polars or Arrow."""
    return bool(re.match(r"object|(large_)?str|cat|enum|dictionary", str(column.dtype), re.I))


def _text_values(column: Any, rows: int) -> list[Any]:
    """The values in the first rows, without nulls. Past the sample, a column of strings gives each value only once.

    Such a column has no Python objects, and its library drops repeats much faster than it could make them all.
    """
    if min(rows, len(column)) <= SAMPLE_ROWS or not re.match(
        r"(large_)?str(ing)?\b", str(column.dtype), re.I
    ):
        return tables.first_values(column, rows)
    if tables.is_polars(column):
        head = column.head(rows).drop_nulls()
        return [
            *head.head(SAMPLE_ROWS).to_list(),
            *head.slice(SAMPLE_ROWS).unique(maintain_order=True).to_list(),
        ]
    head = column.head(rows).dropna()
    return [*head.head(SAMPLE_ROWS).to_list(), *head.iloc[SAMPLE_ROWS:].unique().tolist()]


def _may_be_serial_dates(name: Any, column: Any) -> bool:
    values = tables.first_values(column, SAMPLE_ROWS) if _DATE_NAME.search(str(name)) else []
    low, high = _SERIAL_DAYS
    return bool(values) and all(isinstance(value, (int, float)) and low < value < high for value in values)


def _describe_text(values: list[Any], is_named: bool, may_quote: bool, is_whole: bool) -> str:
    """Say what the texts among a column's values are: dates, numbers, or a few that repeat. Empty if none of these.

    Args:
        values: The column's values, without its gaps. Past the first `SAMPLE_ROWS`, repeats may be left out.
        is_named: Whether the question names the column. If it has few values, they are listed in any case.
        may_quote: Whether examples may be quoted.
        is_whole: Whether these are all of the column's values.
    """
    if set(map(type, values)) != {str}:
        texts = [value for value in values if isinstance(value, str)]
        others = [value for value in values if not isinstance(value, str)]
        return _describe_values(values, texts, others, is_named, may_quote, is_whole) if texts else ""
    # Each survey sees the same columns again, and matching their values against patterns is most of its time.
    key = (hash(tuple(values)), is_named, may_quote, is_whole)
    if key not in _remembered:
        if len(_remembered) == _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[key] = _describe_values(values, values, [], is_named, may_quote, is_whole)
    return _remembered[key]


def _describe_values(
    values: list[Any], texts: list[str], others: list[Any], is_named: bool, may_quote: bool, is_whole: bool
) -> str:
    texts = list(dict.fromkeys(texts))
    sample = [str(value) for value in values[:SAMPLE_ROWS]]
    if sum(map(notation.is_date, sample)) > 0.8 * len(sample):
        dates = list(filter(notation.is_date, texts))
        details = [f"dates as text {notation.date_order(dates)}".strip() + _such_as(dates[:1], may_quote)]
        is_few = False
    elif sum(map(notation.is_number, sample)) > 0.6 * len(sample):
        details = [_describe_numbers(texts, others, may_quote)]
        is_few = False
    else:
        details = _remark_on_words(texts, may_quote)
        is_few = may_quote and len(texts) <= min(_FEW_VALUES, len(values) // 2)
    if not others and (is_few or (is_named and len(texts) <= _FEW_VALUES_IF_NAMED)):
        details.append(f"{'one of' if is_whole else 'in its first rows one of'} {_quote(texts)}")
    return ", ".join(details)


def _describe_numbers(texts: list[str], others: list[Any], may_quote: bool) -> str:
    if (
        not others
        and all(map(str.isdigit, texts))
        and any(len(text) > 1 and text[0] == "0" for text in texts)
    ):
        return "codes with leading zeros"
    odd = [text for text in texts if not notation.is_plain_number(text)]
    words = [text for text in odd if not notation.is_number(text)]
    formatted = list(itertools.islice(filter(notation.is_number, odd), 1))
    numbers = f"numbers as text{_such_as(formatted, may_quote)}{how_to_convert([*texts, *others[:1]])}"
    return f"{numbers}, and some that are not numbers{_such_as(words[:3], may_quote)}" if words else numbers


def _remark_on_words(texts: list[str], may_quote: bool) -> list[str]:
    """Point out what would spoil a sum by group: one value in two spellings, or rows of subtotals."""
    remarks = []
    if spellings := _two_spellings(texts[:SAMPLE_ROWS]):
        remarks.append(f"with values that differ only in spelling{_such_as(spellings, may_quote)}")
    labels = list(filter(TOTAL.fullmatch, [*texts[:SAMPLE_ROWS], texts[-1]]))
    if labels and may_quote and len(texts) > 1:
        remarks.append(f"where {labels[0]!r} may label a sum of other rows")
    return remarks


def _such_as(examples: Sequence[str], may_quote: bool) -> str:
    return f", such as {_quote(examples)}" if may_quote and examples else ""


def _two_spellings(texts: list[str]) -> list[str]:
    """Return two texts that differ only in case, outer spaces, a final point or Unicode form, if there are any."""
    seen: dict[str, str] = {}
    for text in texts:
        key = unicodedata.normalize("NFKC", text).casefold().strip().rstrip(".")
        if len(key) > 1 and seen.setdefault(key, text) != text:
            return [seen[key], text]
    return []


def _quote(values: Iterable[str]) -> str:
    return ", ".join(repr(value[:_VALUE_CHARS]) + ("..." if value[_VALUE_CHARS:] else "") for value in values)
