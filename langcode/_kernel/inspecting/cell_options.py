"""Choosing the arguments with which pandas reads a table's cells rightly: `decimal`, `thousands`, `dtype` and gaps.

By default pandas reads the code "0042" as 42, the region "NA" as missing, and "1.250" as 1.25 even beside "80,5".
A table that has nothing of the kind gets no arguments.
"""

from __future__ import annotations

import re
from typing import Any

from . import notation
from .layout import MISSING, PLACEHOLDER

_WORDS = ("NA", "None")
"""The texts that pandas reads as missing, and that are often values: Namibia or North America, and no discount."""
_ABBREVIATION = re.compile(r"[A-Z]{2,5}")
_CODE = re.compile(r"\s*(0\d+|\+\d{9,})\s*")
_TOO_LONG_FOR_FLOAT = re.compile(r"\d{16,}")
_DIGITS_AND_MARKS = re.compile(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*")


class _TextCells:
    """The distinct texts in a column. In a workbook, cells that are not text are passed over."""

    def __init__(self, name: Any, cells: list[Any]) -> None:
        self.name = name
        distinct = dict.fromkeys(cells)
        self.texts = [cell for cell in distinct if isinstance(cell, str)]
        filled = [text for text in self.texts if text not in MISSING]
        # Most columns hold plain numbers, and the first test spares them the others.
        odd = [text for text in filled if not notation.is_plain_number(text)]
        placeholders = set(filter(PLACEHOLDER.fullmatch, odd))
        self.values = [text for text in filled if text not in placeholders]
        odd = [text for text in odd if text not in placeholders]
        self.is_all_text = len(self.texts) == len(distinct)
        self.is_numbers = (bool(self.values) or not self.is_all_text) and all(map(notation.is_number, odd))
        self.is_words = bool(odd) and not self.is_numbers and not all(map(notation.is_date, odd))
        self.gaps = {text for text in self.texts if text in MISSING}
        if self.is_numbers:
            self.gaps |= placeholders
        self.is_codes = self.is_numbers and (
            any(map(_CODE.fullmatch, self.values))
            or (bool(self.gaps) and any(map(_TOO_LONG_FOR_FLOAT.fullmatch, self.values)))
        )


def choose_options(
    cells: dict[Any, list[Any]], separator: str | None, *, is_whole: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments for pandas, and a sentence for each choice where another reading fits too.

    Args:
        cells: Each column's cells as they are in the file, by the name that pandas gives the column.
        separator: A CSV file's separator, or None for a workbook.
        is_whole: Whether these are all of the table's rows.
    """
    columns = [_TextCells(name, column) for name, column in cells.items()]
    options, doubts = _choose_marks(
        [each for each in columns if each.is_numbers and not each.is_codes], separator
    )
    kept: dict[Any, type] = {}
    for column in columns:
        if column.is_codes or (options and _would_be_garbled(column, separator)):
            # As text, a workbook's real number 1.125 could not be told from a typed "1.125".
            kept[column.name] = str if column.is_codes or column.is_all_text else object
    if kept:
        options["dtype"] = kept
    doubts += _keep_words(columns)
    return {**options, **_choose_gaps(columns, is_whole)}, doubts


def _choose_marks(columns: list[_TextCells], separator: str | None) -> tuple[dict[str, Any], list[str]]:
    """Choose `decimal` and `thousands`. They hold for the whole table, so all its columns of numbers must agree."""
    fits = [(each, notation.shared_decimal_marks(each.values)) for each in columns]
    settled = {marks for _, marks in fits if marks != ".,"}
    unsettled = {
        each.name: text
        for each, marks in fits
        if marks == ".," and (text := notation.first_with_mark(each.values))
    }
    if len(settled) > 1 or "" in settled:
        # Columns with commas stay text, and their descriptions say how to convert each.
        return {}, _two_readings({name: text for name, text in unsettled.items() if "." in text}, ".")
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    has_comma = any("," in text for text in unsettled.values())
    decimal = next(iter(settled), "," if separator == ";" and has_comma else ".")
    thousands = "." if decimal == "," else ","
    options = {"decimal": ","} if decimal == "," else {}
    if any(
        thousands in "".join(each.values)
        for each in columns
        if all(map(_DIGITS_AND_MARKS.fullmatch, each.values))
    ):
        options["thousands"] = thousands
    is_plain = not options and separator not in (";", None)
    is_certain = settled == {"."} and separator == ","
    read = {name: text for name, text in unsettled.items() if _DIGITS_AND_MARKS.fullmatch(text)}
    return options, [] if is_plain or is_certain else _two_readings(read, decimal)


def _two_readings(examples: dict[Any, str], decimal: str) -> list[str]:
    other = "." if decimal == "," else ","
    return [
        f"Two readings fit {name!r}: this call reads {text!r} as {notation.to_number(text, decimal):g}, "
        f"and decimal={other!r}, thousands={decimal!r} as {notation.to_number(text, other):g}."
        for name, text in examples.items()
    ]


def _would_be_garbled(column: _TextCells, separator: str | None) -> bool:
    """Whether `decimal` or `thousands` would change text that is no number, as they make 4032024 of "04.03.2024"."""
    bare = [text for text in column.values if _DIGITS_AND_MARKS.fullmatch(text)]
    if not notation.first_with_mark(bare):
        return False
    if len(bare) == len(column.values):
        return not column.is_numbers
    # In a workbook, pandas replaces the marks cell by cell, even if the column then stays text.
    return separator is None


def _keep_words(columns: list[_TextCells]) -> list[str]:
    """Take "NA" and "None" out of the gaps of text columns, unless the table marks missing numbers with them."""
    marks_gaps = {text for each in columns if each.values and not each.is_words for text in each.gaps}
    doubts = []
    for column in columns:
        for word in _WORDS:
            if word not in column.gaps or not column.is_words:
                continue
            if word == "NA" and all(map(_ABBREVIATION.fullmatch, column.values)):
                column.gaps.remove(word)
            elif word not in marks_gaps:
                column.gaps.remove(word)
                doubts.append(f"{word!r} in {column.name!r} is kept as text, though it may mean missing.")
            else:
                doubts.append(
                    f"{word!r} in {column.name!r} is read as missing. keep_default_na=False keeps it."
                )
    return doubts


def _choose_gaps(columns: list[_TextCells], is_whole: bool) -> dict[str, Any]:
    """Choose `keep_default_na` and `na_values`, so that each column's `gaps`, and no other texts, are missing."""
    keeps_words = any(word in each.texts and word not in each.gaps for each in columns for word in _WORDS)
    options: dict[str, Any] = {"keep_default_na": False} if keeps_words else {}

    def to_list(gaps: set[str]) -> list[str]:
        return sorted(gaps | {""} if keeps_words else gaps - MISSING)

    shared = to_list({text for each in columns for text in each.gaps})
    if any(text not in each.gaps for each in columns for text in set(shared).intersection(each.texts)):
        listed = [each for each in columns if to_list(each.gaps) and (each.gaps or not is_whole)]
        options["na_values"] = {each.name: to_list(each.gaps) for each in listed}
    elif shared:
        options["na_values"] = shared
    return options
