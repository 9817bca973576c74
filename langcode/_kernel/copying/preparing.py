"""The first step of a restore: kill the processes, and close the files and databases, that are newer than the copy.

This comes before the host restores the files, since a process or an open file could write to them afterwards.
"New" here always means started or opened after the checkpoint.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import re
import sys
from typing import Any, TypedDict

from ..databases import alchemy, duckdb, duckdb_rows, sqlite_rows
from ..databases.database import Database, quoted
from ..databases.finding import databases_of
from ..files.descriptors import Descriptor, open_for_writing
from ..introspection import find_inside, get_shell, is_a, library_class, user_variables
from ..reachability import inert_arguments
from . import open_files
from .activity import Lineage
from .connections import HeldConnections, handles_in
from .groups import held_by_last_error
from .holding import HeldCheckpoint, kernel_tracker

_HAS_DESCRIPTORS = sys.platform != "win32"
"""Whether an open database's file shows among the file descriptors. On Windows it is opened as a system handle."""
_DATABASE_SUFFIXES = ("", "-journal", "-wal", "-shm", ".wal")
"""The endings that give the paths of a database's own file, and of the logs that SQLite and DuckDB keep beside it."""


class StillOpen(TypedDict):
    """The real paths of the files that stay open for writing through a restore.

    Attributes:
        plain: The files of ordinary file objects and of logging handlers.
        databases: The files of open databases.
    """

    plain: list[str]
    databases: list[str]


@inert_arguments
def prepare_restore(copy: str, root: str | None, lineage: Lineage, is_attached: bool) -> StillOpen:
    """Prepare the kernel for restoring a copy.

    Args:
        copy: The copy's name.
        root: The session's folder, if the host knows it.
        lineage: From the copy's manifest.
        is_attached: Whether the kernel belongs to someone else, such as the user of a notebook.

    Raises:
        Refusal: If the restore might undo another client's cell. Nothing has been touched.
    """
    tracker = kernel_tracker()
    tracker.begin_request(root)
    tracker.clients.check(lineage, is_attached)
    held = tracker.held.get(copy)
    descriptors = open_files.flush_all()
    if held is None:  # The copy is from another kernel, so none of the variables here will stay.
        if descriptors or not _HAS_DESCRIPTORS:
            _close_new_handles(
                handles_in(list(user_variables(get_shell().user_ns).values())), None, descriptors
            )
        if open_files.writers(descriptors):
            _drop_variables({})
        return {"plain": [], "databases": []}
    others = [each for each in tracker.held.values() if each is not held]
    for pid, name in held.background.end_new_processes(list(held.values.values())).items():
        for other in others:
            if pid in other.background.pids:
                other.ended.append(name)
    databases = _detach_new(held.connections) if held.connections else []
    opened = descriptors - held.descriptors
    if opened or not _HAS_DESCRIPTORS or (held.connections and held.connections.databases):
        _close_new_databases(held, others, opened)
    _close_new_files(held, others)
    files = [open_files.find(each, tracker.root) for each in held.files]
    files += [handler.stream for handler in _log_handlers() if "a" in handler.mode]
    paths = {open_files.path_of(file) for file in files if file is not None and file.writable()}
    return {"plain": sorted(filter(None, paths)), "databases": databases}


def left_open(held: HeldCheckpoint) -> list[str]:
    """Return the paths of the new files that `prepare_restore` could not close, and that are still open for writing."""
    numbers = sorted(number for number, _, _ in held.unclosed & open_for_writing())
    links = {number: f"/proc/self/fd/{number}" for number in numbers}
    return [
        os.path.realpath(link) if os.path.exists(link) else f"descriptor {n}" for n, link in links.items()
    ]


def _close_new_databases(held: HeldCheckpoint, others: list[HeldCheckpoint], opened: set[Descriptor]) -> None:
    """Find and close the new connections to files. The `others` checkpoints lose the values that used them."""
    shell, reached = get_shell(), held.reached()
    variables = user_variables(shell.user_ns).items()
    values = [value for name, value in variables if name in reached or held.ids.get(name) != id(value)]
    values += [list(other.connections.handles.values()) for other in others if other.connections]
    values += [list(shell.history_manager.output_hist.values()), held_by_last_error()]
    values += [list(vars(module).values()) for module in kernel_tracker().local_modules().values()]
    if closed := _close_new_handles(
        handles_in([values, duckdb.default_connection()]), held.connections, opened
    ):
        for other in others:
            other.values = {
                name: value
                for name, value in other.values.items()
                if closed.isdisjoint(map(id, handles_in(value))) and not _has_dead_relation(value)
            }


def _has_dead_relation(value: Any) -> bool:
    """Whether a value holds a DuckDB relation whose connection is closed. Only using the relation shows that."""
    try:
        for relation in find_inside([value], library_class("duckdb", "DuckDBPyRelation")):
            relation.limit(0)
    except Exception:
        return True
    return False


