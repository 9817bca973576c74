"""How a copy holds database connections and their content. `_kernel/databases/` does the work on each database.

A *handle* is a connection, a cursor, or a SQLAlchemy engine or session. A copy treats it in two ways:

- The pickle holds a description of the handle, from which a new kernel can make another (`HandleDescriber`).
- The kernel that took the copy keeps the handle itself (`HeldConnections`). If that is still open at a restore,
  the variable gets the same handle again, and the database's content is rewritten through it. The content is
  dumped into a record of its own, which a restore fetches only if the database has changed.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from typing import Any, NamedTuple

from ..databases import alchemy, duckdb, reconnecting, sqlite_rows
from ..databases.database import Database, refusing
from ..databases.finding import databases_in, databases_of, is_connection
from ..databases.sqlite import SQLite, is_half_read
from ..introspection import is_a, library_class, portable_path
from ..reachability import ValueSearch
from ..transfer.wire import Refusal

DEFAULT = "duckdb.sql"
"""The name under which a copy holds DuckDB's default connection, as if it were a variable. Saved states have it."""
_SQLITE_ATTRIBUTES = ("row_factory", "text_factory", "isolation_level")
_SQLITE_PRAGMAS = ("foreign_keys", "recursive_triggers", "query_only")


class DescribedHandle(NamedTuple):
    """What a pickle holds in the place of a handle.

    Attributes:
        key: If the handle has an equal key later, the description is still true. None if there is no way to tell.
        description: What `reconnecting.reconnect` needs to make another handle.
        losses: What that handle would lack, such as "the function `twice`".
    """

    key: object
    description: dict[str, Any]
    losses: list[str]


_described: dict[int, DescribedHandle] = {}
"""The latest checkpoint's descriptions, by the handle's id. Holding the handle itself would keep it from closing."""
_records: dict[object, dict[str, Any]] = {}
"""The records of the latest checkpoint's database dumps, by `HeldDatabase.key`."""


class HandleDescriber:
    """Describes the handles that are found while one copy is taken.

    Attributes:
        versions: For each open handle, by its id: the database as seen through that handle alone, and its
            version.
    """

    def __init__(self, *, is_saved: bool) -> None:
        self._is_saved = is_saved
        self._described_now: dict[int, DescribedHandle] = {}
        self.versions: dict[int, tuple[Database, str | None]] = {}

    def describe(self, handle: Any) -> DescribedHandle:
        """Describe a handle, or raise `Refusal`. If its database is unchanged, the last description is reused."""
        if id(handle) not in self._described_now:
            self._described_now[id(handle)] = self._describe(handle)
        return self._described_now[id(handle)]

    def _describe(self, handle: Any) -> DescribedHandle:
        if is_a(handle, _cursor_class()) and is_half_read(handle):
            raise Refusal("it holds a cursor with rows that have not been read")
        # Its description refers to the connection or engine, which is described in turn.
        if not _owns_content(handle):
            losses = [] if is_a(handle, _cursor_class()) else reconnecting.losses(handle)
            return DescribedHandle(None, reconnecting.describe(handle), losses)
        key, earlier = self._key(handle), _described.get(id(handle))
        if key is not None and earlier is not None and earlier.key == key and not self._is_saved:
            return earlier
        return DescribedHandle(key, reconnecting.describe(handle), reconnecting.losses(handle))

    def _key(self, handle: Any) -> object:
        with refusing("its connection could not be read"):
            version = self.version_of(handle)
            if version is None:
                return None
            # Its functions and settings can change while its content stays the same.
            if is_a(handle, _sqlite_class()):
                return type(handle), version, _read_options(handle), reconnecting.losses(handle)
            return type(handle), version, self.versions[id(handle)][0].path

    def version_of(self, handle: Any) -> str | None:
        """Return the `Database.version` of a handle's database. It is cached, since DuckDB reads every row for it."""
        if id(handle) not in self.versions:
            found = databases_in(handle)
            if len(found) != 1:
                return None
            self.versions[id(handle)] = found[0], found[0].version()
        return self.versions[id(handle)][1]

    def dump_of(self, database: Database) -> bytes | None:
        """Return the dump that was made for a handle's description, if that covers the whole database.

        It does for a database that is entirely in memory and has a single handle.
        """
        described = self._described_now.get(id(database.handles[0]))
        if described is None or len(database.handles) > 1 or database.paths():
            return None
        return described.description.get("dump")

    def finish(self, records: dict[object, dict[str, Any]]) -> None:
        """Keep this checkpoint's descriptions and the records of its dumps, for the next checkpoint to reuse."""
        _described.clear()
        _described.update({key: each for key, each in self._described_now.items() if each.key is not None})
        _records.clear()
        _records.update(records)


