"""Dumps and restores a DuckDB database, and finds the default connection that `duckdb.sql` uses.

In DuckDB's terms, a connection and all its cursors share an *instance*. An instance has one *catalog* for each
attached database, and each connection also has a `temp` catalog of its own.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..transfer.wire import Refusal
from . import duckdb_rows as rows
from .database import Database, SchemaItem, check_size, literal, paired, quoted, refusing
from .duckdb_rows import TEMP, Outline, run

_ROWS_SERVED_AGAIN = 100_000
"""`reader_for` preserves a half-read result if fewer rows than this are left."""
_LARGE_VALUES = 50_000_000
_SETUP = """SELECT name, value FROM duckdb_settings() WHERE name NOT LIKE '%memory%'
    UNION ALL SELECT database_name, path FROM duckdb_databases() ORDER BY ALL"""


class AttachedDatabase(NamedTuple):
    """A database that is attached to an instance. A `kind` other than "duckdb" comes from an extension."""

    path: str | None
    kind: str
    read_only: bool


def library() -> Any:
    """Return the `duckdb` module, which must have been imported if there is a connection."""
    return sys.modules["duckdb"]


def default_connection() -> Any:
    """Return the connection that `duckdb.sql` uses, or None if nothing has used it yet.

    DuckDB cannot say whether that connection exists, and asking for it creates it, with its threads. So if no
    Python object held the connection and it looks unused, it is closed again at once.
    """
    if not hasattr(sys.modules.get("duckdb"), "default_connection"):
        return None
    kind, ask = library().DuckDBPyConnection, library().default_connection
    if not callable(ask):  # Before DuckDB 1.2 it is an attribute, which is created on import.
        return ask
    instances = sys.getrefcount(kind)
    connection = ask()
    if sys.getrefcount(kind) > instances and _is_new(connection):
        connection.close()
        return None
    return connection


def _is_new(connection: Any) -> bool:
    """Whether a connection's instance has run no statement, and has the default settings and databases."""
    first_transaction, setup = _new_instance()
    with connection.cursor() as cursor:
        return _transaction(cursor) == first_transaction and run(cursor, _SETUP) == setup


@functools.cache
def _new_instance() -> tuple[int, list[Any]]:
    """Return the first transaction id and the setup of a new instance, for `_is_new` to compare with."""
    with library().connect() as connection, connection.cursor() as cursor:
        return _transaction(cursor), run(cursor, _SETUP)


def _transaction(connection: Any) -> int:
    """Return the current transaction id. Outside a transaction, each statement takes its instance's next id."""
    return int(run(connection, "SELECT current_transaction_id()")[0][0])


def _in_transaction(connection: Any) -> bool:
    try:
        return _transaction(connection) == _transaction(connection)
    except library().Error as error:
        if "transaction is aborted" not in str(error):
            raise
        return True


def share_instance(first: Any, second: Any) -> bool:
    """Whether two connections use the same instance. If they do, a statement on one advances the other's ids."""
    with first.cursor() as one, second.cursor() as other:
        start, next_one, _, last = map(_transaction, (one, one, other, one))
    return last - next_one > next_one - start


def catalogs(connection: Any) -> dict[str, AttachedDatabase]:
    """Return the databases of a connection's instance by name, starting with the one that it was opened on."""
    query = "SELECT database_name, path, type, readonly FROM duckdb_databases() WHERE NOT internal"
    with connection.cursor() as cursor:
        listed = run(cursor, f"{query} ORDER BY database_oid")
    return {
        name: AttachedDatabase(_real(path, kind), kind, read_only) for name, path, kind, read_only in listed
    }


def _real(path: str | None, kind: str) -> str | None:
    if not path or path.startswith(":memory:"):
        return None
    return os.path.realpath(path) if kind == "duckdb" and "://" not in path else path


def is_busy(connection: Any) -> bool:
    """Whether a connection has a half-read result, and so refuses other statements. That happens from DuckDB 2 on."""
    try:
        _transaction(connection)
    except library().Error as error:
        return type(error).__name__ == "ResourceInUseException"
    return False


@contextlib.contextmanager
def reader_for(connection: Any) -> Iterator[Any]:
    """Give something to run our own statements on, without ending a result that a cell has half read.

    From DuckDB 2 on, a busy connection is replaced by a new cursor, which sees neither its transaction nor its
    `temp` catalog. In earlier versions any statement silently ends the result. So its remaining rows are fetched
    first, and if they are few they are made the connection's result again afterwards.
    """
    names, unread = [column[0] for column in connection.description or ()], []
    if names and not hasattr(connection, "abort"):
        with contextlib.suppress(library().Error):
            unread = connection.fetchmany(_ROWS_SERVED_AGAIN)
    try:
        if is_busy(connection):
            with connection.cursor() as cursor:
                yield cursor
        else:
            yield connection
    finally:
        if 0 < len(unread) < _ROWS_SERVED_AGAIN and names != ["Count"]:
            columns = ", ".join(f"unnest(?) AS {quoted(name)}" for name in names)
            connection.execute(f"SELECT {columns}", list(map(list, zip(*unread))))


