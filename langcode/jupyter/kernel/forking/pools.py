"""Idle worker pools, which a fork would leave without their threads: each is parked first, or revived after."""

from __future__ import annotations

import contextlib
import gc
import os
import queue
import sys
import threading
from typing import Any

from .memory import Memory
from .openmp import OpenMP

_DUCKDB_POOLS = {"threads": 1, "async_threads": 0}
"""Each setting, with the value at which it has no workers."""
_TRACKERS = ("multiprocessing.resource_tracker", "joblib.externals.loky.backend.resource_tracker")


class ParkedPools:
    """Creating this parks the pools. Call `resume` in the original, and `revive` in each copy."""

    def __init__(self, shell: Any) -> None:
        _stop_helpers(shell)
        self._databases = _park_duckdb(shell)
        self.memory = Memory()
        self.openmp = OpenMP(self.memory)
        self._executors: list[Any] = []
        trackers = [getattr(sys.modules.get(name), "_resource_tracker", None) for name in _TRACKERS]
        self._trackers: list[Any] = [
            tracker for tracker in trackers if getattr(tracker, "_fd", None) is not None
        ]
        self.descriptors = {tracker._fd for tracker in self._trackers}
        self.processes = {tracker._pid for tracker in self._trackers}

    def note_idle_executors(self) -> set[int]:
        """Find the `ThreadPoolExecutor` workers that are waiting for a job, and give their identities."""
        module: Any = sys.modules.get("concurrent.futures.thread")
        idle = {}
        for ident, frame in sys._current_frames().items() if module else ():
            if frame.f_code is module._worker.__code__ and "work_item" not in frame.f_locals:
                executor = frame.f_locals["executor_reference"]()
                if executor is not None and executor._work_queue.empty():
                    idle[ident] = executor
        self._executors = list(idle.values())
        return set(idle)

    def resume(self) -> None:
        for cursor, statement in self._databases:
            with contextlib.suppress(Exception), cursor:
                cursor.execute(statement)

    def leave_trackers(self) -> None:
        """In a checkpoint. multiprocessing starts a new tracker when it next needs one."""
        for tracker in self._trackers:
            os.close(tracker._fd)
            tracker._fd = tracker._pid = None

    def revive(self) -> None:
        self.memory.renew_semaphores()
        self.openmp.revive()
        for executor in self._executors:
            executor._threads.clear()
            executor._work_queue = queue.SimpleQueue()
            executor._idle_semaphore = threading.Semaphore(0)
        self.resume()


def _stop_helpers(shell: Any) -> None:
    """Threads and workers that their libraries start again on demand."""
    monitor = getattr(sys.modules.get("tqdm._monitor"), "TMonitor", ())
    for thread in threading.enumerate():
        if isinstance(thread, monitor):
            thread.exit()

    loky = getattr(sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None)
    if loky is not None and not loky._pending_work_items:
        loky.shutdown(wait=True)

    scripts = shell.magics_manager.registry.get("ScriptMagics")
    loop = getattr(scripts, "event_loop", None)
    if loop is not None and all(process.returncode is not None for process in scripts.bg_processes):
        runners = [t for t in threading.enumerate() if getattr(t, "_target", None) == loop.run_forever]
        loop.call_soon_threadsafe(loop.stop)
        for thread in runners:
            thread.join()
        loop.close()
        scripts.event_loop = None


def _park_duckdb(shell: Any) -> list[tuple[Any, str]]:
    """A copy would run queries on one core, and hang when it closed a database and joined its workers."""
    duckdb = sys.modules.get("duckdb")
    if duckdb is None:
        return []
    # The collector does not track connections, so they are found through what refers to them.
    held = gc.get_referents(shell.user_ns, *gc.get_objects())
    held += gc.get_referents(
        *[item for item in held if type(item) in (dict, tuple) and not gc.is_tracked(item)]
    )
    connections = {id(item): item for item in held if type(item) is duckdb.DuckDBPyConnection}
    parked = []
    for connection in [duckdb.cursor(), *connections.values()]:
        for setting, none in _DUCKDB_POOLS.items():
            with contextlib.suppress(duckdb.Error):  # It is closed, or its version lacks this pool.
                cursor = connection.cursor()  # The connection itself may hold a half-read result.
                (size,) = cursor.execute(f"SELECT current_setting('{setting}')").fetchone()
                if size > none:
                    cursor.execute(f"SET {setting} = {none}")
                    parked.append((cursor, f"SET {setting} = {size}"))
    return parked
