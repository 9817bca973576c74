"""Describing the data files that a question names, or else listing the working folder, for the model.

The separator and the header of a CSV file are guessed here from the shape of its rows, since nothing is known
about its columns. `_support/sheets.py` has a different job: it searches for a column whose name it knows, and
refuses a file that does not have it. A wrong guess here only makes a description less useful.
"""

from __future__ import annotations

import contextlib
import csv
import importlib.util
import io
import itertools
import json
import os
import pathlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from .columns import COLUMNS_SHOWN, SAMPLE_ROWS, column_list, describe_frame, describe_rows, ends_in_total

_MAX_FILES = 5
_DESCRIPTION_CHARS = 5_000
_MAX_TABLES = 10
"""How many sheets of a workbook, or tables of a database, are described."""
_LINES_SHOWN = 3
_LINE_CHARS = 500
_TEXT_BYTES = 2 << 20
_JSON_BYTES = 20 << 20
_NAMES_LISTED = 40
_FOLDERS_SEARCHED = 50
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")


def describe_files(mentions: list[list[str]], question: str) -> list[str]:
    """Describe each mentioned file that exists, or say why it cannot be read.

    Each mention is a list of the paths that it could mean. The first that exists is taken.
    """
    found = (
        next((path for path in paths if os.path.isfile(os.path.expanduser(path))), "") for paths in mentions
    )
    described = []
    for path in list(dict.fromkeys(filter(None, found)))[:_MAX_FILES]:
        try:
            reader = READERS.get(pathlib.Path(path).suffix.lower())
            text = (
                reader(path) if reader else f"{path} cannot be previewed: its format is not one that is read."
            )
        except Exception as error:
            reason = "it is not UTF-8 text" if isinstance(error, UnicodeError) else str(error)[:200]
            text = f"{path} cannot be previewed: {reason or type(error).__name__}."
        if " " in path:  # Without quotes, a model takes the space for the end of the name, or for a typo.
            text = f"The file's exact name is {path!r}.\n{text}"
        described.append(text if len(text) <= _DESCRIPTION_CHARS else f"{text[:_DESCRIPTION_CHARS]}...")
    return described


def list_folder() -> tuple[str, bool]:
    """Return the names of the working folder's files, and whether any is a data file.

    Data files come first, and files in nearer folders before those in deeper ones.
    """
    found: list[str] = []
    folders = ["."]
    # Subfolders are appended while the loop runs, so the search goes level by level.
    for folder in itertools.islice(folders, _FOLDERS_SEARCHED):
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in sorted(itertools.islice(entries, 5_000), key=lambda entry: entry.name):
                if entry.name.startswith(".") or entry.name in _SKIPPED_FOLDERS:
                    continue
                if not entry.is_dir(follow_symlinks=False):
                    found.append(entry.path[2:].replace(os.sep, "/"))
                elif not os.path.exists(os.path.join(entry.path, "pyvenv.cfg")):
                    folders.append(entry.path)
    data = [name for name in found if name.lower().endswith(tuple(READERS))]
    names = list(dict.fromkeys([*data, *found]))
    more = " and more" if len(names) > _NAMES_LISTED or len(folders) > _FOLDERS_SEARCHED else ""
    return ", ".join(repr(name[:200]) for name in names[:_NAMES_LISTED]) + more, bool(data)


def _read_start(path: str, limit: int) -> tuple[str, bool]:
    """Return the whole lines in the file's first `limit` bytes, and whether they are all of the file."""
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(limit + 1)
    is_whole = len(data) <= limit
    return (data if is_whole else data.rpartition(b"\n")[0] or data).decode("utf-8-sig"), is_whole


def _quote_first_lines(path: str, text: str) -> str:
    return "\n".join(
        [f"{path} begins:", *(line[:_LINE_CHARS] for line in text[:65_536].splitlines()[:_LINES_SHOWN])]
    )


def _describe_table(rows: Sequence[Sequence[Any]], is_whole: bool, *, is_text: bool = False) -> str:
    """Find the header among the first rows, and describe the columns under it.

    The header is the first row that has more than half as many filled cells as the fullest row. So a title or
    empty rows may be above it. `is_whole` says whether these are all of the table's rows.
    """
    filled = [sum(map(_is_filled, row)) for row in rows[:50]]
    if not any(filled):
        return "is empty"
    # An empty first cell counts as filled, since the header of a table that was saved with its index has one.
    start = next(
        at for at, count in enumerate(filled) if count and count + (not rows[at][0]) > max(filled) / 2
    )
    body = [row for row in rows[start + 1 :] if any(map(_is_filled, row))]
    header = f"lines above its header (read it with skiprows={start}) and " if start else ""
    columns = describe_rows(rows[start], body, is_text=is_text)
    total = "\nThe last row holds totals, and is not data." if is_whole and ends_in_total(body) else ""
    return f"has {header}{'' if is_whole else 'more than '}{len(body):,} rows, {columns}{total}"


def _is_filled(cell: Any) -> bool:
    return cell is not None and bool(str(cell).strip())


def _quote_first_rows(rows: Sequence[Sequence[Any]]) -> str:
    shown = (
        ", ".join("" if cell is None else str(cell) for cell in row)[:_LINE_CHARS]
        for row in rows[:_LINES_SHOWN]
    )
    return "\nIt begins:\n" + "\n".join(shown) if rows else ""


