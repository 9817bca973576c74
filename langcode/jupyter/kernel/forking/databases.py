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

_known: weakref.WeakSet[Any] = weakref.WeakSet()
_searched: set[int] = set()
"""Threads that were still there after a search of the whole heap for connections."""


class DuckDB:
    """Call `pause` before a fork, and `resume` in the original and in each new kernel."""

    def __init__(self) -> None:
        self._paused: list[tuple[Any, str]] = []

    def pause(self, namespace: dict[str, Any], memory: Memory) -> None:
        duckdb = sys.modules.get("duckdb")
        if duckdb is None:
            return
        self._pause_among([*_known, *namespace.values()], duckdb)
        if threads.of_library("duckdb", memory) - _searched:
            self._pause_among(
                [duckdb.default_connection() if callable(duckdb.default_connection) else None], duckdb
            )
        if threads.of_library("duckdb", memory) - _searched:
            self._pause_among(_whole_heap(), duckdb)
            _searched.clear()
            _searched.update(threads.of_library("duckdb", memory))

    def _pause_among(self, candidates: list[Any], duckdb: Any) -> None:
        for connection in {id(c): c for c in candidates if type(c) is duckdb.DuckDBPyConnection}.values():
            if any(connection is cursor for cursor, _ in self._paused):
                continue
            _known.add(connection)
            with contextlib.suppress(duckdb.Error):  # It is closed.
                cursor = connection.cursor()  # The connection itself may hold a half-read result.
                for setting, none in _POOLS.items():
                    with contextlib.suppress(duckdb.Error):  # It is locked, or this version lacks the pool.
                        (size,) = cursor.execute(f"SELECT current_setting('{setting}')").fetchone()
                        if size > none:
                            cursor.execute(f"SET {setting} = {none}")
                            self._paused.append((cursor, f"SET {setting} = {size}"))

    def resume(self) -> None:
        paused, self._paused = self._paused, []
        for cursor, statement in paused:
            cursor.execute(statement)


def _whole_heap() -> list[Any]:
    """In some versions the collector does not track connections, so they are found through what refers to them."""
    held = gc.get_referents(*gc.get_objects())
    return held + gc.get_referents(
        *[item for item in held if type(item) in (dict, tuple) and not gc.is_tracked(item)]
    )