def for_pickle(described: DescribedHandle, root: str) -> dict[str, Any]:
    """Return a handle's description in the form that is pickled.

    A path in the session's folder becomes relative. The dump becomes a separate buffer, so that a large one is
    cut into the same pieces in every record that has it, and the host stores it once.
    """
    description = dict(described.description)
    if description.get("dump"):
        description["dump"] = pickle.PickleBuffer(description["dump"])
    if description.get("path"):
        description["path"] = portable_path(description["path"], root)
    return description


def with_path(description: dict[str, Any], path: str) -> dict[str, Any]:
    """Return a description with another path for its file, as when a state is loaded in another folder."""
    moved = {**description, "path": os.path.realpath(path)}
    if "url" in moved and not str(moved["url"].database).startswith("file:"):
        moved["url"] = moved["url"].set(database=moved["path"])
    return moved


def last_described(handle: Any) -> DescribedHandle:
    """Return a handle's description from the latest checkpoint, or raise `Refusal` if it had none.

    A restore uses this when it pickles variables to see whether they have changed. Nothing is dumped, because the
    content of databases is compared separately.
    """
    if not _owns_content(handle):
        return HandleDescriber(is_saved=False).describe(handle)
    if id(handle) not in _described:
        raise Refusal("it holds a connection that the latest checkpoint did not have")
    return _described[id(handle)]


def _owns_content(handle: Any) -> bool:
    """Whether a handle's description includes the database. A cursor's, for example, only refers to its connection."""
    return not is_a(handle, (_cursor_class(), alchemy.connection_class(), alchemy.session_class()))


def _sqlite_class() -> Any:
    return library_class("sqlite3", "Connection")


def _cursor_class() -> Any:
    return library_class("sqlite3", "Cursor")


def _read_options(connection: Any) -> dict[str, Any]:
    pragmas = {name: sqlite_rows.pragma(connection, name) for name in _SQLITE_PRAGMAS}
    return {**pragmas, **{name: getattr(connection, name) for name in _SQLITE_ATTRIBUTES}}


def _write_options(connection: Any, options: dict[str, Any]) -> None:
    for name, present in _read_options(connection).items():
        if present != options[name] and name in _SQLITE_PRAGMAS:
            sqlite_rows.run(connection, f"PRAGMA {name} = {options[name]:d}")
        elif present != options[name]:
            setattr(connection, name, options[name])


def has_content(connection: Any) -> bool:
    """Whether a connection has a file, or any table, view or the like. Raises `Refusal` if it cannot be read."""
    return any(database.paths() or database.contents() for database in databases_in(connection))


def describe_losses(losses: list[str]) -> str:
    """Return the reason to report for a variable whose connection lacks these things once it is made anew."""
    return f"its connection comes back without {', '.join(dict.fromkeys(losses))}"


def handles_in(value: Any) -> list[Any]:
    """Return the connections, engines and sessions that a value holds at any depth."""
    return ValueSearch(value, is_connection).found


class HeldDatabase:
    """A database that was open when a checkpoint was taken.

    Attributes:
        names: The variables that held a handle to the database.
        paths: The files that the database had open.
        key: If a later checkpoint gets an equal key, it can reuse the dump. None if there is no way to tell.
        record: The index of the record that has the dump, or None if the database could not be dumped.
        refusal: Why the database could not be dumped.
    """

    def __init__(self, database: Database, names: list[str], describer: HandleDescriber, files: bool) -> None:
        self.database, self.names, self.paths = database, names, database.paths()
        self.record: int | None = None
        self.refusal = ""
        self._files, self._connections = files, database.connections()
        owners = [each for each in database.handles if _owns_content(each)]
        versions = tuple((id(each), describer.version_of(each)) for each in owners)
        self._versions = [describer.versions.get(key, (database, None)) for key, _ in versions]
        self._sessions = alchemy.open_transactions(database.handles)
        is_known = all(version is not None for _, version in versions) and not self._sessions
        self.key = (versions, tuple(self.paths), files) if is_known else None

    def known_record(self) -> dict[str, Any] | None:
        """Return the record of the last checkpoint's dump, if the database has not changed since."""
        return _records.get(self.key)

    def dump(self, describer: HandleDescriber) -> bytes:
        """Dump the database, or raise `Refusal`."""
        return describer.dump_of(self.database) or self.database.dump(files=self._files)

    def open_handles(self) -> list[Any]:
        """Return the handles that still lead to the database.

        A database in memory is gone once all its connections are closed, even though its engine can connect
        again.
        """
        database = self.database
        if not database.path and self._connections and not any(map(database.is_usable, self._connections)):
            return []
        return [each for each in database.handles if _is_open(each, database)]

    def has_changed(self) -> bool:
        """Whether the database has changed since the checkpoint. True also if there is no way to tell."""
        if self.key is None or alchemy.open_transactions(self.database.handles):
            return True
        return any(database.version() != version for database, version in self._versions)

    def through_open_handles(self) -> Database | None:
        """Return a `Database` that uses only the handles that are still open, or None if all are closed."""
        handles = self.open_handles()
        return type(self.database)(self.database.path, handles) if handles else None


