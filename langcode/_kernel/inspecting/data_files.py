"""Describing the data files that a question names, or else listing the working folder, for the model.

A table is described by the pandas call that loads it rightly, and by what that call gives. `pandas_calls.py` works
the call out. If the kernel has no pandas, the file's first lines are quoted, and nothing is claimed about them.
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import json
import os
import pathlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import tables
from . import pandas_calls, schemas
from .columns import describe_frame, describe_records, is_named_in
from .pandas_calls import LoadedTable

_MAX_FILES = 5
_DESCRIPTION_CHARS = 5_000
_MAX_SHEETS = 10
"""How many sheets of a workbook are described."""
_SMALL_WORKBOOK_BYTES = 256 << 10
_SMALL_WORKBOOK_ROWS = 10_000
_LARGE_WORKBOOK_ROWS = 1_000
_PARQUET_CELLS = 500_000
_CELL_CHARS = 60
_KEYS_SHOWN = 20
_LINES_SHOWN = 3
_LINE_CHARS = 300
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
            # What a library warns of, such as a workbook's missing style, is not for the user's output.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                text = (
                    reader(path, question)
                    if reader
                    else _cannot_preview(path, "its format is not one that is read")
                )
        except Exception as error:
            text = _cannot_preview(path, error)
        if " " in path:  # Without quotes, a model takes the space for the end of the name, or for a typo.
            text = f"The file's exact name is {path!r}.\n{text}"
        if len(text) > _DESCRIPTION_CHARS:  # It is cut between lines, since half a call would mislead.
            start = text[:_DESCRIPTION_CHARS]
            text = (start.rpartition("\n")[0] or start) + "\n..."
        described.append(text)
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


def _cannot_preview(path: str, cause: Exception | str) -> str:
    reason = "it is not UTF-8 text" if isinstance(cause, UnicodeError) else str(cause).strip()[:200]
    return f"{path} cannot be previewed: {reason.rstrip('.') or type(cause).__name__}."


def _is_installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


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


def _quote_rows(rows: Iterable[Sequence[Any]]) -> str:
    def quote(cell: Any) -> str:
        text = "" if cell is None else str(cell)
        text = f"{text[:_CELL_CHARS]}..." if text[_CELL_CHARS:] else text
        return repr(text) if "," in text or not text.isprintable() else text

    lines = (",".join(map(quote, row)) for row in rows)
    return "\n".join(f"{line[:_LINE_CHARS]}..." if line[_LINE_CHARS:] else line for line in lines)


def _describe_table(subject: str, table: LoadedTable | None, question: str, rows: int | None = None) -> str:
    """Show the call and what it gave. `rows` is the length of a table that was read in part, if that is known."""
    if table is None:
        return f"{subject} is empty."
    count = len(table.frame)
    size = f"{count:,} rows"
    if not table.is_whole:
        size = f"{rows:,} rows" if rows else f"more than {size}"
        size += f" (the types, counts and values below cover only the first {count:,})"
    lines = [
        f"Load {subject} with: {table.call}",
        *table.remarks,
        f"That gives {size}, {describe_frame(table.frame, question, is_file=True)}",
    ]
    head = table.frame.head(_LINES_SHOWN)
    if not tables.is_polars(head) and not any(head.index.names):
        head = head.reset_index(drop=True)  # Or it would be shown as a column called "index".
    if count and (start := tables.first_rows(head, _LINES_SHOWN, tables.MAX_COLUMNS)):
        lines += ["Its first rows:", _quote_rows([start.names, *start.rows])]
    return "\n".join(lines)


def _describe_csv(path: str, question: str) -> str:
    text, is_whole = _read_start(path, _TEXT_BYTES)
    if not _is_installed("pandas"):
        return _quote_first_lines(path, text)
    try:
        described = _describe_table(path, pandas_calls.load_csv(path, text, is_whole=is_whole), question)
    except Exception as error:
        return f"{_cannot_preview(path, error)}\n{_quote_first_lines(path, text)}"
    return described if is_whole else f"{described}\nThe file's last line: {_last_line(path)}"


def _last_line(path: str) -> str:
    """Return a large file's last line, which may hold totals."""
    with open(os.path.expanduser(path), "rb") as file:
        file.seek(-65_536, os.SEEK_END)
        return file.read().decode(errors="replace").rstrip().rpartition("\n")[2][:_LINE_CHARS]


