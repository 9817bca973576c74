"""Finds the SQLite and DuckDB databases that values hold, and works out which handles lead to the same one."""

from __future__ import annotations

from typing import Any

from ..introspection import is_a, library_class
from ..reachability import ValueSearch
from . import alchemy, duckdb
from .database import Database
from .duckdb import DuckDB
from .sqlite import SQLite
from .sqlite_rows import schemas

DEFAULT = "duckdb"
"""The name under which reports list DuckDB's default connection, as if it were a variable."""


def is_connection(kind: type) -> bool:
    """Whether a class is a sqlite3 or DuckDB connection, or a SQLAlchemy handle to any kind of database."""
    own = library_class("sqlite3", "Connection"), library_class("duckdb", "DuckDBPyConnection")
    return issubclass(kind, own) or alchemy.is_alchemy(kind)


def databases_in(value: Any) -> list[Database]:
    """Return the open databases that a value holds at any depth."""
    return databases_of({"": ValueSearch(value, is_connection).found}).get("", [])


def databases_of(handles: dict[str, list[Any]]) -> dict[str, list[Database]]:
    """Given each variable's handles, return each variable's databases.

    Variables that share a database get the same `Database` object. Variables without any are left out.
    """
    known: list[Database] = []
    held: dict[str, list[Database]] = {}
    for name, found in handles.items():
        for database in (each for handle in found for each in _databases_behind(handle)):
            same = next((each for each in known if _is_same(each, database)), None)
            if same is None:
                known.append(same := database)
            same.handles = list({id(each): each for each in same.handles + database.handles}.values())
            if same not in held.setdefault(name, []):
                held[name].append(same)
    return held


def _databases_behind(handle: Any) -> list[Database]:
    if not alchemy.is_alchemy(type(handle)):
        databases = [_make_database(is_a(handle, library_class("sqlite3", "Connection")), None, [handle])]
        return [database for database in databases if database.is_open()]
    return [
        _make_database(kind == "sqlite", alchemy.path_of(engine), [handle, engine])
        for engine in alchemy.engines_of(handle)
        if (kind := alchemy.kind_of(engine))
    ]


def _make_database(is_sqlite: bool, path: str | None, handles: list[Any]) -> Database:
    """Make a `Database`. An open connection's own path is preferred to `path`, which comes from an engine's URL."""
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
