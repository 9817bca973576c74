"""CSV files as people and spreadsheets save them."""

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
# Nothing in a one-column sheet shows its separator, so commas and semicolons in it are text.
_NO_SEPARATOR = "\x1f"
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?[,;\t|]*\s*', re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    line: int
    """Where the row starts in its file, counted from 1."""
    cells: dict[str, str]
    """Every named column by its `column_key`, with line ends as `\\n`. A blank cell is `""`."""


def column_key(header: str) -> str:
    """One spelling for `Hidden Tests`, `hidden-tests` and `HIDDEN_TESTS`: the last, in lower case."""
    return re.sub(r"[\s_-]+", "_", header.strip().casefold())


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8 file's text, with or without a BOM, and with `\\n` for every line end."""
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
    """The rows that are not blank, under the header that has the column `required`.

    `known` names further columns. They tell the header from a title that happens to hold `required`.
    """
    lines = io.StringIO(read_text(path)).readlines()
    if lines[1:] and lines[0].startswith("```") and lines[-1].strip() == "```":
        lines.pop()  # Pasted from a chat. The opening fence passes for a title.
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
    """The index of the header's line, and the separator."""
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
            continue  # The wrong separator, or a fault that reading the rows will name.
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