def _is_open(handle: Any, database: Database) -> bool:
    if alchemy.is_alchemy(type(handle)):
        return not getattr(handle, "closed", False)
    return database.is_usable(handle)


class HeldConnections:
    """All the handles and databases of one checkpoint. It refers to the handles, so they stay open."""

    def __init__(self, handles: dict[str, list[Any]], describer: HandleDescriber, files: bool) -> None:
        """`handles` maps a variable's name to the handles in its value."""
        self.handles = {id(each): each for found in handles.values() for each in found}
        self._default = next(iter(handles.get(DEFAULT, ())), None)
        self._options = {
            key: _read_options(each)
            for key, each in self.handles.items()
            if is_a(each, _sqlite_class()) and SQLite.is_usable(each)
        }
        by_name = databases_of({name: handles_in(found) for name, found in handles.items()})
        databases = {id(each): each for found in by_name.values() for each in found}.values()
        self.databases = [
            HeldDatabase(each, sorted(name for name in by_name if each in by_name[name]), describer, files)
            for each in databases
        ]

    def still_open(self) -> dict[int, Any]:
        """Return the handles that a restore can reuse, by id."""
        found = {id(each): each for held in self.databases for each in held.open_handles()}
        for key, each in self.handles.items():
            if is_a(each, _cursor_class()) and id(each.connection) in found and _reset_cursor(each):
                found[key] = each
        return found

    def forget_dropped_locks(self, latest: HeldConnections) -> bool:
        """Stop holding the connections that lock a file and that `latest` lacks. Returns whether there were any.

        A restore then treats them as closed, and connects again.
        """
        dropped = [
            each
            for each in self.databases
            if each.paths and latest.handles.keys().isdisjoint(map(id, each.database.handles))
            if any(getattr(connection, "in_transaction", True) for connection in each.database.connections())
        ]
        keys = {id(handle) for each in dropped for handle in each.database.handles} - {id(self._default)}
        keys.update(
            key
            for key, each in self.handles.items()
            if is_a(each, _cursor_class()) and id(each.connection) in keys
        )
        self.databases = [each for each in self.databases if each not in dropped]
        self.handles = {key: each for key, each in self.handles.items() if key not in keys}
        self._options = {key: each for key, each in self._options.items() if key not in keys}
        return bool(dropped)

    def changed(self) -> list[HeldDatabase]:
        """Return the databases that are still open and may have changed since the checkpoint."""
        return [each for each in self.databases if each.open_handles() and each.has_changed()]

    def has_open_default(self) -> bool:
        """Whether DuckDB had a default connection at the checkpoint, and that connection is still open."""
        return self._default is not None and duckdb.DuckDB.is_usable(self._default)

    def put_back(
        self, dumps: dict[int, Any], changed: list[HeldDatabase], shared: list[str]
    ) -> dict[str, str]:
        """Restore the content of the changed databases, and the options of the SQLite connections.

        Args:
            dumps: The dumps of the changed databases, by the index of their record.
            changed: The databases to restore.
            shared: The paths of databases that a process outside the cells may have written.

        Returns:
            For each database that was not restored, the names of its variables and the reason.
        """
        if self.has_open_default() and duckdb.default_connection() is not self._default:
            duckdb.library().set_default_connection(self._default)
        failed = {}
        for held in changed:
            reason: str | None = held.refusal
            if held.record is not None and (database := held.through_open_handles()) is not None:
                is_shared = not set(held.paths).isdisjoint(shared)
                reason = database.put_back(dumps.pop(held.record), shared=is_shared)
            if reason:
                failed[", ".join(held.names)] = reason
        for key, options in self._options.items():
            # The connection is closed, and the restore has made a new one.
            with contextlib.suppress(sqlite_rows.library().Error):
                _write_options(self.handles[key], options)
        return failed


def _reset_cursor(cursor: Any) -> bool:
    """End any query that a cursor has begun since the checkpoint, when it had none. False if the cursor is closed."""
    try:
        if _cursor_class().fetchone(cursor) is not None:
            _cursor_class().execute(cursor, "")
    except sqlite_rows.library().Error:
        return False
    return True


def reset_default_connection() -> None:
    """Make `duckdb.sql` open a new connection on its next use. The old one stays open for whatever refers to it."""
    library = sys.modules.get("duckdb")
    if hasattr(library, "set_default_connection") and duckdb.default_connection() is not None:
        duckdb.library().set_default_connection(closed := duckdb.library().connect())
        closed.close()
