"""Reading the catalogs behind the handles that `handles.py` found, without disturbing them.

- A server is read on a new connection with the same parameters, in a thread that is waited for only briefly. So the
  user's connection is sent nothing: it begins no transaction, and one that has failed is no obstacle.
- SQLite and DuckDB are read on the user's connection, since only that sees what is temporary or in memory. Where a
  query would take a lock or end a half-read result, another connection is used.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..databases import alchemy, duckdb, duckdb_rows, sqlite, sqlite_rows
from ..files import audit_hook
from ..introspection import is_a
from . import catalogs, schemas, secrets
from .catalogs import DatabaseCatalog, Run
from .handles import library_of

MAX_DATABASES = 5
_ALL_CHARS = 8_000
_STEP_SECONDS = 3
"""The time that a server gets to accept a connection, and to answer each query."""
_WAIT_SECONDS = 5
"""The time that all servers get together."""
_IN_TRANSACTION, _IN_FAILED_TRANSACTION = 2, 3
"""Values of libpq's transaction status."""
_SERVERS = {"postgresql": "PostgreSQL", "mysql": "MySQL", "mariadb": "MySQL"}
_DIALECTS = {
    "sqlite3": "SQLite",
    "DuckDB": "DuckDB",
    "psycopg": "PostgreSQL",
    "psycopg2": "PostgreSQL",
    "PyMySQL": "MySQL",
}
_NOT_SEEN = "Temporary tables, and changes that are not committed yet, may be missing here."

_threads: dict[int, threading.Thread] = {}
"""The threads that are still waiting for a server, by the id of its engine or connection."""


class UnreadableCatalog(Exception):
    """A handle's tables cannot be listed. The message says why."""


@dataclass
class CatalogReading:
    """A handle's catalog, or the `problem` that kept it from being read. `remark` says what the catalog may lack."""

    catalog: DatabaseCatalog | None = None
    remark: str = ""
    problem: str = ""


