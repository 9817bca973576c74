"""Finds the connections to servers that a cell could use. No restore can undo what is sent over those."""

from __future__ import annotations

import socket
import sys
from typing import Any

from ..introspection import is_a, library_class, package_of
from ..reachability import ValueSearch, search_reachable
from . import alchemy, duckdb
from .finding import DEFAULT, is_connection

_CLIENTS = (
    ("redis", "Redis"),
    ("redis", "RedisCluster"),
    ("redis", "ConnectionPool"),
    ("redis.asyncio", "Redis"),
    ("valkey", "Valkey"),
    ("pymongo", "MongoClient"),
    ("pymongo", "AsyncMongoClient"),
    ("psycopg_pool", "ConnectionPool"),
    ("psycopg_pool", "AsyncConnectionPool"),
    ("asyncpg", "Pool"),
)
"""Client classes that connect on first use, and so may not hold a socket yet."""
_COVERED = ("sqlite3", "duckdb", "_duckdb", "duckdb_engine", "sqlalchemy")
"""Packages whose DB-API objects need not lead to a server. The connection or engine that they hold decides."""


def named(namespace: dict[str, Any], code: str) -> list[str]:
    """Return the variables that the code can reach, and that hold a connection to a server or an open socket.

    Code reaches the variables that it reads, directly or through the functions and classes of earlier cells.
    """
    searches, words = search_reachable(namespace, code, _may_be_remote)
    names = {name for name, search in searches.items() if any(map(_is_remote, _candidates(search, words)))}
    if DEFAULT in words or any(search.may_use_duckdb_default for search in searches.values()):
        default = duckdb.default_connection()
        if default is not None and _is_remote(default):
            names.add(DEFAULT)
    return sorted(names)


def _candidates(search: ValueSearch, words: set[str]) -> list[Any]:
    """Return the possible connections that a search found.

    A module's members count only if the code mentions their names, as in `settings.engine`.
    """
    members = (object.__getattribute__(module, "__dict__") for module in search.modules)
    values = [each[word] for each in members for word in words & each.keys()]
    return search.found + [value for value in values if _may_be_remote(type(value))]


def _may_be_remote(kind: type) -> bool:
    clients = tuple(library_class(module, name) for module, name in _CLIENTS)
    return is_connection(kind) or issubclass(kind, (socket.SocketType, *clients)) or _is_db_api(kind)


def _is_db_api(kind: type) -> bool:
    """Whether a class is the connection or the cursor of a DB-API (PEP 249) module."""
    members = {name for parent in kind.__mro__ for name in vars(parent)}
    if not ({"cursor", "close"} <= members or {"execute", "fetchone"} <= members):
        return False
    for parent in kind.__mro__:
        module = "" if package_of(parent) in _COVERED else str(parent.__module__)
        while module:
            if "apilevel" in getattr(sys.modules.get(module), "__dict__", ()):
                return True
            module = module.rpartition(".")[0]
    return False


def _is_remote(value: Any) -> bool:
    """Whether an object whose class `_may_be_remote` does lead outside the process."""
    if is_a(value, socket.SocketType):
        return socket.SocketType.fileno(value) != -1
    if alchemy.is_alchemy(type(value)):
        engines = alchemy.engines_of(value)
        held = alchemy.connections_of([value, *engines])
        return None in map(alchemy.kind_of, engines) or any(map(_is_remote, held))
    if is_a(value, library_class("duckdb", "DuckDBPyConnection")):
        attached = duckdb.catalogs(value).values() if duckdb.DuckDB.is_usable(value) else ()
        return any(catalog.kind not in ("duckdb", "sqlite") for catalog in attached)
    # A closed connection of these drivers cannot connect again. Those of other drivers may.
    if package_of(type(value)) in ("psycopg", "psycopg2", "pyodbc"):
        return not getattr(getattr(value, "connection", value), "closed", False)
    return not is_connection(type(value))
