"""Finding the connections that a cell could use, and whose work no undo can take back."""

from __future__ import annotations

import socket
import sys
from typing import Any

from ..copying.variables import is_a, library_class, package_of
from . import alchemy, duckdb
from .finding import DEFAULT, is_connection
from .reaching import ConnectionSearch, reach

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
"""These connect when they are used, so they need not hold a socket yet."""
_COVERED = ("sqlite3", "duckdb", "_duckdb", "duckdb_engine", "sqlalchemy")
"""Packages whose DB-API objects are judged by the connection or the engine that they hold."""


def named(namespace: dict[str, Any], code: str) -> list[str]:
    """The variables that hold a connection to a server or a live socket, among those that the code can reach.

    It reaches those that it reads, and those that are read by the cells' functions and classes that it reaches.
    """
    walks, words = reach(namespace, code, _may_be_remote)
    names = {name for name, walk in walks.items() if any(map(_is_remote, _candidates(walk, words)))}
    if DEFAULT in words or any(walk.meets_duckdb for walk in walks.values()):
        default = duckdb.default_connection()
        if default is not None and _is_remote(default):
            names.add(DEFAULT)
    return sorted(names)


def _candidates(walk: ConnectionSearch, words: set[str]) -> list[Any]:
    """Of a module, only the members that the code names count, as in `settings.engine`."""
    members = (object.__getattribute__(module, "__dict__") for module in walk.modules)
    values = [each[word] for each in members for word in words & each.keys()]
    return walk.found + [value for value in values if _may_be_remote(type(value))]


def _may_be_remote(kind: type) -> bool:
    clients = tuple(library_class(module, name) for module, name in _CLIENTS)
    return is_connection(kind) or issubclass(kind, (socket.SocketType, *clients)) or _is_db_api(kind)


def _is_db_api(kind: type) -> bool:
    """Whether it is the connection or the cursor of a module that declares PEP 249."""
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
    if is_a(value, socket.SocketType):
        return socket.SocketType.fileno(value) != -1
    if alchemy.is_alchemy(type(value)):
        engines = alchemy.engines_of(value)
        held = alchemy.connections_of([value, *engines])
        return None in map(alchemy.kind_of, engines) or any(map(_is_remote, held))
    if is_a(value, library_class("duckdb", "DuckDBPyConnection")):
        attached = duckdb.catalogs(value).values() if duckdb.DuckDB.is_usable(value) else ()
        return any(catalog.kind not in ("duckdb", "sqlite") for catalog in attached)
    if package_of(type(value)) in (
        "psycopg",
        "psycopg2",
        "pyodbc",
    ):  # Once closed, these cannot connect again.
        return not getattr(getattr(value, "connection", value), "closed", False)
    return not is_connection(type(value))