def outlines(connection: Any) -> dict[str, Outline]:
    """Return the outline of each catalog that a connection can write to, by the catalog's name."""
    writable = {
        name: each
        for name, each in catalogs(connection).items()
        if each.kind == "duckdb" and not each.read_only
    }
    check_size(sum(os.path.getsize(each.path) for each in writable.values() if each.path))
    return rows.outlines(connection, [*writable, TEMP])


def _plain(outline: Outline) -> dict[Any, Any]:
    """Convert an outline to plain tuples, since a dump is a stored format and must name none of our classes."""
    return {key: tuple(item) for key, item in outline.items()}


def _items(plain: dict[Any, Any]) -> Outline:
    return {key: SchemaItem(*item) for key, item in plain.items()}


def label(key: rows.Key, catalog: str = "") -> str:
    """Return how reports name a table, a view or the like, such as "table `t`"."""
    kind, schema, name = key
    parts = [catalog, "" if schema == "main" or kind == "schema" else schema, name]
    return f"{kind.removesuffix(' table')} `{'.'.join(filter(None, parts))}`"


class DuckDB(Database):
    """A DuckDB instance. `put_back` ignores `shared`, as no other process can write a file that DuckDB has open."""

    kind = "duckdb"

    @staticmethod
    def is_usable(connection: Any) -> bool:
        try:
            connection.cursor().close()
        except library().Error:
            return False
        return True

    def paths(self) -> list[str]:
        attached = [each for connection in self.connections()[:1] for each in catalogs(connection).values()]
        found = [self.path, *(each.path for each in attached if each.kind == "duckdb")]
        return [path for path in dict.fromkeys(found) if path]

    @contextlib.contextmanager
    def _readers(self) -> Iterator[list[tuple[Any, Any]]]:
        """Give each connection with its `reader_for`. If an engine has no connection, a temporary one is opened."""
        with contextlib.ExitStack() as stack:
            connections = self.connections()
            if not connections and self.path and os.path.exists(self.path):
                connections = [stack.enter_context(library().connect(self.path))]
            yield [(each, stack.enter_context(reader_for(each))) for each in connections]

    def is_large(self) -> bool:
        query = """SELECT coalesce(sum(estimated_size * column_count), 0) FROM duckdb_tables()
            JOIN duckdb_databases() USING (database_name) WHERE NOT readonly AND type = 'duckdb'"""
        with refusing("it could not be read"), self._readers() as readers:
            return any(run(reader, query)[0][0] > _LARGE_VALUES for _, reader in readers)

    def contents(self) -> dict[str, SchemaItem]:
        items: dict[str, SchemaItem] = {}
        with refusing("it could not be read"), self._readers() as readers:
            for _, reader in sorted(readers, key=lambda pair: _in_transaction(pair[1])):
                found = outlines(reader)
                first = next(iter(found)) if len(found) > 1 else None
                items = {name: item for name, item in items.items() if f" `{TEMP}." in name}
                for catalog, outline in found.items():
                    prefix = "" if catalog == first else catalog
                    items.update({label(key, prefix): item for key, item in outline.items()})
        return items

    def _version(self) -> str | None:
        with self._readers() as readers:
            if any(reader is not connection for connection, reader in readers):
                return None
            marks = [(outlines(each), _in_transaction(each)) for _, each in readers]
        return hashlib.sha256(ascii(marks).encode()).hexdigest()

    def _dump(self, files: bool) -> Any:
        dumped: dict[str, Any] = {"catalogs": None, "images": {}, "connections": {}}
        with self._readers() as readers:
            for connection, reader in readers:
                with contextlib.ExitStack() as stack:
                    is_open = _in_transaction(reader)
                    outside = stack.enter_context(reader.cursor()) if is_open else reader
                    found = outlines(reader)
                    if is_open and found != outlines(outside):
                        raise Refusal("its open transaction has changes or temporary tables. Commit it first")
                    if dumped["catalogs"] is None:
                        dumped.update(_dump_catalogs(outside, found, files))
                    dumped["connections"][id(connection)] = {
                        "was_busy": reader is not connection,
                        "in_transaction": is_open,
                        "in_use": run(reader, "SELECT current_database(), current_schema()")[0],
                        "temp": (_plain(found[TEMP]), rows.image(outside, TEMP, found[TEMP])),
                    }
        return dumped

    def _put_back(self, dumped: Any, shared: bool) -> str | None:
        pairs = paired(self.connections(), dumped["connections"])
        for connection, state in pairs:
            if hasattr(connection, "abort") and not (state and state["was_busy"]) and is_busy(connection):
                connection.abort()
        with self._readers() as readers:
            states = {id(connection): state for connection, state in pairs}
            seen = [(reader, states.get(id(connection))) for connection, reader in readers]
            for reader, state in seen:
                if _in_transaction(reader):
                    if state and state["was_busy"]:
                        return (
                            "its open transaction may be older than the checkpoint, so it was not rolled back"
                        )
                    run(reader, "ROLLBACK")
            try:
                if seen:
                    _put_back_catalogs([reader for reader, _ in seen], dumped)
                reasons = [_put_back_temp(reader, state) for reader, state in seen]
            finally:
                for reader, state in seen:
                    if state and state["in_transaction"]:
                        run(reader, "BEGIN")
        return next(filter(None, reasons), None)


