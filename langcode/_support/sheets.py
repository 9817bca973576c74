"""Reading CSV files as people and spreadsheets save them: with any separator, and perhaps a title above the header.

These are langcode's own inputs, such as an evaluation's questions. The header is found by a column name that the
caller requires, and a file that is ambiguous is refused. That is why this does not share the guesswork of
`_kernel/inspecting/layout.py`, which finds the table in files whose columns are unknown.
"""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from langcode.errors import DataError

MAX_BYTES = 256 * 2**20
_ROWS_ABOVE_HEADER = 100
_SEPARATORS = ",;\t|"
# For a sheet with one column, in which commas and semicolons are ordinary text. No real file has this character.
_NO_SEPARATOR = "\x1f"
# Excel takes the separator from a first line such as `sep=;`.
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?[,;\t|]*\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """One row under a sheet's header."""

    line: int
    """The line of the file on which the row starts, counted from 1."""
    cells: dict[str, str]
    """The row's cell in each named column, by `column_key`. Line ends are `\\n`, and a blank cell is empty."""


def column_key(header: str) -> str:
    """Normalise a column's name: `Hidden Tests`, `hidden-tests` and `HIDDEN_TESTS` all give `hidden_tests`."""
    return re.sub(r"[\s_-]+", "_", header.strip().casefold())


def read_text(path: str | os.PathLike[str]) -> str:
    """Read a UTF-8 file, with or without a BOM, with `\\n` for every line end. Raises `DataError` if that fails."""
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise DataError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Split it.")
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8 "
            '("CSV UTF-8" in a spreadsheet).'
        ) from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def read_sheet(path: str | os.PathLike[str], required: str, known: Collection[str] = ()) -> Iterator[Row]:
    """Find the header, and return an iterator over the rows under it that are not blank.

    Args:
        path: The file.
        required: The `column_key` of a column that the header must have.
        known: The keys of other columns that it may have. They help to tell the header from a title that happens
            to contain `required`.

    Raises:
        DataError: If there is no such header, or, while iterating, if a row cannot be read.
    """
    lines = io.StringIO(read_text(path)).readlines()
    if lines[1:] and lines[0].startswith("```") and lines[-1].strip() == "```":
        lines.pop()  # The sheet was pasted from a chat. Its opening fence is skipped like any title.
    hint = _SEPARATOR_HINT.fullmatch(lines[0]) if lines else None
    header = _find_header(lines, hint[1] if hint else _SEPARATORS + _NO_SEPARATOR, required, known)
    if header is None:
        raise DataError(
            f"{path} has no header with a {required!r} column in its first {_ROWS_ABOVE_HEADER} rows. "
            "Columns may be separated by commas, semicolons, tabs or bars."
        )
    return _rows(path, lines, *header)


def _find_header(
    lines: Sequence[str], separators: str, required: str, known: Collection[str]
) -> tuple[int, str] | None:
    """Return the index of the header's line and the separator, or None if no row has the required column.

    If several rows have it, the best has the most known columns, then more than one column, and then comes first.
    """
    candidates = []
    for separator in separators:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        start = 0
        try:
            for cells in islice(reader, _ROWS_ABOVE_HEADER):
                keys = {column_key(cell) for cell in cells} - {""}
                if required in keys:
                    fit = len(keys & {required, *known}), len(keys) > 1, -start
                    candidates.append((fit, len(cells) > 1 or separator == _NO_SEPARATOR, start, separator))
                start = reader.line_num
        except csv.Error:
            continue  # Either this is the wrong separator, or `_rows` will report the fault with its line.
    return max(candidates)[2:] if candidates else None


def _rows(path: str | os.PathLike[str], lines: Sequence[str], start: int, separator: str) -> Iterator[Row]:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        keys = [column_key(cell) for cell in next(reader)]
        while not keys[-1]:
            keys.pop()
        for key in filter(None, keys):
            if keys.count(key) > 1:
                raise DataError(f"{path}, line {line}: two columns are named {key!r}. Rename or remove one.")
        line = start + reader.line_num + 1
        for cells in reader:
            if extra := [cell for cell in cells[len(keys) :] if cell.strip()]:
                raise DataError(
                    f"{path}, line {line}: {extra[0][:60]!r} is beyond the last named column. "
                    f"Name its column, or put quotes around a cell that holds {separator!r}."
                )
            cells = [cell if cell.strip() else "" for cell in cells[: len(keys)]]
            cells += [""] * (len(keys) - len(cells))
            named = {key: cell for key, cell in zip(keys, cells, strict=True) if key}
            repeats_header = all(column_key(cell) == key for key, cell in named.items())
            if any(named.values()) and not repeats_header:
                yield Row(line, named)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: this row cannot be read ({error}). A cell that starts with a quote must "
            'end with one, and a quote inside it is written "".'
        ) from error
