"""A SQLite database, and the transactions of the kernel's connections to it.

A dump holds an image of each file as it is committed, and of each connection's private schemas: `temp`, and those
in memory. A transaction that is open gets a savepoint, so that it can go back exactly for as long as it lasts. In
case a cell ends it, the dump also has the files as that transaction sees them.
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
from .database import Database, Item, paired, quoted, refusing
from .sqlite_rows import library, pragma, run, schemas

_WAIT_SECONDS = 2.0
_BUSY_OR_LOCKED = (5, 6)
_LARGE_BYTES = 64 << 20

Note = dict[str, Any]
"""Of one connection: its `id` and `schemas`, the images of the `private` ones and whether they have `uncommitted`
rows, its `savepoint`, the images of files as they are `pending` in its transaction, its number of `changes`, and
by path the `counters` of each file."""


def address(path: str, mode: str) -> str:
    """A URI for a file, with which SQLite will not create it."""
    return f"{pathlib.Path(path).as_uri()}?mode={mode}"


def _connect(path: str, timeout: float = _WAIT_SECONDS) -> Any:
    """A connection of our own, for a `with` block."""
    return contextlib.closing(library().connect(address(path, "rw"), timeout, uri=True, isolation_level=None))


def is_read_only(connection: Any, schema: str = "main") -> bool:
    """SQLite tells only by refusing a write, so this begins one that changes nothing."""
    if connection.in_transaction:  # The write's lock would stay until its end.
        return False
    with _setting(connection, "busy_timeout", 0), _setting(connection, "query_only", 0):
        run(connection, "BEGIN")
        try:
            run(connection, f"PRAGMA {quoted(schema)}.incremental_vacuum(1)")
        except library().OperationalError as error:
            return "readonly" in str(error)
        finally:
            _roll_back(connection)
    return False


def is_half_read(cursor: Any) -> bool:
    """A cursor lets go of its statement with the last row. Before Python 3.11 that cannot be seen."""
    if cursor.description is None:
        return False
    return sys.version_info < (3, 11) or any(
        type(each).__name__ == "Statement" for each in gc.get_referents(cursor)
    )


@contextlib.contextmanager
def _setting(connection: Any, name: str, value: int) -> Iterator[None]:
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


def _has_uncommitted(connection: Any, schema: str) -> bool:
    """Whether a transaction has written to a schema. Only a backup tells, by saying that it would have to wait."""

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
    """The first changes when another connection commits, and the second with any definition."""
    return pragma(connection, "data_version", schema), pragma(connection, "schema_version", schema)


class SQLite(Database):
    """See `Database`."""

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

    def contents(self) -> dict[str, Item]:
        items: dict[str, Item] = {}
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
        """A blob can be written without any counter's changing, so a file's size and time count too."""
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
        # The counters come first. A commit that falls between them and an image then counts as a later one.
        connections = self.connections()
        notes = {id(each): _note(each) for each in connections}
        committed = {path: self._committed(path) for path in self.paths()} if files else {}
        for connection in connections:
            for schema, path in schemas(connection).items():
                if path in committed and _has_uncommitted(connection, schema):
                    notes[id(connection)]["pending"][schema] = rows.image(connection, schema)
        return {"files": committed, "connections": notes}

    def _committed(self, path: str) -> bytes | None:
        """None if a large transaction of the kernel's has locked all readers out."""
        users = _users(self.connections(), path)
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
        for connection, note in pairs:
            if _return_to_savepoint(connection, note):
                for schema in note["pending"]:  # It has held the file's lock all along.
                    files.pop(note["schemas"][schema], None)
            else:
                _roll_back(connection)
                idle.append((connection, note))
        if None in files.values():
            return "a transaction that was open has been ended, and what came before it could not be read"
        try:
            return _write(pairs, idle, files, shared)
        except library().OperationalError as error:
            if "is locked" not in str(error):
                raise
        _end_queries([connection for connection, _ in idle])
        return _write(pairs, idle, files, shared)


def _note(connection: Any) -> Note:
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
            _has_uncommitted(connection, schema) for schema, path in listed.items() if not path
        ),
        "pending": {},
    }


def _users(connections: list[Any], path: str) -> list[tuple[Any, str]]:
    """The connections that have a file open, each with its name for it."""
    return [(each, schema) for each in connections for schema, file in schemas(each).items() if file == path]


def _return_to_savepoint(connection: Any, note: Note | None) -> bool:
    """False if the transaction that was open at the dump has ended, or there was none."""
    if note is None or note["savepoint"] is None or not connection.in_transaction:
        return False
    try:
        run(connection, f"ROLLBACK TO {quoted(note['savepoint'])}")
    except library().OperationalError:
        return False
    return True


def _end_queries(connections: list[Any]) -> None:
    """A half-read query keeps tables from being dropped. Its cursor stays usable."""
    if sys.version_info < (3, 11):  # Its cursors cannot be searched for, but its `rollback` resets them.
        for connection in connections:
            run(connection, "BEGIN")
            library().Connection.rollback(connection)
        return
    for each in gc.get_referrers(*connections):
        if issubclass(type(each), library().Cursor):
            with contextlib.suppress(library().Error):
                library().Cursor.execute(each, "")


