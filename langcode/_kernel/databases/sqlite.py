"""Dumps and restores a SQLite database, and the transactions of the kernel's connections to it.

An *image* is a schema's content as the bytes of a database file. A dump has:

- An image of each file, with what has been committed.
- For each connection, an image of its *private* schemas, which are `temp` and those in memory.
- For each open transaction, the name of a savepoint that the dump creates. If the transaction is still open at
  the restore, rolling back to the savepoint is exact.
- Images of the files as each open transaction sees them. If a cell has ended the transaction, the restore begins
  another, and writes the uncommitted rows again from these.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import os
import pathlib
import sys
import uuid
from collections.abc import Iterator
from typing import Any

from . import sqlite_rows as rows
from .database import Database, SchemaItem, paired, quoted, refusing
from .sqlite_rows import library, pragma, run, schemas

_WAIT_SECONDS = 2.0
_BUSY_OR_LOCKED = (5, 6)
_LARGE_BYTES = 64 << 20

ConnectionState = dict[str, Any]
"""What a dump records of one connection. The keys are a stored format.

- `id`: the connection's id.
- `schemas`: the path of each schema, or None for a private one.
- `private`: the images of the private schemas. `uncommitted` says whether they have uncommitted rows.
- `savepoint`: the name of the savepoint, or None if no transaction was open.
- `pending`: by schema, the image of each file that the transaction had written to.
- `changes`: the connection's `total_changes`.
- `counters`: by path, the `_counters` of each file.
"""


def file_uri(path: str, mode: str) -> str:
    """Return the URI that opens a file in mode "ro" or "rw". With either, SQLite does not create a missing file."""
    return f"{pathlib.Path(path).as_uri()}?mode={mode}"


def _connect(path: str, timeout: float = _WAIT_SECONDS) -> Any:
    """Open a connection of our own to a file, to be used in a `with` block."""
    return contextlib.closing(
        library().connect(file_uri(path, "rw"), timeout=timeout, uri=True, isolation_level=None)
    )


def is_read_only(connection: Any, schema: str = "main") -> bool:
    """Whether a schema is read-only. SQLite shows that only by refusing a write, so this tries a harmless one."""
    if connection.in_transaction:  # The write would take a lock that lasts until the transaction ends.
        return False
    with with_pragma(connection, "busy_timeout", 0), with_pragma(connection, "query_only", 0):
        run(connection, "BEGIN")
        try:
            run(connection, f"PRAGMA {quoted(schema)}.incremental_vacuum(1)")
        except library().OperationalError as error:
            return "readonly" in str(error)
        finally:
            _roll_back(connection)
    return False


def is_half_read(cursor: Any) -> bool:
    """Whether a cursor may have rows left to read.

    A cursor drops its statement after the last row. Before Python 3.11 that is not visible, so any query counts.
    """
    if cursor.description is None:
        return False
    return sys.version_info < (3, 11) or any(
        type(each).__name__ == "Statement" for each in gc.get_referents(cursor)
    )


@contextlib.contextmanager
def with_pragma(connection: Any, name: str, value: int) -> Iterator[None]:
    """Give a pragma a value for the length of the block."""
    before = pragma(connection, name)
    if before != value:
        run(connection, f"PRAGMA {name} = {value}")
    try:
        yield
    finally:
        if before != value:
            run(connection, f"PRAGMA {name} = {before}")


def _roll_back(connection: Any) -> None:
    if connection.in_transaction:
        run(connection, "ROLLBACK")


def has_uncommitted(connection: Any, schema: str) -> bool:
    """Whether the open transaction has written to a schema. Only starting a backup shows that, by reporting a lock."""

    def stop(status: int, *_: int) -> None:
        raise InterruptedError(status)

    if connection.in_transaction:
        with rows.opened(b"") as scratch:
            try:
                library().Connection.backup(connection, scratch, pages=1, progress=stop, name=schema)
            except InterruptedError as stopped:
                return stopped.args[0] in _BUSY_OR_LOCKED
    return False


def _counters(connection: Any, schema: str) -> tuple[int, int]:
    """Return a schema's `data_version` and `schema_version`.

    The first changes when another connection commits, and the second when any definition changes.
    """
    return pragma(connection, "data_version", schema), pragma(connection, "schema_version", schema)


class SQLite(Database):
    """A SQLite database. Below, `pairs` are its connections, each with its `ConnectionState` from a dump or None."""

    kind = "sqlite"

    @staticmethod
    def is_usable(connection: Any) -> bool:
        try:
            library().Connection.cursor(connection).close()
        except library().ProgrammingError:
            return False
        return True

    def paths(self) -> list[str]:
        attached = [path for each in self.connections() for path in schemas(each).values()]
        return [path for path in dict.fromkeys([self.path, *attached]) if path]

    def is_large(self) -> bool:
        with refusing("it could not be read"):
            size = sum(os.path.getsize(path) for path in self.paths() if os.path.exists(path))
            for each in self.connections():
                private = (schema for schema, path in schemas(each).items() if path is None)
                size += sum(
                    pragma(each, "page_count", name) * pragma(each, "page_size", name) for name in private
                )
        return size > _LARGE_BYTES

    def contents(self) -> dict[str, SchemaItem]:
        items: dict[str, SchemaItem] = {}
        with refusing("it could not be read"), contextlib.ExitStack() as stack:
            connections = sorted(self.connections(), key=lambda each: not each.in_transaction)
            if not connections and self.path and os.path.exists(self.path):
                connections = [stack.enter_context(_connect(self.path))]
            read: set[str | None] = set()
            for connection in connections:
                for schema, path in schemas(connection).items():
                    if path is None or path not in read:
                        read.add(path)
                        prefix = "" if schema == "main" else f"{schema}."
                        for (kind, name), item in rows.outline(connection, schema).items():
                            items[f"{kind} `{prefix}{name}`"] = item
        return items

    def _version(self) -> str | None:
        """Hash each file's counters, size and time, and the image of each private schema.

        The size and the time are needed because writing to a blob changes no counter.
        """
        connections = self.connections()
        if any(each.in_transaction for each in connections) or (self.path and not connections):
            return None
        marks: list[Any] = []
        for connection in connections:
            for schema, path in schemas(connection).items():
                if path is None:
                    marks.append((schema, hashlib.sha256(rows.image(connection, schema)).hexdigest()))
                    continue
                marks.append((schema, path, id(connection), connection.total_changes))
                marks += [_counters(connection, schema), pragma(connection, "user_version", schema)]
                for status in map(os.stat, filter(os.path.exists, (path, f"{path}-wal"))):
                    marks.append((status.st_size, status.st_mtime_ns))
        return hashlib.sha256(ascii(marks).encode()).hexdigest()

    def _dump(self, files: bool) -> Any:
        # Read the counters before the images. Another process's commit between the two then counts as coming
        # after the dump.
        connections = self.connections()
        states = {id(each): _dump_connection(each) for each in connections}
        committed = {path: self._committed(path) for path in self.paths()} if files else {}
        for connection in connections:
            for schema, path in schemas(connection).items():
                if path in committed and has_uncommitted(connection, schema):
                    states[id(connection)]["pending"][schema] = rows.image(connection, schema)
        return {"files": committed, "connections": states}

    def _committed(self, path: str) -> bytes | None:
        """Return an image of what is committed in a file, or None if a large transaction of ours has locked it."""
        users = _connections_to(self.connections(), path)
        if users and not any(connection.in_transaction for connection, _ in users):
            return rows.image(*users[0])
        if not os.path.exists(path):
            return b""
        with _connect(path, 0 if users else _WAIT_SECONDS) as connection:
            try:
                return rows.image(connection)
            except library().OperationalError:
                if not users:
                    raise
                return None

    def _put_back(self, dumped: Any, shared: bool) -> str | None:
        pairs = paired(self.connections(), dumped["connections"])
        files = dict(dumped["files"])
        idle = []
        for connection, state in pairs:
            if _return_to_savepoint(connection, state):
                # The transaction has held the file's write lock all along, so nothing else can have changed it.
                for schema in state["pending"]:
                    files.pop(state["schemas"][schema], None)
            else:
                _roll_back(connection)
                idle.append((connection, state))
        if None in files.values():
            return (
                "a cell ended a large transaction, whose lock had kept the checkpoint from reading the file"
            )
        try:
            return _write(pairs, idle, files, shared)
        except library().OperationalError as error:
            if "is locked" not in str(error):
                raise
        _end_queries([connection for connection, _ in idle])
        return _write(pairs, idle, files, shared)


def _dump_connection(connection: Any) -> ConnectionState:
    """Record a connection's state, and create a savepoint if it is in a transaction."""
    listed, savepoint = schemas(connection), None
    if connection.in_transaction:
        savepoint = f"langcode_{uuid.uuid4().hex}"
        run(connection, f"SAVEPOINT {savepoint}")
    return {
        "id": id(connection),
        "schemas": listed,
        "savepoint": savepoint,
        "changes": connection.total_changes,
        "counters": {path: _counters(connection, schema) for schema, path in listed.items() if path},
        "private": {schema: rows.image(connection, schema) for schema, path in listed.items() if not path},
        "uncommitted": any(
            has_uncommitted(connection, schema) for schema, path in listed.items() if not path
        ),
        "pending": {},
    }


