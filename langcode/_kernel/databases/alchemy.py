"""Looks inside SQLAlchemy's engines, connections and sessions, without making them connect."""

from __future__ import annotations

import os
import urllib.parse
from typing import Any

from ..introspection import is_a, library_class


def engine_class() -> Any:
    """Return SQLAlchemy's `Engine`, as `library_class` does."""
    return library_class("sqlalchemy.engine", "Engine")


def connection_class() -> Any:
    """Return SQLAlchemy's `Connection`, as `library_class` does."""
    return library_class("sqlalchemy.engine", "Connection")


def session_class() -> Any:
    """Return SQLAlchemy's `Session`, as `library_class` does."""
    return library_class("sqlalchemy.orm", "Session")


def is_alchemy(kind: type) -> bool:
    """Whether a class is SQLAlchemy's engine, connection or session, or a subclass of one."""
    return issubclass(kind, (engine_class(), connection_class(), session_class()))


def binds_of(session: Any) -> dict[Any, Any]:
    """Return a session's engines for particular tables and classes. Before SQLAlchemy 2.1 they are private."""
    return dict(vars(session).get("binds") or vars(session).get("_Session__binds") or {})


def engines_of(handle: Any) -> list[Any]:
    """Return the engines behind a SQLAlchemy handle. A session may have several, or none."""
    if not is_a(handle, session_class()):
        return [handle.engine]
    binds = [handle.bind, *binds_of(handle).values(), *_checked_out(handle)]
    return list({id(bind.engine): bind.engine for bind in binds if bind is not None}.values())


def kind_of(engine: Any) -> str | None:
    """Return "sqlite" or "duckdb", or None for a server or another driver whose databases cannot be restored."""
    dialect = engine.dialect
    if dialect.name == "sqlite" and dialect.driver == "pysqlite":
        return "sqlite"
    is_hosted = str(engine.url.database).startswith(("md:", "motherduck:"))
    return "duckdb" if dialect.name == "duckdb" and not is_hosted else None


def connect_arguments(engine: Any) -> tuple[list[Any], dict[str, Any]] | None:
    """Return the positional and keyword arguments that an engine gives its driver, or None if it has a `creator`.

    SQLAlchemy keeps `connect_args` only in the closure of the function that connects.
    """
    creator = engine.pool._creator
    names = getattr(getattr(creator, "__code__", None), "co_freevars", ())
    if "cparams" not in names:
        return None
    held = {name: cell.cell_contents for name, cell in zip(names, creator.__closure__)}
    return list(held.get("cargs_tup", held.get("cargs", ()))), dict(held["cparams"])


def path_of(engine: Any) -> str | None:
    """Return the real path of the file that an engine connects to, or None for a database in memory."""
    positional, named = connect_arguments(engine) or ([], {})
    name = str(positional[0] if positional else named.get("database") or "")
    if named.get("uri") and name.startswith("file:"):
        from urllib.request import url2pathname  # It is slow to import, and seldom needed.

        address = urllib.parse.urlsplit(name)
        name = "" if "mode=memory" in address.query else url2pathname(address.path)
    return os.path.realpath(name) if name and not name.startswith(":memory:") else None


def connections_of(handles: list[Any]) -> list[Any]:
    """Return the sqlite3 or DuckDB connections that the handles have at present.

    A session's connection counts only if its engine is among the handles, since a session may use several
    databases.
    """
    taken = [each for handle in handles if is_a(handle, session_class()) for each in _checked_out(handle)]
    taken = [each for each in taken if any(each.engine is handle for handle in handles)]
    found = (connection for handle in handles + taken for connection in _driver_connections(handle))
    return list({id(each): each for each in found}.values())


def _driver_connections(handle: Any) -> list[Any]:
    if not is_alchemy(type(handle)):
        return [handle]
    records = [vars(handle).get("_dbapi_connection")]
    if is_a(handle, engine_class()):
        pool = vars(handle.pool)  # Each class of pool keeps its connections in a different attribute.
        records = [*getattr(pool.get("_pool"), "queue", ()), *pool.get("_all_conns", ())]
        records += [pool.get("connection"), pool.get("_conn")]
    found = (getattr(record, "dbapi_connection", None) for record in records)
    # duckdb_engine wraps DuckDB's connection.
    return [getattr(each, "_ConnectionWrapper__c", each) for each in found if each is not None]


def _checked_out(session: Any) -> list[Any]:
    """Return the SQLAlchemy connections that a session is using."""
    taken = [entry[0] for entry in getattr(session.get_transaction(), "_connections", {}).values()]
    return [*taken, session.bind] if is_a(session.bind, connection_class()) else taken


def _unflushed(session: Any) -> str:
    """Return a string that changes whenever a session's unflushed objects do, or "" if it has none."""
    changed = [*session.new, *session.dirty, *session.deleted]
    states = [(id(each), sorted((key, id(value)) for key, value in vars(each).items())) for each in changed]
    return str(sorted(states)) if states else ""


def open_transactions(handles: list[Any]) -> dict[int, str]:
    """Return the ids of the sessions and connections that are in a transaction, each with its `_unflushed` string."""
    return {
        id(each): _unflushed(each) if is_a(each, session_class()) else ""
        for each in handles
        if is_a(each, (session_class(), connection_class())) and each.in_transaction()
    }


def discard_new_work(handles: list[Any], noted: dict[int, str]) -> str | None:
    """Make sessions and connections forget what they have done since `open_transactions` returned `noted`.

    Returns the reason if that is impossible, and otherwise None.
    """
    reason = None
    for handle in handles:
        if is_a(handle, session_class()) and noted.get(id(handle)):
            if _unflushed(handle) != noted[id(handle)]:
                reason = "the objects that its session had not flushed yet cannot be put back"
        elif is_a(handle, session_class()):
            if id(handle) not in noted:
                handle.rollback()
            for added in list(handle.new):
                handle.expunge(added)
            handle.add_all(list(handle.deleted))
            handle.expire_all()
        elif is_a(handle, connection_class()) and id(handle) not in noted and handle.in_transaction():
            handle.rollback()
    return reason


def close(handle: Any) -> None:
    """Close a handle of any kind."""
    if is_a(handle, engine_class()):
        handle.dispose()
    else:
        handle.close()