def _dump_catalogs(connection: Any, found: dict[str, Outline], files: bool) -> dict[str, Any]:
    attached, images = catalogs(connection), {}
    for name, catalog in attached.items():
        if catalog.kind != "duckdb" and not catalog.read_only:
            raise Refusal(f"it has the {catalog.kind} database `{name}` attached")
        if name in found and (files or catalog.path is None):
            images[name] = _plain(found[name]), rows.image(connection, name, found[name])
    return {"catalogs": {name: tuple(each) for name, each in attached.items()}, "images": images}


def _put_back_catalogs(connections: list[Any], dumped: Any) -> None:
    """Restore the attached databases and their content.

    A transaction can write to only one catalog. So each catalog gets its own, and none commits until all are
    written.
    """
    connection, images = connections[0], dumped["images"]
    if dumped["catalogs"] is None:  # At the dump, the engine had not connected and its file did not exist.
        images = {name: ({}, b"") for name in list(catalogs(connection))[:1]}
    else:
        _attach(connections, {name: AttachedDatabase(*each) for name, each in dumped["catalogs"].items()})
    have = outlines(connection)
    with contextlib.ExitStack() as stack:
        writers = []
        for name, (want, content) in images.items():
            if have[name] != want:
                source = stack.enter_context(rows.attached(connection, content))[0] if content else None
                writers.append(stack.enter_context(connection.cursor()))
                run(writers[-1], "BEGIN")
                rows.rewrite(writers[-1], name, have[name], source)
        for writer in writers:
            run(writer, "COMMIT")


def _attach(connections: list[Any], wanted: dict[str, AttachedDatabase]) -> None:
    """Attach and detach databases until the instance has exactly those that are wanted."""
    connection = connections[0]
    present = catalogs(connection)
    for name, catalog in present.items():
        if wanted.get(name) != catalog:
            for user in connections:
                if run(user, "SELECT current_database()") == [(name,)]:
                    run(user, f"USE {quoted(next(iter(present)))}")
            run(connection, f"DETACH {quoted(name)}")
    for name, catalog in wanted.items():
        if present.get(name) != catalog:
            options = f"TYPE {literal(catalog.kind)}, {'READ_ONLY' if catalog.read_only else 'READ_WRITE'}"
            run(connection, f"ATTACH {literal(catalog.path or ':memory:')} AS {quoted(name)} ({options})")


def _put_back_temp(connection: Any, state: Any) -> str | None:
    """Restore a connection's `temp` catalog and its current database. Returns the reason if something is lost."""
    have = outlines(connection)[TEMP]
    if state and state["was_busy"]:
        return "its temporary tables could not be read past a half-read result" if have else None
    if state and run(connection, "SELECT current_database(), current_schema()") != [state["in_use"]]:
        run(connection, f"USE {quoted(*state['in_use'])}")
    plain, content = state["temp"] if state else ({}, b"")
    want = _items(plain)
    if have == want:
        return None
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(rows.attached(connection, content))[0] if content else None
        run(connection, "BEGIN")
        try:
            rows.rewrite_temp(connection, have, want, source)
        except BaseException:
            run(connection, "ROLLBACK")
            raise
        run(connection, "COMMIT")
    lost = sorted(label(key, TEMP) for key in rows.cannot_be_made(want) if have.get(key) != want[key])
    return f"{', '.join(lost)} cannot be made again" if lost else None