def _connections_to(connections: list[Any], path: str) -> list[tuple[Any, str]]:
    """Return the connections that have a file open, each with the schema name that it uses for the file."""
    return [(each, schema) for each in connections for schema, file in schemas(each).items() if file == path]


def _return_to_savepoint(connection: Any, state: ConnectionState | None) -> bool:
    """Roll back to the dump's savepoint. Returns False if there was none, or its transaction has ended."""
    if state is None or state["savepoint"] is None or not connection.in_transaction:
        return False
    try:
        run(connection, f"ROLLBACK TO {quoted(state['savepoint'])}")
    except library().OperationalError:
        return False
    return True


def _end_queries(connections: list[Any]) -> None:
    """End the connections' half-read queries, which keep tables from being dropped. The cursors stay usable."""
    # Before Python 3.11 the garbage collector cannot find the cursors, but `rollback` resets them.
    if sys.version_info < (3, 11):
        for connection in connections:
            run(connection, "BEGIN")
            library().Connection.rollback(connection)
        return
    for each in gc.get_referrers(*connections):
        if issubclass(type(each), library().Cursor):
            with contextlib.suppress(library().Error):
                library().Cursor.execute(each, "")


def _write(pairs: list[Any], idle: list[Any], files: dict[str, bytes], shared: bool) -> str | None:
    """Rewrite the files and private schemas that differ from the dump, and begin again the transactions that ended.

    Args:
        pairs: All the connections, each with its state in the dump or None.
        idle: Those of the pairs whose connection is not in a transaction.
        files: The image that each path should have.
        shared: Whether to leave a file alone if another connection may have committed to it.

    Returns:
        The reason why the undo is incomplete, or None.
    """
    work = [each for connection, state in idle for each in _stale_private(connection, state)]
    left: list[str] = []
    with contextlib.ExitStack() as stack:
        written = []
        for path, content in files.items():
            if not content and not os.path.exists(path):
                continue
            users = _connections_to([connection for connection, _ in idle], path)
            reader = users[0] if users else (stack.enter_context(_connect(path)), "main")
            if not rows.differs(*reader, content):
                continue
            sole_committers = _sole_committers(pairs, path)
            if shared and not sole_committers:
                left.append(path)
                continue
            writable = (each for each in (sole_committers if shared else users) if not is_read_only(*each))
            writer = next(writable, None) or (stack.enter_context(_connect(path)), "main")
            work.append((*writer, content))
            written.append(path)
        if reason := next(filter(None, (_why_incomplete(pairs, path) for path in left)), None):
            return reason
        writers = _rewrite(stack, work)
        for path in written:  # Check again for others' commits, now that we hold the write lock.
            if shared and not _sole_committers([pair for pair in pairs if pair[0] in writers], path):
                return f"another connection has committed to {path} too, so it was left as it is"
        for connection in writers:
            run(connection, "COMMIT")
    for connection, state in idle:
        if state and state["savepoint"]:
            if left and state["pending"]:
                return f"another connection has committed to {left[0]}, so the ended transaction was not reopened"
            _begin_again(connection, state)
            if state["uncommitted"]:
                reason = "its rows were restored, but those that had not been committed are now committed"
    return reason


