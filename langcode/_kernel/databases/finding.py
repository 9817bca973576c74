"""Finding the SQLite and DuckDB databases that values hold."""

from __future__ import annotations

from typing import Any

from ..copying.variables import is_a, library_class, user_variables
from . import alchemy, duckdb
from .database import Database
from .duckdb import DuckDB
from .reaching import ConnectionSearch
from .sqlite import SQLite
from .sqlite_rows import schemas

DEFAULT = "duckdb"
"""The name that stands for the connection of `duckdb.sql`."""


def is_connection(kind: type) -> bool:
    """Whether this is the class of a SQLite or DuckDB connection, or of SQLAlchemy's handles to any database."""
    own = library_class("sqlite3", "Connection"), library_class("duckdb", "DuckDBPyConnection")
    return issubclass(kind, own) or alchemy.is_alchemy(kind)


def held_by(value: Any) -> list[Database]:
    """The open databases that a value holds, at any depth."""
    return databases_of({"": ConnectionSearch(value, is_connection).found}).get("", [])


def in_namespace(namespace: dict[str, Any]) -> dict[str, list[Database]]:
    """By variable, for those that hold any. Variables that share a database get the same object."""
    handles = {
        name: ConnectionSearch(value, is_connection).found
        for name, value in user_variables(namespace).items()
    }
    if (default := duckdb.default_connection()) is not None:
        handles[DEFAULT] = [*handles.get(DEFAULT, ()), default]
    return databases_of(handles)


def default_database() -> Database | None:
    """That of `duckdb.sql`, or None if nothing has used it."""
    return next(iter(held_by(duckdb.default_connection())), None)


def databases_of(handles: dict[str, list[Any]]) -> dict[str, list[Database]]:
    """Sort handles, by the name of their holder, into databases."""
    known: list[Database] = []
    held: dict[str, list[Database]] = {}
    for name, found in handles.items():
        for database in (each for handle in found for each in _behind(handle)):
            same = next((each for each in known if _is_same(each, database)), None)
            if same is None:
                known.append(same := database)
            same.handles = list({id(each): each for each in same.handles + database.handles}.values())
            if same not in held.setdefault(name, []):
                held[name].append(same)
    return held


def _behind(handle: Any) -> list[Database]:
    if not alchemy.is_alchemy(type(handle)):
        databases = [_new(is_a(handle, library_class("sqlite3", "Connection")), None, [handle])]
        return [database for database in databases if database.is_open()]
    return [
        _new(kind == "sqlite", alchemy.path_of(engine), [handle, engine])
        for engine in alchemy.engines_of(handle)
        if (kind := alchemy.kind_of(engine))
    ]


def _new(is_sqlite: bool, path: str | None, handles: list[Any]) -> Database:
    """An open connection knows its file better than an engine's URL does."""
    database = SQLite(path, handles) if is_sqlite else DuckDB(path, handles)
    for connection in database.connections()[:1]:
        if is_sqlite:
            database.path = schemas(connection)["main"]
        else:
            database.path = next(iter(duckdb.catalogs(connection).values())).path
    return database


def _is_same(one: Database, other: Database) -> bool:
    if (one.kind, one.path) != (other.kind, other.path):
        return False
    ours, theirs = one.connections(), other.connections()
    if one.path or {*map(id, one.handles + ours)} & {*map(id, other.handles + theirs)}:
        return True
    return one.kind == "duckdb" and bool(ours and theirs) and duckdb.share_instance(ours[0], theirs[0])
