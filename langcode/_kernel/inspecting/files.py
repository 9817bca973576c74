"""Previews of the data files that a question names, or else a list of the working folder's files."""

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

from .tables import COLUMNS_SHOWN, SAMPLE_ROWS, column_list, describe_frame, describe_rows, ends_in_total

_PREVIEWS = 5
_PREVIEW_CHARS = 5_000
_PARTS = 10
"""Sheets of a workbook, or tables of a database."""
_LINES = 3
_LINE_CHARS = 500
_TEXT_BYTES = 2 << 20
_JSON_BYTES = 20 << 20
_LISTED = 40
_FOLDERS_SEARCHED = 50
_SKIPPED = ("__pycache__", "node_modules", "site-packages")


def previews(paths: list[list[str]]) -> list[str]:
    """A preview of each file that exists, or the reason why there is none."""
    found = (
        next((each for each in readings if os.path.isfile(os.path.expanduser(each))), "")
        for readings in paths
    )
    described = []
    for path in list(dict.fromkeys(filter(None, found)))[:_PREVIEWS]:
        try:
            reader = READERS.get(pathlib.Path(path).suffix.lower())
            text = (
                reader(path) if reader else f"{path} cannot be previewed: its format is not one that is read."
            )
        except Exception as error:
            reason = "it is not UTF-8 text" if isinstance(error, UnicodeError) else str(error)[:200]
            text = f"{path} cannot be previewed: {reason or type(error).__name__}."
        if " " in path:  # Bare, a model takes the space for the name's end, or for a slip.
            text = f"The file's exact name is {path!r}.\n{text}"
        described.append(text if len(text) <= _PREVIEW_CHARS else f"{text[:_PREVIEW_CHARS]}...")
    return described


def listing() -> tuple[str, bool]:
    """The names of the folder's files, data files and the nearest first, and whether any is a data file."""
    found: list[str] = []
    folders = ["."]
    for folder in itertools.islice(
        folders, _FOLDERS_SEARCHED
    ):  # The list grows, so this goes level by level.
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in sorted(itertools.islice(entries, 5_000), key=lambda entry: entry.name):
                if entry.name.startswith(".") or entry.name in _SKIPPED:
                    continue
                if not entry.is_dir(follow_symlinks=False):
                    found.append(entry.path[2:].replace(os.sep, "/"))
                elif not os.path.exists(os.path.join(entry.path, "pyvenv.cfg")):
                    folders.append(entry.path)
    data = [name for name in found if name.lower().endswith(tuple(READERS))]
    names = list(dict.fromkeys([*data, *found]))
    more = " and more" * (len(names) > _LISTED or len(folders) > _FOLDERS_SEARCHED)
    return ", ".join(repr(name[:200]) for name in names[:_LISTED]) + more, bool(data)


def _head(path: str, limit: int) -> tuple[str, bool]:
    """The file's first whole lines, and whether they are all of it."""
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(limit + 1)
    is_whole = len(data) <= limit
    return (data if is_whole else data.rpartition(b"\n")[0] or data).decode("utf-8-sig"), is_whole


def _beginning(path: str, text: str) -> str:
    return "\n".join(
        [f"{path} begins:", *(line[:_LINE_CHARS] for line in text[:65_536].splitlines()[:_LINES])]
    )


def _table(rows: Sequence[Sequence[Any]], is_whole: bool, *, is_text: bool = False) -> str:
    """Describe rows whose header may have a title or empty rows above it."""
    filled = [sum(map(_is_filled, row)) for row in rows[:50]]
    if not any(filled):
        return "is empty"
    # A header's first cell is empty above an index, where a title's is not.
    start = next(
        at for at, count in enumerate(filled) if count and count + (not rows[at][0]) > max(filled) / 2
    )
    body = [row for row in rows[start + 1 :] if any(map(_is_filled, row))]
    header = f"lines above its header (read it with skiprows={start}) and " if start else ""
    columns = describe_rows(rows[start], body, is_text=is_text)
    total = "\nThe last row holds totals, and is not data." * (is_whole and ends_in_total(body))
    return f"has {header}{'' if is_whole else 'more than '}{len(body):,} rows, {columns}{total}"


def _is_filled(cell: Any) -> bool:
    return cell is not None and bool(str(cell).strip())


def _first_rows(rows: Sequence[Sequence[Any]]) -> str:
    shown = (
        ", ".join("" if cell is None else str(cell) for cell in row)[:_LINE_CHARS] for row in rows[:_LINES]
    )
    return "\nIt begins:\n" + "\n".join(shown) if rows else ""


