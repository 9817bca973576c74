"""Reads and rewrites one schema of a SQLite connection, such as `main` or `temp`.

An *outline* lists a schema's tables, views and so on, with a digest of each table's rows, and is used for
comparing. An *image* is the schema's content as the bytes of a database file.

A schema is rewritten with SQL rather than with the backup API. A backup can write only to `main`, works only
outside a transaction, and cannot hold a lock while we check that nobody else has committed.
"""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from .database import SchemaItem, check_size, quoted

_BATCH_ROWS = 2000
_CREATE = re.compile(r"CREATE (?:UNIQUE |VIRTUAL )?\w+ ")
"""The start of a definition, which SQLite stores in this exact form. The schema's name can be inserted after it."""
_NUMBERS = ("user_version", "application_id")
"""Pragmas whose values are stored in the database, and so are part of its content."""
_KINDS = ("table", "index", "view", "trigger")
_JOURNAL_MODE = slice(18, 20)
"""The bytes of a database's header that say whether it uses WAL. If it does, it cannot be opened in memory."""

Outline = dict[tuple[str, str], SchemaItem]
"""A schema's items, by kind and name, such as `("table", "orders")`."""


def library() -> Any:
    """Return the `sqlite3` module, which must have been imported if there is a connection."""
    return sys.modules["sqlite3"]


def _cursor(connection: Any) -> Any:
    """Make a plain cursor, which bypasses the connection's row factory and any methods of a subclass."""
    return contextlib.closing(library().Cursor(connection))


def _batches(connection: Any, statement: str, *parameters: Any) -> Iterator[list[Any]]:
    factory, connection.text_factory = connection.text_factory, _text
    try:
        with _cursor(connection) as cursor:
            cursor.execute(statement, parameters)
            yield from iter(lambda: cursor.fetchmany(_BATCH_ROWS), [])
    finally:
        connection.text_factory = factory


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def run(connection: Any, statement: str, *parameters: Any) -> list[Any]:
    """Run a statement, and return its rows as plain tuples whatever factories the connection has."""
    return [row for batch in _batches(connection, statement, *parameters) for row in batch]


def pragma(connection: Any, name: str, schema: str = "main") -> Any:
    """Return the value of a pragma."""
    return run(connection, f"PRAGMA {quoted(schema)}.{name}")[0][0]


def schemas(connection: Any) -> dict[str, str | None]:
    """Map each schema's name to the real path of its file, or to None if it is temporary or in memory."""
    listed = run(connection, "PRAGMA database_list")
    return {name: os.path.realpath(file) if file and name != "temp" else None for _, name, file in listed}


def _definitions(connection: Any, schema: str) -> dict[tuple[str, str], str]:
    # A `+` makes the column an expression, to which `detect_types` applies no converter.
    query = f"SELECT +type, +name, +sql FROM {quoted(schema)}.sqlite_master WHERE sql NOT NULL ORDER BY rowid"
    return {(kind, name): sql for kind, name, sql in run(connection, query)}


def _is_virtual(definition: str) -> bool:
    """Whether a definition is that of a virtual table, whose rows are in other tables or outside the database."""
    return definition.startswith("CREATE VIRTUAL ")


def _columns(connection: Any, schema: str, table: str) -> list[str]:
    """Return the quoted names of a table's writable columns, and its rowid if it has one."""
    names = [row[1] for row in run(connection, f"PRAGMA {quoted(schema)}.table_info({quoted(table)})")]
    columns = list(map(quoted, names))
    for rowid in sorted({"rowid", "_rowid_", "oid"} - {name.lower() for name in names})[:1]:
        with contextlib.suppress(library().OperationalError):
            run(connection, f"SELECT {rowid} FROM {quoted(schema, table)} LIMIT 0")
            columns.append(rowid)
    return columns


def _rows(connection: Any, schema: str, table: str) -> Iterator[list[Any]]:
    selected = ", ".join(f"+{column} AS c" for column in _columns(connection, schema, table))
    return _batches(connection, f"SELECT {selected} FROM {quoted(schema, table)} NOT INDEXED")


def outline(connection: Any, schema: str = "main") -> Outline:
    """Return a schema's outline. This reads every row."""
    items: Outline = {}
    for (kind, name), definition in _definitions(connection, schema).items():
        items[kind, name] = SchemaItem(definition)
        if kind == "table" and not _is_virtual(definition):
            digest, rows = hashlib.sha256(), 0
            for batch in _rows(connection, schema, name):
                digest.update(marshal.dumps(batch, 2))
                rows += len(batch)
            items[kind, name] = SchemaItem(definition, rows, digest.hexdigest())
            # SQLite makes these tables itself and some cannot be dropped, so an empty one counts as absent.
            if name.startswith("sqlite_") and not rows:
                del items[kind, name]
    for name in _NUMBERS:
        if number := pragma(connection, name, schema):
            items["setting", name] = SchemaItem(str(number))
    return items


def image(connection: Any, schema: str = "main") -> bytes:
    """Return a schema's image as this connection sees it. That of a schema that was never used is empty."""
    pages = pragma(connection, "page_count", schema)
    check_size(pages * pragma(connection, "page_size", schema))
    if not pages:
        return b""
    if hasattr(library().Connection, "serialize"):
        return bytes(library().Connection.serialize(connection, name=schema))
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "image")
        with contextlib.closing(library().connect(path, isolation_level=None)) as copy:
            run(copy, "PRAGMA synchronous = OFF")
            if connection.in_transaction:  # A backup would wait for the transaction to end.
                run(copy, "BEGIN")
                rewrite(copy, "main", connection, schema)
                run(copy, "COMMIT")
            else:
                library().Connection.backup(connection, copy, name=schema)
        with open(path, "rb") as file:
            return file.read()