def _describe_csv(path: str) -> str:
    text, is_whole = _read_start(path, _TEXT_BYTES)

    def rows(separator: str) -> Any:
        return csv.reader(io.StringIO(text, newline=""), delimiter=separator)

    def fit(separator: str) -> tuple[int, int]:
        """Score a separator by how many rows it splits into the same number of cells, and then by that number.

        Counting cells alone would pick the comma in a file with decimal commas, although it does not split the
        header.
        """
        widths = Counter(len(row) for row in itertools.islice(rows(separator), 20) if row)
        count, width = max(((count, width) for width, count in widths.items()), default=(0, 0))
        return (count, width) if width > 1 else (0, 0)

    separator = max(",\t;|", key=fit)
    note = f"is separated by {separator!r} and " if separator != "," else ""
    table = _describe_table(list(rows(separator)), is_whole, is_text=True)
    return f"{path} {note}{table}\n{_quote_first_lines(path, text)}"


def _describe_workbook(path: str) -> str:
    openpyxl = importlib.import_module("openpyxl")

    with contextlib.closing(openpyxl.load_workbook(os.path.expanduser(path), True, data_only=True)) as book:
        parts = [f"{path} has the sheets {', '.join(map(repr, book.sheetnames[:100]))}."]
        for sheet in book.worksheets[:_MAX_TABLES]:
            rows = list(itertools.islice(sheet.iter_rows(values_only=True), SAMPLE_ROWS + 1))
            parts.append(
                f"The sheet {sheet.title!r} {_describe_table(rows, len(rows) <= SAMPLE_ROWS)}{_quote_first_rows(rows)}"
            )
    return "\n".join(parts)


def _describe_parquet(path: str) -> str:
    if importlib.util.find_spec("pyarrow") is None and importlib.util.find_spec("polars") is not None:
        import polars

        frame = polars.read_parquet(path, n_rows=SAMPLE_ROWS)
        return f"{path} is a table {describe_frame(frame)}{_quote_first_rows([frame.columns, *frame.head().rows()])}"
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(os.path.expanduser(path)) as file:
        schema, batch = file.schema_arrow, next(file.iter_batches(_LINES_SHOWN, use_threads=False), None)
        rows = [list(row.values()) for row in batch.to_pylist()] if batch else []
        lines = [f"- {field.name!r}: {field.type}" for field in itertools.islice(schema, COLUMNS_SHOWN)]
        columns = column_list(lines, len(schema))
        return (
            f"{path} has {file.metadata.num_rows:,} rows, {columns}{_quote_first_rows([schema.names, *rows])}"
        )


def _describe_database(path: str) -> str:
    import sqlite3

    address = f"{pathlib.Path(path).expanduser().absolute().as_uri()}?mode=ro"
    with contextlib.closing(sqlite3.connect(address, timeout=1, uri=True)) as database:
        query = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'"
        names = [name for (name,) in database.execute(query)]
        parts = [
            f"{path} is an SQLite database with the tables {', '.join(map(repr, names[:100])) or 'none'}."
        ]
        for name in names[:_MAX_TABLES]:
            cursor = database.execute('SELECT * FROM "{}"'.format(name.replace('"', '""')))
            rows = [[column[0] for column in cursor.description], *cursor.fetchmany(SAMPLE_ROWS)]
            parts.append(
                f"The table {name!r} {_describe_table(rows, len(rows) <= SAMPLE_ROWS)}{_quote_first_rows(rows)}"
            )
    return "\n".join(parts)


def _describe_json(path: str) -> str:
    text, is_whole = _read_start(path, _JSON_BYTES)
    if not is_whole:
        return f"{path} is larger than {_JSON_BYTES >> 20} MiB. {_quote_first_lines(path, text)}"
    value = json.loads(text)
    beginning = _quote_first_lines(path, json.dumps(value, ensure_ascii=False))
    return f"{path} holds {_describe_structure(value)}\n{beginning}"


def _describe_json_lines(path: str) -> str:
    text, is_whole = _read_start(path, _TEXT_BYTES)
    records = [json.loads(line) for line in text.split("\n") if line.strip()]
    verb = "holds" if is_whole else "starts with"
    return f"{path} {verb} {_describe_structure(records)}\n{_quote_first_lines(path, text)}"


def _describe_structure(value: Any, depth: int = 2) -> str:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        keys = list(dict.fromkeys(key for item in value[:SAMPLE_ROWS] for key in item))
        rows = [[item.get(key) for key in keys[:COLUMNS_SHOWN]] for item in value]
        return f"a list of {len(value):,} objects, {describe_rows(keys, rows)}"
    if isinstance(value, dict) and depth:
        items = itertools.islice(value.items(), 2 * _MAX_TABLES)
        inside = "; ".join(f"{key!r} is {_describe_structure(item, depth - 1)}" for key, item in items)
        return f"an object of {len(value):,} keys ({inside})"
    return f"a {type(value).__name__}" + (f" of {len(value):,}" if isinstance(value, (list, dict)) else "")


READERS: dict[str, Callable[[str], str] | None] = {
    **dict.fromkeys((".csv", ".tsv"), _describe_csv),
    **dict.fromkeys((".xlsx", ".xlsm"), _describe_workbook),
    **dict.fromkeys((".parquet", ".pq"), _describe_parquet),
    **dict.fromkeys((".db", ".sqlite", ".sqlite3"), _describe_database),
    **dict.fromkeys((".jsonl", ".ndjson"), _describe_json_lines),
    ".json": _describe_json,
    **dict.fromkeys((".xls", ".ods", ".feather", ".arrow", ".h5", ".pkl", ".npy", ".npz", ".gz", ".zip")),
}
"""The suffixes of data files, each with the function that describes such a file, or None if there is none."""