def _stale_private(connection: Any, state: ConnectionState | None) -> Iterator[tuple[Any, str, bytes]]:
    """Yield a connection's private schemas that differ from the dump, each with the image that it should have.

    A connection that is newer than the dump has no `state`, and its private schemas should be empty.
    """
    images = state["private"] if state else {}
    if state:
        _attach(connection, state["schemas"])
    for schema in sorted({*images, *(name for name, path in schemas(connection).items() if not path)}):
        if rows.differs(connection, schema, images.get(schema, b"")):
            yield connection, schema, images.get(schema, b"")


def _rewrite(stack: contextlib.ExitStack, work: list[tuple[Any, str, bytes]]) -> list[Any]:
    """Write images to schemas, and return the connections to commit. `stack` rolls back any that do not commit."""
    writers = list({id(each): each for each, _, _ in work}.values())
    for connection in writers:
        for name, value in (("foreign_keys", 0), ("query_only", 0), ("ignore_check_constraints", 1)):
            stack.enter_context(with_pragma(connection, name, value))
        stack.callback(_roll_back, connection)
        run(connection, "BEGIN")
    for connection, schema, content in work:
        with rows.opened(content) as source:
            rows.rewrite(connection, schema, source)
    return writers


def _attach(connection: Any, wanted: dict[str, str | None]) -> None:
    """Attach and detach databases until the connection has exactly those that are wanted."""
    for schema, path in schemas(connection).items():
        if schema not in ("main", "temp") and (schema, path) not in wanted.items():
            run(connection, f"DETACH {quoted(schema)}")
    for schema, path in wanted.items():
        if schema != "temp" and schema not in schemas(connection):
            run(connection, f"ATTACH ? AS {quoted(schema)}", path or ":memory:")