def _delimited(path: str) -> str:
    text, is_whole = _head(path, _TEXT_BYTES)

    def rows(separator: str) -> Any:
        return csv.reader(io.StringIO(text, newline=""), delimiter=separator)

    def fit(separator: str) -> tuple[int, int]:
        """How many rows it splits alike, and into how many cells. Decimal commas split all but the header."""
        widths = Counter(len(row) for row in itertools.islice(rows(separator), 20) if row)
        count, width = max(((count, width) for width, count in widths.items()), default=(0, 0))
        return (count, width) if width > 1 else (0, 0)

    separator = max(",\t;|", key=fit)
    note = f"is separated by {separator!r} and " if separator != "," else ""
    table = _table(list(rows(separator)), is_whole, is_text=True)
    return f"{path} {note}{table}\n{_beginning(path, text)}"


def _workbook(path: str) -> str:
    openpyxl = importlib.import_module("openpyxl")

    with contextlib.closing(openpyxl.load_workbook(os.path.expanduser(path), True, data_only=True)) as book:
        parts = [f"{path} has the sheets {', '.join(map(repr, book.sheetnames[:100]))}."]
        for sheet in book.worksheets[:_PARTS]:
            rows = list(itertools.islice(sheet.iter_rows(values_only=True), SAMPLE_ROWS + 1))
            parts.append(
                f"The sheet {sheet.title!r} {_table(rows, len(rows) <= SAMPLE_ROWS)}{_first_rows(rows)}"
            )
    return "\n".join(parts)


def _parquet(path: str) -> str:
    if importlib.util.find_spec("pyarrow") is None and importlib.util.find_spec("polars") is not None:
        import polars

        frame = polars.read_parquet(path, n_rows=SAMPLE_ROWS)
        return (
            f"{path} is a table {describe_frame(frame)}{_first_rows([frame.columns, *frame.head().rows()])}"
        )
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(os.path.expanduser(path)) as file:
        schema, batch = file.schema_arrow, next(file.iter_batches(_LINES, use_threads=False), None)
        rows = [list(row.values()) for row in batch.to_pylist()] if batch else []
        lines = [f"- {field.name!r}: {field.type}" for field in itertools.islice(schema, COLUMNS_SHOWN)]
        columns = column_list(lines, len(schema))
        return f"{path} has {file.metadata.num_rows:,} rows, {columns}{_first_rows([schema.names, *rows])}"


def _database(path: str) -> str:
    import sqlite3

    address = f"{pathlib.Path(path).expanduser().absolute().as_uri()}?mode=ro"
    with contextlib.closing(sqlite3.connect(address, timeout=1, uri=True)) as database:
        query = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'"
        names = [name for (name,) in database.execute(query)]
        parts = [
            f"{path} is an SQLite database with the tables {', '.join(map(repr, names[:100])) or 'none'}."
        ]
        for name in names[:_PARTS]:
            cursor = database.execute('SELECT * FROM "{}"'.format(name.replace('"', '""')))
            rows = [[column[0] for column in cursor.description], *cursor.fetchmany(SAMPLE_ROWS)]
            parts.append(f"The table {name!r} {_table(rows, len(rows) <= SAMPLE_ROWS)}{_first_rows(rows)}")
    return "\n".join(parts)


def _json(path: str) -> str:
    text, is_whole = _head(path, _JSON_BYTES)
    if not is_whole:
        return f"{path} is larger than {_JSON_BYTES >> 20} MiB. {_beginning(path, text)}"
    value = json.loads(text)
    return f"{path} holds {_structure(value)}\n{_beginning(path, json.dumps(value, ensure_ascii=False))}"


def _json_lines(path: str) -> str:
    text, is_whole = _head(path, _TEXT_BYTES)
    records = [json.loads(line) for line in text.split("\n") if line.strip()]
    return f"{path} {'holds' if is_whole else 'starts with'} {_structure(records)}\n{_beginning(path, text)}"


def _structure(value: Any, depth: int = 2) -> str:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        keys = list(dict.fromkeys(key for item in value[:SAMPLE_ROWS] for key in item))
        rows = [[item.get(key) for key in keys[:COLUMNS_SHOWN]] for item in value]
        return f"a list of {len(value):,} objects, {describe_rows(keys, rows)}"
    if isinstance(value, dict) and depth:
        items = itertools.islice(value.items(), 2 * _PARTS)
        inside = "; ".join(f"{key!r} is {_structure(item, depth - 1)}" for key, item in items)
        return f"an object of {len(value):,} keys ({inside})"
    return f"a {type(value).__name__}" + (f" of {len(value):,}" if isinstance(value, (list, dict)) else "")


READERS: dict[str, Callable[[str], str] | None] = {
    **dict.fromkeys((".csv", ".tsv"), _delimited),
    **dict.fromkeys((".xlsx", ".xlsm"), _workbook),
    **dict.fromkeys((".parquet", ".pq"), _parquet),
    **dict.fromkeys((".db", ".sqlite", ".sqlite3"), _database),
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    ".json": _json,
    **dict.fromkeys((".xls", ".ods", ".feather", ".arrow", ".h5", ".pkl", ".npy", ".npz", ".gz", ".zip")),
}
"""The suffixes of data files, each with what previews it, if anything does."""
