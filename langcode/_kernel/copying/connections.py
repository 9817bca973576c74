"""Database connections in a copy. `kernel/databases/` does the work on each database.

A pickle holds a *handle*, such as a connection or an engine, as a description from which a new kernel makes another.
The kernel that a checkpoint is of uses the handle itself while that is open, and puts the content back through it.
That content is a record of its own, which is fetched only if the database has changed.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from typing import Any, NamedTuple

from ..databases import alchemy, duckdb, reconnecting, sqlite_rows
from ..databases.database import Database, refusing
from ..databases.finding import databases_of, held_by, is_connection
from ..databases.reaching import ConnectionSearch
from ..databases.sqlite import SQLite, is_half_read
from ..transfer.wire import Refusal
from .variables import is_a, library_class, portable_path

DEFAULT = "duckdb.sql"
"""The name under which a copy holds DuckDB's default connection, as if it were a variable."""
_SQLITE_ATTRIBUTES = ("row_factory", "text_factory", "isolation_level")
_SQLITE_PRAGMAS = ("foreign_keys", "recursive_triggers", "query_only")


class Described(NamedTuple):
    """A handle as a pickle holds it.

    Attributes:
        key: It is the same later only if this description is still true. None if that cannot be told.
        losses: What a handle that is made from the description lacks.
    """

    key: object
    description: dict[str, Any]
    losses: list[str]


_described: dict[int, Described] = {}
"""By the handle's id, from the latest checkpoint. It must not keep a connection open that a cell lets go of."""
_records: dict[object, dict[str, Any]] = {}
"""The records of the latest checkpoint's dumps, by what they are true of."""


class Describing:
    """Describes the handles that one copy meets.

    Attributes:
        versions: By the id of each open handle, its database as that handle alone sees it, and its version.
    """

    def __init__(self, *, is_saved: bool) -> None:
        self._is_saved = is_saved
        self._met: dict[int, Described] = {}
        self.versions: dict[int, tuple[Database, str | None]] = {}

    def describe(self, handle: Any) -> Described:
        """Raises `Refusal`. A database that has not changed since the last checkpoint is not dumped again."""
        if id(handle) not in self._met:
            self._met[id(handle)] = self._describe(handle)
        return self._met[id(handle)]

    def _describe(self, handle: Any) -> Described:
        if is_a(handle, _cursor_class()) and is_half_read(handle):
            raise Refusal("it holds a cursor with rows that have not been read")
        if not _owns_content(handle):  # Its description has the live connection or engine that does.
            losses = [] if is_a(handle, _cursor_class()) else reconnecting.losses(handle)
            return Described(None, reconnecting.describe(handle), losses)
        key, earlier = self._key(handle), _described.get(id(handle))
        if key is not None and earlier is not None and earlier.key == key and not self._is_saved:
            return earlier
        return Described(key, reconnecting.describe(handle), reconnecting.losses(handle))

    def _key(self, handle: Any) -> object:
        with refusing("its connection could not be read"):
            version = self.version_of(handle)
            if version is None:
                return None
            if is_a(handle, _sqlite_class()):  # Functions and settings change without the content.
                return type(handle), version, _read_options(handle), reconnecting.losses(handle)
            return type(handle), version, self.versions[id(handle)][0].path

    def version_of(self, handle: Any) -> str | None:
        """As `Database.version`. It is read once for each handle, since DuckDB reads every row for it."""
        if id(handle) not in self.versions:
            found = held_by(handle)
            if len(found) != 1:
                return None
            self.versions[id(handle)] = found[0], found[0].version()
        return self.versions[id(handle)][1]

    def dump_of(self, database: Database) -> bytes | None:
        """The dump in a description, if that has all of the database."""
        described = self._met.get(id(database.handles[0]))
        if described is None or len(database.handles) > 1 or database.paths():
            return None
        return described.description.get("dump")

    def finish(self, records: dict[object, dict[str, Any]]) -> None:
        """Keep what the next checkpoint can use again."""
        _described.clear()
        _described.update({key: each for key, each in self._met.items() if each.key is not None})
        _records.clear()
        _records.update(records)


def for_pickle(described: Described, root: str) -> dict[str, Any]:
    """As a buffer, a large dump is cut into the same pieces wherever it is, and so is stored once."""
    description = dict(described.description)
    if description.get("dump"):
        description["dump"] = pickle.PickleBuffer(description["dump"])
    if description.get("path"):
        description["path"] = portable_path(description["path"], root)
    return description


def at_path(description: dict[str, Any], path: str) -> dict[str, Any]:
    """The description of a handle to a file in the session's folder, which may have moved."""
    moved = {**description, "path": os.path.realpath(path)}
    if "url" in moved and not str(moved["url"].database).startswith("file:"):
        moved["url"] = moved["url"].set(database=moved["path"])
    return moved


def last_described(handle: Any) -> Described:
    """For telling whether variables are as they were. It dumps nothing, since content is compared apart."""
    if not _owns_content(handle):
        return Describing(is_saved=False).describe(handle)
    if id(handle) not in _described:
        raise Refusal("it has not been described")
    return _described[id(handle)]