def _describe_workbook(path: str, question: str) -> str:
    if not _is_installed("pandas"):
        return _quote_workbook(path)
    import pandas

    is_small = os.path.getsize(os.path.expanduser(path)) <= _SMALL_WORKBOOK_BYTES
    max_rows = _SMALL_WORKBOOK_ROWS if is_small else _LARGE_WORKBOOK_ROWS
    with pandas.ExcelFile(os.path.expanduser(path)) as book:
        sheets = book.sheet_names
        parts = [f"{path} has the sheets {', '.join(map(repr, sheets[:100]))}."] if len(sheets) > 1 else []
        for sheet in sorted(sheets, key=lambda sheet: not is_named_in(question, sheet))[:_MAX_SHEETS]:
            if sum(map(len, parts)) > _DESCRIPTION_CHARS:
                break
            subject = f"the sheet {sheet!r}" if len(sheets) > 1 else path
            try:
                parts.append(
                    _describe_table(subject, pandas_calls.load_sheet(path, book, sheet, max_rows), question)
                )
            except Exception as error:
                parts.append(_cannot_preview(subject, error))
    return "\n".join(parts)


def _quote_workbook(path: str) -> str:
    openpyxl = importlib.import_module("openpyxl")

    parts = []
    with contextlib.closing(openpyxl.load_workbook(os.path.expanduser(path), True, data_only=True)) as book:
        for sheet in book.worksheets[:_MAX_SHEETS]:
            sheet.reset_dimensions()  # Some programs write a wrong size, and openpyxl would stop there.
            rows = itertools.islice(sheet.iter_rows(values_only=True), _LINES_SHOWN)
            parts.append(f"The sheet {sheet.title!r} of {path} begins:\n{_quote_rows(rows)}")
    return "\n".join(parts)


def _describe_parquet(path: str, question: str) -> str:
    if _is_installed("polars") and not (_is_installed("pandas") and _is_installed("pyarrow")):
        import polars

        scan = polars.scan_parquet(path)
        count = scan.select(polars.len()).collect().item()
        frame = scan.head(_PARQUET_CELLS // max(1, len(scan.collect_schema()))).collect()
        table = LoadedTable(f"pl.read_parquet({path!r})", frame, len(frame) == count, [])
        return _describe_table(path, table, question, count)
    import pyarrow.parquet

    # `pd.read_parquet` cannot stop early. It converts an Arrow table as this does, with the index that was stored.
    with pyarrow.parquet.ParquetFile(os.path.expanduser(path)) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        max_rows = _PARQUET_CELLS // max(1, len(schema))
        batches = []
        for batch in file.iter_batches(max_rows, use_threads=False):  # A batch may end with its row group.
            batches.append(batch)
            max_rows -= len(batch)
            if max_rows <= 0:
                break
    start = pyarrow.Table.from_batches(batches, schema)
    if not _is_installed("pandas"):
        rows = [list(row.values()) for row in start.slice(0, _LINES_SHOWN).to_pylist()]
        return f"{path} begins:\n{_quote_rows([schema.names, *rows])}"
    table = LoadedTable(
        f"pd.read_parquet({path!r})", start.to_pandas(use_threads=False), len(start) == count, []
    )
    return _describe_table(path, table, question, count)


def _describe_json(path: str, question: str) -> str:
    text, is_whole = _read_start(path, _JSON_BYTES)
    if not is_whole:
        return f"{path} is larger than {_JSON_BYTES >> 20} MiB. {_quote_first_lines(path, text)}"
    value = json.loads(text)
    beginning = _quote_first_lines(path, json.dumps(value, ensure_ascii=False))
    return f"{path} holds {_describe_structure(value, question)}\n{beginning}"


def _describe_json_lines(path: str, question: str) -> str:
    text, is_whole = _read_start(path, _TEXT_BYTES)
    records = [json.loads(line) for line in text.split("\n") if line.strip()]
    verb = "holds" if is_whole else "starts with"
    return f"{path} {verb} {_describe_structure(records, question)}\n{_quote_first_lines(path, text)}"


def _describe_structure(value: Any, question: str, depth: int = 2) -> str:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return f"a list of {len(value):,} objects, {describe_records(value, question)}"
    if isinstance(value, dict) and depth:
        items = itertools.islice(value.items(), _KEYS_SHOWN)
        inside = "; ".join(
            f"{key!r} is {_describe_structure(item, question, depth - 1)}" for key, item in items
        )
        return f"an object of {len(value):,} keys ({inside})"
    return f"a {type(value).__name__}" + (f" of {len(value):,}" if isinstance(value, (list, dict)) else "")


READERS: dict[str, Callable[[str, str], str] | None] = {
    **dict.fromkeys((".csv", ".tsv"), _describe_csv),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), _describe_workbook),
    **dict.fromkeys((".parquet", ".pq"), _describe_parquet),
    **dict.fromkeys((".db", ".sqlite", ".sqlite3", ".duckdb"), schemas.describe_file),
    **dict.fromkeys((".jsonl", ".ndjson"), _describe_json_lines),
    ".json": _describe_json,
    **dict.fromkeys((".feather", ".arrow", ".h5", ".pkl", ".npy", ".npz", ".gz", ".zip")),
}
"""The suffixes of data files, each with the function that describes such a file, or None if there is none."""
