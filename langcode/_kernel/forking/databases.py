"""DuckDB's worker threads. Without them, a fork would hang when it closed a database and waited for them.

They are ended before a fork, by a setting, and started again after it. If that fails for any database, its
threads are still there, and `threads.py` refuses the fork for them.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from typing import Any

from . import threads
from .memory import Memory

_POOLS = {"threads": 1, "async_threads": 0}
"""Each setting, with the value at which it has no workers."""

_settings: list[str] = []
"""Those of them that this version has."""
_known: weakref.WeakSet[Any] = weakref.WeakSet()
_searched: set[int] = set()
"""Threads that were still there after a search of the whole heap for connections."""


class DuckDBWorkers:
    """Call `pause` before a fork, and `resume` in the original and in each new kernel."""

    def __init__(self) -> None:
        self._paused: list[tuple[Any, str]] = []

    def pause(self, namespace: dict[str, Any], memory: Memory) -> None:
        duckdb = sys.modules.get("duckdb")
        if duckdb is None:
            return
        self._pause_among([*_known, *namespace.values()], duckdb)
        if not threads.of_library("duckdb", memory) - _searched:
            return
        default = duckdb.default_connection  # Older versions have the connection itself here.
        self._pause_among([default() if callable(default) else default], duckdb)
        if threads.of_library("duckdb", memory) - _searched:
            self._pause_among(_whole_heap(), duckdb)
            _searched.clear()
            _searched.update(threads.of_library("duckdb", memory))

    def _pause_among(self, candidates: list[Any], duckdb: Any) -> None:
        cursors = {id(cursor) for cursor, _ in self._paused}
        connections = {id(each): each for each in candidates if type(each) is duckdb.DuckDBPyConnection}
        for key in connections.keys() - cursors:
            _known.add(connections[key])
            with contextlib.suppress(duckdb.Error):  # It is closed, or its settings are locked.
                cursor = connections[key].cursor()  # The connection itself may hold a half-read result.
                for setting, size in _pool_sizes(cursor).items():
                    if size > _POOLS[setting]:
                        cursor.execute(f"SET {setting} = {_POOLS[setting]}")
                        self._paused.append((cursor, f"SET {setting} = {size}"))

    def resume(self) -> None:
        paused, self._paused = self._paused, []
        for cursor, statement in paused:
            cursor.execute(statement)


def _pool_sizes(cursor: Any) -> dict[str, int]:
    if not _settings:
        names = {name for (name,) in cursor.execute("SELECT name FROM duckdb_settings()").fetchall()}
        _settings.extend(names & _POOLS.keys())
    query = ", ".join(f"current_setting('{name}')" for name in _settings)
    return dict(zip(_settings, cursor.execute(f"SELECT {query}").fetchone()))


def _whole_heap() -> list[Any]:
    """In some versions the collector does not track connections, so they are found through what refers to them."""
    held = gc.get_referents(*gc.get_objects())
    return held + gc.get_referents(
        *[item for item in held if type(item) in (dict, tuple) and not gc.is_tracked(item)]
    )