def describe(handles: dict[str, Any], question: str, passwords: list[str]) -> dict[str, str]:
    """Describe the first few handles, and DuckDB's default connection if it has tables. The keys are expressions."""
    words = schemas.QuestionWords(question)
    closed = [source for source, handle in handles.items() if is_closed(handle)]
    sources = sorted((each for each in handles if each not in closed), key=lambda each: -words.share_of(each))
    chosen = {source: handles[source] for source in sources[:MAX_DATABASES]}
    default = duckdb.default_connection()
    if default is not None and all(default is not each for each in handles.values()):
        chosen["duckdb"] = default
    readings = read_all(chosen, passwords)
    if "duckdb" in readings and not getattr(readings["duckdb"].catalog, "tables", None):
        del readings["duckdb"]

    first_with: dict[str, str] = {}
    for source, reading in readings.items():
        if reading.catalog is not None:
            alike = (each for each in first_with if _is_alike(readings[each].catalog, reading.catalog))
            first_with[source] = next(alike, source)
    room = min(schemas.DESCRIPTION_CHARS, _ALL_CHARS // max(1, len(set(first_with.values()))))
    described = {source: f"{_label(source, handles[source])}: closed" for source in closed[:MAX_DATABASES]}
    for source, reading in readings.items():
        handle = chosen[source]
        if reading.catalog is None:
            lines = [f"its tables could not be listed: {reading.problem}"]
        else:
            lines = [f"{schemas.summarise(reading.catalog)}. {_how_to_query(source, handle)}"]
            if first_with[source] == source:
                lines += schemas.describe_tables(reading.catalog, question, room)
            else:
                lines.append(f"Its tables are like those of {first_with[source]}.")
        lines += filter(None, [reading.remark, advise_on_failed_transaction(source, handle)])
        described[source] = f"{_label(source, handle)}: " + "\n".join(lines)
    return described


def _is_alike(one: DatabaseCatalog | None, other: DatabaseCatalog) -> bool:
    return one is not None and bool(one.tables) and (one.implied, one.tables) == (other.implied, other.tables)


def _label(source: str, handle: Any) -> str:
    library = library_of(type(handle))
    return f"{source} ({library} {type(handle).__name__ if library == 'SQLAlchemy' else 'connection'})"


def _how_to_query(source: str, handle: Any) -> str:
    library = library_of(type(handle))
    if library == "DuckDB":
        return f"Query it with {source}.sql(query).df()."
    if is_a(handle, alchemy.session_class()):
        return f"Query it with {source}.execute(sqlalchemy.text(query))."
    if library in ("SQLAlchemy", "sqlite3"):
        return f"Query it with pandas.read_sql(query, {source})."
    return f"Query it through {source}.cursor()."


def dialects_of(handle: Any) -> list[str]:
    """Return the dialect of each database behind a handle, as `DatabaseCatalog` names it."""
    library = str(library_of(type(handle)))
    if library != "SQLAlchemy":
        return [_DIALECTS[library]]
    names = {**_SERVERS, "sqlite": "SQLite", "duckdb": "DuckDB"}
    return [names.get(engine.dialect.name, engine.dialect.name) for engine in alchemy.engines_of(handle)]


def is_closed(handle: Any) -> bool:
    """Whether a connection is known to be closed, or to have lost its server."""
    library = library_of(type(handle))
    if library == "DuckDB":
        return not duckdb.DuckDB.is_usable(handle)
    if library == "sqlite3":
        try:
            return handle.total_changes is None  # Unlike its methods, this works from any thread.
        except sqlite_rows.library().ProgrammingError:
            return True
    return not handle.open if library == "PyMySQL" else bool(getattr(handle, "closed", False))


def _driver_connections(handle: Any) -> list[Any]:
    engines = alchemy.engines_of(handle) if alchemy.is_alchemy(type(handle)) else []
    return alchemy.connections_of([handle, *engines])


def _transaction_states(handle: Any) -> set[int]:
    ours = (each for each in _driver_connections(handle) if library_of(type(each)) in ("psycopg", "psycopg2"))
    return {int(each.info.transaction_status) for each in ours if not each.closed}


def advise_on_failed_transaction(source: str, handle: Any) -> str:
    """After an error, PostgreSQL refuses every statement until a rollback. Say so if that is the case."""
    if _IN_FAILED_TRANSACTION not in _transaction_states(handle):
        return ""
    return f"The transaction of {source} has failed. No query will work until you call {source}.rollback()."


def read_all(handles: dict[str, Any], passwords: list[str]) -> dict[str, CatalogReading]:
    """Read each handle's catalog. The servers are asked at the same time, and each engine only once."""
    deadline = time.monotonic() + _WAIT_SECONDS
    started: dict[int, Callable[[], DatabaseCatalog]] = {}

    def in_thread(owner: Any, read: Callable[[], DatabaseCatalog]) -> Callable[[], DatabaseCatalog]:
        if id(owner) not in started:
            started[id(owner)] = _start(owner, read, deadline)
        return started[id(owner)]

    def failed(error: Exception) -> CatalogReading:
        reason = secrets.mask(str(error), [*passwords, *secrets.values()])
        return CatalogReading(problem=" ".join(reason.split())[:300] or type(error).__name__)

    readings, plans = {}, {}
    for source, handle in handles.items():
        try:
            plans[source] = _plan(handle, in_thread)
        except Exception as error:
            readings[source] = failed(error)
    for source, (read, remark) in plans.items():
        try:
            readings[source] = CatalogReading(read(), remark)
        except Exception as error:
            readings[source] = failed(error)
    return {source: readings[source] for source in handles}


def _start(owner: Any, read: Callable[[], DatabaseCatalog], deadline: float) -> Callable[[], DatabaseCatalog]:
    """Start reading in a thread, and return a function that waits for the catalog until the deadline."""
    key = id(owner)
    if key in _threads and _threads[key].is_alive():
        raise UnreadableCatalog("the server has still not answered an earlier request")
    result: concurrent.futures.Future[DatabaseCatalog] = concurrent.futures.Future()

    def work() -> None:
        try:
            with audit_hook.not_reported():  # Or a restore would report that the cells made this connection.
                result.set_result(read())
        except Exception as error:
            result.set_exception(error)
        finally:
            del _threads[key]

    thread = _threads[key] = threading.Thread(target=work, daemon=True)
    thread.start()

    def wait() -> DatabaseCatalog:
        thread.join(max(0, deadline - time.monotonic()))
        if not result.done():
            raise UnreadableCatalog(f"the server did not answer in {_WAIT_SECONDS} seconds")
        return result.result()

    return wait


def _plan(handle: Any, in_thread: Callable[..., Any]) -> tuple[Callable[[], DatabaseCatalog], str]:
    """Return a function that gives the handle's catalog, and a remark on what that catalog cannot have."""
    library = library_of(type(handle))
    if library == "sqlite3":
        return _plan_sqlite(handle)
    if library == "DuckDB":
        return _plan_duckdb(handle, in_thread)
    is_in_transaction = _IN_TRANSACTION in _transaction_states(handle)
    remark = _NOT_SEEN if is_in_transaction else ""
    if library != "SQLAlchemy":
        return in_thread(
            handle, functools.partial(_read_server, _connector(handle), dialects_of(handle)[0])
        ), remark

    engines = alchemy.engines_of(handle)
    if len(engines) != 1:
        raise UnreadableCatalog(f"it is bound to {len(engines)} engines")
    (engine,) = engines
    kind, arguments = alchemy.kind_of(engine), alchemy.connect_arguments(engine)
    is_usable = {"sqlite": sqlite.SQLite.is_usable, "duckdb": duckdb.DuckDB.is_usable}.get(str(kind))
    held = [each for each in _driver_connections(handle) if library_of(type(each)) and not is_closed(each)]
    if is_usable is not None and (usable := list(filter(is_usable, held))):
        return _plan(usable[0], in_thread)
    if kind is not None and arguments is not None:
        return functools.partial(_read_file, alchemy.path_of(engine), dialects_of(engine)[0]), ""
    if engine.dialect.name in _SERVERS and not engine.dialect.is_async and (arguments or held):
        # A `creator` of the user's is not called, as it may return a connection that the user has.
        connect = (
            functools.partial(_connect_as_engine, engine, *arguments) if arguments else _connector(held[0])
        )
        return in_thread(engine, functools.partial(_read_server, connect, dialects_of(engine)[0])), remark
    # Connecting to another kind of server may cost money, or open a browser to log in.
    raise UnreadableCatalog(
        f"its dialect is {engine.dialect.name}. Ask sqlalchemy.inspect for its tables and columns"
    )


def _read_file(path: str | None, dialect: str) -> DatabaseCatalog:
    """Read the database of an engine that has no connection at present."""
    if path is None or not os.path.exists(path):
        return DatabaseCatalog(dialect, str)
    with schemas.open_file(path) as (catalog, _, _):
        return catalog


def _plan_sqlite(connection: Any) -> tuple[Callable[[], DatabaseCatalog], str]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(sqlite.with_pragma(connection, "busy_timeout", schemas.LOCK_SECONDS * 1000))
        paths = sqlite_rows.schemas(connection)
        # A read would lock these until the user's transaction ends. Reading any schema's columns locks `main` too.
        unlocked = {
            schema
            for schema, path in paths.items()
            if path and connection.in_transaction and not sqlite.has_uncommitted(connection, schema)
        }
        runs: dict[str, Run] = {}
        for schema, path in paths.items():
            if not unlocked & {schema, "main"}:
                runs[schema] = functools.partial(sqlite_rows.run, connection)
            elif path:
                runs[schema] = stack.enter_context(schemas.reading_sqlite_file(path, schema))
        catalog = catalogs.read_sqlite(runs)
    return lambda: catalog, _NOT_SEEN if "main" in unlocked and len(paths) > 1 else ""


def _plan_duckdb(connection: Any, in_thread: Callable[..., Any]) -> tuple[Callable[[], DatabaseCatalog], str]:
    def read(reader: Any) -> DatabaseCatalog:
        return catalogs.read_duckdb(functools.partial(duckdb_rows.run, reader))

    def read_on_cursor() -> DatabaseCatalog:
        with connection.cursor() as cursor:
            catalog = read(cursor)
        if len({name[:2] for name in catalog.tables}) > 1:  # A cursor does not follow its connection's `USE`.
            catalog.implied = []
        return catalog

    if any(each.kind != "duckdb" or "://" in str(each.path) for each in duckdb.catalogs(connection).values()):
        return in_thread(connection, read_on_cursor), _NOT_SEEN  # What is attached may be a server.
    # Before DuckDB 2, which added `abort`, a query silently ends a half-read result.
    if hasattr(connection, "abort"):
        with contextlib.suppress(
            duckdb.library().Error
        ):  # It has such a result, or its transaction has failed.
            catalog = read(connection)
            return lambda: catalog, ""
    return read_on_cursor, _NOT_SEEN


def _connector(connection: Any) -> Callable[[], Any]:
    """Return a function that makes a new connection like this one of psycopg or PyMySQL."""
    library = library_of(type(connection))
    if library == "PyMySQL":
        parameters = {
            name: getattr(connection, name) for name in ("host", "port", "user", "password", "unix_socket")
        }
        has_tls = connection.ssl and getattr(connection, "_ssl_required", True)
        parameters.update(database=connection.db, ssl=connection.ctx if has_tls else None)
    else:
        info = connection.info
        parameters = info.get_parameters() if library == "psycopg" else dict(info.dsn_parameters)
        parameters["password"] = info.password or None
    driver = str(library).lower()
    return functools.partial(sys.modules[driver].connect, **{**parameters, **_timeouts(driver)})


def _timeouts(driver: str) -> dict[str, int]:
    """Return the options that make a driver give up by itself. A kernel with a thread left over cannot be forked."""
    if driver in ("pymysql", "mysqldb"):
        return dict.fromkeys(("connect_timeout", "read_timeout"), _STEP_SECONDS)
    return {"connect_timeout": _STEP_SECONDS} if driver in ("psycopg", "psycopg2") else {}


def _connect_as_engine(engine: Any, positional: list[Any], named: dict[str, Any]) -> Any:
    """Connect as the engine would, but outside its pool, which may be full and must stay as it is."""
    named = {**named, **_timeouts(engine.dialect.driver)}
    for listener in engine.dialect.dispatch.do_connect:  # These supply credentials, such as a new token.
        if (connection := listener(engine.dialect, None, positional, named)) is not None:
            return connection
    return engine.dialect.connect(*positional, **named)


def _read_server(connect: Callable[[], Any], dialect: str) -> DatabaseCatalog:
    with contextlib.closing(connect()) as connection:
        cursor = connection.cursor()

        def run(query: str) -> list[Any]:
            cursor.execute(query)
            return list(cursor.fetchall())

        if dialect == "MySQL":
            return catalogs.read_mysql(run)
        # Only for this transaction, since a pooler may hand the server's session on to someone else.
        run(f"SELECT pg_catalog.set_config('statement_timeout', '{_STEP_SECONDS}s', true)")
        return catalogs.read_postgresql(run)
