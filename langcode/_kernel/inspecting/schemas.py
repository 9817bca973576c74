"""Describing a database's tables to the model, within a size, and with those that the question is about first.

As for other data, values are quoted only from a file that the question names, and never from a variable.
"""

from __future__ import annotations

import contextlib
import math
import os
import pathlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .catalogs import CatalogTable, DatabaseCatalog, Name, Run, in_quotes, read_duckdb, read_sqlite

DESCRIPTION_CHARS = 4_000
LOCK_SECONDS = 1
"""How long to wait for a SQLite file that someone is writing."""
_COLUMNS_SHOWN = 60
_TYPE_CHARS = 80
_TABLES_SAMPLED = 10
_SAMPLE_ROWS = 1_000
_ROWS_SHOWN = 3
_ROW_CHARS = 200
_VALUE_CHARS = 40
_MAX_CATEGORIES = 6
_MAX_NAMED_CATEGORIES = 20
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_A-Za-z]+")


class QuestionWords:
    """Tells which words of a name, such as `order_lines` or `OrderLines`, a question has."""

    def __init__(self, question: str) -> None:
        self._text = question.casefold()
        self._words = set(_words(question))
        self._found: dict[str, set[str]] = {}

    def found_in(self, name: str) -> set[str]:
        """Return the words of the name that are in the question."""
        if name not in self._found:
            # Chinese and Japanese have no spaces, so a word of theirs is looked for anywhere in the question.
            self._found[name] = {
                word for word in _words(name) if word in (self._words if word.isascii() else self._text)
            }
        return self._found[name]

    def share_of(self, name: str) -> float:
        """Return how much of the name is in the question, from 0 to 1."""
        found = self.found_in(name)
        return len(found) / len(set(_words(name))) if found else 0


def _words(text: str) -> list[str]:
    """Split text into words, in a form that an English singular shares with its plural."""
    return [
        re.sub(r"(?<=[a-z]{2})(ies|ie|y|s*es|s*e|s+)$", "", word.casefold()) for word in _WORD.findall(text)
    ]


def most_relevant_first(catalog: DatabaseCatalog, question: QuestionWords) -> list[CatalogTable]:
    """Sort tables by the question's words in their names and columns. A word that few tables have counts for more.

    A table also gets part of the score of those that it is joined to by a key, since a query may need it.
    """
    weights: dict[Name, dict[str, float]] = {}
    for name, table in catalog.tables.items():
        weights[name] = {}
        for part, weight in [(name[-1], 4), (name[-2], 1), *((column, 1) for column in table.columns)]:
            for word in question.found_in(part):
                weights[name][word] = max(weights[name].get(word, 0), weight * question.share_of(part))
    tables_with = Counter(word for found in weights.values() for word in found)
    own = {
        name: sum(weight * math.log(1 + len(weights) / tables_with[word]) for word, weight in found.items())
        for name, found in weights.items()
    }
    joined = dict.fromkeys(own, 0.0)
    for name, table in catalog.tables.items():
        for key in table.foreign_keys.values():
            if key.target in own and key.target != name:
                joined[name] = max(joined[name], own[key.target] / 4)
                joined[key.target] = max(joined[key.target], own[name] / 2)
    return sorted(catalog.tables.values(), key=lambda table: -own[table.name] - joined[table.name])


