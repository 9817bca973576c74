"""Describes a connection, a cursor, an engine or a session, and makes an equivalent one in another kernel.

A description is a dict that can be pickled. It has the handle's settings, and any content that is not in a file.
Saved states contain descriptions, so their keys are a stored format.

Some handles depend on another, as a cursor does on its connection. The description then contains that other
handle itself. The pickler describes it in turn, and so two cursors of one connection still share it afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import uuid
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..introspection import is_a, library_class
from ..transfer.wire import Refusal
from . import alchemy, duckdb, duckdb_rows, sqlite, sqlite_rows
from .database import NOT_PUT_BACK, Database, literal, quoted, refusing
from .finding import databases_in, is_connection

Description = dict[str, Any]

_SQLITE_ATTRIBUTES = ("row_factory", "text_factory", "isolation_level", "autocommit")
_SQLITE_PRAGMAS = (
    "foreign_keys",
    "recursive_triggers",
    "busy_timeout",
    "cache_size",
    "synchronous",
    "query_only",
)
_SESSION_OPTIONS = ("autoflush", "expire_on_commit", "autobegin", "twophase", "info")
_LOCKING_SETTINGS = ("enable_external_access", "disabled_filesystems", "lock_configuration")
"""DuckDB settings that prevent others from being set, and so are set last."""
_DERIVED_SETTINGS = ("access_mode", "temp_directory", "schema", "search_path", "duckdb_api")
"""DuckDB settings that are not copied, because they follow from how the database is opened and restored."""

_instances: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""A name for the instance of each DuckDB connection in memory, so that its cursors share an instance again."""


def is_handle(kind: type) -> bool:
    """Whether `describe` accepts the instances of a class."""
    return is_connection(kind) or issubclass(kind, library_class("sqlite3", "Cursor"))


def describe(value: Any) -> Description:
    """Return what `reconnect` needs to make a handle again. Raises `Refusal`, as for the engine of a server."""
    with refusing("its connection could not be read"):
        if is_a(value, library_class("sqlite3", "Cursor")):
            settings = {"row_factory": value.row_factory, "arraysize": value.arraysize}
            return {
                "kind": "cursor",
                "class": type(value),
                "connection": value.connection,
                "settings": settings,
            }
        if is_a(value, library_class("sqlite3", "Connection")):
            return _describe_sqlite(value)
        if is_a(value, alchemy.engine_class()):
            return _describe_engine(value)
        if is_a(value, alchemy.connection_class()):
            options = dict(value.get_execution_options())
            return {"kind": "connection", "engine": value.engine, "options": options, "closed": value.closed}
        if is_a(value, alchemy.session_class()):
            options = {name: getattr(value, name) for name in _SESSION_OPTIONS if hasattr(value, name)}
            options.update(bind=value.bind, binds=alchemy.binds_of(value))
            kind = type(value)
            if kind.__module__ == "sqlalchemy.orm.session" and kind is not alchemy.session_class():
                kind = kind.__bases__[0]  # A sessionmaker makes a subclass that cannot be imported.
            return {"kind": "session", "class": kind, "options": options}
        return _describe_duckdb(value)


def reconnect(description: Description) -> Any:
    """Make a handle from its description. Raises `Refusal` if its file is gone, rather than create an empty one."""
    path = description.get("path")
    if path and not os.path.exists(path):
        raise Refusal(f"its database {path} is not there")
    return _MAKERS[description["kind"]](description)


def losses(value: Any) -> list[str]:
    """List what a handle is known to have and one from `reconnect` would lack, such as "the function `twice`"."""
    lost: list[str] = []
    if is_a(value, alchemy.session_class()) and (value.new or value.dirty or value.deleted):
        lost.append("the changes that its session has not flushed")
    with refusing("its connection could not be read"):
        for database in databases_in(value):
            for connection in database.connections():
                lost += (
                    _sqlite_losses(connection) if database.kind == "sqlite" else _duckdb_losses(connection)
                )
    return list(dict.fromkeys(lost))


def _fill(database: Database, dump: bytes) -> None:
    """Load a dump into a new connection's database. Only an error is raised: `losses` has reported what is left out."""
    reason = database.put_back(dump)
    if reason and reason.startswith(NOT_PUT_BACK):
        raise Refusal(reason)


def _describe_sqlite(connection: Any) -> Description:
    described: Description = {"kind": "sqlite", "class": type(connection), "closed": False}
    if not sqlite.SQLite.is_usable(connection):
        try:
            connection.total_changes  # noqa: B018
        except sqlite_rows.library().ProgrammingError:
            return {**described, "closed": True}
        raise Refusal("its connection belongs to another thread")
    path = sqlite_rows.schemas(connection)["main"]
    attributes = {name: getattr(connection, name) for name in _SQLITE_ATTRIBUTES if hasattr(connection, name)}
    return {
        **described,
        "path": path,
        "read_only": bool(path) and sqlite.is_read_only(connection),
        "detect_types": _detect_types(connection),
        "check_same_thread": not _is_usable_in_other_threads(connection),
        "pragmas": {name: sqlite_rows.pragma(connection, name) for name in _SQLITE_PRAGMAS},
        "attributes": {**attributes, **getattr(connection, "__dict__", {})},
        "dump": sqlite.SQLite(path, [connection]).dump(files=False),
    }