def _owns_content(handle: Any) -> bool:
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
    """Whether a connection has a table, a view, a file or the like. Raises `Refusal`."""
    return any(database.paths() or database.contents() for database in held_by(connection))


def lacking(losses: list[str]) -> str:
    """What is said of a variable whose connections have been made anew."""
    return f"its connection comes back without {', '.join(dict.fromkeys(losses))}"


def handles_in(value: Any) -> list[Any]:
    """The connections, engines and sessions that a value holds at any depth."""
    return ConnectionSearch(value, is_connection).found


class HeldDatabase:
    """A database that was open at a checkpoint.

    Attributes:
        names: Those of the variables that held it.
        paths: Of the files that it had open.
        key: It is the same for another checkpoint only if the dump is. None if that cannot be told.
        record: The index of the record that has its dump, or None if it has none.
        refusal: Why it has none.
    """

    def __init__(self, database: Database, names: list[str], describing: Describing, files: bool) -> None:
        self.database, self.names, self.paths = database, names, database.paths()
        self.record: int | None = None
        self.refusal = ""
        self._files, self._connections = files, database.connections()
        owners = [each for each in database.handles if _owns_content(each)]
        versions = tuple((id(each), describing.version_of(each)) for each in owners)
        self._versions = [describing.versions.get(key, (database, None)) for key, _ in versions]
        self._sessions = alchemy.note(database.handles)
        is_known = all(version is not None for _, version in versions) and not self._sessions
        self.key = (versions, tuple(self.paths), files) if is_known else None

    def known_record(self) -> dict[str, Any] | None:
        """That of the last checkpoint, if the database has not changed since."""
        return _records.get(self.key)

    def dump(self, describing: Describing) -> bytes:
        """Raises `Refusal`."""
        return describing.dump_of(self.database) or self.database.dump(files=self._files)

    def open_handles(self) -> list[Any]:
        """An engine that has dropped its connections to a database in memory has lost that database."""
        database = self.database
        if not database.path and self._connections and not any(map(database.is_usable, self._connections)):
            return []
        return [each for each in database.handles if _is_open(each, database)]

    def has_changed(self) -> bool:
        """True also if that cannot be told."""
        if self.key is None or alchemy.note(self.database.handles):
            return True
        return any(database.version() != version for database, version in self._versions)

    def while_open(self) -> Database | None:
        """The database, as it is reached through those of its handles that are still open."""
        handles = self.open_handles()
        return type(self.database)(self.database.path, handles) if handles else None


def _is_open(handle: Any, database: Database) -> bool:
    if alchemy.is_alchemy(type(handle)):
        return not getattr(handle, "closed", False)
    return database.is_usable(handle)


class HeldConnections:
    """The handles of one checkpoint, which it keeps open."""

    def __init__(self, handles: dict[str, list[Any]], describing: Describing, files: bool) -> None:
        """`handles` has them by the name of a variable that holds them."""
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
            HeldDatabase(each, sorted(name for name in by_name if each in by_name[name]), describing, files)
            for each in databases
        ]

    def still_open(self) -> dict[int, Any]:
        """By id, the handles that a restore can use as they are."""
        found = {id(each): each for held in self.databases for each in held.open_handles()}
        for key, each in self.handles.items():
            if is_a(each, _cursor_class()) and id(each.connection) in found and _reset_cursor(each):
                found[key] = each
        return found

    def changed(self) -> list[HeldDatabase]:
        """The databases that are still open, and that may not be as they were."""
        return [each for each in self.databases if each.open_handles() and each.has_changed()]

    def has_open_default(self) -> bool:
        """Whether `duckdb.sql` had a connection, and that can be used as it is."""
        return self._default is not None and duckdb.DuckDB.is_usable(self._default)

    def put_back(
        self, dumps: dict[int, Any], changed: list[HeldDatabase], shared: list[str]
    ) -> dict[str, str]:
        """Put back what has changed, from the dumps by record. Gives the reason for each database that stays."""
        if self.has_open_default() and duckdb.default_connection() is not self._default:
            duckdb.library().set_default_connection(self._default)
        failed = {}
        for held in changed:
            reason: str | None = held.refusal
            if held.record is not None and (database := held.while_open()) is not None:
                is_shared = not set(held.paths).isdisjoint(shared)
                reason = database.put_back(dumps.pop(held.record), shared=is_shared)
            if reason:
                failed[", ".join(held.names)] = reason
        for key, options in self._options.items():
            with contextlib.suppress(sqlite_rows.library().Error):  # It is closed, and has been replaced.
                _write_options(self.handles[key], options)
        return failed


def _reset_cursor(cursor: Any) -> bool:
    """End a query that has been begun since the checkpoint, when it had none. False if the cursor is closed."""
    try:
        if _cursor_class().fetchone(cursor) is not None:
            _cursor_class().execute(cursor, "")
    except sqlite_rows.library().Error:
        return False
    return True


def set_default_aside() -> None:
    """Make `duckdb.sql` start afresh. Its connection stays open for whatever still refers to it."""
    library = sys.modules.get("duckdb")
    if hasattr(library, "set_default_connection") and duckdb.default_connection() is not None:
        duckdb.library().set_default_connection(closed := duckdb.library().connect())
        closed.close()