def summarise(catalog: DatabaseCatalog) -> str:
    """Return words such as "a SQLite database with 3 tables and 1 view"."""
    views = sum(table.is_view for table in catalog.tables.values())
    counts = [(len(catalog.tables) - views, "table"), (views, "view")]
    held = " and ".join(_count(number, noun) for number, noun in counts if number)
    return f"a {catalog.dialect} database with {held or 'no tables'}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_tables(catalog: DatabaseCatalog, question: str, room: int, run: Run | None = None) -> list[str]:
    """Return lines of about `room` characters in all: the first tables in full, more by name, and a count of the rest.

    With `run`, the first tables' rows are sampled too.
    """
    words = QuestionWords(question)
    tables = most_relevant_first(catalog, words)
    lines: list[str] = []
    room -= len(catalog.listing) + 100
    for table in tables:
        is_last = len(lines) == len(tables) - 1
        room_for_table = room if is_last else min(room - 300, room * 2 // 3)
        line = _describe_table(catalog, table, words, room_for_table)
        if len(line) > room_for_table:
            break
        lines.append(line)
        room -= len(line) + 1
        # A view may take any time to give its first row.
        if run is not None and len(lines) <= _TABLES_SAMPLED and not table.is_view:
            with contextlib.suppress(Exception):  # The driver may be unable to convert a value.
                sample = _describe_rows(catalog, table, words, run)
                if len(sample) <= room // 3:
                    lines[-1] += sample
                    room -= len(sample)
    if rest := tables[len(lines) :]:
        names = list_within((catalog.spell_table(table.name) for table in rest), len(rest), room)
        lines.append(f"Not described: {names}.")
    if rest or any(line.partition("\n")[0].endswith("not shown") for line in lines):
        lines.append(f"This query lists every table and column: {catalog.listing}")
    return lines


def list_within(names: Iterable[str], count: int, room: int) -> str:
    """Join as many of the `count` names as fit, and say how many do not."""
    shown: list[str] = []
    for name in names:
        room -= len(name) + 2
        if room < 0:
            return f"{', '.join(shown)}{' and ' if shown else ''}{count - len(shown):,} more"
        shown.append(name)
    return ", ".join(shown)


def _describe_table(catalog: DatabaseCatalog, table: CatalogTable, words: QuestionWords, room: int) -> str:
    """Describe a table in a line. Of a wide table, the keys and the columns that the question names are kept."""

    def listed(columns: list[str]) -> str:
        return ", ".join(map(catalog.spell, columns))

    keys = [f"; primary key ({listed(table.primary_key)})"] if table.primary_key else []
    in_keys = set(table.primary_key)
    for key in list(table.foreign_keys.values())[:_COLUMNS_SHOWN]:
        target = f" ({listed(key.target_columns)})" if key.target_columns else ""
        keys.append(f"; ({listed(key.columns)}) references {catalog.spell_table(key.target)}{target}")
        in_keys.update(key.columns)
    start = f"- {'view ' if table.is_view else ''}{catalog.spell_table(table.name)}: "
    room -= len(start) + sum(map(len, keys)) + 40
    ranked = sorted(table.columns, key=lambda column: (column not in in_keys, -words.share_of(column)))
    shown: dict[str, str] = {}
    for column in ranked[:_COLUMNS_SHOWN]:
        text = f"{catalog.spell(column)} {_cut(table.columns[column], _TYPE_CHARS)}".rstrip()
        room -= len(text) + 2
        if room < 0 and len(shown) >= 10:
            break
        shown[column] = text
    left = len(table.columns) - len(shown)
    more = f"; {_count(left, 'more column')} not shown" if left else ""
    return start + ", ".join(shown[each] for each in table.columns if each in shown) + "".join(keys) + more


def _describe_rows(catalog: DatabaseCatalog, table: CatalogTable, words: QuestionWords, run: Run) -> str:
    """Return indented lines with a table's size, its first rows, and the values of text columns that have few."""
    columns = list(table.columns)[:_COLUMNS_SHOWN]
    # The database shortens the values, since one may be a document or an image.
    cells = ", ".join(
        f"substr(CAST({in_quotes(column)} AS TEXT), 1, {_VALUE_CHARS + 1})" for column in columns
    )
    rows = run(f"SELECT {cells} FROM {'.'.join(map(in_quotes, table.name))} LIMIT {_SAMPLE_ROWS + 1}")
    if not rows:
        return "\n  It has no rows."
    is_whole = len(rows) <= _SAMPLE_ROWS
    size = _count(len(rows), "row") if is_whole else f"more than {_SAMPLE_ROWS:,} rows"
    lines = [f"It has {size}, and begins:"]
    for row in rows[:_ROWS_SHOWN]:
        lines.append(_cut(" | ".join("NULL" if cell is None else _cut(cell) for cell in row), _ROW_CHARS))
    for column, values in zip(columns, zip(*rows)):
        distinct = [value for value in dict.fromkeys(values) if value is not None]
        most = _MAX_NAMED_CATEGORIES if words.share_of(column) == 1 else min(_MAX_CATEGORIES, len(rows) // 2)
        if 0 < len(distinct) <= most and re.search("CHAR|TEXT|^$", table.columns[column], re.I):
            where = "" if is_whole else f" in the first {_SAMPLE_ROWS:,} rows"
            quoted = ", ".join(repr(_cut(value)) for value in distinct)
            lines.append(f"The values of {catalog.spell(column)}{where}: {quoted}")
    return "".join(f"\n  {' '.join(line.splitlines())}" for line in lines)


def _cut(text: str, length: int = _VALUE_CHARS) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


def describe_file(path: str, question: str) -> str:
    """Describe a SQLite or DuckDB file, and give the call that opens it. Raises an error if it cannot be read."""
    with open_file(path) as (catalog, run, call):
        lines = describe_tables(catalog, question, DESCRIPTION_CHARS, run)
    return "\n".join([f"{path} is {summarise(catalog)}. Open it with {call}.", *lines])


@contextlib.contextmanager
def open_file(path: str) -> Iterator[tuple[DatabaseCatalog, Run, str]]:
    """Open a database file without changing it. Gives its catalog, a way to query it, and the call that opens it."""
    path = os.path.expanduser(path)
    dialect = dialect_of_file(path)
    if dialect is None:
        raise ValueError("it is neither a SQLite nor a DuckDB database")
    if dialect == "SQLite":
        with reading_sqlite_file(path) as run:
            yield read_sqlite({"main": run}), run, f"sqlite3.connect({path!r})"
    else:
        connection, call = _connect_to_duckdb(path)
        with connection:
            run = _runner(connection.execute)
            yield read_duckdb(run), run, call


def _runner(execute: Callable[[str], Any]) -> Run:
    return lambda query: list(execute(query).fetchall())


def dialect_of_file(path: str) -> str | None:
    """Return "SQLite", "DuckDB" or None, by the file's first bytes. Both libraries' files are often called `.db`."""
    start = _first_bytes(path, 16)
    if start[8:12] == b"DUCK":
        return "DuckDB"
    return "SQLite" if start in (b"SQLite format 3\0", b"") else None


def _first_bytes(path: str, count: int) -> bytes:
    """Closing any descriptor of a file drops all the process's locks on it, so one that is open already is used."""
    status = os.stat(path)
    for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        with contextlib.suppress(OSError):
            if sys.platform != "win32" and os.path.samestat(os.fstat(descriptor), status):
                return os.pread(descriptor, count, 0)
    with open(path, "rb") as file:
        return file.read(count)


@contextlib.contextmanager
def reading_sqlite_file(path: str, schema: str = "main") -> Iterator[Run]:
    """Give a way to query a SQLite file, under this schema's name, on a read-only connection of our own."""
    import sqlite3

    from ..files import audit_hook

    # Reading a database in WAL mode would leave two new files beside it, unless SQLite is told that nobody writes.
    is_in_use = any(os.path.exists(os.path.realpath(path) + suffix) for suffix in ("-wal", "-journal"))
    address = f"{pathlib.Path(path).absolute().as_uri()}?mode=ro{'' if is_in_use else '&immutable=1'}"
    first = address if schema == "main" else ":memory:"
    with audit_hook.not_reported():  # The hook takes any connection to a file for a cell's write.
        connection = sqlite3.connect(first, timeout=LOCK_SECONDS, uri=True)
    with contextlib.closing(connection):
        connection.text_factory = lambda data: data.decode(errors="replace")
        if schema != "main":
            connection.execute("ATTACH ? AS ?", (address, schema))
        yield _runner(connection.execute)


def _connect_to_duckdb(path: str) -> tuple[Any, str]:
    """Return a connection to the file, and the call that made it."""
    import duckdb

    try:
        try:
            return duckdb.connect(path, read_only=True), f"duckdb.connect({path!r}, read_only=True)"
        except duckdb.ConnectionException:  # This kernel has it open, and only the same options can share it.
            return duckdb.connect(path), f"duckdb.connect({path!r})"
    except duckdb.Error as error:
        if isinstance(error, duckdb.ConnectionException) or "already attached" in str(error):
            raise OSError("this kernel has it open already, so use the connection that there is") from None
        if "Could not set lock" in str(error):
            raise OSError(
                "another process has locked it, and must close it before DuckDB can open it"
            ) from None
        raise