def _detect_types(connection: Any) -> int:
    """Work out a connection's `detect_types`, which no attribute shows, by seeing which converters it calls."""
    sqlite3, marker = sqlite_rows.library(), object()
    before = dict(sqlite3.converters)
    sqlite3.converters.update(TEXT=lambda _: marker, LANGCODE=lambda _: marker)
    try:
        ((by_name,),) = sqlite_rows.run(connection, 'SELECT 1 AS "a [langcode]"')
        query = "SELECT name FROM sqlite_master UNION ALL SELECT 'none' LIMIT 1"
        ((by_type,),) = sqlite_rows.run(connection, query)
    finally:
        sqlite3.converters.clear()
        sqlite3.converters.update(before)
    flags = {sqlite3.PARSE_COLNAMES: by_name, sqlite3.PARSE_DECLTYPES: by_type}
    return int(sum(flag for flag, value in flags.items() if value is marker))


def _is_usable_in_other_threads(connection: Any) -> bool:
    answers: list[bool] = []
    thread = threading.Thread(target=lambda: answers.append(sqlite.SQLite.is_usable(connection)))
    thread.start()
    thread.join()
    return answers[0]


def _make_sqlite(described: Description) -> Any:
    sqlite3 = import_module("sqlite3")
    # Skip a subclass's `__init__`, which may take other arguments.
    connection = sqlite3.Connection.__new__(described["class"])
    if described["closed"]:
        sqlite3.Connection.__init__(connection, ":memory:")
        sqlite3.Connection.close(connection)
        return connection
    path = described["path"]
    name = sqlite.file_uri(path, "ro" if described["read_only"] else "rw") if path else ":memory:"
    options = {key: described[key] for key in ("detect_types", "check_same_thread")}
    sqlite3.Connection.__init__(connection, name, uri=True, **options)
    _fill(sqlite.SQLite(path, [connection]), described["dump"])
    if connection.in_transaction:  # Some pragmas cannot be changed in a transaction.
        sqlite_rows.run(connection, "COMMIT")
    for pragma, number in described["pragmas"].items():
        sqlite_rows.run(connection, f"PRAGMA {quoted(pragma)} = {number:d}")
    for key, value in described["attributes"].items():
        if key != "autocommit" or hasattr(connection, key):
            setattr(connection, key, value)
    return connection


def _make_cursor(described: Description) -> Any:
    sqlite3 = import_module("sqlite3")
    cursor = sqlite3.Cursor.__new__(described["class"])
    with contextlib.suppress(sqlite3.ProgrammingError):  # The connection is closed.
        sqlite3.Cursor.__init__(cursor, described["connection"])
    for key, value in described["settings"].items():
        setattr(cursor, key, value)
    return cursor


def _sqlite_extras(connection: Any) -> set[str]:
    """Name the SQL functions and collations that a connection has."""
    functions = {f"the function `{row[0]}`" for row in sqlite_rows.run(connection, "PRAGMA function_list")}
    return functions | {
        f"the collation `{row[1]}`" for row in sqlite_rows.run(connection, "PRAGMA collation_list")
    }


def _sqlite_losses(connection: Any) -> list[str]:
    with sqlite_rows.opened(b"") as new:
        # SQLAlchemy registers `regexp` and `floor` on each connection that it makes, so they are not lost.
        lost = (
            _sqlite_extras(connection)
            - _sqlite_extras(new)
            - {"the function `regexp`", "the function `floor`"}
        )
    if connection.in_transaction and any(sqlite_rows.schemas(connection).values()):
        lost.add("the rows that it has not committed")
    return sorted(lost)


def _duckdb_setup(connection: Any) -> tuple[dict[str, str], set[str], set[str]]:
    """Return a connection's settings, and the names of its loaded extensions and of its functions."""
    settings = dict(duckdb_rows.run(connection, "SELECT name, value FROM duckdb_settings()"))
    extensions = duckdb_rows.run(connection, "SELECT extension_name FROM duckdb_extensions() WHERE loaded")
    functions = duckdb_rows.run(connection, "SELECT function_name FROM duckdb_functions() WHERE internal")
    return settings, {name for (name,) in extensions}, {name for (name,) in functions}


@functools.cache
def _new_duckdb_setup() -> tuple[dict[str, str], set[str], set[str]]:
    with duckdb.library().connect() as new:
        return _duckdb_setup(new)


