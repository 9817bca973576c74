"""Letting go of the database files that have been opened since a checkpoint, so that those files can go back."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from ..databases import alchemy, duckdb, duckdb_rows, sqlite_rows
from ..databases.database import Database, quoted
from ..databases.finding import databases_of
from ..files.descriptors import Descriptor
from .connections import HeldConnections

HAS_DESCRIPTORS = sys.platform != "win32"
"""Whether the files of databases are among the descriptors. On Windows they are opened as handles."""
_JOURNALS = ("", "-journal", "-wal", "-shm", ".wal")


def close_new(found: list[Any], held: HeldConnections | None, opened: set[Descriptor]) -> set[int]:
    """Close those of the handles that are new and have a file, and return their ids.

    A database in memory is left to whatever holds it, such as a preview's outcome. `opened` has the new descriptors.
    """
    older = [each for database in held.databases for each in database.database.handles] if held else []
    old_ids = {*map(id, older), *map(id, alchemy.connections_of(older))}
    old_paths = {path for database in held.databases for path in database.paths} if held else set()
    closed, rest = set(), []
    for handle in (each for each in found if id(each) not in old_ids):
        engines = alchemy.engines_of(handle) if alchemy.is_alchemy(type(handle)) else []
        if any(id(engine) in old_ids for engine in engines):  # It may hold the old engine in a transaction.
            with contextlib.suppress(Exception):
                handle.close()
            closed.add(id(handle))
        else:
            rest.append(handle)
    for database in databases_of({"": rest}).get("", []):
        paths = database.paths()
        # A connection may also be an older one that only a library had, as long as it is to another file.
        is_opened_since = descriptors_of(paths, opened) if HAS_DESCRIPTORS else paths
        if is_opened_since or old_paths.intersection(paths):
            closed.update(map(id, database.handles))
            database.close()
    return closed


def descriptors_of(paths: list[str], descriptors: set[Descriptor]) -> set[Descriptor]:
    """Those that are of these databases' files, or of their journals."""
    files = set()
    for path in (path + suffix for path in paths for suffix in _JOURNALS):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            files.add((status.st_dev, status.st_ino))
    return {each for each in descriptors if each[1:] in files}


def detach_new(held: HeldConnections) -> list[str]:
    """Detach the files that have been attached since. Returns the paths of the databases that stay open."""
    paths = set()
    for each in held.databases:
        if (database := each.while_open()) is not None:
            for connection in database.connections() if set(database.paths()) - set(each.paths) else ():
                with contextlib.suppress(Exception):  # The file is then left alone, and its descriptor named.
                    _detach(database, connection, each.paths)
            if (
                database.connections()
            ):  # An idle engine has no file open, so its file can go back as any other.
                paths.update(database.paths())
    return sorted(paths)


def _detach(database: Database, connection: Any, kept: list[str]) -> None:
    """A transaction that uses the file would stand in the way. The restore opens again one that was open."""
    if database.kind == "sqlite":
        connection.rollback()
        for name, path in sqlite_rows.schemas(connection).items():
            if path and path not in kept:
                sqlite_rows.run(connection, f"DETACH {quoted(name)}")
        return
    with contextlib.suppress(duckdb.library().Error):
        connection.rollback()
    catalogs = duckdb.catalogs(connection)
    duckdb_rows.run(connection, f"USE {quoted(next(iter(catalogs)))}")
    for name, catalog in catalogs.items():
        if catalog.path and catalog.path not in kept:
            duckdb_rows.run(connection, f"DETACH {quoted(name)}")