def _write(pairs: list[Any], idle: list[Any], files: dict[str, bytes], shared: bool) -> str | None:
    """Rewrite all that differs. `idle` has those of the connections and notes that are in no transaction."""
    work = [each for connection, note in idle for each in _stale_private(connection, note)]
    left: list[str] = []
    with contextlib.ExitStack() as stack:
        written = []
        for path, content in files.items():
            if not content and not os.path.exists(path):
                continue
            users = _users([connection for connection, _ in idle], path)
            reader = users[0] if users else (stack.enter_context(_connect(path)), "main")
            if not rows.differs(*reader, content):
                continue
            witnesses = _witnesses(pairs, path)
            if shared and not witnesses:
                left.append(path)
                continue
            writable = (each for each in (witnesses if shared else users) if not is_read_only(*each))
            writer = next(writable, None) or (stack.enter_context(_connect(path)), "main")
            work.append((*writer, content))
            written.append(path)
        if reason := next(filter(None, (_own_writes(pairs, path) for path in left)), None):
            return reason
        writers = _rewrite(stack, work)
        for path in written:  # Again, now that we hold the lock.
            if shared and not _witnesses([pair for pair in pairs if pair[0] in writers], path):
                return f"another connection has committed to {path} too, so it was left as it is"
        for connection in writers:
            run(connection, "COMMIT")
    for connection, note in idle:
        if note and note["savepoint"]:
            if left and note["pending"]:
                return f"another connection has committed to {left[0]}, so an open transaction stays ended"
            _begin_again(connection, note)
            if note["uncommitted"]:
                reason = "its rows are back, but those that had not been committed now are"
    return reason


def _stale_private(connection: Any, note: Note | None) -> Iterator[tuple[Any, str, bytes]]:
    """The private schemas that differ, each with its image. A connection made since the dump had nothing."""
    images = note["private"] if note else {}
    if note:
        _attach(connection, note["schemas"])
    for schema in sorted({*images, *(name for name, path in schemas(connection).items() if not path)}):
        if rows.differs(connection, schema, images.get(schema, b"")):
            yield connection, schema, images.get(schema, b"")


def _rewrite(stack: contextlib.ExitStack, work: list[tuple[Any, str, bytes]]) -> list[Any]:
    """Write images to schemas, and give the connections to commit. The stack rolls back those that are not."""
    writers = list({id(each): each for each, _, _ in work}.values())
    for connection in writers:
        for name, value in (("foreign_keys", 0), ("query_only", 0), ("ignore_check_constraints", 1)):
            stack.enter_context(_setting(connection, name, value))
        stack.callback(_roll_back, connection)
        run(connection, "BEGIN")
    for connection, schema, content in work:
        with rows.opened(content) as source:
            rows.rewrite(connection, schema, source)
    return writers


def _attach(connection: Any, wanted: dict[str, str | None]) -> None:
    """Attach and detach databases until the connection has those that are wanted."""
    for schema, path in schemas(connection).items():
        if schema not in ("main", "temp") and (schema, path) not in wanted.items():
            run(connection, f"DETACH {quoted(schema)}")
    for schema, path in wanted.items():
        if schema != "temp" and schema not in schemas(connection):
            run(connection, f"ATTACH ? AS {quoted(schema)}", path or ":memory:")


def _begin_again(connection: Any, note: Note) -> None:
    run(connection, "BEGIN")
    try:
        for schema, content in note["pending"].items():
            with rows.opened(content) as source:
                rows.rewrite(connection, schema, source)
    except BaseException:
        _roll_back(connection)
        raise
    run(connection, f"SAVEPOINT {quoted(note['savepoint'])}")


def _counted(pairs: list[Any], path: str) -> Iterator[tuple[Any, str, tuple[int, int]]]:
    """The connections that have had a file open since the dump, each with its name for it and its counters then."""
    for connection, note in pairs:
        for _, schema in _users([connection], path):
            if note and note["id"] == id(connection) and path in note["counters"]:
                yield connection, schema, note["counters"][path]


def _witnesses(pairs: list[Any], path: str) -> list[tuple[Any, str]]:
    """The connections which know that every commit to a file since the dump was their own."""
    counted = _counted(pairs, path)
    return [(each, schema) for each, schema, then in counted if _counters(each, schema)[0] == then[0]]


def _own_writes(pairs: list[Any], path: str) -> str | None:
    """Why the undo is not complete when a file is left alone, unless the kernel surely did not write it."""
    counted = list(_counted(pairs, path))
    if any(connection.total_changes != (note["changes"] if note else 0) for connection, note in pairs):
        return f"another connection has committed to {path} too, so it was left as it is"
    if not counted or any(_counters(each, schema)[1] != then[1] for each, schema, then in counted):
        return f"it cannot be told who changed {path}, so it was left as it is"
    return None