def _instance_name(connection: Any) -> str:
    if connection not in _instances:
        known = (pair for pair in list(_instances.items()) if duckdb.DuckDB.is_usable(pair[0]))
        shared = (name for other, name in known if duckdb.share_instance(connection, other))
        _instances[connection] = next(shared, uuid.uuid4().hex)
    return _instances[connection]


def _describe_duckdb(connection: Any) -> Description:
    if not duckdb.DuckDB.is_usable(connection):
        return {"kind": "duckdb", "closed": True}
    first = next(iter(duckdb.catalogs(connection).values()))
    with duckdb.reader_for(connection) as reader:
        settings, extensions, _ = _duckdb_setup(reader)
    usual, built_in, _ = _new_duckdb_setup()
    return {
        "kind": "duckdb",
        "closed": False,
        "path": first.path,
        "instance": None if first.path else _instance_name(connection),
        "read_only": first.read_only,
        "is_default": connection is duckdb.default_connection(),
        "extensions": sorted(extensions - built_in),
        "settings": {
            name: value
            for name, value in settings.items()
            if value != usual.get(name, value) and name not in _DERIVED_SETTINGS
        },
        "dump": duckdb.DuckDB(first.path, [connection]).dump(files=False),
    }


def _make_duckdb(described: Description) -> Any:
    library = import_module("duckdb")
    if described["closed"]:
        (connection := library.connect()).close()
        return connection
    name = described["path"] or f":memory:{described['instance']}"
    connection = library.connect(name, read_only=described["read_only"])
    for extension in described["extensions"]:
        connection.load_extension(extension)
    _fill(duckdb.DuckDB(described["path"], [connection]), described["dump"])
    present = dict(duckdb_rows.run(connection, "SELECT name, value FROM duckdb_settings()"))
    for key, value in sorted(described["settings"].items(), key=lambda pair: _setting_order(pair[0])):
        if present.get(key, value) != value:
            # Some settings can be given only when an instance starts.
            with contextlib.suppress(library.Error):
                duckdb_rows.run(connection, f"SET {quoted(key)} = {literal(str(value))}")
    if described["is_default"]:
        library.set_default_connection(connection)
    return connection


def _setting_order(setting: str) -> int:
    return _LOCKING_SETTINGS.index(setting) if setting in _LOCKING_SETTINGS else -1


def _duckdb_losses(connection: Any) -> list[str]:
    with duckdb.reader_for(connection) as reader:
        if reader is not connection:
            return ["its half-read result, and any temporary tables"]
        temporary = duckdb_rows.cannot_be_made(duckdb.outlines(reader)[duckdb_rows.TEMP])
        _, extensions, functions = _duckdb_setup(reader)
    lost = [f"the {duckdb.label(key, duckdb_rows.TEMP)}" for key in temporary]
    _, built_in, usual = _new_duckdb_setup()
    # With an extension loaded, its functions cannot be told from those that a cell registered.
    if extensions == built_in:
        lost += [f"the function `{name}`" for name in functions - usual]
    return sorted(lost)


def _describe_engine(engine: Any) -> Description:
    if alchemy.kind_of(engine) is None:
        raise Refusal(f"it holds an engine of {engine.dialect.name}+{engine.dialect.driver}")
    (database,) = databases_in(engine)
    arguments = alchemy.connect_arguments(engine)
    options = {"poolclass": type(engine.pool), "echo": engine.echo}
    options["execution_options"] = dict(engine.get_execution_options())
    if level := getattr(engine.dialect, "_on_connect_isolation_level", None):
        options["isolation_level"] = level
    if arguments is None:
        options["creator"] = engine.pool._creator
    else:
        options["connect_args"] = {key: value for key, value in arguments[1].items() if key != "database"}
    url = engine.url
    if database.path and not str(url.database).startswith("file:"):
        url = url.set(database=database.path)
    return {
        "kind": "engine",
        "url": url,
        "path": database.path if database.path and os.path.exists(database.path) else None,
        "options": options,
        "dump": database.dump(files=False) if database.connections() and not database.path else None,
    }


def _make_engine(described: Description) -> Any:
    engine = import_module("sqlalchemy").create_engine(described["url"], **described["options"])
    if described["dump"] is not None:
        with engine.connect() as connection:
            (database,) = databases_in(connection)
            _fill(database, described["dump"])
    return engine


def _make_connection(described: Description) -> Any:
    connection = described["engine"].connect().execution_options(**described["options"])
    if described["closed"]:
        connection.close()
    return connection


_MAKERS: dict[str, Callable[[Description], Any]] = {
    "sqlite": _make_sqlite,
    "cursor": _make_cursor,
    "duckdb": _make_duckdb,
    "engine": _make_engine,
    "connection": _make_connection,
    "session": lambda described: described["class"](**described["options"]),
}