def _begin_again(connection: Any, state: ConnectionState) -> None:
    """Recreate a transaction that was open at the dump, with its uncommitted rows and its savepoint."""
    run(connection, "BEGIN")
    try:
        for schema, content in state["pending"].items():
            with rows.opened(content) as source:
                rows.rewrite(connection, schema, source)
    except BaseException:
        _roll_back(connection)
        raise
    run(connection, f"SAVEPOINT {quoted(state['savepoint'])}")


def _open_since_dump(pairs: list[Any], path: str) -> Iterator[tuple[Any, str, tuple[int, int]]]:
    """Yield each connection that has had a file open since the dump, with its schema name and its counters then."""
    for connection, state in pairs:
        for _, schema in _connections_to([connection], path):
            if state and state["id"] == id(connection) and path in state["counters"]:
                yield connection, schema, state["counters"][path]


def _sole_committers(pairs: list[Any], path: str) -> list[tuple[Any, str]]:
    """Return the connections whose `data_version` shows that no other has committed to a file since the dump."""
    counted = _open_since_dump(pairs, path)
    return [(each, schema) for each, schema, then in counted if _counters(each, schema)[0] == then[0]]


def _why_incomplete(pairs: list[Any], path: str) -> str | None:
    """Return why leaving a file alone makes the undo incomplete, or None if the kernel surely did not write to it."""
    counted = list(_open_since_dump(pairs, path))
    if any(connection.total_changes != (state["changes"] if state else 0) for connection, state in pairs):
        return f"another connection has committed to {path} too, so it was left as it is"
    if not counted or any(_counters(each, schema)[1] != then[1] for each, schema, then in counted):
        return f"it cannot be told who changed {path}, so it was left as it is"
    return None