def _close_new_handles(found: list[Any], held: HeldConnections | None, opened: set[Descriptor]) -> set[int]:
    """Close the new handles among `found` that have a database file open, and return their ids.

    A new database in memory stays open, since something such as a preview's outcome may still need it. `opened`
    has the new file descriptors.
    """
    older = [each for database in held.databases for each in database.database.handles] if held else []
    old_ids = {*map(id, older), *map(id, alchemy.connections_of(older))}
    old_paths = {path for database in held.databases for path in database.paths} if held else set()
    closed, rest = set(), []
    for handle in (each for each in found if id(each) not in old_ids):
        engines = alchemy.engines_of(handle) if alchemy.is_alchemy(type(handle)) else []
        # A new session on an old engine may hold a transaction open.
        if any(id(engine) in old_ids for engine in engines):
            with contextlib.suppress(Exception):
                handle.close()
            closed.add(id(handle))
        else:
            rest.append(handle)
    for database in databases_of({"": rest}).get("", []):
        paths = database.paths()
        # A handle that the checkpoint did not know may still be old, if only a library held it then. It stays
        # open unless its file was opened later, or is one that the restore will write.
        is_opened_since = _descriptors_of(paths, opened) if _HAS_DESCRIPTORS else paths
        if is_opened_since or old_paths.intersection(paths):
            closed.update(map(id, database.handles))
            database.close()
    return closed


def _descriptors_of(paths: list[str], descriptors: set[Descriptor]) -> set[Descriptor]:
    """Return those of the descriptors that belong to the databases at these paths, or to their logs."""
    files = set()
    for path in (path + suffix for path in paths for suffix in _DATABASE_SUFFIXES):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            files.add((status.st_dev, status.st_ino))
    return {each for each in descriptors if each[1:] in files}


def _detach_new(held: HeldConnections) -> list[str]:
    """Detach the files that were attached after the checkpoint. Returns the paths of the databases that stay open."""
    paths = set()
    for each in held.databases:
        if (database := each.through_open_handles()) is not None:
            if set(database.paths()) - set(each.paths):
                for connection in database.connections():
                    # If this fails, the file stays attached and the restore leaves its bytes alone.
                    with contextlib.suppress(Exception):
                        _detach(database, connection, each.paths)
            # An idle SQLAlchemy engine has no file open, so its file can be restored like any other file.
            if database.connections():
                paths.update(database.paths())
    return sorted(paths)


def _detach(database: Database, connection: Any, kept: list[str]) -> None:
    """Detach every file but those in `kept` from a connection.

    Its transaction is rolled back first, as it may be using such a file. If a transaction was open at the
    checkpoint, the restore begins it again.
    """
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


def _close_new_files(held: HeldCheckpoint, others: list[HeldCheckpoint]) -> None:
    """Close the new files that are open for writing. The `others` checkpoints lose the values that held them.

    New variables are deleted first, so that an object such as a `ZipFile` can finish its file before that is
    closed.
    """

    databases = (
        [path for each in held.connections.databases for path in each.paths] if held.connections else []
    )
    databases.append(str(get_shell().history_manager.hist_file))

    def new_descriptors() -> set[Descriptor]:
        opened = open_for_writing() - held.descriptors
        return opened - _descriptors_of(
            databases, opened
        )  # A database that stays open may open its logs at any time.

    if writers := set(map(id, open_files.writers(new_descriptors()))):
        for other in others:
            other.values = {
                name: value
                for name, value in other.values.items()
                if writers.isdisjoint(map(id, find_inside([value], io.IOBase.__base__)))
            }
        _drop_variables(held.ids)
        _close(open_files.writers(new_descriptors()))
    if (
        sys.platform != "win32" and new_descriptors()
    ):  # What is left was opened by compiled code, which closes the file when its object is freed.
        _drop_variables(held.ids)
        _forget_results()
        kept = set(map(id, held.values.values()))
        if new_descriptors():
            for other in others:
                other.values = {name: value for name, value in other.values.items() if id(value) in kept}
                gc.collect()
        held.unclosed |= new_descriptors()


def _close(files: list[Any]) -> None:
    for handler in _log_handlers():
        if any(handler.stream is file for file in files):
            handler.stream, handler.mode = None, "a"  # The handler opens its file again if it is ever used.
    for file in files:
        with contextlib.suppress(Exception):
            file.close()


def _log_handlers() -> list[Any]:
    handlers = (each() for each in getattr(sys.modules.get("logging"), "_handlerList", ()))
    return [each for each in handlers if is_a(each, library_class("logging", "FileHandler"))]


def _drop_variables(kept: dict[str, int]) -> None:
    """Delete each variable whose value's id differs from that in `kept`. The restore would replace it anyway."""
    namespace = get_shell().user_ns
    for name in [name for name, value in user_variables(namespace).items() if kept.get(name) != id(value)]:
        del namespace[name]


def _forget_results() -> None:
    """Clear `Out` and the last error's traceback, which may keep objects alive."""
    shell = get_shell()
    with contextlib.suppress(Exception):
        shell.last_execution_result = None
        shell.displayhook.flush()
        for name in [name for name in shell.user_ns_hidden if re.fullmatch(r"_{1,3}|_\d+", name)]:
            shell.user_ns_hidden[name] = None
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    gc.collect()
