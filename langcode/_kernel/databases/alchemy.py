"""What SQLAlchemy's engines, connections and sessions hold. Looking never makes one connect."""

from __future__ import annotations

import os
import urllib.parse
import urllib.request
from typing import Any

from ..copying.variables import is_a, library_class


def engine_class() -> Any:
    """For `is_a`."""
    return library_class("sqlalchemy.engine", "Engine")


def connection_class() -> Any:
    """For `is_a`."""
    return library_class("sqlalchemy.engine", "Connection")


def session_class() -> Any:
    """For `is_a`."""
    return library_class("sqlalchemy.orm", "Session")


def is_alchemy(kind: type) -> bool:
    """Whether this is the class of an engine, a connection or a session."""
    return issubclass(kind, (engine_class(), connection_class(), session_class()))


def binds_of(session: Any) -> dict[Any, Any]:
    """The engines that a session has for single tables and classes. They were private before SQLAlchemy 2.1."""
    return dict(vars(session).get("binds") or vars(session).get("_Session__binds") or {})


def engines_of(handle: Any) -> list[Any]:
    """A session may have several, or none."""
    if not is_a(handle, session_class()):
        return [handle.engine]
    binds = [handle.bind, *binds_of(handle).values(), *_checked_out(handle)]
    return list({id(bind.engine): bind.engine for bind in binds if bind is not None}.values())


def kind_of(engine: Any) -> str | None:
    """Gives "sqlite" or "duckdb", or None for a server or a driver whose databases cannot be put back."""
    dialect = engine.dialect
    if dialect.name == "sqlite" and dialect.driver == "pysqlite":
        return "sqlite"
    is_hosted = str(engine.url.database).startswith(("md:", "motherduck:"))
    return "duckdb" if dialect.name == "duckdb" and not is_hosted else None


def connect_arguments(engine: Any) -> tuple[list[Any], dict[str, Any]] | None:
    """What the engine passes to its driver, or None if it has a `creator`. Only a closure keeps `connect_args`."""
    creator = engine.pool._creator
    names = getattr(getattr(creator, "__code__", None), "co_freevars", ())
    if "cparams" not in names:
        return None
    held = {name: cell.cell_contents for name, cell in zip(names, creator.__closure__)}
    return list(held.get("cargs_tup", held.get("cargs", ()))), dict(held["cparams"])


def path_of(engine: Any) -> str | None:
    """The real path of the file that the engine connects to, if it has one."""
    positional, named = connect_arguments(engine) or ([], {})
    name = str(positional[0] if positional else named.get("database") or "")
    if named.get("uri") and name.startswith("file:"):
        address = urllib.parse.urlsplit(name)
        name = "" if "mode=memory" in address.query else urllib.request.url2pathname(address.path)
    return os.path.realpath(name) if name and not name.startswith(":memory:") else None


def connections_of(handles: list[Any]) -> list[Any]:
    """The driver's connections that handles have now. A session's count only if their engine is among the handles."""
    taken = [each for handle in handles if is_a(handle, session_class()) for each in _checked_out(handle)]
    taken = [each for each in taken if any(each.engine is handle for handle in handles)]
    found = (connection for handle in handles + taken for connection in _held_by(handle))
    return list({id(each): each for each in found}.values())


def _held_by(handle: Any) -> list[Any]:
    if not is_alchemy(type(handle)):
        return [handle]
    records = [vars(handle).get("_dbapi_connection")]
    if is_a(handle, engine_class()):
        pool = vars(handle.pool)  # Each class of pool has its own place for them.
        records = [*getattr(pool.get("_pool"), "queue", ()), *pool.get("_all_conns", ())]
        records += [pool.get("connection"), pool.get("_conn")]
    found = (getattr(record, "dbapi_connection", None) for record in records)
    # duckdb_engine wraps DuckDB's connection.
    return [getattr(each, "_ConnectionWrapper__c", each) for each in found if each is not None]


def _checked_out(session: Any) -> list[Any]:
    taken = [entry[0] for entry in getattr(session.get_transaction(), "_connections", {}).values()]
    return [*taken, session.bind] if is_a(session.bind, connection_class()) else taken


def _unflushed(session: Any) -> str:
    changed = [*session.new, *session.dirty, *session.deleted]
    states = [(id(each), sorted((key, id(value)) for key, value in vars(each).items())) for each in changed]
    return str(sorted(states)) if states else ""


def note(handles: list[Any]) -> dict[int, str]:
    """By id, the sessions and connections that are in a transaction, each with its unflushed objects."""
    return {
        id(each): _unflushed(each) if is_a(each, session_class()) else ""
        for each in handles
        if is_a(each, (session_class(), connection_class())) and each.in_transaction()
    }


def rewind(handles: list[Any], noted: dict[int, str]) -> str | None:
    """Make sessions and connections forget what they have done since `note`. Gives the reason if one cannot."""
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