@contextlib.contextmanager
def opened(content: bytes) -> Iterator[Any]:
    """Give a temporary connection to a database with the content of an image."""
    with contextlib.ExitStack() as stack:
        path, data = ":memory:", bytearray(content)
        if data:
            data[_JOURNAL_MODE] = b"\1\1"
        if data and not hasattr(library().Connection, "deserialize"):
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "image")
            with open(path, "wb") as file:
                file.write(data)
        connection = stack.enter_context(contextlib.closing(library().connect(path)))
        if data and path == ":memory:":
            connection.deserialize(data)
        del data
        yield connection


def differs(connection: Any, schema: str, content: bytes) -> bool:
    """Whether a schema's content differs from an image's."""
    if image(connection, schema) == content:
        return False
    with opened(content) as source:
        return outline(connection, schema) != outline(source)


def rewrite(target: Any, schema: str, source: Any, source_schema: str = "main") -> None:
    """Give a schema of `target` the content of a schema of `source`, within the caller's transaction.

    Tables that are already the same are not rewritten.
    """
    have, want = outline(target, schema), outline(source, source_schema)
    stale = {key for key in have.keys() | want.keys() if have.get(key) != want.get(key)}
    # Foreign keys cannot be turned off in a transaction. A deletion may cascade to any table, so rewrite all.
    if pragma(target, "foreign_keys"):
        run(target, "PRAGMA defer_foreign_keys = ON")
        stale |= want.keys()
    if stale:
        stale.add(("table", "sqlite_sequence"))
    # A virtual table caches parts of its backing tables, so it is recreated if one of them is rewritten.
    for key, item in want.items():
        if _is_virtual(item.definition):
            own = {each for each in want.keys() | have.keys() if each[1].startswith(f"{key[1]}_")}
            if stale & {key, *own}:
                stale |= {key, *own}
    _drop(target, schema, want, stale)
    tables = [name for kind, name in want if (kind, name) in stale and want[kind, name].rows is not None]
    _create(target, schema, want, ("table",))
    if any(name.startswith("sqlite_stat") for name in tables):
        run(target, f"ANALYZE {quoted(schema)}.sqlite_master")
    for name in tables:
        if not name.startswith("sqlite_"):
            run(target, f"DELETE FROM {quoted(schema, name)}")
    for name in tables:
        if not name.startswith("sqlite_"):
            _fill(target, schema, source, source_schema, name)
    # SQLite's internal tables come last, since inserting rows elsewhere writes to them.
    for kind, name in _definitions(target, schema):
        if name.startswith("sqlite_") and (name in tables or (kind, name) not in want):
            run(target, f"DELETE FROM {quoted(schema, name)}")
            if name in tables:
                _fill(target, schema, source, source_schema, name)
    _create(target, schema, want, _KINDS)
    for name in _NUMBERS:
        if ("setting", name) in stale:
            run(target, f"PRAGMA {quoted(schema)}.{name} = {pragma(source, name, source_schema):d}")


def _drop(target: Any, schema: str, want: Outline, stale: set[tuple[str, str]]) -> None:
    """Drop the items whose definitions are not as wanted, and every trigger, so that none fires during the rewrite."""
    defined = _definitions(target, schema)
    for kind, name in sorted(defined, key=lambda key: (-_KINDS.index(key[0]), not _is_virtual(defined[key]))):
        definition = defined[kind, name]
        is_wanted = (kind, name) in want and want[kind, name].definition == definition
        is_remade = kind == "trigger" or (_is_virtual(definition) and (kind, name) in stale)
        if (is_remade or not is_wanted) and not name.startswith("sqlite_"):
            run(target, f"DROP {kind} IF EXISTS {quoted(schema, name)}")


def _create(target: Any, schema: str, want: Outline, kinds: tuple[str, ...]) -> None:
    defined = _definitions(target, schema)
    for kind, name in sorted(want, key=lambda key: not _is_virtual(want[key].definition)):
        definition = want[kind, name].definition
        start = _CREATE.match(definition)
        if start and kind in kinds and (kind, name) not in defined and not name.startswith("sqlite_"):
            run(target, f"{start[0]}{quoted(schema)}.{definition[start.end() :]}")
            if _is_virtual(definition):
                defined = _definitions(target, schema)


def _fill(target: Any, schema: str, source: Any, source_schema: str, table: str) -> None:
    columns = _columns(source, source_schema, table)
    insert = f"INSERT INTO {quoted(schema, table)} ({', '.join(columns)}) VALUES"
    with _cursor(target) as cursor:
        for batch in _rows(source, source_schema, table):
            try:
                done = target.total_changes
                cursor.executemany(f"{insert} ({', '.join('?' * len(columns))})", batch)
            except UnicodeEncodeError:  # Text that is not UTF-8 can be bound only as bytes.
                for row in batch[target.total_changes - done :]:
                    marks = ", ".join("CAST(? AS TEXT)" if type(each) is str else "?" for each in row)
                    cursor.execute(f"{insert} ({marks})", list(map(_bindable, row)))


def _bindable(value: Any) -> Any:
    return value.encode(errors="surrogateescape") if type(value) is str else value
